#include "tests/kernels/harness.h"

static uint16_t narrow(osp_dtype dtype, float value) {
    uint16_t bits;
    values_from_fp32(dtype, &bits, 1, &value, 1);
    return bits;
}

static float wide(osp_dtype dtype, uint16_t bits) {
    float value;
    values_to_fp32(dtype, &bits, 1, &value, 1);
    return value;
}

/* Calls `check` on floats with every upper half, and lower halves on both sides of each point
 * where bf16 or fp16 rounds differently: all of those are multiples of 0x1000. */
static void sweep_floats(void (*check)(float value)) {
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 0x1000)
        for (int step = -1; step <= 1; step++)
            check(float_of((uint32_t)bits + step));
}

#ifdef __FLT16_MANT_DIG__
static float compilers_wide(uint16_t bits) {
    _Float16 half;
    memcpy(&half, &bits, sizeof half);
    return half;
}

static float compilers_round(float value) {
    return (_Float16)value;
}
#else
static float compilers_round(float value) {
    cr_skip_test("this compiler lacks _Float16");
    return value;
}

static float compilers_wide(uint16_t bits) {
    return compilers_round(bits);
}
#endif

static bool same(float a, float b) {
    return bits_of(a) == bits_of(b) || (isnan(a) && isnan(b));
}

Test(convert, every_fp16_value_widens_as_the_compiler_does) {
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++)
        if (!same(wide(OSP_FP16, bits), compilers_wide(bits)))
            cr_assert_fail("%#x", bits);
}

static void check_fp16_rounding(float value) {
    if (!same(wide(OSP_FP16, narrow(OSP_FP16, value)), compilers_round(value)))
        cr_assert_fail("%a", value);
}

Test(convert, fp16_rounds_as_the_compiler_does) {
    sweep_floats(check_fp16_rounding);
}

Test(convert, bf16_ties_round_away_from_zero) {
    for (uint32_t magnitude = 0; magnitude < 0x7f80; magnitude++)
        for (uint32_t below = magnitude; below <= UINT16_MAX; below += 0x8000)
            if (narrow(OSP_BF16, float_of(below << 16 | 0x7fff)) != below ||
                narrow(OSP_BF16, float_of(below << 16 | 0x8000)) != below + 1)
                cr_assert_fail("%#x", below);
}

static void check_split(float master) {
    EACH(osp_dtype, dtype, DTYPES) {
        /* A union, so that each dtype's view of it is a declared one. */
        union {
            float fp32;
            uint32_t bits32;
            uint16_t bits16;
        } weight = {0}, remainder = {0};
        float joined;
        kernels_find(NULL)->master_split((state_layout){STATE_EXACT, *dtype}, &weight, &remainder,
                                         &master, 1);
        kernels_find(NULL)->master_join((state_layout){STATE_EXACT, *dtype}, &weight, &remainder,
                                        &joined, 1);
        if (bits_of(joined) != (isnan(master) ? 0x7fc00000 : bits_of(master)) ||
            (*dtype != OSP_FP32 && weight.bits16 != narrow(*dtype, master)))
            cr_assert_fail("dtype %d, bits %#x", *dtype, bits_of(master));
    }
}

Test(convert, a_split_master_is_the_rounded_weight_and_joins_exactly) {
    sweep_floats(check_split);
}

Test(convert, every_nan_stays_a_nan) {
    static const uint32_t nans[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    EACH(uint32_t, bits, nans) {
        cr_assert(isnan(wide(OSP_BF16, narrow(OSP_BF16, float_of(*bits)))));
        cr_assert(isnan(wide(OSP_FP16, narrow(OSP_FP16, float_of(*bits)))));
    }
}

Test(convert, arrays_are_scaled_both_ways) {
    const float values[] = {1, -2.5F, 96}, scaled[] = {2, -5, 192};
    EACH(osp_dtype, dtype, DTYPES) {
        void *stored = guarded_new(LENGTH(values) * dtype_bytes(*dtype));
        float back[LENGTH(values)];
        values_from_fp32(*dtype, stored, 8, values, LENGTH(values));
        values_to_fp32(*dtype, stored, 0.25F, back, LENGTH(values));
        cr_assert_arr_eq((char *)back, (char *)scaled, sizeof back);
        guarded_free(stored, LENGTH(values) * dtype_bytes(*dtype));
    }
}

Test(convert, replacing_weights_keeps_the_masters_of_unchanged_ones) {
    for (osp_dtype dtype = OSP_BF16; dtype <= OSP_FP16; dtype++) {
        float masters[] = {1.0001F, 2.0001F, 3.0001F};
        uint16_t weights[3], next[] = {narrow(dtype, 1), narrow(dtype, 0), narrow(dtype, 3)};
        state_layout layout = {STATE_EXACT, dtype};
        void *remainder = guarded_new(3 * remainder_bytes(layout));
        kernels_find(NULL)->master_split(layout, weights, remainder, masters, 3);
        weights_replace(weights, remainder, remainder_bytes(layout), next, 3);
        kernels_find(NULL)->master_join(layout, weights, remainder, masters, 3);
        cr_assert(masters[0] == 1.0001F && masters[1] == 0 && masters[2] == 3.0001F);
        guarded_free(remainder, 3 * remainder_bytes(layout));
    }
}
