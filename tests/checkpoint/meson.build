test_sources += files('test_resume.c')
