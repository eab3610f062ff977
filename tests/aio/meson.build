test_sources += files('test_queue.c', 'test_volume.c')
