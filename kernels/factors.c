#include "kernels/kernels.h"

#include <math.h>

/* By squaring, since pow's last bit differs between C libraries and their instruction sets. */
static double power(double base, uint64_t exponent) {
    double result = 1;
    for (; exponent; exponent /= 2, base *= base)
        if (exponent % 2)
            result *= base;
    return result;
}

/* SplitMix64's output function. */
static uint32_t seed_for(uint64_t update) {
    uint64_t bits = update * 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    return (uint32_t)((bits ^ bits >> 27) * 0x94d049bb133111ebU >> 32);
}

adam_factors adam_factors_for(const osp_adam *adam, uint64_t update, double gradient_scale) {
    double correction1 = adam->bias_correction ? 1 - power(adam->beta1, update) : 1;
    double correction2 = adam->bias_correction ? 1 - power(adam->beta2, update) : 1;
    return (adam_factors){
        .gradient_scale = (float)gradient_scale,
        .l2 = adam->decoupled_decay ? 0 : (float)adam->weight_decay,
        .decay = adam->decoupled_decay ? (float)(1 - adam->lr * adam->weight_decay) : 1,
        .one_minus_beta1 = (float)(1 - adam->beta1),
        .beta2 = (float)adam->beta2,
        .one_minus_beta2 = (float)(1 - adam->beta2),
        .step_size = (float)(adam->lr / correction1),
        .root_correction = (float)(1 / sqrt(correction2)),
        .eps = (float)adam->eps,
        .seed = seed_for(update),
    };
}
