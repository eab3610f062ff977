/* Given the ranks and nodes, nothing else changes a bit: not the stage, the placement, the timing
 * of the device or the order in which each rank asks for its units. */
#include "tests/ranks/job.h"

#include <inttypes.h>

static uint64_t digest_of(job_shape shape, setup given) {
    return job_run(&(rank_job){.shape = shape, .given = given});
}

static const job_shape SHAPES[] = {{.size = 2}, {.size = 3}, {4, {1, 2, 1, 2}, false}};

Test(ranks_bits, every_stage_gives_the_same_bits_in_memory_and_on_disk) {
    for (const job_shape *shape = SHAPES; shape < SHAPES + LENGTH(SHAPES); shape++) {
        uint64_t expected = digest_of(*shape, (setup){.net = LARGE_MODEL, .zero = STAGE(0)});
        for (size_t stage = 1; stage < LENGTH(STAGES); stage++) {
            rank_job job = {.shape = *shape,
                            .given = on_disk((setup){.net = LARGE_MODEL, .zero = STAGES[stage]})};
            cr_assert_eq(job_run(&job), expected, "%d ranks, stage %zu", shape->size, stage);
            for (int rank = 0; rank < shape->size; rank++)
                cr_assert_gt(job.stats[rank].disk_read_bytes, 2 * MIB);
        }
    }
}

Test(ranks_bits, a_communicator_for_one_thread_gives_the_same_bits) {
    job_shape alone = TWO_BY_TWO;
    alone.one_thread = true;
    uint64_t expected = digest_of(TWO_BY_TWO, (setup){0});
    cr_assert_eq(digest_of(alone, (setup){0}), expected);
    cr_assert_eq(digest_of(alone, (setup){.on_test_device = true}), expected);
}

Test(ranks_bits, uneven_nodes_count_each_rank_as_one) {
    cr_assert_eq(digest_of((job_shape){3, {1, 1, 2}, false}, (setup){0}),
                 digest_of((job_shape){3, {1, 2, 3}, false}, (setup){0}));
}

static const setup RECIPES[] = {
    {.zero = STAGE(1), .accumulation = 2},
    {.zero = STAGE(2), .accumulation = 2},
    {.zero = STAGE(3)},
    {.zero = HPZ QUANTIZED},
};

static rank_job seeded_job(uint64_t seed) {
    setup given = RECIPES[seed % LENGTH(RECIPES)];
    given.on_test_device = true;
    given.device.seed = seed;
    given.weights = given.optimizer = OSP_TIER_HOST;
    return (rank_job){.shape = TWO_BY_TWO, .given = seed % 3 ? given : on_disk(given)};
}

Test(ranks_bits, the_test_device_gives_the_bits_of_the_host) {
    uint64_t expected[LENGTH(RECIPES)];
    for (size_t i = 0; i < LENGTH(RECIPES); i++)
        expected[i] = digest_of(TWO_BY_TWO, RECIPES[i]);
    for (uint64_t seed = 0; seed < SEEDS(40); seed++) {
        rank_job job = seeded_job(seed);
        cr_assert_eq(job_run(&job), expected[seed % LENGTH(RECIPES)], "seed %" PRIu64, seed);
    }
}

Test(ranks_bits, the_exchange_stream_needs_its_waits) {
    uint64_t expected = digest_of(TWO_BY_TWO, RECIPES[2]);
    for (uint64_t seed = 2; seed < 200; seed += LENGTH(RECIPES)) {
        rank_job job = seeded_job(seed);
        job.given.device.ignored_waits = IGNORE_EXCHANGE_WAITS;
        if (job_run(&job) != expected)
            return;
    }
    cr_assert_fail("no seed notices that the waits are gone");
}

/* Many units, so that the window holds only a few. */
static const tensor_spec LAYERS[] = {
    {OSP_BF16, 5000, {0}}, {OSP_FP32, 2500, {0}}, {OSP_FP16, 5000, {0}}, {OSP_BF16, 4999, {0}},
    {OSP_BF16, 5000, {0}}, {OSP_FP32, 2499, {0}}, {OSP_FP16, 5000, {0}}, {OSP_BF16, 5000, {0}},
};

/* Each tensor has one rank's gradient, so no order regroups a sum. Every rank reads them all, and
 * keeps reading a lease of its own while it serves the others. */
static osp_status train_from(caller *self, int rank, osp_tensor start) {
    const osp_tensor held = (osp_tensor)rank;
    for (int step = 0; step < JOB_STEPS; step++) {
        const void *held_weights, *weights;
        TRY(osp_acquire(self->engine, &held, 1, NULL, &held_weights));
        for (osp_tensor i = 0; i < LENGTH(LAYERS); i++) {
            osp_tensor id = (start * (step + 1) + i) % LENGTH(LAYERS);
            TRY(osp_acquire(self->engine, &id, 1, NULL, &weights));
            caller_look(self, id, weights, 0, 0);
            caller_look(self, held, held_weights, 0, 0);
            TRY(osp_release(self->engine, &id, 1, NULL));
            self->tags = id;
            if (id % 3 == held)
                TRY(caller_backward(self, id, 0));
        }
        TRY(osp_release(self->engine, &held, 1, NULL));
        TRY(caller_step(self));
    }
    return OSP_OK;
}

static osp_status train_in_one_order(caller *self, int rank) {
    return train_from(self, rank, 0);
}

static osp_status train_in_own_order(caller *self, int rank) {
    return train_from(self, rank, 3 * (osp_tensor)rank);
}

Test(ranks_bits, ranks_may_use_units_in_different_orders) {
    rank_job job = {.shape.size = 3, .given.net = {LAYERS, LENGTH(LAYERS)}};
    job.work = train_in_one_order;
    uint64_t expected = job_run(&job);
    job.work = train_in_own_order;
    for (uint64_t seed = 0; seed < SEEDS(20); seed++) {
        job.given.on_test_device = seed > 0;
        job.given.device.seed = seed;
        cr_assert_eq(job_run(&job), expected, "seed %" PRIu64, seed);
    }
}
