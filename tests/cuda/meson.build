if not nvcc.found()
  test_sources += files('test_absent.c')
  subdir_done()
endif

add_languages('cpp', native: false)
as_driver = ['-Wl,-soname,libcuda.so.1']
mock_driver = shared_module(
  'mock_cuda',
  'mock_driver.c',
  'mock_kernels.cc',
  '../support/async_device.c',
  cpp_args: ['-ffp-contract=off', '-fvisibility=hidden'],
  link_args: as_driver + ['-Wl,--exclude-libs,ALL'],
  dependencies: core,
)
# Any library will do as a driver that lacks our symbols.
empty_driver = shared_module('empty_cuda', '../../base/size.c', link_args: as_driver, include_directories: includes)
ptx = custom_target(
  input: '../../kernels/cuda.cu',
  output: 'cuda.ptx',
  depend_files: files('../../kernels/compact.h', '../../kernels/formulas.h', '../../kernels/layout.h'),
  command: nvcc_command + ['--ptx', '-o', '@OUTPUT@', '@INPUT@'],
  build_by_default: true,
)

cuda_paths = configuration_data()
cuda_paths.set_quoted('MOCK_DRIVER', mock_driver.full_path())
cuda_paths.set_quoted('EMPTY_DRIVER', empty_driver.full_path())
cuda_paths.set_quoted('STUB_DRIVER', cuda_headers / '../lib/stubs/libcuda.so')
cuda_paths.set_quoted('KERNELS_PTX', ptx.full_path())
cuda_paths.set_quoted('COMMAND', overspill_command.full_path())
configure_file(output: 'cuda_paths.h', configuration: cuda_paths)

test_sources += files('test_combine.c', 'test_cuda.c')
