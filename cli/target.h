/* The machine that a plan is for: as the options give it, or else this one. */
#pragma once

#include "cli/plan.h"
#include "swap/plan.h"

typedef struct {
    plan_machine share; /* one rank's */
    uint64_t ranks_per_node;
    uint64_t disk_bytes;         /* of a node; UINT64_MAX if unknown */
    uint64_t weights_disk_bytes; /* besides, where weights have drives of their own; else 0 */
    /* A second, for one rank. */
    double flops, memory_rate, copy_rate, disk_rate;
    const char *disk_rate_source;
} target_machine;

/* Leaves the disk's rate to target_time_disk, which may have to write to it. */
target_machine target_survey(const plan_question *asked, const swap_settings *settings,
                             uint64_t ranks_per_node);
void target_time_disk(target_machine *self, const plan_question *asked,
                      const swap_settings *settings);
