test_sources += files('combine_cases.c', 'test_accumulate.c', 'test_adam.c', 'test_compact.c', 'test_combine.c', 'test_convert.c', 'test_sets.c')
