sources += files(
  'config.c',
  'folders.c',
  'json.c',
  'keys.c',
  'phrase.c',
  'rules.c',
  'schedule.c',
  'strays.c',
  'values.c',
)
