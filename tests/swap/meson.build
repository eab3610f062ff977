test_sources += files('test_disk.c', 'test_plan.c')
