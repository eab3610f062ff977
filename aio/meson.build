sources += files('backend_threads.c', 'backend_uring.c', 'queue.c', 'volume.c')
