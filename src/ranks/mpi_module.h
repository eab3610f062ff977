#pragma once

#include <overspill/overspill.h>

#define MPI_MODULE_FILE "liboverspill_mpi.so"

/* The module's one symbol: osp_mpi_communicator, which returns NULL or the cause of its failure. */
OSP_API const char *overspill_mpi_open(const void *mpi_comm, osp_communicator *opened);
