/* The plan: a pure function from settings, tensors and machine to a home for every plane. */
#pragma once

#include "kernels/layout.h"
#include "swap/settings.h"

typedef enum {
    PLANE_WEIGHTS,
    PLANE_GRADIENT,
    PLANE_REMAINDER, /* with the moments, the optimizer's state */
    PLANE_MOMENTS,
    PLANE_KINDS, /* of a tensor */
    PLANE_BLOB,
} plane_kind;

typedef struct {
    uint64_t elements;
    osp_dtype dtype;
    uint32_t unit;
    bool frozen;
    bool forward_only; /* known to be of no use to the backward pass; only forecasts care */

    /* Filled in by the plan. A frozen tensor has only weights. */
    state_format format;
    osp_tier home[PLANE_KINDS];
    uint64_t cached_chunks; /* of moments on disk: how many chunks live in host memory instead */
    /* See swap/lagging.h. A tensor that lags alone is its own partner. */
    bool may_lag, has_spare;
    size_t partner;
} plan_tensor;

typedef struct {
    uint64_t host_available_bytes, device_available_bytes;
    uint64_t page_bytes, granule_bytes;
    bool device_is_host;
    uint32_t cores;
    uint64_t reserved_device_bytes, reserved_host_bytes; /* of the budgets, for the pager's user */
    bool expects_blobs;                                  /* saved activations will be paged */
    uint64_t disk_available_bytes;                       /* where the optimizer is offloaded to */
} plan_machine;

/* The workers. Each lane has scratch for one chunk, and at most `threads` compute at once. */
typedef struct {
    uint32_t lanes, threads;
    uint64_t chunk_grains;
} lane_shape;

typedef struct {
    lane_shape lanes;
    uint64_t window_bytes, outbox_bytes;
    uint64_t squares_bytes;     /* on the device, for gradients that are summed there */
    uint64_t bookkeeping_bytes; /* on the host: checksums and sums of squares */
    uint64_t blob_bytes;        /* on the host, for saved activations */
    uint64_t host_limit_bytes;
} plan;

/* `sums` says that gradients will be accumulated. A job that cannot fit is refused with the least
 * budget that would do. */
osp_status plan_make(const swap_settings *settings, const plan_machine *machine, bool sums,
                     plan_tensor *tensors, size_t count, plan *made);

/* Fills in one tensor's plan as if nothing could be cached. */
void plan_at_floors(const swap_settings *settings, plan_tensor *t);

/* The last part of plan_make: lets moments lag where that saves traffic and the disk has room. */
osp_status plan_lagging(const plan *made, const plan_machine *machine, bool sums,
                        plan_tensor *tensors, size_t count);

/* The best lanes that take no more than half of `spare_bytes`, or else the smallest. */
lane_shape plan_lanes(const swap_settings *settings, const plan_machine *machine,
                      uint64_t spare_bytes);

uint64_t lane_scratch_bytes(lane_shape shape);

uint64_t plan_plane_bytes(const plan_tensor *t, plane_kind kind, bool sums);

/* The part of moments on disk that lives in host memory instead. */
uint64_t plan_cached_bytes(const plan *made, const plan_tensor *t);

/* What one of a planned tensor's planes takes if its home is the disk, with any spare. */
uint64_t plan_disk_bytes(const plan *made, const plan_tensor *t, plane_kind kind, bool sums);

/* What an allocation of `bytes` takes from its tier. */
uint64_t footprint(osp_tier tier, uint64_t bytes, uint64_t page_bytes, uint64_t granule_bytes);

/* The total that a tensor's plane counts towards. */
static inline uint64_t *usage_of_kind(osp_tier_usage *usage, plane_kind kind) {
    return kind == PLANE_WEIGHTS    ? &usage->weight_bytes
           : kind == PLANE_GRADIENT ? &usage->gradient_bytes
                                    : &usage->state_bytes;
}

static inline osp_dtype gradient_dtype_for(osp_dtype dtype, bool sums) {
    return sums ? OSP_FP32 : dtype;
}

/* Whether the device's kernels can use memory in `tier` where it lies. */
static inline bool device_reaches(bool device_is_host, osp_tier tier) {
    return tier == OSP_TIER_DEVICE || (tier == OSP_TIER_HOST && device_is_host);
}

/* The elements, in whole blocks, of the `cached` chunks. They include the last, short one. */
uint64_t cached_elements(uint64_t elements, uint64_t chunk_grains, uint64_t cached);
