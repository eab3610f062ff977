#include "tests/kernels/combine_cases.h"

#include "tests/kernels/harness.h"

enum {
    ELEMENTS = 2 * BLOCK_ELEMENTS,
    HALF = BLOCK_ELEMENTS / 2,
};

static const int LARGEST_CODES[] = {[WIRE_INT8] = 127, [WIRE_INT4] = 7};

static size_t block_bytes(wire_format format) {
    static const size_t bytes[] = {1024, 512, 512, 4 + 256, 4 + 128};
    return bytes[format];
}

static float scale_of(const unsigned char *block) {
    float scale;
    memcpy(&scale, block, sizeof scale);
    return scale;
}

static float decode(wire_format format, const void *array, size_t index) {
    if (format < WIRE_INT8)
        return load_value((osp_dtype)format, array, index);
    const unsigned char *block = array;
    block += index / BLOCK_ELEMENTS * block_bytes(format);
    size_t i = index % BLOCK_ELEMENTS;
    int range = 2 * LARGEST_CODES[format] + 2;
    int code = format == WIRE_INT8 ? block[4 + i] : block[4 + i % HALF] >> i / HALF * 4 & 15;
    return scale_of(block) * (float)(code < range / 2 ? code : code - range);
}

/* To nearest, ties to even, by arithmetic and not by bits. */
static double round_to(wire_format format, double value) {
    if (format == WIRE_FP32 || !isfinite(value) || value == 0)
        return value;
    int digits = format == WIRE_BF16 ? 8 : 11, top = format == WIRE_BF16 ? 127 : 15;
    double step = ldexp(1, (int)fmax(ilogb(value), 1 - top) + 1 - digits);
    double rounded = nearbyint(value / step) * step;
    return fabs(rounded) >= ldexp(2, top) ? copysign(INFINITY, value) : rounded;
}

static void check_block(const combine_task *task, const float *sums, size_t first) {
    wire_format format = task->out_format;
    double largest = 0;
    for (size_t i = first; i < first + BLOCK_ELEMENTS; i++)
        largest = isfinite(sums[i]) ? fmax(largest, fabsf(sums[i])) : INFINITY;
    for (size_t i = first; i < first + BLOCK_ELEMENTS; i++) {
        double got = decode(format, task->out, i);
        bool right;
        if (format < WIRE_INT8)
            right = isnan(sums[i]) ? isnan(got) : got == round_to(format, sums[i]);
        else if (isinf(largest))
            right = !isfinite(got); /* an overflow must survive the journey */
        else
            right = fabs(got - sums[i]) <= largest / LARGEST_CODES[format] * 0.5001 + 0x1p-142;
        if (!right)
            cr_assert_fail("%u parts from format %d to %d: element %zu is %a, for %a", task->parts,
                           task->in_format, format, i, got, sums[i]);
    }
}

static void fill(wire_format format, unsigned char *in, size_t bytes, bool wild, uint64_t *seed) {
    if (format < WIRE_INT8) {
        size_t count = bytes / dtype_bytes((osp_dtype)format);
        (wild ? fill_wild : fill_normal)((osp_dtype)format, in, count, seed);
        for (size_t i = 0; i < LENGTH(EXTREMES) && i < count && wild; i++)
            store_value((osp_dtype)format, in, i, EXTREMES[i]);
        return;
    }
    for (size_t i = 0; i < bytes; i++)
        in[i] = (unsigned char)random_next(seed);
    for (size_t at = 0; at < bytes; at += block_bytes(format))
        (wild ? fill_wild : fill_normal)(OSP_FP32, in + at, 1, seed);
}

static void check_task(combiner *run, const void *context, combine_task task, bool wild) {
    uint64_t seed = task.in_format * 100 + task.out_format * 10 + task.parts;
    size_t blocks = ELEMENTS / BLOCK_ELEMENTS, out_bytes = blocks * block_bytes(task.out_format);
    size_t in_bytes = task.parts * blocks * block_bytes(task.in_format);
    /* A lone gradient ends where its valid elements do, and the sanitizers watch that end. */
    if (task.parts == 1 && task.in_format < WIRE_INT8)
        in_bytes = task.valid_elements * dtype_bytes((osp_dtype)task.in_format);
    unsigned char *in = malloc(size_max(in_bytes, 1));
    if (!in)
        abort();
    fill(task.in_format, in, in_bytes, wild, &seed);
    task.in = in;
    task.out = memset(guarded_new(out_bytes), 0xff, out_bytes);
    run(context, &task, in_bytes);

    float sums[ELEMENTS] = {0};
    for (size_t i = 0; i < task.valid_elements; i++) {
        for (uint32_t part = 0; part < task.parts; part++)
            sums[i] += decode(task.in_format, in, part * ELEMENTS + i);
        sums[i] *= task.scale;
    }
    for (size_t first = 0; first < ELEMENTS; first += BLOCK_ELEMENTS)
        check_block(&task, sums, first);

    void *out = task.out;
    task.out = guarded_new(out_bytes);
    kernels_find("scalar")->combine(&task);
    cr_assert(memcmp(out, task.out, out_bytes) == 0, "the bits differ from the scalar kernel's");
    guarded_free(task.out, out_bytes);
    guarded_free(out, out_bytes);
    free(in);
}

void expect_combine_is_right(combiner *run, const void *context) {
    static const combine_task shapes[] = {
        {.parts = 0, .valid_elements = ELEMENTS, .scale = 1},
        {.parts = 1, .valid_elements = 7, .scale = 1},
        {.parts = 1, .valid_elements = ELEMENTS - 1, .scale = 1},
        {.parts = 2, .valid_elements = ELEMENTS, .scale = 0.5F}, /* many ties */
        {.parts = 3, .valid_elements = ELEMENTS, .scale = 1.0F / 3},
    };
    for (wire_format in = WIRE_FP32; in <= WIRE_INT4; in++)
        for (wire_format out = WIRE_FP32; out <= WIRE_INT4; out++)
            for (size_t i = 0; i < 2 * LENGTH(shapes); i++) {
                combine_task task = shapes[i / 2];
                task.in_format = in;
                task.out_format = out;
                task.elements = ELEMENTS;
                check_task(run, context, task, i % 2);
            }
}
