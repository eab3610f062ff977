sources += files(
  'collectives_one_rank.c',
  'engine.c',
  'scaler.c',
  'scheduler.c',
  'step.c',
  'tensors.c',
  'trace.c',
)
subdir('config')
