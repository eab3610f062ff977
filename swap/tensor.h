/* A paged tensor: its planes, and the work under way on them. Only the caller's thread changes
 * these fields, and never those that a busy job reads. */
#pragma once

#include "base/size.h"
#include "swap/operand.h"

typedef struct tensor tensor;

/* What it takes to do an update of the moments again. */
typedef struct {
    plane gradient;
    adam_factors factors;
} kept_update;

struct tensor {
    osp_tensor id;
    osp_dtype dtype;
    uint64_t elements;
    osp_role role; /* owns its name */

    plane weights;
    job work; /* one at a time: a copy to or from the window, or an update */

    /* In the window, while `replica` exists. */
    plane replica;
    plane_copy copy;
    bool replica_filled; /* by work that is done or under way */
    uint64_t wanted_at;  /* the window's clock when a prefetch last asked for it */
    TAILQ_ENTRY(tensor) window_link;
    uint32_t leases;

    plane gradient;
    osp_dtype gradient_dtype;
    bool has_gradient;
    uint64_t parcels_end;  /* its gradient is whole once the outbox has retired this many */
    uint64_t first_square; /* in the pager's arrays, which hold one for each grain */
    bool squares_on_device;

    plane remainder; /* absent with fp32 weights */
    /* `cached_chunks` of the moments' chunks, evenly spaced, live in `cached_moments` instead. */
    plane moments, cached_moments;
    state_format format;
    uint64_t cached_chunks;
    bool has_remainder; /* the master may differ from the weights */
    uint64_t updates;
    bool update_due; /* decided by a step, and not yet given to the lanes */
    bool update_reads_home;
    adam_factors factors;

    /* See swap/lagging.h. */
    tensor *partner;      /* itself if it lags alone, and NULL if it never does */
    kept_update spare;    /* exists in the partner that lagged last */
    bool moments_lag;     /* `spare` holds the latest update */
    uint32_t turns_lost;  /* to a partner that had no update */
    kept_update replayed; /* by the latest update, if it exists; the plane is only borrowed */
};

static inline bool has_state(const tensor *t) {
    return t->moments.exists;
}

static inline state_layout layout_of(const tensor *t) {
    return (state_layout){t->format, t->dtype};
}

/* A run of grains: what one task works on. */
typedef struct {
    uint64_t first_grain, grains;
} chunk;

static inline uint64_t chunk_count(const lanes *all, uint64_t elements) {
    return divide_up(grain_count(elements), all->shape.chunk_grains);
}

static inline chunk chunk_at(const lanes *all, uint64_t elements, uint64_t index) {
    uint64_t first = index * all->shape.chunk_grains;
    return (chunk){first, size_min(all->shape.chunk_grains, grain_count(elements) - first)};
}
