/* A seeded generator (SplitMix64) that gives the same numbers everywhere. Any seed is good. */
#pragma once

#include <stdint.h>

static inline uint64_t random_next(uint64_t *state) {
    uint64_t mixed = *state += UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return mixed ^ mixed >> 31;
}

static inline uint64_t random_below(uint64_t *state, uint64_t bound) {
    return random_next(state) % bound;
}

/* The sum of three uniform numbers: a bell with mean 0 and variance 1, within [-3, 3]. */
static inline float random_normalish(uint64_t *state) {
    uint64_t bits = random_next(state), mask = (1U << 21) - 1;
    return (float)((bits & mask) + (bits >> 21 & mask) + (bits >> 42 & mask)) * 0x1p-20F - 3;
}
