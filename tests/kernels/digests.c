/* Prints a digest of each kernel's results in each set, for comparison between architectures. */
#include "base/size.h"
#include "kernels/formulas.h"
#include "kernels/kernels.h"
#include "tests/support/random.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    COUNT = GRAIN_ELEMENTS + 301,
    ROOM = GRAIN_ELEMENTS + 2 * BLOCK_ELEMENTS,
    STEPS = 4,
};

static const kernel_set *set;
static uint64_t seed, digest;
static float weights[ROOM], gradient[2 * ROOM], state[3 * ROOM], wide[3][ROOM];
static float *const rest = state + 2 * (size_t)ROOM; /* after the moments */

static void absorb(const void *bytes, size_t size) {
    digest = digest * 0x9e3779b97f4a7c15U + set->checksum(bytes, size);
}

/* Ordinary values first, then any bits at all, and at the end special values side by side. */
static void fill(osp_dtype dtype, void *array, size_t count) {
    static const float special[] = {0, -0.0F, 0x1p-149F, 65520, FLT_MAX, -INFINITY, NAN};
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)random_next(&seed);
        float value = i < count / 2     ? (float)(int32_t)bits * 0x1p-33F
                      : i < count - 200 ? float_of(bits)
                                        : special[bits % LENGTH(special)];
        store_value(dtype, array, i, canonical(value));
    }
}

static void train(state_layout layout, osp_dtype gradient_dtype) {
    memset(state, 0, sizeof state);
    fill(layout.dtype, weights, COUNT);
    for (uint64_t step = 1; step <= STEPS; step++) {
        osp_adam adam = {1e-3, 0.9, 0.999, 1e-8, 0.1, step % 2, true};
        fill(gradient_dtype, gradient, COUNT);
        set->adam(&(adam_task){layout.dtype, gradient_dtype, weights, gradient, rest, state, COUNT,
                               adam_factors_for(&adam, step, 0.3), layout.format});
        adam_factors again = adam_factors_for(&adam, step, 0.7);
        if (layout.format == STATE_EXACT && adam.decoupled_decay)
            set->moments_replay(gradient_dtype, &again, gradient, state, GRAIN_ELEMENTS);
        absorb(weights, COUNT * dtype_bytes(layout.dtype));
        absorb(state, sizeof state);
    }
}

static void convert(state_layout layout) {
    memset(state, 0, sizeof state);
    for (size_t i = 0; i < LENGTH(wide); i++)
        fill(OSP_FP32, wide[i], ROOM);
    set->master_split(layout, weights, rest, wide[0], GRAIN_ELEMENTS);
    set->moments_import(layout.format, state, GRAIN_ELEMENTS, wide[1], wide[2]);
    absorb(state, sizeof state);
    set->master_join(layout, weights, rest, wide[0], GRAIN_ELEMENTS);
    set->moments_export(layout.format, state, GRAIN_ELEMENTS, wide[1], wide[2]);
    absorb(wide, sizeof wide);
}

/* A sum's NaN has the hardware's sign and payload, and only ever skips a step. */
static void accumulate(osp_dtype dtype) {
    for (int add = 0; add < 2; add++) {
        double squares[2];
        fill(dtype, gradient, 2 * (size_t)COUNT);
        set->accumulate(
            &(accumulate_task){dtype, OSP_FP32, add, gradient, weights, squares, COUNT});
        absorb(weights, COUNT * sizeof(float));
        absorb(squares, sizeof squares);
    }
}

static void combine(osp_dtype dtype, wire_format format) {
    fill(dtype, gradient, 2 * (size_t)ROOM);
    set->combine(
        &(combine_task){(wire_format)dtype, format, gradient, state, 2, ROOM, COUNT, 0.3F});
    absorb(state, wire_bytes(format, ROOM));
    set->combine(&(combine_task){format, WIRE_FP32, state, weights, 1, ROOM, ROOM, 1});
    absorb(weights, sizeof weights);
}

static void report(const char *kernel, osp_dtype dtype, unsigned variant) {
    printf("%s %s/%d/%u %016" PRIx64 "\n", set->name, kernel, dtype, variant, digest);
    seed = digest = 0;
}

int main(void) {
    for (size_t index = 0; (set = kernels_available(index)); index++) {
        for (osp_dtype dtype = OSP_FP32; dtype < OSP_BYTES; dtype++) {
            for (state_format format = STATE_EXACT; format <= STATE_INT8; format++) {
                train((state_layout){format, dtype}, dtype);
                train((state_layout){format, dtype}, OSP_FP32);
                report("adam", dtype, format);
                convert((state_layout){format, dtype});
                report("convert", dtype, format);
            }
            accumulate(dtype);
            report("accumulate", dtype, 0);
            for (wire_format format = WIRE_FP32; format <= WIRE_INT4; format++) {
                combine(dtype, format);
                report("combine", dtype, format);
            }
        }
    }
    return 0;
}
