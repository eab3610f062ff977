/* Where the bytes go, and how many move. caller_close checks each job's peaks besides. */
#include "tests/support/caller.h"

#include <stdio.h>

enum {
    LAYERS = 16,
    LAYER_ELEMENTS = 8 * GRAIN_ELEMENTS,
    PARAMETERS = LAYERS * LAYER_ELEMENTS,
    MEASURED_STEPS = 3,
};

static caller loop;

/* Two bf16 tensors to a unit, on disk. */
static setup layered(void) {
    static tensor_spec layers[LAYERS];
    for (uint32_t i = 0; i < LAYERS; i++)
        layers[i] = (tensor_spec){OSP_BF16, LAYER_ELEMENTS, {.unit = 1 + i / 2}};
    return (setup){{layers, LAYERS},
                   .weights = OSP_TIER_DISK,
                   .optimizer = OSP_TIER_DISK,
                   .threads = 2,
                   .queue_depth = 2};
}

/* The least host memory, with the default window. */
static setup barely_cached(void) {
    setup given = layered();
    given.host_bytes = least_budget(given, OSP_TIER_HOST);
    return given;
}

static double bytes_per_parameter_and_step(setup given) {
    caller_start(&loop, &given);
    /* No wait at either end: it would force updates that a running job leaves to the window. */
    EXPECT_OK(caller_train(&loop, 2));
    EXPECT_OK(caller_pass(&loop, 0));
    EXPECT_OK(osp_wait(loop.engine));
    osp_statistics before = caller_stats(&loop);
    for (int i = 0; i < MEASURED_STEPS; i++) {
        EXPECT_OK(caller_step(&loop));
        EXPECT_OK(caller_pass(&loop, 0));
    }
    EXPECT_OK(osp_wait(loop.engine));
    osp_statistics after = caller_stats(&loop);
    caller_close(&loop);
    return (double)(after.disk_read_bytes + after.disk_written_bytes - before.disk_read_bytes -
                    before.disk_written_bytes) /
           PARAMETERS / MEASURED_STEPS;
}

/* The window saves some reading of weights where a pass turns round. */
Test(traffic, with_nothing_cached_a_step_moves_27_bytes_a_parameter) {
    double bytes = bytes_per_parameter_and_step(barely_cached());
    cr_assert(bytes >= 25 && bytes <= 27, "%g", bytes);
}

/* Beside the largest lanes that fit in half of the budget, which take 9/16 of a cache this small.
 */
static setup with_room_for(uint64_t bytes_a_parameter) {
    setup given = layered();
    given.host_bytes = bytes_a_parameter * PARAMETERS * 25 / 16 + 64 * KIB;
    return given;
}

Test(traffic, with_room_for_the_weights_a_step_moves_21_bytes_a_parameter) {
    cr_assert_eq(bytes_per_parameter_and_step(with_room_for(2)), 21);
}

Test(traffic, with_room_for_the_masters_a_step_moves_17_bytes_a_parameter) {
    cr_assert_eq(bytes_per_parameter_and_step(with_room_for(4)), 17);
}

Test(traffic, every_step_writes_half_of_the_moments) {
    setup given = with_room_for(2);
    caller_start(&loop, &given);
    for (int step = 0; step < 4; step++) {
        uint64_t before = caller_stats(&loop).disk_written_bytes;
        EXPECT_OK(caller_train(&loop, 1));
        EXPECT_OK(osp_wait(loop.engine));
        /* Gradients 2, remainders 2 and moments 4. */
        cr_assert_eq(caller_stats(&loop).disk_written_bytes - before, 8 * PARAMETERS);
    }
    caller_close(&loop);
}

static uint64_t written_by_two_steps(uint32_t unused) {
    uint64_t before = caller_stats(&loop).disk_written_bytes;
    for (int step = 0; step < 2; step++) {
        EXPECT_OK(caller_pass(&loop, unused));
        EXPECT_OK(caller_step(&loop));
    }
    EXPECT_OK(osp_wait(loop.engine));
    return caller_stats(&loop).disk_written_bytes - before;
}

Test(traffic, a_tensor_that_stops_training_lets_its_partner_lag) {
    const uint32_t first_partners = 0x5555;
    setup given = with_room_for(2);
    uint64_t digests[2];
    for (int on_disk = 0; on_disk < 2; on_disk++) {
        caller_start(&loop, on_disk ? &given : &(setup){.net = given.net});
        EXPECT_OK(caller_train(&loop, 1));
        for (int i = 0; i < 3; i++)
            written_by_two_steps(first_partners);
        cr_assert_eq(written_by_two_steps(first_partners), on_disk ? 8 * PARAMETERS : 0);
        digests[on_disk] = caller_finish(&loop);
    }
    cr_assert_eq(digests[0], digests[1]);
}

Test(traffic, gradients_that_widen_give_their_spares_back) {
    setup given = barely_cached();
    caller_start(&loop, &given);
    EXPECT_OK(caller_train(&loop, 1));
    cr_assert_eq(caller_stats(&loop).tiers[OSP_TIER_DISK].gradient_bytes, 3 * PARAMETERS);
    EXPECT_OK(caller_pass(&loop, 0));
    EXPECT_OK(caller_pass(&loop, 0));
    cr_assert_eq(caller_stats(&loop).tiers[OSP_TIER_DISK].gradient_bytes, 4 * PARAMETERS);
    caller_close(&loop);
}

Test(traffic, start_up_writes_only_weights) {
    setup given = barely_cached();
    caller_start(&loop, &given);
    cr_assert_eq(caller_stats(&loop).disk_written_bytes, 2 * PARAMETERS);
    caller_close(&loop);
}

static uint64_t kernel_count(const char *key) {
    FILE *file = fopen("/proc/self/io", "re");
    if (!file)
        cr_skip_test("the kernel keeps no account of I/O");
    char line[64];
    uint64_t count = 0;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0)
            count = strtoull(line + strlen(key), NULL, 10);
    fclose(file);
    return count;
}

Test(traffic, offloaded_bytes_reach_the_disk) {
    setup given = barely_cached();
    caller_start(&loop, &given);
    if (kernel_count("write_bytes:") == 0) {
        caller_close(&loop);
        cr_skip_test("the build folder is not on a block device");
    }
    EXPECT_OK(caller_train(&loop, 2));
    EXPECT_OK(osp_wait(loop.engine));
    osp_statistics stats = caller_stats(&loop);
    cr_assert_eq(stats.tiers[OSP_TIER_DISK].held_bytes, 15 * PARAMETERS);
    cr_assert_geq(stats.disk_read_bytes, 10 * PARAMETERS);
    cr_assert_geq(stats.disk_written_bytes, 2 * 10 * PARAMETERS);
    cr_assert_geq(kernel_count("read_bytes:"), stats.disk_read_bytes);
    cr_assert_geq(kernel_count("write_bytes:"), stats.disk_written_bytes);
    caller_close(&loop);
}

Test(traffic, after_the_first_step_leases_are_prefetched) {
    setup given = barely_cached();
    caller_start(&loop, &given);
    EXPECT_OK(caller_train(&loop, 1));
    osp_statistics first = caller_stats(&loop);
    EXPECT_OK(caller_train(&loop, MEASURED_STEPS));
    osp_statistics last = caller_stats(&loop);
    cr_assert_geq(last.prefetched_leases - first.prefetched_leases,
                  2 * LAYERS * MEASURED_STEPS * 9 / 10, "%d on demand",
                  (int)(last.demand_leases - first.demand_leases));
    caller_close(&loop);
}

/* The placement tests train at the least budgets. */
Test(budget, slightly_less_than_the_least_is_refused) {
    for (uint64_t seed = 0; seed < 64; seed++) {
        setup given = with_slack(seeded_placement((setup){.on_test_device = seed & 2}, seed), 0, 0);
        osp_tier tier = seed % 2;
        uint64_t *budget = tier == OSP_TIER_HOST ? &given.host_bytes : &given.device_bytes;
        if (*budget == 1)
            continue;
        *budget -= *budget / 50; /* the message rounds up */
        EXPECT_OK(caller_open(&loop, &given));
        EXPECT_ERROR(osp_commit(loop.engine), OSP_ERROR_BUDGET, "needs at least");
        caller_close(&loop);
    }
}

Test(budget, weights_that_outgrow_their_floor_are_refused_when_written) {
    EXPECT_OK(caller_open(&loop, &(setup){.device_bytes = 100 * KIB}));
    EXPECT_ERROR(caller_load(&loop), OSP_ERROR_BUDGET, "overspill.device_memory is 100KiB");
    caller_close(&loop);
}

Test(budget, a_refused_commit_loses_no_weights) {
    setup given = paged_out((setup){0});
    EXPECT_OK(caller_open(&loop, &given));
    EXPECT_OK(caller_load(&loop));
    osp_tensor too_large;
    EXPECT_OK(osp_tensor_add(loop.engine, OSP_FP32, &(int64_t){MIB}, 1, NULL, &too_large));
    EXPECT_ERROR(osp_commit(loop.engine), OSP_ERROR_BUDGET, "needs at least");
    EXPECT_OK(osp_tensor_drop(loop.engine, too_large));
    EXPECT_OK(osp_commit(loop.engine));
    EXPECT_OK(caller_train(&loop, JOB_STEPS));
    cr_assert_eq(caller_finish(&loop), digest_of_job(&(setup){0}));
}

Test(budget, leases_that_cannot_fit_are_an_error_and_hold_nothing) {
    setup given = paged_out((setup){0});
    caller_start(&loop, &given);
    const void *weights[3];
    EXPECT_ERROR(osp_acquire(loop.engine, (osp_tensor[]){TRAINED, 2, 6}, 3, NULL, weights),
                 OSP_ERROR_BUDGET, "raise overspill.device_memory");
    EXPECT_OK(caller_train(&loop, JOB_STEPS));
    cr_assert_eq(caller_finish(&loop), digest_of_job(&(setup){0}));
}

Test(budget, unplanned_gradients_that_cannot_fit_are_refused_and_change_nothing) {
    setup given = with_slack((setup){0}, 0, 0);
    caller_start(&loop, &given);
    EXPECT_OK(caller_pass(&loop, 0));
    uint64_t before, after;
    EXPECT_OK(caller_state(&loop, &before));
    EXPECT_ERROR(caller_backward(&loop, TRAINED, 0), OSP_ERROR_BUDGET,
                 "gradient_accumulation_steps");
    EXPECT_ERROR(caller_backward(&loop, FROZEN, 0), OSP_ERROR_BUDGET, "frozen was frozen");
    EXPECT_OK(caller_state(&loop, &after));
    cr_assert_eq(before, after);
    caller_close(&loop);
}

Test(budget, a_dropped_tensor_gives_its_bytes_back) {
    for (uint64_t seed = 0; seed < 10; seed++) {
        setup given = seeded_placement((setup){.on_test_device = true}, seed);
        caller_start(&loop, &given);
        EXPECT_OK(caller_train(&loop, 1));
        for (osp_tensor id = 0; id < SMALL_COUNT; id++)
            EXPECT_OK(osp_tensor_drop(loop.engine, id));
        osp_statistics stats = caller_stats(&loop);
        for (const osp_tier_usage *t = stats.tiers; t < stats.tiers + OSP_TIER_COUNT; t++)
            cr_assert_eq(t->weight_bytes | t->gradient_bytes | t->state_bytes, 0);
        caller_close(&loop);
    }
}
