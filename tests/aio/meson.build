test_sources += files('test_queue.c', 'test_striping.c', 'test_volume.c')
