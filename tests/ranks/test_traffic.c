/* What each rank holds and sends, and what ZeRO++ saves. */
#include "kernels/formulas.h"
#include "tests/ranks/job.h"

enum {
    LAYER = 4 * GRAIN_ELEMENTS,
    SMALL = 8, /* the id of the largest tensor that is never quantised */
    MODEL_BYTES = 2 * (8 * LAYER + GRAIN_ELEMENTS),
};

static const tensor_spec LAYERS[] = {
    {OSP_BF16, LAYER, {0}}, {OSP_BF16, LAYER, {0}}, {OSP_BF16, LAYER, {0}},
    {OSP_BF16, LAYER, {0}}, {OSP_BF16, LAYER, {0}}, {OSP_BF16, LAYER, {0}},
    {OSP_BF16, LAYER, {0}}, {OSP_BF16, LAYER, {0}}, {OSP_BF16, GRAIN_ELEMENTS, {0}},
};

static rank_job job_of(job_shape shape, const char *zero) {
    return (rank_job){.shape = shape, .given = {.net = {LAYERS, LENGTH(LAYERS)}, .zero = zero}};
}

Test(ranks_traffic, each_rank_holds_one_shard_of_the_state) {
    for (size_t stage = 0; stage < LENGTH(STAGES); stage++) {
        rank_job job = job_of(TWO_BY_TWO, STAGES[stage]);
        job_run(&job);
        for (int rank = 0; rank < 4; rank++)
            cr_assert_eq(job.stats[rank].tiers[OSP_TIER_DEVICE].state_bytes, 5 * MODEL_BYTES / 4);
    }
}

/* In models a step, from the first of two nodes. Half of each transfer is for the other node. */
static double leaving_node(const char *zero, uint64_t *digest) {
    rank_job job = job_of(TWO_BY_TWO, zero);
    *digest = job_run(&job);
    uint64_t sent = job.stats[0].sent_off_node_bytes + job.stats[2].sent_off_node_bytes;
    return (double)sent / MODEL_BYTES / JOB_STEPS;
}

Test(ranks_traffic, zero_plus_plus_sends_less_between_nodes) {
    uint64_t plain, secondary, quantized;
    double most = leaving_node(STAGE(3), &plain);
    /* The weights once, and the node's sums of gradients in fp32. */
    cr_assert_float_eq(leaving_node(HPZ, &secondary), (1 + 2) / 2.0, 1e-9);
    cr_assert_gt(most, 1.75);
    cr_assert_eq(secondary, plain);
    cr_assert_lt(leaving_node(HPZ QUANTIZED, &quantized), 0.85 / 2);
    cr_assert_neq(quantized, plain);
}

Test(ranks_traffic, nothing_is_quantised_within_a_node) {
    rank_job plain = job_of((job_shape){.size = 2}, STAGE(3));
    rank_job asked = job_of((job_shape){.size = 2}, STAGE(3) QUANTIZED);
    cr_assert_eq(job_run(&asked), job_run(&plain));
    cr_assert_eq(asked.stats[0].sent_off_node_bytes, 0);
}

static osp_status expect_error_between(const char *what, const void *got, osp_dtype dtype,
                                       const void *exact, size_t count, double most) {
    double largest = 0, error = 0;
    for (size_t i = 0; i < count; i++) {
        double value = load_value(OSP_BF16, exact, i);
        double apart = fabs(load_value(dtype, got, i) - value);
        largest = fmax(largest, fabs(value));
        error = apart <= error ? error : apart;
    }
    if (error <= most * largest && error >= most * largest / 4)
        return OSP_OK;
    return FAIL(OSP_ERROR_CORRUPT, "%s are off by %g of the largest", what, error / largest);
}

/* Every rank gives the exact weights as its gradient, so they are the mean too. */
static osp_status check_tensor(caller *self, osp_tensor id, void *exact, float *mean) {
    size_t count = LAYERS[id].elements;
    double bf16 = 1.0 / 256, rounds = id != SMALL;
    const void *leased;
    TRY(osp_read(self->engine, id, OSP_WEIGHTS, 0, count, exact));
    TRY(osp_acquire(self->engine, &id, 1, NULL, &leased));
    TRY(expect_error_between("weights", leased, OSP_BF16, exact, count,
                             rounds * (0.5 / 127 + bf16)));
    TRY(osp_release(self->engine, &id, 1, NULL));
    TRY(osp_grad_add(self->engine, id, exact, NULL));
    TRY(osp_sync(self->engine));
    TRY(osp_read(self->engine, id, OSP_GRADIENT, 0, count, mean));
    return expect_error_between("gradients", mean, OSP_FP32, exact, count,
                                rounds * (0.5 / 7 + bf16));
}

static osp_status check_rounding(caller *self, int rank) {
    static uint16_t exact[MOST_RANKS][LAYER];
    static float means[MOST_RANKS][LAYER];
    TRY(check_tensor(self, 0, exact[rank], means[rank]));
    TRY(check_tensor(self, SMALL, exact[rank], means[rank]));
    exact[rank][LAYER - 1] = rank == 1 ? 0x7f80 : 0; /* infinity */
    TRY(osp_grad_add(self->engine, 1, exact[rank], NULL));
    TRY(caller_step(self));
    return self->last_step.applied ? FAIL(OSP_ERROR_CORRUPT, "an overflow was lost") : OSP_OK;
}

Test(ranks_traffic, large_tensors_are_rounded_by_half_a_code_and_small_ones_not_at_all) {
    job_shape shapes[] = {TWO_BY_TWO, {2, {1, 2}, false}};
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        rank_job job = job_of(shapes[i], STAGE(3) QUANTIZED);
        job.work = check_rounding;
        job_run(&job);
    }
}
