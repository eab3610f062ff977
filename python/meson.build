python = import('python').find_installation(pure: false)
if not cc.has_header('Python.h', dependencies: python.dependency(required: false))
  error('Python\'s headers are missing. On Debian or Ubuntu: sudo apt-get install python3-dev')
endif

python.extension_module(
  '_core',
  'adam.c',
  'bridge.c',
  'checkpoint.c',
  'communicator.c',
  'config.c',
  'engine.c',
  'module.c',
  'sockets.c',
  'tensors.c',
  'thread_pool.c',
  dependencies: core,
  limited_api: '3.10',
  subdir: 'overspill',
  install: true,
)
install_subdir('overspill', install_dir: python.get_install_dir(), exclude_directories: ['__pycache__'])
