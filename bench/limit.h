/* This machine's limits: the engine's traffic, with no arithmetic and no bookkeeping. */
#pragma once

#include "bench/bench.h"

enum {
    /* Odd, so that the median is one of them. */
    SAMPLES = 7
};

typedef struct {
    double seconds;
    uint64_t read_bytes, written_bytes; /* a copy between host and GPU counts once, as read */
} sample;

typedef osp_status (*sampler)(void *context, sample *timed);

/* Alternates samples of the work with samples of the limit, on as many bytes as the work reads,
 * since a shared machine's speed drifts within seconds. Gives the pair with the median ratio. */
osp_status limit_compare(limit_kind kind, const workload *job, sampler work, void *context,
                         comparison *median);

/* The median rate of the limit alone. */
osp_status limit_measure(limit_kind kind, const workload *job, uint64_t bytes, double *rate);
