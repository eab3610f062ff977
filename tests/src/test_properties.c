/* Random models, budgets and orders of calls, against plain arrays of doubles. */
#include "src/checkpoint/paths.h"
#include "tests/support/caller.h"
#include "tests/support/random.h"
#include "tests/support/scratch.h"

#include <inttypes.h>
#include <math.h>

enum {
    MOST_TENSORS = 6,
    MOST_ELEMENTS = 3 * GRAIN_ELEMENTS,
    CALLS = 80,
};

typedef struct {
    double parts[OSP_GRADIENT + 1][MOST_ELEMENTS]; /* OSP_WEIGHTS is unused */
    bool has_gradient;
    int updates;
} plain_tensor;

static tensor_spec specs[MOST_TENSORS];
static plain_tensor plain[MOST_TENSORS], saved[MOST_TENSORS];
static float values[MOST_ELEMENTS];
static char narrow[MOST_ELEMENTS * sizeof(float)];
static setup shape;
static caller loop;
static uint64_t seed, random_state;

static uint64_t draw(uint64_t bound) {
    return random_below(&random_state, bound);
}

/* Exact in every dtype, and so are sums of a few. */
static float draw_eighths(void) {
    return (float)(1 + draw(24)) / 8;
}

static void draw_model(void) {
    static const int64_t scales[] = {2, 300, GRAIN_ELEMENTS + 2, MOST_ELEMENTS};
    shape = (setup){{specs, 1 + draw(MOST_TENSORS)}, .accumulation = 2, .on_test_device = false};
    for (size_t i = 0; i < shape.net.count; i++) {
        specs[i].dtype = draw(OSP_BYTES);
        specs[i].elements = (int64_t)draw(scales[draw(LENGTH(scales))]);
        specs[i].role = (osp_role){.unit = draw(3), .group = draw(LENGTH(GROUPS))};
    }
    memset(plain, 0, sizeof plain);
}

static void open_somewhere(void) {
    setup given = seeded_placement(shape, random_next(&random_state));
    EXPECT_OK(caller_open(&loop, &given));
    EXPECT_OK(osp_commit(loop.engine));
}

static void expect_close(osp_tensor id, osp_part part, uint64_t first, uint64_t count) {
    static const double last_places[] = {[OSP_FP32] = 0, [OSP_BF16] = 0x1p-8, [OSP_FP16] = 0x1p-11};
    double rounding = part == OSP_WEIGHTS ? last_places[specs[id].dtype] : 0;
    const double *expected = plain[id].parts[part == OSP_WEIGHTS ? OSP_MASTER : part] + first;
    for (uint64_t i = 0; i < count; i++)
        if (!(fabs(values[i] - expected[i]) <= 2e-5 + (rounding + 2e-6) * fabs(expected[i])))
            cr_assert_fail("seed %" PRIu64 ", tensor %u, part %d, element %" PRIu64 ": %g, not %g",
                           seed, id, part, first + i, values[i], expected[i]);
}

static void check_range(osp_tensor id, osp_part part, uint64_t first, uint64_t count) {
    EXPECT_OK(osp_read(loop.engine, id, part, first, count, narrow));
    values_to_fp32(part == OSP_WEIGHTS ? specs[id].dtype : OSP_FP32, narrow, 1, values, count);
    expect_close(id, part, first, count);
}

static void check_lease(osp_tensor id) {
    const void *weights;
    EXPECT_OK(osp_acquire(loop.engine, &id, 1, NULL, &weights));
    values_to_fp32(specs[id].dtype, weights, 1, values, specs[id].elements);
    EXPECT_OK(osp_release(loop.engine, &id, 1, NULL));
    expect_close(id, OSP_WEIGHTS, 0, specs[id].elements);
}

static void write_range(osp_tensor id, osp_part part, uint64_t first, uint64_t count) {
    double *kept = plain[id].parts[part == OSP_WEIGHTS ? OSP_MASTER : part] + first;
    /* A new sign, since a weight that does not change keeps its master. */
    for (uint64_t i = 0; i < count; i++)
        kept[i] = values[i] = (kept[i] > 0 && part != OSP_EXP_AVG_SQ ? -1.F : 1.F) * draw_eighths();
    values_from_fp32(part == OSP_WEIGHTS ? specs[id].dtype : OSP_FP32, narrow, 1, values, count);
    EXPECT_OK(osp_write(loop.engine, id, part, first, count, narrow));
}

static void add_gradient(osp_tensor id) {
    for (int64_t i = 0; i < specs[id].elements; i++) {
        values[i] = draw_eighths() - 1.5F;
        plain[id].parts[OSP_GRADIENT][i] += values[i];
    }
    plain[id].has_gradient = true;
    values_from_fp32(specs[id].dtype, narrow, 1, values, specs[id].elements);
    EXPECT_OK(osp_grad_add(loop.engine, id, narrow, NULL));
}

static void forget_gradient(plain_tensor *t) {
    memset(t->parts[OSP_GRADIENT], 0, sizeof t->parts[OSP_GRADIENT]);
    t->has_gradient = false;
}

static void plain_adam(plain_tensor *t, int64_t elements, const osp_adam *a, double clip) {
    t->updates++;
    double first = a->bias_correction ? 1 - pow(a->beta1, t->updates) : 1;
    double second = a->bias_correction ? 1 - pow(a->beta2, t->updates) : 1;
    for (int64_t i = 0; i < elements; i++) {
        double *w = &t->parts[OSP_MASTER][i], *m = &t->parts[OSP_EXP_AVG][i];
        double *v = &t->parts[OSP_EXP_AVG_SQ][i], g = clip * t->parts[OSP_GRADIENT][i];
        if (a->decoupled_decay)
            *w *= 1 - a->lr * a->weight_decay;
        else
            g += a->weight_decay * *w;
        *m = a->beta1 * *m + (1 - a->beta1) * g;
        *v = a->beta2 * *v + (1 - a->beta2) * g * g;
        *w -= a->lr * *m / first / (sqrt(*v / second) + a->eps);
    }
}

static void step(void) {
    double squares = 0;
    for (size_t id = 0; id < shape.net.count; id++)
        for (int64_t i = 0; i < specs[id].elements; i++)
            squares += plain[id].parts[OSP_GRADIENT][i] * plain[id].parts[OSP_GRADIENT][i];
    EXPECT_OK(caller_step(&loop));
    cr_assert_float_eq(loop.last_step.gradient_norm, sqrt(squares), 1e-3, "seed %" PRIu64, seed);
    for (size_t id = 0; id < shape.net.count; id++) {
        if (plain[id].has_gradient)
            plain_adam(&plain[id], specs[id].elements, &GROUPS[specs[id].role.group],
                       fmin(1, CLIPPING / (sqrt(squares) + 1e-6)));
        forget_gradient(&plain[id]);
    }
}

static void save(void) {
    EXPECT_OK(osp_save(loop.engine, path_join(scratch_folder(), "saved").text, "tag", NULL));
    memcpy(saved, plain, sizeof saved);
    for (size_t id = 0; id < shape.net.count; id++)
        forget_gradient(&saved[id]);
}

static void load(bool elsewhere) {
    if (elsewhere) {
        caller_close(&loop);
        open_somewhere();
    }
    EXPECT_OK(osp_load(loop.engine, path_join(scratch_folder(), "saved").text, NULL, NULL));
    memcpy(plain, saved, sizeof plain);
}

static void make_a_call(void) {
    osp_tensor id = draw(shape.net.count);
    uint64_t elements = specs[id].elements, first = draw(2) ? 0 : draw(elements + 1);
    uint64_t count = draw(2) ? elements - first : draw(elements - first + 1), choice = draw(40);
    if (choice < 12) {
        add_gradient(id);
    } else if (choice < 18) {
        step();
    } else if (choice < 24) {
        check_lease(id);
    } else if (choice < 31) {
        check_range(id, draw(OSP_GRADIENT + 1), first, count);
    } else if (choice < 36) {
        write_range(id, draw(OSP_GRADIENT), first, count);
    } else if (choice < 38) {
        EXPECT_OK(osp_grad_clear(loop.engine, id));
        forget_gradient(&plain[id]);
    } else if (choice < 39) {
        save();
    } else {
        load(draw(2));
    }
}

Test(properties, any_job_matches_plain_arrays, .timeout = 600) {
    for (seed = 0; seed < SEEDS(100); seed++) {
        random_state = seed;
        draw_model();
        open_somewhere();
        save();
        for (int call = 0; call < CALLS; call++)
            make_a_call();
        for (osp_tensor id = 0; id < shape.net.count; id++)
            for (osp_part part = OSP_WEIGHTS; part <= OSP_GRADIENT; part++)
                check_range(id, part, 0, specs[id].elements);
        caller_close(&loop);
    }
}
