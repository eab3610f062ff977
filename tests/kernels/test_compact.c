/* Compact state, against Adam in double precision, and both formats' conversions to fp32. */
#include "tests/kernels/adam_arrays.h"

enum {
    COUNT = 4 * BLOCK_ELEMENTS,
    MOST = GRAIN_ELEMENTS,
};

static const osp_adam ADAMW = {1e-3, 0.9, 0.999, 1e-8, 0.1, true, true};

typedef struct {
    float master[MOST], exp_avg[MOST], exp_avg_sq[MOST];
} values;

static void run(const kernel_set *set, adam_task *task, const osp_adam *adam, int step) {
    task->factors = adam_factors_for(adam, step, 1);
    set->adam(task);
}

static void export_to(const kernel_set *set, const adam_task *task, values *out) {
    set->master_join(layout_in(task), task->weights, task->remainder, out->master, task->elements);
    set->moments_export(task->format, task->moments, task->elements, out->exp_avg, out->exp_avg_sq);
}

static void import_from(const kernel_set *set, adam_task *task, const values *in) {
    set->master_split(layout_in(task), task->weights, task->remainder, in->master, task->elements);
    set->moments_import(task->format, task->moments, task->elements, in->exp_avg, in->exp_avg_sq);
}

static void train(const kernel_set *set, adam_task *task, filler *fill, int first, int end) {
    uint64_t seed = first;
    if (first == 1)
        fill(task->dtype, task->weights, task->elements, &seed);
    for (int step = first; step < end; step++) {
        fill(task->gradient_dtype, (void *)task->gradient, task->elements, &seed);
        run(set, task, &ADAMW, step);
    }
}

static void fill_extreme(osp_dtype dtype, void *array, size_t count, uint64_t *seed) {
    for (size_t i = 0; i < count; i++)
        store_value(dtype, array, i,
                    random_below(seed, 8) ? 1e-5F * random_normalish(seed)
                                          : EXTREMES[random_below(seed, LENGTH(EXTREMES))]);
}

static filler *const FILLS[] = {fill_normal, fill_wild, fill_extreme};

Test(compact, a_grain_is_whole_pages) {
    cr_assert_eq(moments_bytes(STATE_INT8, GRAIN_ELEMENTS), 9 * 4096);
}

TEST_VECTOR_SETS(compact, updates_equal_scalar) {
    EACH(osp_dtype, dtype, DTYPES) {
        EACH(size_t, count, LENGTHS) {
            for (size_t i = 0; i < 2 * LENGTH(FILLS); i++) {
                osp_dtype gradient = i % 2 ? OSP_FP32 : *dtype;
                adam_task got = task_new(STATE_INT8, *dtype, gradient, *count);
                adam_task wanted = task_new(STATE_INT8, *dtype, gradient, *count);
                train(set, &got, FILLS[i / 2], 1, 3);
                train(kernels_find("scalar"), &wanted, FILLS[i / 2], 1, 3);
                expect_same_bytes(&got, &wanted);
            }
        }
    }
}

static void resume(const kernel_set *set, state_format format, osp_dtype dtype, filler *fill) {
    static values saved;
    adam_task unbroken = task_new(format, dtype, dtype, 3001);
    adam_task resumed = task_new(format, dtype, dtype, 3001);
    memset(resumed.remainder, 0xee, remainder_size(&resumed));
    memset(resumed.moments, 0xee, moments_size(&resumed));
    train(set, &unbroken, fill, 1, 5);
    export_to(set, &unbroken, &saved);
    import_from(set, &resumed, &saved);
    cr_assert_arr_eq(resumed.weights, unbroken.weights, resumed.elements * dtype_bytes(dtype));
    train(set, &unbroken, fill, 5, 7);
    train(set, &resumed, fill, 5, 7);
    expect_same_bytes(&resumed, &unbroken);
}

TEST_EACH_SET(compact, a_resumed_run_equals_an_unbroken_one) {
    EACH(osp_dtype, dtype, DTYPES) {
        for (size_t i = 0; i < 2 * LENGTH(FILLS); i++)
            resume(set, i % 2 ? STATE_INT8 : STATE_EXACT, *dtype, FILLS[i / 2]);
    }
}

/* Both ways, with masters on and beside the ties between two weights. */
TEST_EACH_SET(compact, a_change_of_format_keeps_the_weights) {
    static values given, got;
    uint64_t seed = 1;
    EACH(osp_dtype, dtype, DTYPES) {
        for (size_t i = 0; i < MOST; i++) {
            uint32_t bits = bits_of(ldexpf(random_normalish(&seed), (int)(i % 40) - 28));
            bits &= UINT32_MAX << random_below(&seed, 20);
            given.master[i] = float_of(bits + (uint32_t)random_below(&seed, 2));
        }
        adam_task exact = task_new(STATE_EXACT, *dtype, *dtype, MOST);
        adam_task compact = task_new(STATE_INT8, *dtype, *dtype, MOST);
        import_from(set, &exact, &given);
        import_from(set, &compact, &given);
        cr_assert_arr_eq(exact.weights, compact.weights, MOST * dtype_bytes(*dtype));
        export_to(set, &compact, &got);
        for (size_t i = 0; i < MOST; i++)
            if (fabsf(got.master[i] - given.master[i]) >
                fabsf(given.master[i]) * 0x1p-15F + 0x1p-32F)
                cr_assert_fail("dtype %d: %a became %a", *dtype, given.master[i], got.master[i]);
        import_from(set, &exact, &got);
        cr_assert_arr_eq(exact.weights, compact.weights, MOST * dtype_bytes(*dtype));
        task_free(&exact);
        task_free(&compact);
    }
}

TEST_EACH_SET(compact, precision_follows_the_range_of_a_column) {
    static values given, got;
    uint64_t seed = 1;
    adam_task task = task_new(STATE_INT8, OSP_BF16, OSP_BF16, COUNT);
    for (int octaves = 1, steps = 128; steps >= 2; octaves = 2 * octaves + 1, steps /= 2) {
        for (size_t i = 0; i < COUNT; i++) {
            float mantissa = 1 + (float)random_below(&seed, 1000) / 1000;
            float value = ldexpf(mantissa, (int)random_below(&seed, octaves) - 80);
            given.exp_avg_sq[i] = i % 7 ? value : 0;
            given.exp_avg[i] = octaves > 63 ? 0 : i % 3 ? value : -value;
        }
        import_from(set, &task, &given);
        export_to(set, &task, &got);
        for (size_t i = 0; i < COUNT; i++) {
            float m = given.exp_avg[i], v = given.exp_avg_sq[i];
            if (fabsf(got.exp_avg[i] - m) > fabsf(m) / (float)steps ||
                fabsf(got.exp_avg_sq[i] - v) > v / (float)steps / 2)
                cr_assert_fail("%d octaves, element %zu", octaves, i);
        }
    }
    task_free(&task);
}

/* ---- Long runs. All sets give the same bits, so the fastest stands for them. ---- */

typedef float gradient_source(size_t i, int step, uint64_t *seed);

/* How far each weight moved, and how far Adam in double precision moves it. */
static double moved[COUNT], wanted[COUNT];

static void follow(osp_dtype dtype, float start, osp_adam adam, int steps, gradient_source *next) {
    static values state;
    const kernel_set *set = kernels_find(NULL);
    double m[COUNT] = {0}, v[COUNT] = {0};
    adam_task task = task_new(STATE_INT8, dtype, OSP_FP32, COUNT);
    for (size_t i = 0; i < COUNT; i++) {
        start = store_value(dtype, task.weights, i, start);
        wanted[i] = 0;
    }
    uint64_t seed = 1;
    adam.weight_decay = 0;
    for (int step = 1; step <= steps; step++) {
        double first = 1 - pow(adam.beta1, step), second = 1 - pow(adam.beta2, step);
        for (size_t i = 0; i < COUNT; i++) {
            double g = ((float *)task.gradient)[i] = next(i, step, &seed);
            m[i] = adam.beta1 * m[i] + (1 - adam.beta1) * g;
            v[i] = adam.beta2 * v[i] + (1 - adam.beta2) * g * g;
            wanted[i] -= adam.lr * m[i] / first / (sqrt(v[i] / second) + adam.eps);
        }
        run(set, &task, &adam, step);
    }
    export_to(set, &task, &state);
    for (size_t i = 0; i < COUNT; i++)
        moved[i] = (double)state.master[i] - start;
    task_free(&task);
}

/* Of the elements [first, end): the error of their total, and of the worst one. */
static void expect_moves(size_t first, size_t end, double bias, double worst) {
    double total = 0, total_wanted = 0, furthest = 0;
    for (size_t i = first; i < end; i++) {
        total += moved[i];
        total_wanted += wanted[i];
        double error = fabs(moved[i] / wanted[i] - 1);
        furthest = error <= furthest ? furthest : error;
    }
    cr_expect_leq(fabs(total / total_wanted - 1), bias, "from %zu: %g", first,
                  total / total_wanted);
    cr_expect_leq(furthest, worst, "from %zu: %g", first, furthest);
}

static float noisy(size_t i, int step, uint64_t *seed) {
    (void)i, (void)step;
    return 1 + random_normalish(seed);
}

Test(compact, long_runs_follow_the_formula) {
    EACH(osp_dtype, dtype, DTYPES) {
        follow(*dtype, 0.1F, ADAMW, 1000, noisy);
        expect_moves(0, COUNT, 0.003, 0.06);
    }
}

/* Rounding to nearest would leave every one of these weights where it began. */
Test(compact, updates_far_below_the_remainder_add_up) {
    static const struct {
        osp_dtype dtype;
        float start;
        double last_place;
    } cases[] = {{OSP_BF16, 1.5F, 0x1p-15}, {OSP_FP16, 1.5F, 0x1p-18}, {OSP_FP16, 1e-5F, 0x1p-32}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        osp_adam slow = ADAMW;
        slow.lr = cases[i].last_place / 4;
        follow(cases[i].dtype, cases[i].start, slow, 1000, noisy);
        expect_moves(0, COUNT, 0.01, 0.4);
    }
}

/* Each column holds all sixteen sizes, from 1e-12 to 1e3. */
static float of_every_size(size_t i, int step, uint64_t *seed) {
    return noisy(i, step, seed) * powf(10, (float)(i / COMPACT_COLUMNS % COMPACT_ROWS) - 12);
}

Test(compact, neighbours_fifteen_orders_apart_all_train) {
    osp_adam adam = ADAMW;
    adam.eps = 1e-15;
    follow(OSP_BF16, 0.1F, adam, 1000, of_every_size);
    expect_moves(0, COUNT, 0.1, 1);
    for (size_t first = 0; first < BLOCK_ELEMENTS; first += COMPACT_COLUMNS)
        expect_moves(first, first + COMPACT_COLUMNS, 0.2, 1);
}

/* Rows of 64, so that a block mixes one busy row with three that are seldom or never used. */
static float of_rare_rows(size_t i, int step, uint64_t *seed) {
    static const int periods[] = {1, 50, 700, 1 << 30};
    return step % periods[i / 64 % 4] == 0 ? 0.01F * (3 + noisy(i, step, seed)) : 0;
}

Test(compact, rare_rows_train_and_unused_rows_stay) {
    osp_adam adam = ADAMW;
    for (int i = 0; i < 2; i++, adam.beta2 = 0.95) {
        follow(OSP_BF16, 0.1F, adam, 1500, of_rare_rows);
        for (size_t first = 0; first < 192; first += 64)
            expect_moves(first, first + 64, 0.03, 0.15);
        for (size_t unused = 192; unused < 256; unused++)
            cr_assert_eq(moved[unused], 0);
    }
}
