/* A transformer-shaped model that trains through the public API, as a C trainer would. */
#pragma once

#include "bench/bench.h"

typedef struct {
    osp_tensor id;
    uint64_t elements;
} model_tensor;

typedef struct {
    const workload *job;
    osp_engine *engine;
    model_tensor *tensors; /* in the order of the forward pass */
    size_t tensor_count, unit_count;
    void *scratch; /* the model's only buffer: room for its largest tensor */
    size_t scratch_bytes;
} model;

/* Leaves the model committed, with random weights. Call model_close even after a failure. */
osp_status model_open(const workload *job, bench_progress progress, model *self);
void model_close(model *self);

/* `loss` is the mean over the parameters. */
osp_status model_forward(model *self, double *loss);
osp_status model_backward(model *self);

/* Starts the update. A skipped step is a failure, since it would flatter any timing. */
osp_status model_step(model *self);
