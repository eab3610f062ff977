sources += files(
  'activations.c',
  'adam.c',
  'engine.c',
  'leases.c',
  'scaler.c',
  'scheduler.c',
  'step.c',
  'tensors.c',
  'trace.c',
)
subdir('checkpoint')
subdir('config')
subdir('ranks')
