/* What the benchmarks' own loops share. */
#pragma once

#include <stdint.h>

/* A limit is honest only if its loop uses the widest vectors that the processor has. The clones are
 * chosen before ThreadSanitizer starts, which it does not survive. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

/* Well-mixed bits for each index, cheaply and without state, so that loops over it vectorise. */
static inline uint32_t scramble(uint32_t index) {
    index *= 0x9e3779b1U;
    return (index ^ index >> 15) * 0x85ebca6bU;
}
