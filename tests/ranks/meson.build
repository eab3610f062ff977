test_sources += files('job.c', 'test_bits.c')
