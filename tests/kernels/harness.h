/* What the kernel tests share: one test per instruction set, and arrays with guard bytes. */
#pragma once

#include "base/size.h"
#include "kernels/formulas.h"
#include "kernels/kernels.h"
#include "tests/support/random.h"

#include <criterion/criterion.h>
#include <stdlib.h>

#define TEST_ONE_SET(suite, name, set_name)                                                        \
    Test(suite, name##_##set_name) {                                                               \
        const kernel_set *set = kernels_find(#set_name);                                           \
        if (!set)                                                                                  \
            cr_skip_test("this processor lacks " #set_name);                                       \
        name(set);                                                                                 \
    }

#ifdef __aarch64__
#define TEST_NATIVE_SETS(suite, name) TEST_ONE_SET(suite, name, neon)
#else
#define TEST_NATIVE_SETS(suite, name)                                                              \
    TEST_ONE_SET(suite, name, avx2) TEST_ONE_SET(suite, name, avx512)
#endif

/* These head a body that has `set` in scope. */
#define TEST_VECTOR_SETS(suite, name)                                                              \
    static void name(const kernel_set *set);                                                       \
    TEST_NATIVE_SETS(suite, name)                                                                  \
    static void name(const kernel_set *set)

#define TEST_EACH_SET(suite, name)                                                                 \
    static void name(const kernel_set *);                                                          \
    TEST_ONE_SET(suite, name, scalar)                                                              \
    TEST_VECTOR_SETS(suite, name)

#define EACH(type, item, array)                                                                    \
    for (const type *(item) = (array); (item) < (array) + LENGTH(array); (item)++)

static const osp_dtype DTYPES[] = {OSP_FP32, OSP_BF16, OSP_FP16};

/* Around the edges of a vector, a block and a grain. */
static const size_t LENGTHS[] = {
    0, 1, 7, 33, 255, 256, 257, GRAIN_ELEMENTS, 2 * GRAIN_ELEMENTS + 301};

static const float EXTREMES[] = {0.0F,   -0.0F, 0x1p-149F, FLT_MIN,  -1e-20F,  0x1p-24F,  1,  65504,
                                 -65520, 1e19F, FLT_MAX,   -FLT_MAX, INFINITY, -INFINITY, NAN};

enum {
    GUARD_BYTES = 72, /* not a multiple of 16, so no kernel can count on an aligned vector */
    GUARD = 0xa5,
};

/* Zeroed bytes between two guards. */
static inline void *guarded_new(size_t bytes) {
    char *start = malloc(bytes + 2 * GUARD_BYTES);
    if (!start)
        abort();
    memset(start, GUARD, bytes + 2 * GUARD_BYTES);
    return memset(start + GUARD_BYTES, 0, bytes);
}

static inline void guarded_free(void *array, size_t bytes) {
    unsigned char *start = (unsigned char *)array - GUARD_BYTES;
    for (size_t i = 0; i < GUARD_BYTES; i++)
        if (start[i] != GUARD || start[GUARD_BYTES + bytes + i] != GUARD)
            cr_assert_fail("a kernel wrote outside an array of %zu bytes", bytes);
    free(start);
}

static inline void fill_normal(osp_dtype dtype, void *array, size_t count, uint64_t *seed) {
    for (size_t i = 0; i < count; i++)
        store_value(dtype, array, i, random_normalish(seed));
}

/* Finite values of every magnitude that the dtype has, subnormal ones too. */
static inline void fill_wild(osp_dtype dtype, void *array, size_t count, uint64_t *seed) {
    for (size_t i = 0; i < count; i++)
        do {
            uint64_t bits = random_next(seed);
            memcpy((char *)array + i * dtype_bytes(dtype), &bits, dtype_bytes(dtype));
        } while (!isfinite(load_value(dtype, array, i)));
}

typedef void filler(osp_dtype dtype, void *array, size_t count, uint64_t *seed);
