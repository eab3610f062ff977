/* A tensor as callers see it: whole. The pager's tensor of the same id is this rank's shard. */
#pragma once

#include "swap/store.h"

/* Far above any real tensor, and low enough that no product of sizes overflows. */
#define MOST_ELEMENTS (UINT64_C(1) << 44)

typedef struct unit unit;

typedef struct {
    int64_t *shape;
    size_t dimensions;
    uint64_t elements;
    uint64_t shard_stride; /* elements from one rank's shard to the next: whole blocks */
    uint64_t shard_first;
    uint32_t leases;

    /* With several ranks. */
    bool dropped; /* its shard stays, since other ranks may still ask for its unit */
    unit *unit;
    uint64_t offset;         /* of its padded whole, in its unit's replica or stash */
    uint64_t segment_offset; /* of its segment, in its unit's secondary copy */
    uint64_t codes_offset;   /* of its quantised segment, in the replica; 0 if it goes exactly */
    uint64_t gathered_updates;
    block held; /* stages 0 and 1: this rank's fp32 sum over micro-batches */
    bool holds_gradient;
} parameter;

/* The elements of the shard at `position`. Those past the tensor's end are short or empty. */
static inline uint64_t shard_length(const parameter *whole, uint64_t position) {
    return size_min(whole->shard_stride,
                    size_minus(whole->elements, position * whole->shard_stride));
}
