sources += files('crew.c', 'error.c', 'log.c', 'size.c', 'text.c', 'timeline.c')
