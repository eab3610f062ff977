sources += []
subdir('config')
