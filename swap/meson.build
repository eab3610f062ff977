sources += files('host_memory.c')
