test_sources += files('test_accumulate.c', 'test_adam.c', 'test_compact.c', 'test_convert.c', 'test_sets.c')
