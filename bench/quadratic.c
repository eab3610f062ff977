#include "bench/quadratic.h"

#include "bench/loops.h"
#include "kernels/formulas.h"

/* Uniform within 1/16 of zero, which is about the size of a transformer's weights. */
FORMULA float noise(uint32_t index) {
    return (float)(int32_t)scramble(index) * 0x1p-35F;
}

FORMULA float distance(osp_dtype dtype, const void *weights, size_t i) {
    return load_value(dtype, weights, i) - noise((uint32_t)i);
}

FORMULA void initialize(osp_dtype dtype, uint32_t offset, void *weights, size_t count) {
    for (size_t i = 0; i < count; i++)
        store_value(dtype, weights, i, noise(offset + (uint32_t)i));
}

FORMULA double loss(osp_dtype dtype, const void *weights, size_t count) {
    double total = 0;
    for (size_t grain = 0; grain < grain_count(count); grain++) {
        size_t first = grain * GRAIN_ELEMENTS, end = first + grain_length(count, grain);
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (size_t i = first; i < end; i++) {
            float error = distance(dtype, weights, i);
            squares += error * error;
        }
        total += squares;
    }
    return total / 2;
}

FORMULA void differentiate(osp_dtype dtype, const void *weights, size_t count, float scale,
                           void *gradient) {
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        store_value(dtype, gradient, i, scale * distance(dtype, weights, i));
}

WIDEST_VECTORS void quadratic_initialize(osp_dtype dtype, uint32_t seed, void *weights,
                                         size_t count) {
    WITH_DTYPE(dtype, initialize, scramble(seed + 1), weights, count);
}

WIDEST_VECTORS double quadratic_loss(osp_dtype dtype, const void *weights, size_t count) {
    return WITH_DTYPE(dtype, loss, weights, count);
}

WIDEST_VECTORS void quadratic_gradient(osp_dtype dtype, const void *weights, size_t count,
                                       float scale, void *gradient) {
    WITH_DTYPE(dtype, differentiate, weights, count, scale, gradient);
}
