/* Timed passes over some bytes, and the median among them. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

enum {
    /* Odd, so that the median is one of them. */
    SAMPLES = 5
};

typedef struct {
    double seconds;
    uint64_t read_bytes, written_bytes;
} sample;

static inline double sample_rate(const sample *timed) {
    return (double)(timed->read_bytes + timed->written_bytes) / timed->seconds;
}

static inline int sample_compare(const void *a, const void *b) {
    return (sample_rate(a) > sample_rate(b)) - (sample_rate(a) < sample_rate(b));
}

static inline const sample *sample_median(sample samples[SAMPLES]) {
    qsort(samples, SAMPLES, sizeof *samples, sample_compare);
    return &samples[SAMPLES / 2];
}
