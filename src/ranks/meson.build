sources += files(
  'announce.c',
  'fabric_host.c',
  'gather.c',
  'meeting.c',
  'mpi_loader.c',
  'ranks.c',
  'reduce.c',
  'rounds.c',
  'topology.c',
  'units.c',
  'values.c',
)
has_nccl = nvcc.found() and cc.has_header('nccl.h', dependencies: libraries)
sources += has_nccl ? files('fabric_nccl.c') : files('fabric_nccl_absent.c')
mpi_module_source = files('mpi_module.c')
