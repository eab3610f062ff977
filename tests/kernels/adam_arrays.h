/* An update's arrays, each between guard bytes. */
#pragma once

#include "tests/kernels/harness.h"

static inline state_layout layout_in(const adam_task *task) {
    return (state_layout){task->format, task->dtype};
}

static inline size_t remainder_size(const adam_task *task) {
    return task->elements * remainder_bytes(layout_in(task));
}

static inline size_t moments_size(const adam_task *task) {
    return moments_bytes(task->format, task->elements);
}

static inline adam_task task_new(state_format format, osp_dtype dtype, osp_dtype gradient,
                                 size_t count) {
    adam_task task = {dtype, gradient, .elements = count, .format = format};
    task.weights = guarded_new(count * dtype_bytes(dtype));
    task.gradient = guarded_new(count * dtype_bytes(gradient));
    task.remainder = guarded_new(remainder_size(&task));
    task.moments = guarded_new(moments_size(&task));
    return task;
}

static inline void task_free(adam_task *task) {
    guarded_free(task->weights, task->elements * dtype_bytes(task->dtype));
    guarded_free((void *)task->gradient, task->elements * dtype_bytes(task->gradient_dtype));
    guarded_free(task->remainder, remainder_size(task));
    guarded_free(task->moments, moments_size(task));
}

/* Frees both. */
static inline void expect_same_bytes(adam_task *got, adam_task *wanted) {
    cr_assert_arr_eq(got->weights, wanted->weights, got->elements * dtype_bytes(got->dtype));
    cr_assert_arr_eq(got->remainder, wanted->remainder, remainder_size(got));
    cr_assert_arr_eq(got->moments, wanted->moments, moments_size(got));
    task_free(got);
    task_free(wanted);
}
