sources += files('convert.c', 'factors.c', 'select.c')

simd = ['-fopenmp-simd']
instruction_sets = {'scalar': ['-fno-tree-vectorize', '-Wno-unknown-pragmas']}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': simd + ['-mavx2'],
    'avx512': simd + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mprefer-vector-width=512'],
  }
endif

kernel_sets = []
foreach name, flags : instruction_sets
  kernel_sets += static_library(
    'kernels_' + name,
    'loops.c',
    # Without errno and traps the compiler may vectorise square roots and selects. No value changes.
    c_args: flags + ['-fno-math-errno', '-fno-trapping-math', '-DKERNEL_SET="@0@"'.format(name), '-DKERNEL_SYMBOL=kernels_' + name],
    override_options: ['optimization=3'],
    include_directories: includes,
    dependencies: dependency('libxxhash').partial_dependency(compile_args: true),
  )
endforeach
