python = import('python').find_installation(pure: false)
cc.has_header('dlpack/dlpack.h', required: true)

python.extension_module(
  '_core',
  'adam.c',
  'bridge.c',
  'checkpoint.c',
  'communicator.c',
  'config.c',
  'engine.c',
  'module.c',
  'tensors.c',
  dependencies: core,
  limited_api: '3.10',
  subdir: 'overspill',
  install: true,
)
install_subdir('overspill', install_dir: python.get_install_dir(), exclude_directories: ['__pycache__'])
