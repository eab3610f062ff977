/* What a plan will hold, and what it will move in each step once training is under way. */
#pragma once

#include "swap/plan.h"

/* The stretches of a step that can overlap nothing of each other. */
typedef enum {
    PHASE_UPDATE, /* with the first forward pass, which it feeds */
    PHASE_REST,
    PHASE_COUNT,
} step_phase;

typedef struct {
    osp_tier_usage tiers[OSP_TIER_COUNT];
    uint64_t disk_bytes[PHASE_COUNT]; /* read and written */
    uint64_t disk_written_bytes;
    uint64_t copied_bytes[PHASE_COUNT]; /* between host and GPU */
    uint64_t host_update_bytes;         /* that the CPU's Adam reads and writes */
} forecast;

/* `passes` is the micro-batches of a step, and `sums` is as it was for plan_make. */
forecast forecast_make(const plan *made, const plan_machine *machine, const plan_tensor *tensors,
                       size_t count, uint64_t passes, bool sums);
