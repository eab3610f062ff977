/* The formulas in loops. Built once per instruction set, with KERNEL_SET as its name. */
#include "kernels/formulas.h"
#include "kernels/kernels.h"

/* Inlined, xxHash uses this build's instruction set too. */
#define XXH_INLINE_ALL
#include <xxhash.h>

FORMULA void adam_grains(osp_dtype dtype, osp_dtype gradient_dtype, const adam_task *task) {
    const adam_factors factors = task->factors;
    for (uint64_t grain = 0; grain < grain_count(task->elements); grain++) {
        uint64_t first = grain * GRAIN_ELEMENTS;
        void *weights = (char *)task->weights + first * dtype_bytes(dtype);
        const void *gradient = (const char *)task->gradient + first * dtype_bytes(gradient_dtype);
        grain_state state = state_of_grain(task->state, dtype, task->elements, grain);
        size_t length = grain_length(task->elements, grain);
#pragma omp simd
        for (size_t i = 0; i < length; i++)
            adam_element(dtype, gradient_dtype, factors, weights, gradient, state, i);
    }
}

FORMULA void adam_typed(osp_dtype dtype, const adam_task *task) {
    if (task->gradient_dtype == OSP_FP32)
        adam_grains(dtype, OSP_FP32, task);
    else
        adam_grains(dtype, dtype, task);
}

static void adam(const adam_task *task) {
    WITH_DTYPE(task->dtype, adam_typed, task);
}

FORMULA void accumulate_grains(osp_dtype dtype, sum_mode mode, const accumulate_task *task) {
    const void *source = task->source;
    void *sum = task->sum;
    for (uint64_t grain = 0; grain < grain_count(task->elements); grain++) {
        _Alignas(64) double squares[BLOCK_ELEMENTS] = {0};
        size_t first = grain * GRAIN_ELEMENTS;
        size_t end = first + grain_length(task->elements, grain);
        for (; first < end; first += BLOCK_ELEMENTS) {
            size_t length = end - first < BLOCK_ELEMENTS ? end - first : BLOCK_ELEMENTS;
#pragma omp simd
            for (size_t i = 0; i < length; i++)
                squares[i] += accumulate_element(dtype, mode, source, sum, first + i);
        }
        for (size_t half = BLOCK_ELEMENTS / 2; half > 0; half /= 2)
            for (size_t i = 0; i < half; i++)
                squares[i] += squares[i + half];
        task->squares[grain] = squares[0];
    }
}

FORMULA void accumulate_typed(osp_dtype dtype, const accumulate_task *task) {
    switch (sum_mode_of(task)) {
    case SUM_NONE:
        accumulate_grains(dtype, SUM_NONE, task);
        break;
    case SUM_COPY:
        accumulate_grains(dtype, SUM_COPY, task);
        break;
    case SUM_WIDEN:
        accumulate_grains(dtype, SUM_WIDEN, task);
        break;
    case SUM_ADD:
        accumulate_grains(dtype, SUM_ADD, task);
        break;
    }
}

static void accumulate(const accumulate_task *task) {
    WITH_DTYPE(task->source_dtype, accumulate_typed, task);
}

FORMULA void add_block(wire_format format, const void *block, size_t length, float *sums) {
#pragma omp simd
    for (size_t i = 0; i < length; i++)
        sums[i] += wire_load(format, block, i);
}

FORMULA void store_block(wire_format format, void *block, const float *values) {
    if (format < WIRE_INT8) {
#pragma omp simd
        for (size_t i = 0; i < BLOCK_ELEMENTS; i++)
            wire_store((osp_dtype)format, block, i, values[i]);
        return;
    }
    uint32_t largest = 0;
    for (size_t i = 0; i < BLOCK_ELEMENTS; i++)
        largest = magnitude_bits(values[i]) > largest ? magnitude_bits(values[i]) : largest;
    float scale = *(float *)block = block_scale(format, largest);
#pragma omp simd
    for (size_t i = 0; i < BLOCK_ELEMENTS / 2; i++)
        quantize_pair(format, block, i, values, scale);
}

#define WITH_FORMAT(format, function, ...)                                                         \
    ((format) == WIRE_INT8   ? function(WIRE_INT8, __VA_ARGS__)                                    \
     : (format) == WIRE_INT4 ? function(WIRE_INT4, __VA_ARGS__)                                    \
     : (format) == WIRE_BF16 ? function(WIRE_BF16, __VA_ARGS__)                                    \
     : (format) == WIRE_FP16 ? function(WIRE_FP16, __VA_ARGS__)                                    \
                             : function(WIRE_FP32, __VA_ARGS__))

static void combine(const combine_task *task) {
    for (uint64_t first = 0; first < task->elements; first += BLOCK_ELEMENTS) {
        _Alignas(64) float sums[BLOCK_ELEMENTS] = {0};
        size_t length = valid_in_block(task, first);
        for (uint32_t part = 0; part < task->parts && length > 0; part++)
            WITH_FORMAT(task->in_format, add_block, block_of_part(task, part, first), length, sums);
        for (size_t i = 0; i < BLOCK_ELEMENTS; i++)
            sums[i] *= task->scale;
        WITH_FORMAT(task->out_format, store_block,
                    (char *)task->out + wire_bytes(task->out_format, first), sums);
    }
}

static uint64_t checksum(const void *bytes, size_t size) {
    return XXH3_64bits(bytes, size);
}

const kernel_set KERNEL_SYMBOL = {KERNEL_SET, adam, accumulate, combine, checksum};
