# The build folder is on a real disk, where /tmp may be RAM with no direct I/O.
scratch_root = configuration_data()
scratch_root.set_quoted('SCRATCH_ROOT', meson.current_build_dir())
configure_file(output: 'scratch_root.h', configuration: scratch_root)

test_sources += files('async_device.c', 'caller.c', 'faulty_io.c', 'refusals.c', 'sanitizers.c', 'scratch.c', 'test_async_device.c', 'thread_ranks.c')

refusable = []
foreach call : [
  'malloc', 'calloc', 'realloc', 'aligned_alloc', 'strdup', 'vasprintf', 'mmap64', 'pthread_create',
  'open64', 'pread64', 'pwrite64', 'fallocate64', 'ftruncate64', 'fsync', 'mkdir', 'rename',
]
  refusable += '-Wl,--wrap=' + call
endforeach

tsan_kernels = []
if get_option('b_sanitize') == 'thread'
  unchecked_kernels = static_library(
    'kernels_unchecked',
    '../../kernels/loops.c',
    c_args: simd + kernel_flags + ['-fno-sanitize=thread', '-DKERNEL_SET="unchecked"', '-DKERNEL_SYMBOL=kernels_unchecked'],
    include_directories: includes,
  )
  test_sources += files('tsan_kernels.c')
  tsan_kernels = declare_dependency(link_with: unchecked_kernels, link_args: '-Wl,--wrap=kernels_find')
endif
