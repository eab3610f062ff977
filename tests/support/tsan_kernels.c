/* Checking each element's accesses took most of ThreadSanitizer's time. Here the hottest kernels
 * declare their arrays whole, and run unchecked. */
#include "kernels/formulas.h"
#include "kernels/kernels.h"

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void __tsan_read_range(const void *memory, size_t bytes);
void __tsan_write_range(void *memory, size_t bytes);
const kernel_set *__real_kernels_find(const char *name);
const kernel_set *__wrap_kernels_find(const char *name);
/* NOLINTEND(bugprone-reserved-identifier) */

extern const kernel_set kernels_unchecked;

static void adam(const adam_task *task) {
    size_t rest_bytes = remainder_bytes((state_layout){task->format, task->dtype});
    __tsan_read_range(task->gradient, task->elements * dtype_bytes(task->gradient_dtype));
    __tsan_write_range(task->weights, task->elements * dtype_bytes(task->dtype));
    __tsan_write_range(task->remainder, task->elements * rest_bytes);
    __tsan_write_range(task->moments, moments_bytes(task->format, task->elements));
    kernels_unchecked.adam(task);
}

static void accumulate(const accumulate_task *task) {
    __tsan_read_range(task->source, task->elements * dtype_bytes(task->source_dtype));
    __tsan_write_range(task->sum, task->sum ? task->elements * dtype_bytes(task->sum_dtype) : 0);
    __tsan_write_range(task->squares, grain_count(task->elements) * sizeof *task->squares);
    kernels_unchecked.accumulate(task);
}

static void combine(const combine_task *task) {
    for (uint32_t part = 0; part < task->parts; part++)
        __tsan_read_range(block_of_part(task, part, 0),
                          wire_bytes(task->in_format, task->valid_elements));
    __tsan_write_range(task->out, wire_bytes(task->out_format, task->elements));
    kernels_unchecked.combine(task);
}

static kernel_set fastest;

__attribute__((constructor)) static void replace_hottest(void) {
    fastest = *__real_kernels_find(NULL);
    fastest.adam = adam;
    fastest.accumulate = accumulate;
    fastest.combine = combine;
}

const kernel_set *__wrap_kernels_find(const char *name) {
    return name ? __real_kernels_find(name) : &fastest;
}
