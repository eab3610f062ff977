#include "tests/kernels/adam_arrays.h"

enum {
    STEPS = 5
};

#define GRADIENT_SCALE 0.25

typedef struct {
    osp_dtype weights, gradient;
} dtype_pair;

static const dtype_pair PAIRS[] = {
    {OSP_FP32, OSP_FP32}, {OSP_BF16, OSP_BF16}, {OSP_BF16, OSP_FP32},
    {OSP_FP16, OSP_FP16}, {OSP_FP16, OSP_FP32},
};

/* eps is large enough to matter, and each setting moves a weight far more than rounding does. */
static const osp_adam ADAMW = {0.01, 0.9, 0.999, 1e-3, 0.1, true, true};
static const osp_adam ADAM = {0.01, 0.8, 0.95, 1e-3, 0.1, false, true};
static const osp_adam UNCORRECTED = {0.01, 0.9, 0.99, 1e-3, 0, true, false};

typedef struct {
    double weight, exp_avg, exp_avg_sq;
} element;

/* Adam and AdamW as their papers give them. */
static void reference_step(element *at, const osp_adam *adam, int step, double gradient) {
    gradient *= GRADIENT_SCALE;
    if (adam->decoupled_decay)
        at->weight *= 1 - adam->lr * adam->weight_decay;
    else
        gradient += adam->weight_decay * at->weight;
    double m = at->exp_avg = adam->beta1 * at->exp_avg + (1 - adam->beta1) * gradient;
    double v = at->exp_avg_sq =
        adam->beta2 * at->exp_avg_sq + (1 - adam->beta2) * gradient * gradient;
    if (adam->bias_correction) {
        m /= 1 - pow(adam->beta1, step);
        v /= 1 - pow(adam->beta2, step);
    }
    at->weight -= adam->lr * m / (sqrt(v) + adam->eps);
}

static adam_task exact_task(dtype_pair pair, size_t count) {
    return task_new(STATE_EXACT, pair.weights, pair.gradient, count);
}

static void run(const kernel_set *set, adam_task *task, const osp_adam *adam, int step) {
    task->factors = adam_factors_for(adam, step, GRADIENT_SCALE);
    set->adam(task);
}

static element element_of(const adam_task *task, size_t i) {
    size_t within = i % GRAIN_ELEMENTS;
    exact_moments moments = moments_of_grain(task->moments, task->elements, i / GRAIN_ELEMENTS);
    return (element){load_master(task->dtype, task->weights, task->remainder, i),
                     moments.exp_avg[within], moments.exp_avg_sq[within]};
}

static bool near(double got, double wanted, double scale) {
    return fabs(got - wanted) <= 2 * STEPS * FLT_EPSILON * (fabs(wanted) + scale);
}

static void expect_element(const adam_task *task, size_t i, element wanted) {
    element got = element_of(task, i);
    if (!near(got.weight, wanted.weight, 0.1) || !near(got.exp_avg, wanted.exp_avg, 0.1) ||
        !near(got.exp_avg_sq, wanted.exp_avg_sq, 1e-4))
        cr_assert_fail("dtypes %d, %d, element %zu: (%.9g, %.9g, %.9g), not (%.9g, %.9g, %.9g)",
                       task->dtype, task->gradient_dtype, i, got.weight, got.exp_avg,
                       got.exp_avg_sq, wanted.weight, wanted.exp_avg, wanted.exp_avg_sq);
}

static void follow_reference(const kernel_set *set, const osp_adam *adam) {
    static element wanted[3 * GRAIN_ELEMENTS];
    uint64_t seed = 1;
    EACH(dtype_pair, pair, PAIRS) {
        EACH(size_t, count, LENGTHS) {
            adam_task task = exact_task(*pair, *count);
            fill_normal(task.dtype, task.weights, *count, &seed);
            for (size_t i = 0; i < *count; i++)
                wanted[i] = (element){.weight = load_value(task.dtype, task.weights, i)};
            for (int step = 1; step <= STEPS; step++) {
                fill_normal(pair->gradient, (void *)task.gradient, *count, &seed);
                run(set, &task, adam, step);
                for (size_t i = 0; i < *count; i++) {
                    reference_step(&wanted[i], adam, step,
                                   load_value(pair->gradient, task.gradient, i));
                    expect_element(&task, i, wanted[i]);
                }
            }
            task_free(&task);
        }
    }
}

TEST_EACH_SET(adam, adamw_follows_the_formula) {
    follow_reference(set, &ADAMW);
}

TEST_EACH_SET(adam, adam_follows_the_formula) {
    follow_reference(set, &ADAM);
}

TEST_EACH_SET(adam, bias_correction_can_be_off) {
    follow_reference(set, &UNCORRECTED);
}

TEST_EACH_SET(adam, extreme_values_follow_the_formula) {
    size_t kinds = LENGTH(EXTREMES);
    EACH(dtype_pair, pair, PAIRS) {
        adam_task task = exact_task(*pair, kinds * kinds);
        element wanted[LENGTH(EXTREMES) * LENGTH(EXTREMES)] = {0};
        for (size_t i = 0; i < task.elements; i++) {
            wanted[i].weight = store_value(task.dtype, task.weights, i, EXTREMES[i / kinds]);
            reference_step(
                &wanted[i], &ADAMW, 1,
                store_value(pair->gradient, (void *)task.gradient, i, EXTREMES[i % kinds]));
        }
        run(set, &task, &ADAMW, 1);
        for (size_t i = 0; i < task.elements; i++) {
            element got = element_of(&task, i);
            if (isnan(wanted[i].weight))
                cr_assert(isnan(load_value(task.dtype, task.weights, i)), "element %zu", i);
            else if (isinf(wanted[i].weight))
                cr_assert_eq(got.weight, wanted[i].weight, "element %zu", i);
            else if (wanted[i].exp_avg_sq > FLT_MAX) /* as in any fp32 Adam */
                cr_assert(isinf(got.exp_avg_sq) && isfinite(got.weight), "element %zu", i);
            else
                expect_element(&task, i, wanted[i]);
        }
        task_free(&task);
    }
}

TEST_EACH_SET(adam, padding_in_the_moments_stays_zero) {
    uint64_t seed = 2;
    EACH(dtype_pair, pair, PAIRS) {
        adam_task task = exact_task(*pair, 7);
        fill_normal(pair->gradient, (void *)task.gradient, task.elements, &seed);
        run(set, &task, &ADAMW, 1);
        for (size_t i = 0; i < moments_size(&task) / sizeof(float); i++)
            if (i % BLOCK_ELEMENTS >= task.elements && ((uint32_t *)task.moments)[i])
                cr_assert_fail("dtype %d, word %zu", task.dtype, i);
        task_free(&task);
    }
}

TEST_EACH_SET(adam, an_idle_moment_decays_to_zero) {
    adam_task task = exact_task(PAIRS[0], 1);
    *(float *)task.gradient = 1;
    for (int step = 1; step < 2000; step++) {
        run(set, &task, &UNCORRECTED, step);
        *(float *)task.gradient = 0;
    }
    cr_assert_eq(element_of(&task, 0).exp_avg, 0);
    task_free(&task);
}

static adam_task train(const kernel_set *set, dtype_pair pair, size_t count, filler *fill) {
    uint64_t seed = 3;
    adam_task task = exact_task(pair, count);
    fill(pair.weights, task.weights, count, &seed);
    for (int step = 1; step <= STEPS; step++) {
        fill(pair.gradient, (void *)task.gradient, count, &seed);
        run(set, &task, step % 2 ? &ADAMW : &ADAM, step);
    }
    return task;
}

TEST_VECTOR_SETS(adam, bits_equal_scalar) {
    EACH(dtype_pair, pair, PAIRS) {
        EACH(size_t, count, LENGTHS) {
            for (int wild = 0; wild < 2; wild++) {
                filler *fill = wild ? fill_wild : fill_normal;
                adam_task got = train(set, *pair, *count, fill);
                adam_task wanted = train(kernels_find("scalar"), *pair, *count, fill);
                expect_same_bytes(&got, &wanted);
            }
        }
    }
}

TEST_EACH_SET(adam, a_replay_gives_the_moments_of_the_update) {
    EACH(dtype_pair, pair, PAIRS) {
        for (int wild = 0; wild < 2; wild++) {
            filler *fill = wild ? fill_wild : fill_normal;
            adam_task got = train(set, *pair, 3001, fill);
            adam_task wanted = train(set, *pair, 3001, fill);
            run(kernels_find("scalar"), &wanted, &ADAMW, STEPS + 1);
            cr_assert_arr_neq(got.moments, wanted.moments, moments_size(&got));
            set->moments_replay(got.gradient_dtype, &wanted.factors, got.gradient, got.moments,
                                got.elements);
            cr_assert_arr_eq(got.moments, wanted.moments, moments_size(&got));
            task_free(&got);
            task_free(&wanted);
        }
    }
}

Test(adam, bias_correction_holds_late_in_a_run) {
    for (uint64_t update = 1; update < UINT64_C(1) << 40; update = update * 3 + 1) {
        adam_factors factors = adam_factors_for(&ADAMW, update, 1);
        cr_assert(near(factors.step_size, ADAMW.lr / (1 - pow(ADAMW.beta1, (double)update)), 0));
        cr_assert(near(factors.root_correction, 1 / sqrt(1 - pow(ADAMW.beta2, (double)update)), 0));
    }
}
