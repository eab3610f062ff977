/* Choosing a kernel set, and its checksum. */
#include "tests/kernels/harness.h"

Test(sets, the_default_is_the_fastest) {
    cr_assert_str_eq(kernels_find(NULL)->name, kernels_available(0)->name);
}

Test(sets, an_unknown_name_finds_nothing) {
    cr_assert_null(kernels_find("sse9"));
}

TEST_VECTOR_SETS(checksum, equals_scalar) {
    static float values[64 * KIB];
    uint64_t seed = 1;
    fill_wild(OSP_FP32, values, LENGTH(values), &seed);
    for (size_t size = 0; size < sizeof values - 64; size += 1 + size / 64) {
        const char *start = (char *)values + size % 64;
        if (set->checksum(start, size) != kernels_find("scalar")->checksum(start, size))
            cr_assert_fail("%zu bytes", size);
    }
}

TEST_EACH_SET(checksum, every_bit_counts) {
    static const size_t sizes[] = {2, 14, 200, 2050};
    static unsigned char bytes[2050];
    EACH(size_t, size, sizes) {
        uint64_t clean = set->checksum(bytes, *size);
        for (size_t bit = 0; bit < *size * 8; bit++) {
            bytes[bit / 8] = 1U << bit % 8;
            if (set->checksum(bytes, *size) == clean)
                cr_assert_fail("bit %zu of %zu bytes", bit, *size);
            bytes[bit / 8] = 0;
        }
    }
}
