sources += files(
  'config.c',
  'folders.c',
  'json.c',
  'keys.c',
  'phrase.c',
  'rules.c',
  'strays.c',
  'values.c',
)
