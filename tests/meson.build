test_sources = []
subdir('support')
subdir('kernels')
subdir('aio')
subdir('swap')
subdir('src')
subdir('ranks')
subdir('checkpoint')
subdir('cuda')

test(
  'c',
  executable('c_tests', test_sources, dependencies: [core, tsan_kernels, dependency('criterion')], link_args: refusable),
  timeout: 600,
)
