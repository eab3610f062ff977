project(
  'overspill',
  'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.3',
  default_options: ['c_std=c17', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DOSP_VERSION="@0@"'.format(meson.project_version()),
  '-fvisibility=hidden',
  '-ffp-contract=off', # fused multiply-adds would make the bits depend on the instruction set
  '-Wshadow',
  '-Wmissing-prototypes',
  language: 'c',
)

# All at once, and by the names that a package manager knows.
missing = []
foreach package, header : {
  'libcjson-dev': 'cjson/cJSON.h',
  'liburing-dev': 'liburing.h',
  'libnuma-dev': 'numa.h',
  'libxxhash-dev': 'xxhash.h',
} + (get_option('python') ? {'libdlpack-dev': 'dlpack/dlpack.h'} : {})
  missing += cc.has_header(header) ? [] : package
endforeach
missing += find_program('pkg-config', 'pkgconf', required: false).found() ? [] : 'pkg-config'
if missing.length() > 0
  error('system packages are missing. On Debian or Ubuntu: sudo apt-get install', ' '.join(missing))
endif

includes = include_directories('.', 'include')
cjson = dependency('libcjson')
libraries = [
  cjson,
  dependency('liburing'),
  dependency('numa'),
  dependency('dl'),
  dependency('threads'),
  cc.find_library('m'),
]

sources = []
subdir('base')
subdir('kernels')
subdir('aio')
subdir('swap')
subdir('src')

# The command, the Python module and the tests link this; C trainers link the shared library.
core_library = static_library(
  'overspill_core',
  sources,
  link_whole: kernel_sets,
  include_directories: includes,
  dependencies: libraries,
)
core = declare_dependency(
  link_with: core_library,
  include_directories: includes,
  dependencies: libraries,
)

if get_option('python')
  subdir('python')
else
  shared = shared_library(
    'overspill',
    link_whole: core_library,
    dependencies: libraries,
    version: meson.project_version(),
    install: true,
  )
  install_headers('include/overspill/overspill.h', subdir: 'overspill')
  import('pkgconfig').generate(
    shared,
    description: 'Train models larger than GPU memory by paging to RAM and NVMe',
  )
endif

mpi = dependency('mpi', language: 'c', required: get_option('mpi'))
if mpi.found()
  shared_module(
    'overspill_mpi',
    mpi_module_source,
    include_directories: includes,
    dependencies: mpi.as_system(),
    install: true,
    install_dir: get_option('python') ? python.get_install_dir() / 'overspill' : get_option('libdir'),
  )
endif

subdir('bench')
# Here, beside the MPI module that it loads.
executable(
  'time_services',
  'bench/time_services.c',
  link_with: bench_library,
  dependencies: core,
  build_by_default: false,
)
subdir('cli')
if get_option('tests')
  subdir('tests')
  executable(
    'train_bytes',
    'examples/train_bytes.c',
    include_directories: includes,
    link_with: shared,
    dependencies: [dependency('openblas').as_system(), cc.find_library('m')],
  )
endif
if get_option('tests') or get_option('fuzz')
  subdir('tests/fuzz')
endif
