/* Reads and edits of any part of a tensor, from the caller's host memory. */
#include "swap/lagging.h"
#include "swap/section.h"

#include <string.h>

typedef struct {
    const tensor *tensor;
    const access_request *request;
    uint64_t first_grain, end_grain;
    plane_set planes;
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

static void access_weights(const kernel_set *kernels, const access_job *a, span s, char *weights,
                           char *remainder) {
    state_layout layout = layout_of(a->tensor);
    bool write = a->request->write, master = a->request->part == OSP_MASTER;
    float *wide = (float *)s.values;
    weights += s.skip * dtype_bytes(layout.dtype);
    if (remainder)
        remainder += s.skip * remainder_bytes(layout);
    if (master && remainder && write)
        kernels->master_split(layout, weights, remainder, wide, s.count);
    else if (master && remainder)
        kernels->master_join(layout, weights, remainder, wide, s.count);
    else if (master && layout.dtype != OSP_FP32)
        values_to_fp32(layout.dtype, weights, 1, wide, s.count);
    else if (remainder)
        weights_replace(weights, remainder, remainder_bytes(layout), s.values, s.count);
    else
        exchange(write, weights, s.values, s.count * dtype_bytes(layout.dtype));
}

static void exchange_moment(const access_job *a, span s, exact_moments stored) {
    float *wanted = a->request->part == OSP_EXP_AVG ? stored.exp_avg : stored.exp_avg_sq;
    exchange(a->request->write, wanted + s.skip, s.values, s.count * sizeof(float));
}

/* A block of compact moments shares its scales, so it is edited whole, as fp32 values. */
static void access_compact(const kernel_set *kernels, const access_job *a, uint64_t start,
                           char *moments) {
    for (size_t first = 0; first < GRAIN_ELEMENTS; first += BLOCK_ELEMENTS) {
        span s = span_over(a, start + first, BLOCK_ELEMENTS);
        if (s.count == 0)
            continue;
        compact_block *stored = compact_block_at(moments, first);
        size_t length = block_length(a->tensor->elements, start + first);
        float exp_avg[BLOCK_ELEMENTS], exp_avg_sq[BLOCK_ELEMENTS];
        kernels->moments_export(STATE_INT8, stored, length, exp_avg, exp_avg_sq);
        exchange_moment(a, s, (exact_moments){exp_avg, exp_avg_sq});
        if (a->request->write)
            kernels->moments_import(STATE_INT8, stored, length, exp_avg, exp_avg_sq);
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

static void access_grain(const section *run, const access_job *a, uint64_t grain) {
    const kernel_set *kernels = run->worker->all->kernels;
    uint64_t index = run->part.first_grain + grain;
    span s = span_over(a, index * GRAIN_ELEMENTS, GRAIN_ELEMENTS);
    char *weights = section_grain(run, PLANE_WEIGHTS, grain);
    char *gradient = section_grain(run, PLANE_GRADIENT, grain);
    char *moments = section_grain(run, PLANE_MOMENTS, grain);
    if (weights)
        access_weights(kernels, a, s, weights, section_grain(run, PLANE_REMAINDER, grain));
    else if (gradient)
        access_gradient(run->worker, a, index, gradient);
    else if (a->tensor->format == STATE_INT8)
        access_compact(kernels, a, index * GRAIN_ELEMENTS, moments);
    else
        exchange_moment(a, s, moments_of_grain(moments, section_grain_length(run, grain), 0));
}

static osp_status access_task(lane *self, void *context, uint64_t index) {
    const access_job *a = context;
    const tensor *t = a->tensor;
    const access_request *r = a->request;
    chunk part = chunk_at(self->all, t->elements, index);
    uint64_t end_grain = size_min(part.first_grain + part.grains, a->end_grain);
    part.first_grain = size_max(part.first_grain, a->first_grain);
    part.grains = end_grain - part.first_grain;

    /* Each moment shares its plane with the other, and unchanged weights keep their remainders. */
    bool overwrites = r->write &&
                      (r->part == OSP_MASTER || !(a->planes & (THE_REMAINDER | THE_MOMENTS))) &&
                      r->first <= part.first_grain * GRAIN_ELEMENTS &&
                      r->first + r->count >= size_min(end_grain * GRAIN_ELEMENTS, t->elements);
    plane_set read = overwrites ? 0 : a->planes, written = r->write ? a->planes : 0;
    section run = section_of(self, t, part, a->planes, missing_update(t));
    TRY(section_fetch(&run, read));
    for (uint64_t grain = 0; grain < part.grains; grain++) {
        TRY(section_verify(&run, read, grain));
        access_grain(&run, a, grain);
        section_seal(&run, written, grain);
    }
    return section_flush(&run, written);
}

static plane_set planes_for(const tensor *t, const access_request *r) {
    if (r->part == OSP_GRADIENT)
        return THE_GRADIENT;
    if (r->part != OSP_WEIGHTS && r->part != OSP_MASTER)
        return THE_MOMENTS;
    return t->has_remainder && (r->write || r->part == OSP_MASTER) ? THE_MASTERS : THE_WEIGHTS;
}

static bool holds_only_zeros(const tensor *t, osp_part part) {
    if (part == OSP_GRADIENT)
        return !t->has_gradient;
    return part == OSP_WEIGHTS || part == OSP_MASTER ? !t->weights.exists : !has_state(t);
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
    if (writes_gradient)
        TRY(lagging_vacate(self, t));
    else if (r->write && !weights)
        TRY(lagging_end(self, t));
    if (r->write && r->part == OSP_MASTER)
        t->has_remainder = t->remainder.exists;
    if (r->write && weights)
        window_evict(&self->window, t);
    access_job a = {
        .tensor = t,
        .request = r,
        /* An edit of a gradient takes all its sums of squares anew, on the host. */
        .first_grain = writes_gradient ? 0 : r->first / GRAIN_ELEMENTS,
        .end_grain = grain_count(writes_gradient ? t->elements : r->first + r->count),
        .planes = planes_for(t, r),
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
