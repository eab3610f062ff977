#pragma once

#include <overspill/overspill.h>

#define MPI_MODULE_FILE "liboverspill_mpi.so"
#define MPI_LIBRARY "libmpi.so.40" /* of Open MPI 3 to 5 */

/* The module's one symbol: osp_mpi_communicator, which returns NULL or the cause of its failure. */
OSP_API const char *overspill_mpi_open(const void *mpi_comm, osp_communicator *opened);
