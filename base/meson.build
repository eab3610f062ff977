sources += files('error.c', 'log.c', 'size.c', 'text.c', 'timeline.c')
