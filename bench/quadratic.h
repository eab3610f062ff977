/* The synthetic model's arithmetic. Each weight has a fixed target, and its loss is half the square
 * of its distance from it: real training, at a cost that leaves the engine's time in view. */
#pragma once

#include <overspill/overspill.h>

/* `seed` tells one tensor from another. */
void quadratic_initialize(osp_dtype dtype, uint32_t seed, void *weights, size_t count);

/* Summed over the weights. */
double quadratic_loss(osp_dtype dtype, const void *weights, size_t count);

/* Of `scale` times that loss. */
void quadratic_gradient(osp_dtype dtype, const void *weights, size_t count, float scale,
                        void *gradient);
