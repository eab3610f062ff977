/* The shards hold the mean of the ranks' gradients, taken here in double precision. Given that
 * mean, a step must give the bits that one rank gives. */
#include "kernels/formulas.h"
#include "tests/ranks/job.h"

#include <pthread.h>

enum {
    MOST_ELEMENTS = 3 * GRAIN_ELEMENTS,
    SCALAR = 1,
};

typedef struct {
    double sum[MOST_ELEMENTS], magnitude[MOST_ELEMENTS];
    bool has_gradient;
} exact_gradient;

static exact_gradient exact[SMALL_COUNT];
static pthread_mutex_t exact_lock = PTHREAD_MUTEX_INITIALIZER;
static float values[MOST_ELEMENTS];
static caller alone;
static uint32_t unused_by[MOST_RANKS];

static const tensor_spec *spec(osp_tensor id) {
    return &SMALL_MODEL.tensors[id];
}

static void note_gradient(osp_tensor id, const void *weights, const void *gradient) {
    (void)weights;
    pthread_mutex_lock(&exact_lock);
    for (int64_t i = 0; i < spec(id)->elements; i++) {
        double value = load_value(spec(id)->dtype, gradient, i);
        exact[id].sum[i] += value;
        exact[id].magnitude[i] += fabs(value);
    }
    exact[id].has_gradient = true;
    pthread_mutex_unlock(&exact_lock);
}

/* Also gives the gradient to the engine of one rank. */
static osp_status check_mean(const caller *self, osp_tensor id) {
    static const double roundings[] = {0x1p-22, 0x1p-7, 0x1p-10};
    int ranks = self->given.options.communicator->size;
    uint64_t count = spec(id)->elements;
    osp_tensor_status status;
    TRY(osp_tensor_query(self->engine, id, &status));
    if (count > 0 && status.has_gradient != exact[id].has_gradient)
        return FAIL(OSP_ERROR_CORRUPT, "%s has a gradient or lacks one", spec(id)->role.name);
    if (!status.has_gradient)
        return OSP_OK;
    TRY(osp_read(self->engine, id, OSP_GRADIENT, 0, count, values));
    for (uint64_t i = 0; i < count; i++) {
        double allowed = exact[id].magnitude[i] / ranks * roundings[spec(id)->dtype] + 1e-7;
        if (!(fabs(values[i] - exact[id].sum[i] / ranks) <= allowed))
            return FAIL(OSP_ERROR_CORRUPT, "element %d of %s is %g, not %g", (int)i,
                        spec(id)->role.name, values[i], exact[id].sum[i] / ranks);
    }
    memset(&exact[id], 0, sizeof exact[id]);
    return count ? osp_write(alone.engine, id, OSP_GRADIENT, 0, count, values)
                 : osp_grad_add(alone.engine, id, NULL, NULL);
}

static osp_status check_lease(const caller *self, osp_tensor id) {
    const void *weights;
    TRY(osp_read(alone.engine, id, OSP_WEIGHTS, 0, spec(id)->elements, values));
    TRY(osp_acquire(self->engine, &id, 1, NULL, &weights));
    size_t bytes = spec(id)->elements * dtype_bytes(spec(id)->dtype);
    if (bytes > 0 && memcmp(weights, values, bytes) != 0)
        return FAIL(OSP_ERROR_CORRUPT, "%s was leased with wrong weights", spec(id)->role.name);
    return osp_release(self->engine, &id, 1, NULL);
}

static osp_status train_beside_one_rank(caller *self, int rank) {
    self->watch = note_gradient;
    for (int step = 0; step < JOB_STEPS; step++) {
        for (int pass = 0; pass == 0 || pass < self->given.accumulation; pass++)
            TRY(caller_pass(self, unused_by[rank]));
        TRY(osp_sync(self->engine));
        for (osp_tensor id = 0; id < SMALL_COUNT && rank == 1; id++)
            TRY(check_mean(self, id));
        TRY(caller_step(self));
        if (rank != 1)
            continue;
        TRY(caller_step(&alone));
        if (!(fabs(self->last_step.gradient_norm / alone.last_step.gradient_norm - 1) < 1e-12))
            return FAIL(OSP_ERROR_CORRUPT, "the norm is not that of all shards");
        for (osp_tensor id = 0; id < SMALL_COUNT; id++)
            TRY(check_lease(self, id));
    }
    return OSP_OK;
}

static void expect_match(job_shape shape, setup given) {
    /* Sums over micro-batches are kept in fp32 from stage 2 on. */
    caller_start(&alone, &(setup){.accumulation = 2});
    rank_job job = {.shape = shape, .given = given, .work = train_beside_one_rank};
    job_run(&job);
    uint64_t state;
    EXPECT_OK(caller_state(&alone, &state));
    cr_assert_eq(job.states[0], state, "%d ranks with %s", shape.size, given.zero);
    caller_close(&alone);
}

static void expect_match_at_each_stage(job_shape shape, int accumulation) {
    for (size_t stage = 0; stage < LENGTH(STAGES); stage++)
        expect_match(shape, (setup){.zero = STAGES[stage], .accumulation = accumulation});
}

Test(ranks_reference, one_node) {
    expect_match_at_each_stage((job_shape){.size = 2}, 1);
    expect_match_at_each_stage((job_shape){.size = 3}, 2);
}

Test(ranks_reference, several_nodes) {
    expect_match_at_each_stage(TWO_BY_TWO, 2);
    expect_match((job_shape){3, {1, 2, 3}, false}, (setup){.zero = STAGE(3)});
    expect_match((job_shape){6, {1, 2, 2, 1, 3, 3}, false}, (setup){.zero = HPZ});
    expect_match((job_shape){.size = 4}, (setup){.zero = HPZ});
}

Test(ranks_reference, tensors_that_only_some_ranks_train) {
    unused_by[0] = 1U << TRAINED | 1U << 7 | 1U << 8;
    unused_by[1] = 1U << SCALAR | 1U << 7 | 1U << 8;
    unused_by[2] = ~(1U << 8);
    expect_match_at_each_stage((job_shape){.size = 3}, 1);
}

/* ---- What one rank does alone ---- */

static osp_status overflow_on_one_rank(caller *self, int rank) {
    const float gradient = rank == 2 ? INFINITY : 1;
    TRY(caller_pass(self, 1U << SCALAR));
    TRY(osp_grad_add(self->engine, SCALAR, &gradient, NULL));
    TRY(caller_step(self));
    double scale;
    TRY(osp_loss_scale(self->engine, &scale));
    return !self->last_step.applied && scale == 8 ? OSP_OK
                                                  : FAIL(OSP_ERROR_CORRUPT, "no step was skipped");
}

static uint64_t untrained_state(void) {
    uint64_t state;
    caller_start(&alone, &(setup){0});
    EXPECT_OK(caller_state(&alone, &state));
    caller_close(&alone);
    return state;
}

Test(ranks_reference, an_overflow_on_one_rank_skips_the_step_on_all) {
    for (size_t stage = 0; stage < LENGTH(STAGES); stage++) {
        rank_job job = {.shape = TWO_BY_TWO, .work = overflow_on_one_rank};
        job.given.zero = STAGES[stage];
        job.given.fp16 = "\"initial_scale_power\": 4, \"hysteresis\": 1";
        job_run(&job);
        cr_assert_eq(job.states[0], untrained_state());
    }
}

/* Across the ends of shards. Each rank offers other values. */
static osp_status write_every_part(caller *self, int rank) {
    for (osp_part part = OSP_WEIGHTS; part <= OSP_GRADIENT; part++)
        TRY(caller_write(self, TRAINED, part, 1000 * part + 7, GRAIN_ELEMENTS, part + 100 * rank));
    TRY(caller_step(self));
    return caller_write(self, OPAQUE, OSP_WEIGHTS, 3, 15000, rank);
}

Test(ranks_reference, writes_take_the_values_of_rank_0) {
    uint64_t expected;
    caller_start(&alone, &(setup){0});
    EXPECT_OK(write_every_part(&alone, 0));
    EXPECT_OK(caller_state(&alone, &expected));
    caller_close(&alone);
    for (size_t stage = 0; stage < LENGTH(STAGES); stage++) {
        rank_job job = {.shape = TWO_BY_TWO, .given.zero = STAGES[stage], .work = write_every_part};
        job_run(&job);
        cr_assert_eq(job.states[0], expected);
    }
}
