/* Conversions between stored arrays and fp32. No training step runs them. */
#include "kernels/formulas.h"
#include "kernels/kernels.h"

void values_to_fp32(osp_dtype dtype, const void *values, float scale, float *wide, size_t count) {
    for (size_t i = 0; i < count; i++)
        wide[i] = load_value(dtype, values, i) * scale;
}

void values_from_fp32(osp_dtype dtype, void *values, float scale, const float *wide, size_t count) {
    for (size_t i = 0; i < count; i++)
        store_value(dtype, values, i, wide[i] * scale);
}

void weights_replace(void *weights, void *remainder, size_t rest_bytes, const void *replacement,
                     size_t count) {
    uint16_t *current = weights;
    const uint16_t *next = replacement;
    for (size_t i = 0; i < count; i++) {
        if (current[i] != next[i])
            memset((char *)remainder + i * rest_bytes, 0, rest_bytes);
        current[i] = next[i];
    }
}
