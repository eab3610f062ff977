/* Reads and edits of any part of a tensor, from the caller's host memory. */
#include "swap/pager.h"

#include <string.h>

typedef struct {
    const tensor *tensor;
    const access_request *request;
    uint64_t first_grain, end_grain;
    bool uses_weights, uses_state;
    double *squares;
} access_job;

/* What a request covers of one grain or block. */
typedef struct {
    size_t skip, count;
    char *values;
} span;

static span span_over(const access_job *a, uint64_t start, size_t length) {
    const access_request *r = a->request;
    uint64_t first = size_max(start, r->first);
    uint64_t end = size_min(start + length, r->first + r->count);
    if (first >= end)
        return (span){.values = r->values};
    return (span){first - start, end - first,
                  (char *)r->values + (first - r->first) * value_bytes(a->tensor, r->part)};
}

static void exchange(bool write, void *stored, void *values, size_t bytes) {
    memcpy(write ? stored : values, write ? values : stored, bytes);
}

static void access_weights(const access_job *a, span s, char *weights, char *remainder) {
    osp_dtype dtype = a->tensor->dtype;
    bool write = a->request->write, master = a->request->part == OSP_MASTER;
    float *wide = (float *)s.values;
    weights += s.skip * dtype_bytes(dtype);
    if (remainder)
        remainder += s.skip * remainder_bytes(dtype);
    if (master && remainder && write)
        master_split(dtype, weights, remainder, wide, s.count);
    else if (master && remainder)
        master_join(dtype, weights, remainder, wide, s.count);
    else if (master && dtype != OSP_FP32)
        values_to_fp32(dtype, weights, 1, wide, s.count);
    else if (remainder)
        weights_replace(weights, remainder, remainder_bytes(dtype), s.values, s.count);
    else
        exchange(write, weights, s.values, s.count * dtype_bytes(dtype));
}

/* A block of compact state shares its scales, so it is edited whole, as fp32 values. */
static void access_block(const kernel_set *kernels, const access_job *a, span s, char *weights,
                         compact_block *state, size_t length) {
    const access_request *r = a->request;
    state_layout layout = layout_of(a->tensor);
    if (weights && r->part == OSP_WEIGHTS) {
        weights_replace((uint16_t *)weights + s.skip, compact_remainder(state) + s.skip, 1,
                        s.values, s.count);
        return;
    }
    float wide[BLOCK_ELEMENTS], exp_avg[BLOCK_ELEMENTS], exp_avg_sq[BLOCK_ELEMENTS];
    float *master = weights ? wide : NULL;
    float *wanted = weights ? wide : r->part == OSP_EXP_AVG ? exp_avg : exp_avg_sq;
    kernels->grain_export(layout, weights, state, length, master, exp_avg, exp_avg_sq);
    exchange(r->write, wanted + s.skip, s.values, s.count * sizeof(float));
    if (r->write)
        kernels->grain_import(layout, weights, state, length, master, exp_avg, exp_avg_sq);
}

static void access_compact(const lane *self, const access_job *a, uint64_t grain, char *weights,
                           char *state) {
    const tensor *t = a->tensor;
    uint64_t start = grain * GRAIN_ELEMENTS;
    for (size_t first = 0; first < GRAIN_ELEMENTS; first += BLOCK_ELEMENTS) {
        span s = span_over(a, start + first, BLOCK_ELEMENTS);
        if (s.count > 0)
            access_block(
                self->all->kernels, a, s, weights ? weights + first * dtype_bytes(t->dtype) : NULL,
                compact_block_at(state, t->dtype, first), block_length(t->elements, start + first));
    }
}

static void access_gradient(const lane *self, const access_job *a, uint64_t grain, char *gradient) {
    const tensor *t = a->tensor;
    span s = span_over(a, grain * GRAIN_ELEMENTS, GRAIN_ELEMENTS);
    char *first = gradient + s.skip * dtype_bytes(t->gradient_dtype);
    float scale = (float)a->request->loss_scale;
    if (!a->request->write) {
        values_to_fp32(t->gradient_dtype, first, 1 / scale, (float *)s.values, s.count);
        return;
    }
    size_t length = grain_length(t->elements, grain);
    if (!t->has_gradient)
        memset(gradient, 0, length * dtype_bytes(t->gradient_dtype));
    values_from_fp32(t->gradient_dtype, first, scale, (float *)s.values, s.count);
    self->all->kernels->accumulate(&(accumulate_task){
        .source_dtype = t->gradient_dtype,
        .source = gradient,
        .squares = &a->squares[grain],
        .elements = length,
    });
}

/* `primary` is the grain's weights or gradient. Either array is NULL if the request needs none. */
static void access_grain(const lane *self, const access_job *a, uint64_t grain, char *primary,
                         char *state) {
    const tensor *t = a->tensor;
    if (state && t->format == STATE_INT8) {
        access_compact(self, a, grain, primary, state);
        return;
    }
    osp_part part = a->request->part;
    span s = span_over(a, grain * GRAIN_ELEMENTS, GRAIN_ELEMENTS);
    grain_state arrays = {0};
    if (state)
        arrays = state_of_grain(state, t->dtype, grain_length(t->elements, grain), 0);
    if (primary && part == OSP_GRADIENT)
        access_gradient(self, a, grain, primary);
    else if (primary)
        access_weights(a, s, primary, arrays.remainder);
    else if (state)
        exchange(a->request->write,
                 (part == OSP_EXP_AVG ? arrays.exp_avg : arrays.exp_avg_sq) + s.skip, s.values,
                 s.count * sizeof(float));
}

static osp_status access_task(lane *self, void *context, uint64_t index) {
    const access_job *a = context;
    const tensor *t = a->tensor;
    const access_request *r = a->request;
    chunk part = chunk_at(self->all, t->elements, index);
    uint64_t end_grain = size_min(part.first_grain + part.grains, a->end_grain);
    part.first_grain = size_max(part.first_grain, a->first_grain);
    part.grains = end_grain - part.first_grain;

    operand runs[2] = {0};
    if (a->uses_weights || r->part == OSP_GRADIENT)
        runs[0] = operand_of(self, a->uses_weights ? &t->weights : &t->gradient, part.first_grain,
                             part.grains, NULL);
    if (a->uses_state)
        runs[1] = state_operand(self, t, part);
    bool overwrites = r->write && !a->uses_state && r->first <= part.first_grain * GRAIN_ELEMENTS &&
                      r->first + r->count >= size_min(end_grain * GRAIN_ELEMENTS, t->elements);
    size_t first_run = runs[0].plane ? 0 : 1, end_run = runs[1].plane ? 2 : 1;

    for (size_t i = first_run; i < end_run && !overwrites; i++)
        operand_fetch(self, &runs[i]);
    TRY(lane_finish_transfers(self));
    lane_claim_core(self);
    for (uint64_t grain = 0; grain < part.grains; grain++) {
        char *arrays[2] = {NULL, NULL};
        for (size_t i = first_run; i < end_run; i++) {
            if (!overwrites)
                TRY(operand_verify(self, &runs[i], grain));
            arrays[i] = operand_grain(&runs[i], grain);
        }
        access_grain(self, a, part.first_grain + grain, arrays[0], arrays[1]);
        for (size_t i = first_run; i < end_run && r->write; i++)
            operand_seal(self, &runs[i], grain);
    }
    for (size_t i = first_run; i < end_run && r->write; i++)
        operand_flush(self, &runs[i]);
    return lane_finish_transfers(self);
}

static bool holds_only_zeros(const tensor *t, osp_part part) {
    if (part == OSP_GRADIENT)
        return !t->has_gradient;
    return part == OSP_WEIGHTS || part == OSP_MASTER ? !t->weights.exists : !t->state.exists;
}

osp_status pager_access(pager *self, tensor *t, const access_request *r) {
    if (r->count == 0)
        return OSP_OK;
    if (!r->write && holds_only_zeros(t, r->part)) {
        memset(r->values, 0, r->count * value_bytes(t, r->part));
        return OSP_OK;
    }
    TRY(provide_weights(self, t));
    if (r->write && r->part != OSP_WEIGHTS)
        TRY(provide_training(self, t));
    TRY(pager_settle(self, t));

    bool weights = r->part == OSP_WEIGHTS || r->part == OSP_MASTER;
    bool writes_gradient = r->write && r->part == OSP_GRADIENT;
    if (r->write && r->part == OSP_MASTER)
        t->has_remainder = remainder_bytes(t->dtype) > 0;
    if (r->write && weights)
        window_evict(&self->window, t);
    access_job a = {
        .tensor = t,
        .request = r,
        /* An edit of a gradient takes all its sums of squares anew, on the host. */
        .first_grain = writes_gradient ? 0 : r->first / GRAIN_ELEMENTS,
        .end_grain = grain_count(writes_gradient ? t->elements : r->first + r->count),
        .uses_weights = weights,
        .uses_state = weights ? t->has_remainder && (r->write || r->part == OSP_MASTER)
                              : r->part != OSP_GRADIENT,
        .squares = writes_gradient ? self->squares + t->first_square : NULL,
    };
    uint64_t chunk_grains = self->lanes.shape.chunk_grains;
    TRY(lanes_run(&self->lanes, access_task, &a, a.first_grain / chunk_grains,
                  divide_up(a.end_grain, chunk_grains)));
    if (writes_gradient) {
        t->has_gradient = true;
        t->squares_on_device = false;
    }
    return OSP_OK;
}
