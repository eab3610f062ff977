/* The arithmetic, one element at a time, for every instruction set and for CUDA.
 *
 * Equal bits everywhere need correctly rounded operations only, no contraction into fused
 * multiply-adds, denormals left on, and conversions that do not depend on the hardware's. Callers
 * pass constant dtypes, so that the tests on them fold away and the loops vectorise. */
#pragma once

#include "kernels/layout.h"

#include <float.h>
#include <math.h>
#include <string.h>

FORMULA uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

FORMULA float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A choice by masks. After a conditional the compiler may copy what follows into both arms, and a
 * vector loop then runs both: two divisions in place of one. */
FORMULA uint32_t either(bool condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = -(uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

FORMULA float from_fp16(uint32_t half) {
    int32_t magnitude = (int32_t)(half << 17 >> 4);
    uint32_t rebiased =
        (uint32_t)magnitude + (112U << 23) + either(magnitude >= 31 << 23, 112U << 23, 0);
    uint32_t subnormal = bits_of((float)magnitude * 0x1p-37F);
    return float_of(half >> 15 << 31 | either(magnitude < 1 << 23, subnormal, rebiased));
}

/* Rounds to nearest, ties to even. */
FORMULA uint32_t to_fp16(float value) {
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the addition rounds. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    uint32_t half =
        either((int32_t)magnitude < 113 << 23, subnormal, normal < 0x7c00 ? normal : 0x7c00);
    return either(isnan(value), 0x7e00, (bits_of(value) >> 16 & 0x8000) | half);
}

/* Hardware differs in the payload that it gives a NaN. */
FORMULA float canonical(float value) {
    return isnan(value) ? float_of(0x7fc00000) : value;
}

/* Rounds to nearest, ties away from zero, which keeps the remainder within 16 signed bits. */
FORMULA uint32_t to_bf16(float value) {
    return (bits_of(canonical(value)) + 0x8000) >> 16;
}

FORMULA float widen(osp_dtype dtype, uint32_t bits) {
    return dtype == OSP_FP16 ? from_fp16(bits) : float_of(dtype == OSP_BF16 ? bits << 16 : bits);
}

FORMULA float load_value(osp_dtype dtype, const void *array, size_t i) {
    return dtype == OSP_FP32 ? ((const float *)array)[i]
                             : widen(dtype, ((const uint16_t *)array)[i]);
}

/* Returns the value as it was stored. */
FORMULA float store_value(osp_dtype dtype, void *array, size_t i, float value) {
    if (dtype == OSP_FP32) {
        ((float *)array)[i] = value;
        return value;
    }
    uint32_t bits = dtype == OSP_BF16 ? to_bf16(value) : to_fp16(value);
    ((uint16_t *)array)[i] = (uint16_t)bits;
    return widen(dtype, bits);
}

FORMULA float load_master(osp_dtype dtype, const void *weights, const void *remainder, size_t i) {
    uint32_t rest = dtype == OSP_BF16   ? (uint32_t)((const int16_t *)remainder)[i]
                    : dtype == OSP_FP16 ? ((const uint32_t *)remainder)[i]
                                        : 0;
    return float_of(bits_of(load_value(dtype, weights, i)) + rest);
}

FORMULA void store_master(osp_dtype dtype, void *weights, void *remainder, size_t i, float master) {
    master = canonical(master);
    uint32_t rest = bits_of(master) - bits_of(store_value(dtype, weights, i, master));
    if (dtype == OSP_BF16)
        ((uint16_t *)remainder)[i] = (uint16_t)bits_of(master);
    if (dtype == OSP_FP16)
        ((uint32_t *)remainder)[i] = rest;
}

typedef struct {
    float master, exp_avg, exp_avg_sq;
    float deviation, direction; /* the corrected root of exp_avg_sq, and exp_avg over it */
} adam_result;

/* `g` has been scaled. */
FORMULA void moments_formula(adam_factors f, float g, float *m, float *v) {
    float mean = *m + (g - *m) * f.one_minus_beta1;
    /* Left to decay, it would stick at the least denormal, where some processors are very slow. */
    *m = float_of(either(fabsf(mean) < FLT_MIN, 0, bits_of(mean)));
    *v = *v * f.beta2 + f.one_minus_beta2 * g * g;
}

FORMULA adam_result adam_formula(adam_factors f, float w, float g, float m, float v) {
    g *= f.gradient_scale;
    /* Not 0 * w: an infinite weight, as masks have, would turn into NaN. */
    moments_formula(f, f.l2 != 0 ? g + f.l2 * w : g, &m, &v);
    float deviation = sqrtf(v) * f.root_correction, direction = m / (deviation + f.eps);
    adam_result next = {w * f.decay - f.step_size * direction, m, v, deviation, direction};
    return next;
}

/* A task's arrays from element `first` on. */
typedef struct {
    void *weights, *remainder;
    const void *gradient;
} adam_arrays;

FORMULA adam_arrays arrays_from(state_layout layout, osp_dtype gradient_dtype,
                                const adam_task *task, uint64_t first) {
    size_t rest_bytes = remainder_bytes(layout);
    adam_arrays arrays = {(char *)task->weights + first * dtype_bytes(layout.dtype),
                          rest_bytes ? (char *)task->remainder + first * rest_bytes : NULL,
                          (const char *)task->gradient + first * dtype_bytes(gradient_dtype)};
    return arrays;
}

/* `at` and `moments` are one grain's. */
FORMULA void adam_element(osp_dtype dtype, osp_dtype gradient_dtype, adam_factors f, adam_arrays at,
                          exact_moments moments, size_t i) {
    adam_result next = adam_formula(f, load_master(dtype, at.weights, at.remainder, i),
                                    load_value(gradient_dtype, at.gradient, i), moments.exp_avg[i],
                                    moments.exp_avg_sq[i]);
    moments.exp_avg[i] = canonical(next.exp_avg);
    moments.exp_avg_sq[i] = canonical(next.exp_avg_sq);
    store_master(dtype, at.weights, at.remainder, i, next.master);
}

typedef enum {
    SUM_NONE,  /* only look */
    SUM_COPY,  /* in the source's dtype */
    SUM_WIDEN, /* to fp32 */
    SUM_ADD,   /* in fp32 */
} sum_mode;

FORMULA sum_mode sum_mode_of(const accumulate_task *task) {
    return !task->sum                    ? SUM_NONE
           : task->add                   ? SUM_ADD
           : task->sum_dtype == OSP_FP32 ? SUM_WIDEN
                                         : SUM_COPY;
}

/* Returns the square of the new sum. In double it is exact, and finite if the sum is, so the total
 * doubles as the overflow check. */
FORMULA double accumulate_element(osp_dtype dtype, sum_mode mode, const void *source, void *sum,
                                  size_t i) {
    float value = load_value(dtype, source, i);
    if (mode == SUM_ADD)
        value += ((float *)sum)[i];
    if (mode == SUM_ADD || mode == SUM_WIDEN)
        ((float *)sum)[i] = value;
    if (mode == SUM_COPY)
        ((uint16_t *)sum)[i] = ((const uint16_t *)source)[i];
    return (double)value * (double)value;
}

/* `block` is the start of a block, and `i` counts within it. */
FORMULA float wire_load(wire_format format, const void *block, size_t i) {
    if (format < WIRE_INT8)
        return load_value((osp_dtype)format, block, i);
    const int8_t *codes = (const int8_t *)block + sizeof(float);
    const size_t half = BLOCK_ELEMENTS / 2;
    int code = format == WIRE_INT8 ? codes[i]
               : i < half          ? (int8_t)((uint8_t)codes[i] << 4) >> 4
                                   : codes[i - half] >> 4;
    return *(const float *)block * (float)code;
}

/* Rounds ties to even: sums of 16-bit values are often ties, and must not drift away from zero. */
FORMULA void wire_store(osp_dtype dtype, void *block, size_t i, float value) {
    value = canonical(value);
    uint32_t bits = bits_of(value);
    if (dtype == OSP_BF16)
        ((uint16_t *)block)[i] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    else
        store_value(dtype, block, i, value);
}

/* Compared as integers, so that a NaN wins, and reaches the overflow check through the scale. */
FORMULA uint32_t magnitude_bits(float value) {
    return bits_of(canonical(value)) & 0x7fffffff;
}

FORMULA float largest_code(wire_format format) {
    return format == WIRE_INT8 ? 127.0F : 7.0F;
}

FORMULA float block_scale(wire_format format, uint32_t largest_magnitude) {
    return canonical(float_of(largest_magnitude) / largest_code(format));
}

FORMULA int quantize(wire_format format, float value, float scale) {
    float code = value / scale;
    /* 0 / 0 and inf / inf give NaN, and a denormal scale is too coarse to keep codes in range. */
    code = isnan(code) ? 0.0F : code;
    code = fabsf(code) > largest_code(format) ? copysignf(largest_code(format), code) : code;
    return (int)(code + copysignf(0.5F, code));
}

/* Stores the codes of values[i] and values[i + BLOCK_ELEMENTS / 2]. */
FORMULA void quantize_pair(wire_format format, void *block, size_t i, const float *values,
                           float scale) {
    uint8_t *codes = (uint8_t *)block + sizeof(float);
    const size_t half = BLOCK_ELEMENTS / 2;
    unsigned low = (unsigned)quantize(format, values[i], scale);
    unsigned high = (unsigned)quantize(format, values[i + half], scale);
    codes[i] = (uint8_t)(format == WIRE_INT8 ? low : (low & 15) | high << 4);
    if (format == WIRE_INT8)
        codes[i + half] = (uint8_t)high;
}

FORMULA const void *block_of_part(const combine_task *task, uint32_t part, uint64_t first) {
    return (const char *)task->in + wire_bytes(task->in_format, part * task->elements + first);
}

/* Calls function(DTYPE, ...) with `dtype` as a constant. */
#define WITH_DTYPE(dtype, function, ...)                                                           \
    ((dtype) == OSP_BF16   ? function(OSP_BF16, __VA_ARGS__)                                       \
     : (dtype) == OSP_FP16 ? function(OSP_FP16, __VA_ARGS__)                                       \
                           : function(OSP_FP32, __VA_ARGS__))

/* Calls function(DTYPE, GRADIENT_DTYPE, task) with an adam_task's dtypes as constants. */
#define WITH_ADAM_DTYPES(function, task)                                                           \
    ((task)->gradient_dtype == OSP_FP32 ? WITH_DTYPE((task)->dtype, function, OSP_FP32, task)      \
     : (task)->dtype == OSP_BF16        ? function(OSP_BF16, OSP_BF16, task)                       \
                                        : function(OSP_FP16, OSP_FP16, task))
