/* The engine against Adam and clipping in double precision, given the same gradients. */
#include "kernels/formulas.h"
#include "tests/support/caller.h"

enum {
    MOST_ELEMENTS = 34 * GRAIN_ELEMENTS,
    STEPS = 4,
};

typedef struct {
    double master[MOST_ELEMENTS], exp_avg[MOST_ELEMENTS], exp_avg_sq[MOST_ELEMENTS];
    double gradient[MOST_ELEMENTS];
    bool has_gradient;
    uint64_t updates;
} exact_tensor;

static exact_tensor *exact;
static caller loop;
static float values[MOST_ELEMENTS];
static double loss_scale;

static const tensor_spec *spec(osp_tensor id) {
    return &loop.given.net.tensors[id];
}

static void read_part(osp_tensor id, osp_part part) {
    EXPECT_OK(osp_read(loop.engine, id, part, 0, spec(id)->elements, values));
}

static void note_gradient(osp_tensor id, const void *weights, const void *gradient) {
    for (int64_t i = 0; i < spec(id)->elements; i++) {
        double master = exact[id].master[i];
        if (!(fabs(load_value(spec(id)->dtype, weights, i) - master) <= fabs(master) / 256 + 1e-5))
            cr_assert_fail("%s was leased with a stale weight", spec(id)->role.name);
        exact[id].gradient[i] += load_value(spec(id)->dtype, gradient, i) / loss_scale;
    }
    exact[id].has_gradient = true;
}

static void start(setup given) {
    caller_start(&loop, &given);
    loop.watch = note_gradient;
    EXPECT_OK(osp_loss_scale(loop.engine, &loss_scale));
    exact = calloc(loop.given.net.count, sizeof *exact);
    for (osp_tensor id = 0; id < loop.given.net.count; id++) {
        if (id == OPAQUE)
            continue;
        read_part(id, OSP_WEIGHTS);
        for (int64_t i = 0; i < spec(id)->elements; i++)
            exact[id].master[i] = load_value(spec(id)->dtype, values, i);
    }
}

static void exact_update(exact_tensor *t, int64_t elements, const osp_adam *adam, double clip) {
    double updates = (double)++t->updates;
    double correction1 = adam->bias_correction ? 1 - pow(adam->beta1, updates) : 1;
    double correction2 = adam->bias_correction ? 1 - pow(adam->beta2, updates) : 1;
    for (int64_t i = 0; i < elements; i++) {
        double g = t->gradient[i] * clip;
        if (adam->decoupled_decay)
            t->master[i] *= 1 - adam->lr * adam->weight_decay;
        else
            g += adam->weight_decay * t->master[i];
        t->exp_avg[i] = adam->beta1 * t->exp_avg[i] + (1 - adam->beta1) * g;
        t->exp_avg_sq[i] = adam->beta2 * t->exp_avg_sq[i] + (1 - adam->beta2) * g * g;
        t->master[i] -= adam->lr * t->exp_avg[i] / correction1 /
                        (sqrt(t->exp_avg_sq[i] / correction2) + adam->eps);
        t->gradient[i] = 0;
    }
    t->has_gradient = false;
}

static void step(void) {
    double squares = 0;
    for (osp_tensor id = 0; id < loop.given.net.count; id++)
        for (int64_t i = 0; i < spec(id)->elements; i++)
            squares += exact[id].gradient[i] * exact[id].gradient[i];
    double norm = sqrt(squares);
    for (osp_tensor id = 0; id < loop.given.net.count; id++)
        if (exact[id].has_gradient)
            exact_update(&exact[id], spec(id)->elements, &GROUPS[spec(id)->role.group],
                         fmin(1, CLIPPING / (norm + 1e-6)));
    EXPECT_OK(caller_step(&loop));
    cr_assert(loop.last_step.applied);
    cr_assert_float_eq(loop.last_step.gradient_norm, norm, norm * 1e-7);
}

/* A few roundings of fp32 near 1. Decay alone moves a weight by 2e-3 a step. */
static void expect_near(osp_tensor id, osp_part part, const double *expected) {
    read_part(id, part);
    for (int64_t i = 0; i < spec(id)->elements; i++)
        if (!(fabs(values[i] - expected[i]) <= 2e-6))
            cr_assert_fail("part %d of %s has %.9g, not %.9g", part, spec(id)->role.name, values[i],
                           expected[i]);
}

static void compare_and_close(void) {
    for (osp_tensor id = 0; id < loop.given.net.count; id++) {
        if (id == OPAQUE || spec(id)->elements == 0)
            continue;
        expect_near(id, OSP_MASTER, exact[id].master);
        expect_near(id, OSP_EXP_AVG, exact[id].exp_avg);
        expect_near(id, OSP_EXP_AVG_SQ, exact[id].exp_avg_sq);
        expect_near(id, OSP_GRADIENT, exact[id].gradient);
        osp_tensor_status status;
        EXPECT_OK(osp_tensor_query(loop.engine, id, &status));
        cr_assert_eq(status.updates, exact[id].updates);
    }
    caller_close(&loop);
    free(exact);
}

static void train(int passes, uint32_t unused) {
    for (int i = 0; i < STEPS * passes; i++) {
        EXPECT_OK(caller_pass(&loop, unused));
        if ((i + 1) % passes == 0)
            step();
    }
}

/* Heads a body that runs on `given`, once in memory and once from disk. */
#define REFERENCE_TEST(name, ...)                                                                  \
    static void name(void);                                                                        \
    Test(reference, name##_in_memory) {                                                            \
        start((setup){__VA_ARGS__});                                                               \
        name();                                                                                    \
        compare_and_close();                                                                       \
    }                                                                                              \
    Test(reference, name##_on_disk) {                                                              \
        start(paged_out((setup){__VA_ARGS__}));                                                    \
        name();                                                                                    \
        compare_and_close();                                                                       \
    }                                                                                              \
    static void name(void)

REFERENCE_TEST(clipped_steps_match, .net = LARGE_MODEL) {
    train(1, 0);
    cr_assert_gt(loop.last_step.gradient_norm, CLIPPING);
}

REFERENCE_TEST(a_small_norm_is_not_clipped, .net = SMALL_MODEL) {
    train(1, ~(1U << 1 | 1U << 7));
    cr_assert_lt(loop.last_step.gradient_norm, CLIPPING);
}

REFERENCE_TEST(accumulated_steps_match, .accumulation = 3) {
    train(3, 0);
}

REFERENCE_TEST(the_loss_scale_is_undone, .accumulation = 2, .fp16 = "\"loss_scale\": 128") {
    train(2, 0);
    EXPECT_OK(caller_pass(&loop, 0));
}

REFERENCE_TEST(a_tensor_with_no_gradient_skips_the_step, .net = SMALL_MODEL) {
    train(1, 0);
    train(1, 1U << TRAINED);
    train(1, 0);
}

REFERENCE_TEST(a_cleared_gradient_is_forgotten, .net = SMALL_MODEL) {
    EXPECT_OK(caller_pass(&loop, ~(1U << TRAINED)));
    EXPECT_OK(osp_grad_clear(loop.engine, TRAINED));
    memset(exact[TRAINED].gradient, 0, sizeof exact->gradient);
    train(1, 0);
}

REFERENCE_TEST(a_frozen_tensor_can_be_trained_later, .net = SMALL_MODEL) {
    train(1, 0);
    EXPECT_OK(caller_backward(&loop, FROZEN, 0));
    train(1, 0);
    cr_assert_eq(exact[FROZEN].updates, 1);
}

REFERENCE_TEST(freezing_loses_no_state, .net = SMALL_MODEL) {
    train(1, 0);
    osp_role role = spec(TRAINED)->role;
    role.frozen = true;
    EXPECT_OK(osp_tensor_set_role(loop.engine, TRAINED, &role));
    train(1, 1U << TRAINED);
    EXPECT_OK(osp_tensor_set_role(loop.engine, TRAINED, &spec(TRAINED)->role));
    train(1, 0);
}

REFERENCE_TEST(an_unplanned_second_pass_is_summed_in_fp32, .net = SMALL_MODEL) {
    train(1, 0);
    train(2, 0);
    train(1, 0);
}
