/* Chooses among the builds of loops.c. */
#include "kernels/kernels.h"

#include <string.h>

extern const kernel_set kernels_scalar, kernels_avx2, kernels_avx512, kernels_neon;

const kernel_set *kernels_available(size_t index) {
    const kernel_set *sets[3] = {0};
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        sets[count++] = &kernels_avx512;
    if (__builtin_cpu_supports("avx2"))
        sets[count++] = &kernels_avx2;
#elif defined(__aarch64__)
    sets[count++] = &kernels_neon;
#endif
    sets[count++] = &kernels_scalar;
    return index < count ? sets[index] : NULL;
}

const kernel_set *kernels_find(const char *name) {
    for (size_t i = 0;; i++) {
        const kernel_set *set = kernels_available(i);
        if (!set || !name || strcmp(set->name, name) == 0)
            return set;
    }
}
