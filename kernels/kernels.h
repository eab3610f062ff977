/* Arithmetic on host arrays. It expects the default floating-point environment. */
#pragma once

#include "kernels/layout.h"

/* The hot loops, built once per instruction set. All sets give the same bits. */
typedef struct {
    const char *name;
    void (*adam)(const adam_task *task);
    void (*adam_apart)(const adam_apart_task *task);
    void (*accumulate)(const accumulate_task *task);
    void (*combine)(const combine_task *task);
    uint64_t (*checksum)(const void *bytes, size_t size);

    /* One grain as fp32 values, and back. Importing what was exported changes no value. NULL arrays
     * are skipped, except that NULL moments are imported as zeros. `weights` is used only with
     * `master`. Compact state may also be converted from the start of any block. */
    void (*grain_export)(state_layout layout, const void *weights, const void *state,
                         size_t elements, float *master, float *exp_avg, float *exp_avg_sq);
    void (*grain_import)(state_layout layout, void *weights, void *state, size_t elements,
                         const float *master, const float *exp_avg, const float *exp_avg_sq);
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
void master_join(osp_dtype dtype, const void *weights, const void *remainder, float *master,
                 size_t count);
void master_split(osp_dtype dtype, void *weights, void *remainder, const float *master,
                  size_t count);

/* Copies 16-bit weights in, and zeroes the remainder of each one that changes. */
void weights_replace(void *weights, void *remainder, size_t rest_bytes, const void *replacement,
                     size_t count);
