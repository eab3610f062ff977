/* What follows from a workload: its config, and the bytes that its update touches. */
#pragma once

#include "bench/bench.h"

#include <cJSON.h>

/* osp_config_parse for a tree, which it deletes. */
osp_status config_from_tree(cJSON *json, osp_config **config);

/* Opens an engine with the config that a user would write for this job. */
osp_status workload_open_engine(const workload *job, osp_engine **engine);

/* The update writes weights and state. */
static inline uint64_t update_written_bytes(const workload *job) {
    size_t master =
        dtype_bytes(job->dtype) + remainder_bytes((state_layout){job->state, job->dtype});
    return job->parameters * master + moments_bytes(job->state, job->parameters);
}

/* It reads those and the gradients, which are fp32 where they are sums. */
static inline uint64_t update_read_bytes(const workload *job) {
    osp_dtype gradient = job->accumulation_steps > 1 ? OSP_FP32 : job->dtype;
    return update_written_bytes(job) + job->parameters * dtype_bytes(gradient);
}
