/* The formulas in loops. Built once per instruction set, with KERNEL_SET as its name. */
#include "kernels/compact.h"
#include "kernels/kernels.h"

/* Inlined, xxHash uses this build's instruction set too. */
#define XXH_INLINE_ALL
#include <xxhash.h>

FORMULA void replay_element(osp_dtype dtype, adam_factors factors, const void *gradient,
                            exact_moments moments, size_t i) {
    float m = moments.exp_avg[i], v = moments.exp_avg_sq[i];
    moments_formula(factors, load_value(dtype, gradient, i) * factors.gradient_scale, &m, &v);
    moments.exp_avg[i] = canonical(m);
    moments.exp_avg_sq[i] = canonical(v);
}

FORMULA void replay_typed(osp_dtype dtype, adam_factors factors, const void *gradient,
                          exact_moments moments, size_t elements) {
#pragma omp simd
    for (size_t i = 0; i < elements; i++)
        replay_element(dtype, factors, gradient, moments, i);
}

static void moments_replay(osp_dtype dtype, const adam_factors *factors, const void *gradient,
                           void *moments, size_t elements) {
    WITH_DTYPE(dtype, replay_typed, *factors, gradient, moments_of_grain(moments, elements, 0),
               elements);
}

/* A block's moments, between unpacking and packing. */
typedef struct {
    _Alignas(64) float exp_avg[BLOCK_ELEMENTS];
    float exp_avg_sq[BLOCK_ELEMENTS];
} wide_moments;

static __attribute__((noinline)) void unpack(const compact_block *restrict block,
                                             wide_moments *restrict wide) {
#pragma omp simd
    for (size_t column = 0; column < COMPACT_COLUMNS; column++)
        column_unpack(block, column, wide->exp_avg + column, wide->exp_avg_sq + column,
                      COMPACT_COLUMNS);
}

FORMULA void pack(compact_block *block, bool at_random, uint32_t seed, const wide_moments *wide) {
#pragma omp simd
    for (size_t column = 0; column < COMPACT_COLUMNS; column++)
        column_pack(block, column, at_random, seed, wide->exp_avg + column,
                    wide->exp_avg_sq + column, COMPACT_COLUMNS);
}

static __attribute__((noinline)) void pack_at_random(compact_block *restrict block, uint32_t seed,
                                                     const wide_moments *restrict wide) {
    pack(block, true, seed, wide);
}

FORMULA void export_masters(osp_dtype dtype, state_format format, const void *weights,
                            const void *remainder, size_t count, float *master) {
    if (format == STATE_INT8) { /* NOLINT(bugprone-branch-clone): it cannot see past a pragma */
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            master[i] = load_short_master(dtype, weights, remainder, i);
    } else {
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            master[i] = load_master(dtype, weights, remainder, i);
    }
}

FORMULA void adam_in_fp32(state_format format, adam_factors factors, adam_arrays at,
                          exact_moments moments, size_t length) {
    if (format == STATE_INT8) { /* NOLINT(bugprone-branch-clone) */
#pragma omp simd
        for (size_t i = 0; i < length; i++)
            compact_adam_element(OSP_FP32, OSP_FP32, factors, at, i, &moments.exp_avg[i],
                                 &moments.exp_avg_sq[i]);
    } else {
#pragma omp simd
        for (size_t i = 0; i < length; i++)
            adam_element(OSP_FP32, OSP_FP32, factors, at, moments, i);
    }
}

/* It counts in int, so that the dither's vector of indices has 32-bit lanes. */
FORMULA void store_updated_masters(state_layout layout, uint32_t seed, adam_arrays at, int length,
                                   const float *masters) {
    if (layout.format == STATE_INT8) { /* NOLINT(bugprone-branch-clone) */
#pragma omp simd
        for (int i = 0; i < length; i++)
            store_updated_master(layout.dtype, seed, at, i, masters[i]);
    } else {
#pragma omp simd
        for (int i = 0; i < length; i++)
            store_master(layout.dtype, at.weights, at.remainder, i, masters[i]);
    }
}

/* Widens, updates and narrows in three loops. As one, they run out of AVX2's registers. */
FORMULA void adam_block(state_layout layout, osp_dtype gradient_dtype, adam_factors factors,
                        adam_arrays at, exact_moments moments, size_t length) {
    if (layout.dtype == OSP_FP32) {
        adam_in_fp32(layout.format, factors, at, moments, length);
        return;
    }
    _Alignas(64) float masters[BLOCK_ELEMENTS], gradient[BLOCK_ELEMENTS];
    export_masters(layout.dtype, layout.format, at.weights, at.remainder, length, masters);
#pragma omp simd
    for (size_t i = 0; i < length; i++)
        gradient[i] = load_value(gradient_dtype, at.gradient, i);
    adam_in_fp32(layout.format, factors, (adam_arrays){masters, NULL, gradient}, moments, length);
    store_updated_masters(layout, factors.seed, at, (int)length, masters);
}

FORMULA void adam_exact(osp_dtype dtype, osp_dtype gradient_dtype, const adam_task *task) {
    const adam_factors factors = task->factors;
    const state_layout layout = {STATE_EXACT, dtype};
    for (uint64_t first = 0; first < task->elements; first += BLOCK_ELEMENTS) {
        exact_moments grain =
            moments_of_grain(task->moments, task->elements, first / GRAIN_ELEMENTS);
        size_t within = first % GRAIN_ELEMENTS;
        adam_block(layout, gradient_dtype, factors,
                   arrays_from(layout, gradient_dtype, task, first),
                   (exact_moments){grain.exp_avg + within, grain.exp_avg_sq + within},
                   block_length(task->elements, first));
    }
}

FORMULA void adam_compact(osp_dtype dtype, osp_dtype gradient_dtype, const adam_task *task) {
    const adam_factors factors = task->factors;
    const state_layout layout = {STATE_INT8, dtype};
    for (uint64_t first = 0; first < task->elements; first += BLOCK_ELEMENTS) {
        compact_block *block = compact_block_at(task->moments, first);
        wide_moments wide;
        unpack(block, &wide);
        adam_block(
            layout, gradient_dtype, factors, arrays_from(layout, gradient_dtype, task, first),
            (exact_moments){wide.exp_avg, wide.exp_avg_sq}, block_length(task->elements, first));
        pack_at_random(block, factors.seed, &wide);
    }
}

static void adam(const adam_task *task) {
    if (task->format == STATE_INT8)
        WITH_ADAM_DTYPES(adam_compact, task);
    else
        WITH_ADAM_DTYPES(adam_exact, task);
}

FORMULA void import_masters(osp_dtype dtype, state_format format, void *weights, void *remainder,
                            size_t count, const float *master) {
    if (format == STATE_INT8) { /* NOLINT(bugprone-branch-clone) */
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            import_short_master(dtype, weights, remainder, i, master[i]);
    } else {
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            store_master(dtype, weights, remainder, i, master[i]);
    }
}

static void master_join(state_layout layout, const void *weights, const void *remainder,
                        float *master, size_t count) {
    WITH_DTYPE(layout.dtype, export_masters, layout.format, weights, remainder, count, master);
}

static void master_split(state_layout layout, void *weights, void *remainder, const float *master,
                         size_t count) {
    WITH_DTYPE(layout.dtype, import_masters, layout.format, weights, remainder, count, master);
}

static void moments_export(state_format format, const void *moments, size_t elements,
                           float *exp_avg, float *exp_avg_sq) {
    if (format == STATE_EXACT) {
        exact_moments arrays = moments_of_grain(moments, elements, 0);
        memcpy(exp_avg, arrays.exp_avg, elements * sizeof(float));
        memcpy(exp_avg_sq, arrays.exp_avg_sq, elements * sizeof(float));
        return;
    }
    for (size_t first = 0; first < elements; first += BLOCK_ELEMENTS) {
        size_t bytes = block_length(elements, first) * sizeof(float);
        wide_moments wide;
        unpack(compact_block_at(moments, first), &wide);
        memcpy(exp_avg + first, wide.exp_avg, bytes);
        memcpy(exp_avg_sq + first, wide.exp_avg_sq, bytes);
    }
}

/* Copies `count` values, and zeroes the rest of their last block. */
static void fill_padded(float *to, const float *from, size_t count) {
    memcpy(to, from, count * sizeof(float));
    memset(to + count, 0, (whole_blocks(count) - count) * sizeof(float));
}

static void moments_import(state_format format, void *moments, size_t elements,
                           const float *exp_avg, const float *exp_avg_sq) {
    if (format == STATE_EXACT) {
        exact_moments arrays = moments_of_grain(moments, elements, 0);
        fill_padded(arrays.exp_avg, exp_avg, elements);
        fill_padded(arrays.exp_avg_sq, exp_avg_sq, elements);
        return;
    }
    for (size_t first = 0; first < elements; first += BLOCK_ELEMENTS) {
        size_t length = block_length(elements, first);
        wide_moments wide;
        fill_padded(wide.exp_avg, exp_avg + first, length);
        fill_padded(wide.exp_avg_sq, exp_avg_sq + first, length);
        pack(compact_block_at(moments, first), false, 0, &wide);
    }
}

FORMULA void adam_apart_element(osp_dtype dtype, adam_factors factors, void *weights,
                                const void *gradient, float *exp_avg, float *exp_avg_sq, size_t i) {
    adam_result next = adam_formula(factors, load_value(dtype, weights, i),
                                    load_value(dtype, gradient, i), exp_avg[i], exp_avg_sq[i]);
    exp_avg[i] = canonical(next.exp_avg);
    exp_avg_sq[i] = canonical(next.exp_avg_sq);
    store_value(dtype, weights, i, canonical(next.master));
}

FORMULA void adam_apart_typed(osp_dtype dtype, const adam_apart_task *task) {
    const adam_apart_task t = *task;
#pragma omp simd
    for (size_t i = 0; i < t.elements; i++)
        adam_apart_element(dtype, t.factors, t.weights, t.gradient, t.exp_avg, t.exp_avg_sq, i);
}

static void adam_apart(const adam_apart_task *task) {
    WITH_DTYPE(task->dtype, adam_apart_typed, task);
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
        size_t length = block_length(task->valid_elements, first);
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

const kernel_set KERNEL_SYMBOL = {
    .name = KERNEL_SET,
    .adam = adam,
    .adam_apart = adam_apart,
    .moments_replay = moments_replay,
    .accumulate = accumulate,
    .combine = combine,
    .checksum = checksum,
    .master_join = master_join,
    .master_split = master_split,
    .moments_export = moments_export,
    .moments_import = moments_import,
};
