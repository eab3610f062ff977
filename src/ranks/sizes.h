/* What sharding makes of a job's sizes. The engine and `overspill plan` both go by these. */
#pragma once

#include "swap/settings.h"

enum {
    /* One unit's gradients collect while another's are exchanged. */
    RANK_STASHES = 2,
    /* The unit in use, the next one, and room to serve another rank whatever the fragmentation. */
    RANK_WINDOW_UNITS = 3,
};

static inline uint64_t shard_stride_of(uint64_t elements, uint64_t rank_count) {
    return whole_blocks(divide_up(elements, rank_count));
}

/* Below stage 3 every rank holds whole weights on its device. A shard's own copy is then only half
 * of its master, so it goes where the optimizer's state goes. The result borrows its folders. */
static inline swap_settings shard_storage(const swap_settings *given, int stage,
                                          uint64_t rank_count) {
    swap_settings storage = *given;
    if (rank_count > 1 && stage < 3)
        storage.weights = storage.optimizer;
    return storage;
}

/* Stages 0 and 1 exchange gradients once a step, so each rank sums its micro-batches whole. */
static inline bool ranks_sum_whole(const osp_training *training) {
    return training->stage < 2 && training->accumulation_steps > 1;
}

/* All units below stage 3. At stage 3 a few, or a quarter of a device_memory that allows more. */
static inline uint64_t ranks_window_bytes(int stage, uint64_t all_bytes, uint64_t largest_bytes,
                                          uint64_t device_bytes) {
    uint64_t wish = size_max(RANK_WINDOW_UNITS * largest_bytes, device_bytes / 4);
    return stage < 3 ? all_bytes : size_min(all_bytes, wish);
}

/* Whether a shard's own gradient is a sum of several deliveries. */
static inline bool shard_sums(const osp_training *training, uint64_t rank_count) {
    return training->accumulation_steps > 1 && !(rank_count > 1 && ranks_sum_whole(training));
}
