/* A job on a machine: the engine's own plan for it, and the pace that follows from that. */
#pragma once

#include "cli/outline.h"
#include "cli/target.h"
#include "swap/forecast.h"

typedef struct {
    osp_training training;
    swap_settings storage;
    outline model;
    uint64_t ranks, secondary_ranks, tokens, lora_rank;
    target_machine machine;

    /* Filled in by job_fit. */
    double parameters, trained;
    forecast expected;
    bool needs_checkpoints; /* its activations do not fit without */
} planned_job;

/* A job that does not fit is refused with what would. */
osp_status job_fit(planned_job *job);

static inline double job_activation_bytes(const planned_job *job, bool checkpointed) {
    return (double)job->tokens *
           outline_activation_bytes(&job->model, job->training.dtype, checkpointed);
}

typedef struct {
    double seconds;
    const char *bottleneck;
} pace;

pace job_pace(const planned_job *job);
