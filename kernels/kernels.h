/* Arithmetic on host arrays. It expects the default floating-point environment. */
#pragma once

#include "kernels/layout.h"

/* The hot loops, built once per instruction set. All sets give the same bits. */
typedef struct {
    const char *name;
    void (*adam)(const adam_task *task);
    void (*adam_apart)(const adam_apart_task *task);
    /* Does to one grain's exact moments what `adam` would. The factors must have no L2 decay. */
    void (*moments_replay)(osp_dtype gradient_dtype, const adam_factors *factors,
                           const void *gradient, void *moments, size_t elements);
    void (*accumulate)(const accumulate_task *task);
    void (*combine)(const combine_task *task);
    uint64_t (*checksum)(const void *bytes, size_t size);

    /* State as fp32 values, and back. Storing what was taken out changes no value. Masters may
     * start at any element. Moments are one grain's, or if compact may start at any block. */
    void (*master_join)(state_layout layout, const void *weights, const void *remainder,
                        float *master, size_t count);
    void (*master_split)(state_layout layout, void *weights, void *remainder, const float *master,
                         size_t count);
    void (*moments_export)(state_format format, const void *moments, size_t elements,
                           float *exp_avg, float *exp_avg_sq);
    void (*moments_import)(state_format format, void *moments, size_t elements,
                           const float *exp_avg, const float *exp_avg_sq);
} kernel_set;

/* The sets that this processor runs, fastest first; NULL past the last. */
const kernel_set *kernels_available(size_t index);

/* The set called `name`, or the fastest for NULL; NULL if this processor has no such set. */
const kernel_set *kernels_find(const char *name);

/* `update` counts from 1. */
adam_factors adam_factors_for(const osp_adam *adam, uint64_t update, double gradient_scale);

/* Conversions for reading and editing. The pointers name the first element to convert. */
void values_to_fp32(osp_dtype dtype, const void *values, float scale, float *wide, size_t count);
void values_from_fp32(osp_dtype dtype, void *values, float scale, const float *wide, size_t count);

/* Copies 16-bit weights in, and zeroes the remainder of each one that changes. */
void weights_replace(void *weights, void *remainder, size_t rest_bytes, const void *replacement,
                     size_t count);
