kernel_sources = files('convert.c', 'factors.c', 'select.c')
sources += kernel_sources

simd = ['-fopenmp-simd']
instruction_sets = {'scalar': ['-fno-tree-vectorize', '-Wno-unknown-pragmas']}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': simd + ['-mavx2'],
    'avx512': simd + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mprefer-vector-width=512'],
  }
elif host_machine.cpu_family() == 'aarch64'
  instruction_sets += {'neon': simd}
endif

# Without errno and traps the compiler may vectorise square roots and selects. No value changes.
kernel_flags = ['-fno-math-errno', '-fno-trapping-math']
kernel_sets = []
foreach name, flags : instruction_sets
  kernel_sets += static_library(
    'kernels_' + name,
    'loops.c',
    c_args: flags + kernel_flags + ['-DKERNEL_SET="@0@"'.format(name), '-DKERNEL_SYMBOL=kernels_' + name],
    override_options: ['optimization=3'],
    include_directories: includes,
    dependencies: dependency('libxxhash').partial_dependency(compile_args: true),
  )
endforeach

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
if nvcc.found()
  # Without these the GPU's results would differ from the CPU's in the last bit.
  nvcc_command = [
    nvcc, '-std=c++17', '--fmad=false', '--prec-div=true', '--prec-sqrt=true', '--ftz=false',
    '-Wno-deprecated-gpu-targets',
    '-I', meson.project_source_root(), '-I', meson.project_source_root() / 'include',
  ]
  # Machine code for every architecture that the toolkit knows, and PTX for later ones. That is
  # slow, and the C tests meet only the mock driver.
  architectures = get_option('tests') ? [] : ['-arch=all']
  fatbin = custom_target(
    input: 'cuda.cu',
    output: 'cuda.fatbin',
    depend_files: ['compact.h', 'formulas.h', 'layout.h'],
    command: nvcc_command + architectures + ['--fatbin', '--threads=0', '-o', '@OUTPUT@', '@INPUT@'],
  )
  toolkit_programs = import('fs').parent(nvcc.full_path())
  sources += custom_target(
    input: fatbin,
    output: 'cuda_image.c',
    capture: true,
    command: [
      find_program('bin2c', dirs: toolkit_programs),
      '--const', '--type', 'longlong', '--padd', '0', '--name', 'cuda_kernels_image', '@INPUT@',
    ],
  )
  # Only the header, since the driver is loaded at run time. nvcc is asked for it, because meson's
  # own search can find another toolkit's, and the header decides which drivers are accepted.
  foreach file : run_command(nvcc, '-M', '-x', 'c++', '-include', 'cuda.h', '/dev/null', check: true).stdout().split()
    if file.endswith('/cuda.h')
      cuda_headers = import('fs').parent(file)
    endif
  endforeach
  libraries += declare_dependency(compile_args: '-isystem' + cuda_headers)
endif
