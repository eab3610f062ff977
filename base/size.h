/* Arithmetic on sizes, and sizes as text. */
#pragma once

#include <stdint.h>

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

static inline uint64_t size_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t size_max(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t size_clamp(uint64_t size, uint64_t least, uint64_t most) {
    return size_max(least, size_min(size, most));
}

/* a - b, or 0 where b is larger. */
static inline uint64_t size_minus(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline uint64_t divide_up(uint64_t size, uint64_t step) {
    return (size + step - 1) / step;
}

static inline uint64_t round_up(uint64_t size, uint64_t step) {
    return divide_up(size, step) * step;
}

typedef struct {
    char text[24];
} size_text;

/* "1.5GiB", as a config takes it. Rounds up, so a size quoted as enough is enough. */
size_text size_format(uint64_t bytes);

/* Valid until the end of the statement. */
#define SIZE_TEXT(bytes) (size_format(bytes).text)
