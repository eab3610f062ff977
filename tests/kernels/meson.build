test_sources += files('combine_cases.c', 'test_accumulate.c', 'test_adam.c', 'test_compact.c', 'test_combine.c', 'test_convert.c', 'test_sets.c')

# For ./dev test-arm. It needs no library, so a bare cross compiler links it.
executable(
  'kernel_digests',
  'digests.c',
  kernel_sources,
  link_with: kernel_sets,
  include_directories: includes,
  dependencies: cc.find_library('m'),
)
