sources += files('backend_threads.c', 'backend_uring.c', 'file.c', 'queue.c', 'volume.c')
