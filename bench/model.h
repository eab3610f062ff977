/* A transformer-shaped model that trains through the public API, as a C trainer would. */
#pragma once

#include "bench/bench.h"

typedef struct {
    osp_tensor id;
    uint64_t elements;
} model_tensor;

typedef struct {
    const workload *job;
    bench_progress progress;
    uint64_t passes; /* that model_report_progress has counted */
    osp_engine *engine;
    model_tensor *tensors; /* in the order of the forward pass */
    size_t tensor_count, unit_count;
    osp_tensor largest;
    double loss;   /* the mean over the parameters, before the latest step */
    void *scratch; /* the model's only buffer: room for its largest tensor */
    size_t scratch_bytes;
} model;

/* Leaves the model committed, with random weights. Call model_close even after a failure. */
osp_status model_open(const workload *job, bench_progress progress, model *self);
void model_close(model *self);

/* Announces one more pass of a benchmark that takes about SAMPLES of them. */
void model_report_progress(model *self, const char *stage);

/* On a GPU the loss is |w|^2 / 2, whose gradient is the leased weights, so no kernel is needed. */
osp_status model_forward(model *self);
osp_status model_backward(model *self);

/* Starts the update. A skipped step is a failure, since it would flatter any timing. */
osp_status model_step(model *self);

/* The passes of every micro-batch, and then the step. */
osp_status model_train(model *self);
