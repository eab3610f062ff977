/* The collectives seam. It only moves bytes: the engine does every sum itself, in rank order, so
 * that all transports give the same bits. The caller's thread makes the calls, in program order. */
#pragma once

#include <overspill/overspill.h>

typedef struct collectives collectives;

struct collectives {
    int rank, size;
    /* `all` receives every rank's `bytes`, in rank order. */
    osp_status (*all_gather)(const collectives *self, const void *mine, void *all, size_t bytes);
};

extern const collectives collectives_one_rank;
