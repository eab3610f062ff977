test_sources += files('test_damage.c', 'test_refusals.c', 'test_resume.c')
