/* The arithmetic of compact state. docs/compact-state.md describes the format.
 *
 * A moment's code counts steps along the bits of an fp32, which companding makes of any float. Each
 * column takes the finest steps that reach from its least value to its greatest, so none is
 * clamped. Every coarser grid is part of every finer one: a value that does not change keeps its
 * bits when its neighbours move, and unpacking then packing loses nothing.
 *
 * An update moves values by far less than a step, so it rounds at random, which has no bias. */
#pragma once

#include "kernels/formulas.h"

/* Unrolled, a column is straight-line code, so a loop over columns vectorises. */
#if defined(__CUDACC__) || defined(__clang__)
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#define INFINITY_BITS 0x7f800000U
#define SIGN_BIT 0x80000000U

FORMULA uint32_t lesser(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

FORMULA int32_t greater(int32_t a, int32_t b) {
    return a > b ? a : b;
}

/* Uniform over seeds, whatever the rest. `i` counts within a block, so shards make no difference;
 * the value's own bits keep blocks from rounding in unison. */
FORMULA uint32_t dither(uint32_t seed, uint32_t i, uint32_t bits) {
    return (bits ^ seed) * 0x85ebca6bU + i * 0x9e3779b1U;
}

/* ---- Moments. A signed one gives its top bit to the sign. Code 0 is zero. ---- */

/* Code 1 is 2^(octave - 127), and each further code adds 1 << shift to its bits. */
typedef struct {
    uint32_t octave, shift;
} moment_grid;

FORMULA uint32_t moment_magnitude(float value) {
    return lesser(bits_of(value) & ~SIGN_BIT, INFINITY_BITS);
}

FORMULA moment_grid grid_for(bool is_signed, const float *values, size_t stride) {
    uint32_t below_least = UINT32_MAX; /* zeros wrap around, and so are left out */
    int32_t greatest = 0;
    UNROLLED
    for (size_t row = 0; row < COMPACT_ROWS; row++) {
        uint32_t magnitude = moment_magnitude(values[row * stride]);
        below_least = lesser(below_least, magnitude - 1);
        greatest = greater(greatest, (int32_t)magnitude);
    }
    int32_t top = (greatest + 0x7fffff) >> 23;
    int32_t lowest = greater(top - (is_signed ? 126 : 254), 1);
    int32_t bottom = greater((int32_t)((below_least + 1) >> 23), lowest);
    uint32_t halvings = (bits_of((float)greater(top - bottom, 1)) >> 23) - 127;
    moment_grid grid = {(uint32_t)bottom, (is_signed ? 17 : 16) + halvings};
    return grid;
}

/* `fraction` of a step, in units of 2^-32, is added before rounding down. */
FORMULA uint32_t moment_code(bool is_signed, moment_grid grid, float value, uint32_t fraction) {
    int32_t above = (int32_t)(moment_magnitude(value) - (grid.octave << 23));
    uint32_t steps = ((uint32_t)above + (fraction >> (32 - grid.shift))) >> grid.shift;
    uint32_t code = above < 0 ? 0 : steps + 1;
    return is_signed && value < 0 ? code | 0x80 : code;
}

FORMULA float moment_value(bool is_signed, moment_grid grid, uint32_t code) {
    uint32_t steps = code & (is_signed ? 0x7f : 0xff);
    uint32_t magnitude = steps ? (grid.octave << 23) + ((steps - 1) << grid.shift) : 0;
    return float_of(is_signed ? magnitude | (code << 24 & SIGN_BIT) : magnitude);
}

/* `codes` is the column's first word. Returns its grid, in 16 bits. */
FORMULA uint32_t moment_pack(bool is_signed, bool at_random, uint32_t seed, uint32_t column,
                             const float *values, size_t stride, uint32_t *codes) {
    moment_grid grid = grid_for(is_signed, values, stride);
    uint32_t word = 0;
    UNROLLED
    for (uint32_t row = 0; row < COMPACT_ROWS; row++) {
        float value = values[row * stride];
        uint32_t fraction =
            at_random ? dither(seed, row * COMPACT_COLUMNS + column, moment_magnitude(value))
                      : 1U << 31;
        word |= moment_code(is_signed, grid, value, fraction) << row % 4 * 8;
        if (row % 4 == 3) {
            codes[row / 4 * COMPACT_COLUMNS] = word;
            word = 0;
        }
    }
    return grid.octave | grid.shift << 8;
}

FORMULA void moment_unpack(bool is_signed, uint32_t packed_grid, const uint32_t *codes,
                           float *values, size_t stride) {
    moment_grid grid = {packed_grid & 0xff, packed_grid >> 8 & 0xff};
    UNROLLED
    for (size_t row = 0; row < COMPACT_ROWS; row++)
        values[row * stride] =
            moment_value(is_signed, grid, codes[row / 4 * COMPACT_COLUMNS] >> row % 4 * 8);
}

/* The column's rows lie `stride` apart in `m` and `v`. Unless at random, it rounds to nearest. */
FORMULA void column_pack(compact_block *block, size_t column, bool at_random, uint32_t seed,
                         const float *m, const float *v, size_t stride) {
    block->grids[column] =
        moment_pack(true, at_random, seed, column, m, stride, block->exp_avg + column) |
        moment_pack(false, at_random, seed, column, v, stride, block->exp_avg_sq + column) << 16;
}

FORMULA void column_unpack(const compact_block *block, size_t column, float *m, float *v,
                           size_t stride) {
    uint32_t grids = block->grids[column];
    moment_unpack(true, grids, block->exp_avg + column, m, stride);
    moment_unpack(false, grids >> 16, block->exp_avg_sq + column, v, stride);
}

/* ---- Masters: a 16-bit weight with 8 more bits of mantissa, rounded with ties away ---- */

FORMULA float from_long_fp16(uint32_t half, int32_t rest) {
    int32_t steps = (int32_t)(half & 0x7fff) * 256 + rest;
    uint32_t normal = ((uint32_t)steps << 5) + (112U << 23);
    uint32_t magnitude = steps < 0x400 << 8 ? bits_of((float)steps * 0x1p-32F) : normal;
    /* Just past a tie, so that rounding the master to even gives this weight too. */
    magnitude |= rest == -128;
    return (half & 0x7fff) >= 0x7c00 ? from_fp16(half)
                                     : float_of((half & 0x8000) << 16 | magnitude);
}

FORMULA uint32_t to_long_fp16(float value, uint32_t fraction) {
    uint32_t magnitude = bits_of(value) & ~SIGN_BIT;
    uint32_t normal = (magnitude - (112U << 23) + (fraction >> 27)) >> 5;
    uint32_t tiny = (uint32_t)(int32_t)(float_of(lesser(magnitude, 113U << 23)) * 0x1p40F);
    uint32_t steps = magnitude < 113U << 23         ? (tiny + (fraction >> 24)) >> 8
                     : normal < (0x7c00 << 8) - 128 ? normal
                                                    : 0x7c00 << 8;
    return isnan(value) ? 0x7e00 << 8 : (bits_of(value) & SIGN_BIT) >> 8 | steps;
}

FORMULA float load_short_master(osp_dtype dtype, const void *weights, const int8_t *remainder,
                                size_t i) {
    if (dtype == OSP_FP32)
        return ((const float *)weights)[i];
    uint32_t weight = ((const uint16_t *)weights)[i];
    return dtype == OSP_BF16 ? float_of((weight << 16) + (uint32_t)(remainder[i] * 256))
                             : from_long_fp16(weight, remainder[i]);
}

FORMULA void store_short_master(osp_dtype dtype, void *weights, int8_t *remainder, size_t i,
                                float master, uint32_t fraction) {
    if (dtype == OSP_FP32) {
        ((float *)weights)[i] = canonical(master);
        return;
    }
    uint32_t steps = dtype == OSP_BF16 ? (bits_of(canonical(master)) + (fraction >> 24)) >> 8
                                       : to_long_fp16(master, fraction);
    ((uint16_t *)weights)[i] = (uint16_t)((steps + 128) >> 8);
    remainder[i] = (int8_t)steps;
}

/* Cuts the master short, which leaves the weight that exact state would have. */
FORMULA void import_short_master(osp_dtype dtype, void *weights, int8_t *remainder, size_t i,
                                 float master) {
    uint32_t bits = bits_of(master);
    bool tie_rounds_down = dtype == OSP_FP16 && (bits & ~SIGN_BIT) < INFINITY_BITS &&
                           to_fp16(master) != to_fp16(float_of(bits + 1));
    store_short_master(dtype, weights, remainder, i, float_of(bits - tie_rounds_down), 0);
}

/* `at` is one block's, here and below. */
FORMULA void store_updated_master(osp_dtype dtype, uint32_t seed, adam_arrays at, size_t i,
                                  float master) {
    store_short_master(dtype, at.weights, (int8_t *)at.remainder, i, master,
                       dither(seed, (uint32_t)i, bits_of(master)));
}

FORMULA void compact_adam_element(osp_dtype dtype, osp_dtype gradient_dtype, adam_factors f,
                                  adam_arrays at, size_t i, float *m, float *v) {
    const int8_t *remainder = (const int8_t *)at.remainder;
    adam_result next = adam_formula(f, load_short_master(dtype, at.weights, remainder, i),
                                    load_value(gradient_dtype, at.gradient, i), *m, *v);
    /* An idle element's moments go to zero once they cannot move it. Left to decay, they would
     * stretch the grid that its neighbours share. */
    *m = fabsf(next.direction) < 0x1p-16F ? 0.0F : next.exp_avg;
    *v = next.deviation < f.eps * 0x1p-10F ? 0.0F : next.exp_avg_sq;
    store_updated_master(dtype, f.seed, at, i, next.master);
}
