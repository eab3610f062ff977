/* A trainer that uses only the public header, to run both under mpirun and as threads. */
#pragma once

#include <overspill/overspill.h>

/* Trains at every stage, with state in host memory and on disk under `folder`. Fails unless each
 * run matches one rank on the joined batch, to rounding. `digest` covers every bit of the results.
 */
osp_status least_squares_check(const osp_communicator *world, const char *folder, uint64_t *digest);
