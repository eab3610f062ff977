test_sources += files(
  'job.c',
  'least_squares.c',
  'test_bits.c',
  'test_faults.c',
  'test_mpi.c',
  'test_reference.c',
  'test_traffic.c',
)

mpi_job = ''
if mpi.found() and is_variable('shared') and get_option('b_sanitize') == 'none'
  program = executable(
    'mpi_job',
    'mpi_job.c',
    'least_squares.c',
    link_with: shared,
    include_directories: includes,
    dependencies: [mpi.as_system(), cc.find_library('m')],
  )
  mpi_job = program.full_path()
endif
configure_file(output: 'mpi_paths.h', configuration: {'MPI_JOB': '"@0@"'.format(mpi_job)})
