bench_library = static_library(
  'overspill_bench',
  files(
    'adam.c',
    'copy.c',
    'io.c',
    'limit.c',
    'model.c',
    'quadratic.c',
    'raw_disk.c',
    'raw_gpu.c',
    'raw_memory.c',
    'step.c',
    'workers.c',
    'workload.c',
  ),
  # A slow loop here would lower the limits and lengthen the steps.
  c_args: ['-fopenmp-simd', '-fno-trapping-math'],
  override_options: ['optimization=3'],
  dependencies: core,
)
