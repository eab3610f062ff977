overspill_command = executable(
  'overspill',
  files(
    'arguments.c',
    'bench_adam.c',
    'bench_copy.c',
    'bench_io.c',
    'bench_options.c',
    'bench_step.c',
    'command.c',
    'main.c',
    'progress.c',
    'report.c',
  ),
  link_with: bench_library,
  dependencies: core,
  install: true,
)
