test_sources += files('test_damage.c', 'test_export.c', 'test_refusals.c', 'test_resume.c')
