#include "bench/model.h"

#include "base/error.h"
#include "base/size.h"
#include "bench/limit.h"
#include "bench/quadratic.h"
#include "bench/raw_disk.h"
#include "bench/workload.h"
#include "swap/host_memory.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* One transformer block. A tensor holds `matrices` * width^2 + `vectors` * width elements. */
static const struct {
    const char *name;
    uint64_t matrices, vectors;
} block[] = {
    {"attention_norm", 0, 1}, {"qkv", 3, 0}, {"qkv_bias", 0, 3}, {"out", 1, 0},
    {"mlp_norm", 0, 1},       {"up", 4, 0},  {"up_bias", 0, 4},  {"down", 4, 0},
};

enum {
    BLOCK_MATRICES = 12,
    LARGEST_MATRICES = 4,
    /* By default a model widens until it reaches MAX_WIDTH, and only then deepens. */
    USUAL_BLOCKS = 20,
    WIDTH_STEP = 64,
    MAX_WIDTH = 2048,
    MAX_TENSORS = 1000000,
};

static uint64_t choose_width(const workload *job) {
    if (job->tensor_parameters)
        return size_max(1, (uint64_t)sqrt((double)job->tensor_parameters / LARGEST_MATRICES));
    uint64_t width = (uint64_t)sqrt((double)job->parameters / (USUAL_BLOCKS * BLOCK_MATRICES));
    return size_clamp(round_up(width, WIDTH_STEP), WIDTH_STEP, MAX_WIDTH);
}

/* The last block is cut short, so that the model has exactly the parameters asked for. */
static osp_status add_tensors(model *self) {
    uint64_t width = choose_width(self->job), left = self->job->parameters;
    uint64_t most = divide_up(left, BLOCK_MATRICES * width * width) * LENGTH(block);
    if (most > MAX_TENSORS)
        return FAIL(OSP_ERROR_INPUT, "the model would have over %d tensors; raise --tensor-params",
                    MAX_TENSORS);
    self->tensors = calloc(most, sizeof *self->tensors);
    if (!self->tensors)
        return FAIL_NO_MEMORY();
    while (left > 0) {
        size_t place = self->tensor_count % LENGTH(block);
        self->unit_count += place == 0;
        char name[64];
        snprintf(name, sizeof name, "block%zu.%s", self->unit_count, block[place].name);
        osp_role role = {.name = name, .unit = (uint32_t)self->unit_count};

        model_tensor *tensor = &self->tensors[self->tensor_count++];
        tensor->elements =
            size_min(left, (block[place].matrices * width + block[place].vectors) * width);
        int64_t shape = (int64_t)tensor->elements;
        TRY(osp_tensor_add(self->engine, self->job->dtype, &shape, 1, &role, &tensor->id));
        if (tensor->elements * dtype_bytes(self->job->dtype) > self->scratch_bytes) {
            self->scratch_bytes = tensor->elements * dtype_bytes(self->job->dtype);
            self->largest = tensor->id;
        }
        left -= tensor->elements;
    }
    return OSP_OK;
}

osp_status model_open(const workload *job, bench_progress progress, model *self) {
    *self = (model){.job = job, .progress = progress};
    TRY(blame_folder(workload_open_engine(job, &self->engine)));
    TRY(blame_folder(add_tensors(self)));
    /* Commit first, so that a job that cannot fit is refused before gigabytes are written. */
    TRY(blame_folder(osp_commit(self->engine)));
    TRY(host_map(self->scratch_bytes, -1, &self->scratch));
    for (size_t i = 0; i < self->tensor_count; i++) {
        progress("Building the model", (double)i / (double)self->tensor_count);
        const model_tensor *tensor = &self->tensors[i];
        quadratic_initialize(job->dtype, (uint32_t)i, self->scratch, tensor->elements);
        TRY(osp_write(self->engine, tensor->id, OSP_WEIGHTS, 0, tensor->elements, self->scratch));
    }
    return OSP_OK;
}

void model_close(model *self) {
    osp_close(self->engine);
    if (self->scratch)
        host_unmap(self->scratch, self->scratch_bytes);
    free(self->tensors);
}

void model_report_progress(model *self, const char *stage) {
    self->progress(stage, (double)(self->passes++ % (SAMPLES + 1)) / (SAMPLES + 1));
}

static bool on_cpu(const model *self) {
    return self->job->device == OSP_DEVICE_CPU;
}

osp_status model_forward(model *self) {
    double sum = 0;
    for (size_t i = 0; i < self->tensor_count; i++) {
        const model_tensor *tensor = &self->tensors[i];
        const void *weights;
        TRY(osp_acquire(self->engine, &tensor->id, 1, NULL, &weights));
        if (on_cpu(self))
            sum += quadratic_loss(self->job->dtype, weights, tensor->elements);
        TRY(osp_release(self->engine, &tensor->id, 1, NULL));
    }
    self->loss = sum / (double)self->job->parameters;
    return OSP_OK;
}

osp_status model_backward(model *self) {
    double scale;
    TRY(osp_loss_scale(self->engine, &scale));
    scale /= (double)self->job->accumulation_steps;
    for (size_t i = self->tensor_count; i-- > 0;) {
        const model_tensor *tensor = &self->tensors[i];
        const void *weights;
        TRY(osp_acquire(self->engine, &tensor->id, 1, NULL, &weights));
        if (on_cpu(self))
            quadratic_gradient(self->job->dtype, weights, tensor->elements, (float)scale,
                               self->scratch);
        else
            TRY(osp_grad_add(self->engine, tensor->id, weights, NULL));
        TRY(osp_release(self->engine, &tensor->id, 1, NULL));
        if (on_cpu(self))
            TRY(osp_grad_add(self->engine, tensor->id, self->scratch, NULL));
    }
    return OSP_OK;
}

osp_status model_step(model *self) {
    osp_step_result result;
    TRY(osp_step(self->engine, NULL, 0, &result));
    if (!on_cpu(self)) {
        /* Each micro-batch's gradient was the weights, neither scaled nor averaged. */
        double scale;
        TRY(osp_loss_scale(self->engine, &scale));
        double norm = result.gradient_norm * scale / (double)self->job->accumulation_steps;
        self->loss = norm * norm / 2 / (double)self->job->parameters;
    }
    return result.applied
               ? OSP_OK
               : FAIL(OSP_ERROR_DIVERGED, "a step was skipped: a gradient is not finite");
}

osp_status model_train(model *self) {
    for (uint64_t pass = 0; pass < self->job->accumulation_steps; pass++) {
        TRY(model_forward(self));
        TRY(model_backward(self));
    }
    return model_step(self);
}
