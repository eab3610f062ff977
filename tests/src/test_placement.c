/* Placement never changes the bits. */
#include "tests/support/caller.h"

#include <fenv.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>

static void expect_bits(setup given, uint64_t expected) {
    cr_assert_eq(digest_of_job(&given), expected,
                 "floors %d and %d, device_memory %" PRIu64 ", host_memory %" PRIu64, given.weights,
                 given.optimizer, given.device_bytes, given.host_bytes);
}

static void try_floors_and_budgets(setup given) {
    static const uint64_t slacks[][2] = {{0, 0},           {100 * KIB, 0}, {0, 300 * KIB},
                                         {300 * KIB, MIB}, {2 * MIB, 0},   {0, 4 * MIB}};
    uint64_t expected = digest_of_job(&given);
    for (given.weights = 0; given.weights < OSP_TIER_COUNT; given.weights++)
        for (given.optimizer = 0; given.optimizer < OSP_TIER_COUNT; given.optimizer++)
            for (size_t i = 0; i < LENGTH(slacks); i++)
                expect_bits(with_slack(given, slacks[i][0], slacks[i][1]), expected);
}

Test(placement, floors_and_budgets_give_the_same_bits) {
    try_floors_and_budgets((setup){0});
}

Test(placement, floors_and_budgets_give_the_same_sums) {
    try_floors_and_budgets((setup){.accumulation = 2});
}

Test(placement, floors_and_budgets_give_the_same_compact_bits) {
    try_floors_and_budgets((setup){.state = STATE_INT8});
}

/* Returns the digest of the large model in memory, and sets `given` to page that model. */
static uint64_t page_large_model(setup *given) {
    *given = (setup){LARGE_MODEL, .weights = OSP_TIER_DISK, .optimizer = OSP_TIER_DISK,
                     .host_bytes = 3 * MIB};
    return digest_of_job(&(setup){.net = LARGE_MODEL});
}

Test(placement, chunk_sizes_and_cached_chunks_give_the_same_bits) {
    setup given;
    uint64_t expected = page_large_model(&given);
    given.threads = given.queue_depth = 2;
    for (uint64_t slack = MIB; slack <= 32 * MIB; slack *= 2) {
        given.on_test_device = !given.on_test_device;
        expect_bits(with_slack(given, 0, slack), expected);
    }
}

Test(placement, default_budgets_give_the_same_bits) {
    setup given;
    uint64_t expected = page_large_model(&given);
    given.host_bytes = 0;
    expect_bits(given, expected);
    given.on_test_device = true;
    expect_bits(given, expected);
}

Test(placement, thread_counts_give_the_same_bits) {
    setup given;
    uint64_t expected = page_large_model(&given);
    for (given.threads = 1; given.threads < 16; given.threads *= 3)
        expect_bits(given, expected);
}

static atomic_int lent_threads;

typedef struct {
    void (*work)(void *argument);
    void *argument;
} loan;

static void *round_upward_and_work(void *context) {
    const loan *given = context;
    fesetround(FE_UPWARD);
    given->work(given->argument);
    lent_threads += fegetround() == FE_UPWARD;
    return NULL;
}

static bool lend_three_threads(void (*work)(void *argument), void *argument) {
    pthread_t threads[3];
    loan given = {work, argument};
    for (size_t i = 0; i < LENGTH(threads); i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, round_upward_and_work, &given), 0);
    for (size_t i = 0; i < LENGTH(threads); i++)
        pthread_join(threads[i], NULL);
    return true;
}

Test(placement, lent_threads_give_the_same_bits_and_keep_their_modes) {
    setup given;
    uint64_t expected = page_large_model(&given);
    osp_set_thread_pool(lend_three_threads);
    given.threads = 2;
    expect_bits(given, expected);
    expect_bits((setup){LARGE_MODEL, .threads = 2}, expected);
    cr_assert(lent_threads > 0 && lent_threads % 3 == 0);
}

Test(placement, instruction_sets_give_the_same_bits) {
    setup given;
    uint64_t expected = page_large_model(&given);
    for (size_t i = 0; (given.kernels = kernels_available(i)); i++)
        expect_bits(given, expected);
}

Test(placement, stripes_give_the_same_bits) {
    setup given;
    uint64_t expected = page_large_model(&given);
    for (given.extra_folders = 1; given.extra_folders <= 2; given.extra_folders++)
        expect_bits(given, expected);
}

static void try_jitter(io_choice choice) {
    const io_backend *inner;
    if (io_choose(choice, &inner) != OSP_OK)
        cr_skip_test("%s", osp_last_error());
    setup given;
    uint64_t expected = page_large_model(&given);
    for (given.block_bytes = 16 * KIB; given.block_bytes <= MIB; given.block_bytes *= 64) {
        faulty_io io;
        faulty_io_init(&io, inner, given.block_bytes);
        io.jitter = true;
        given.io = &io.backend;
        expect_bits(given, expected);
    }
}

Test(placement, jitter_on_io_uring_gives_the_same_bits) {
    try_jitter(IO_URING);
}

Test(placement, jitter_on_io_threads_gives_the_same_bits) {
    try_jitter(IO_THREADS);
}

/* ---- The test device ---- */

static setup seeded_job(uint64_t seed) {
    return seeded_placement((setup){.accumulation = 1 + (seed % 4 == 0), .on_test_device = true},
                            seed);
}

Test(test_device, every_seed_gives_the_bits_of_the_host) {
    uint64_t expected[] = {digest_of_job(&(setup){0}), digest_of_job(&(setup){.accumulation = 2})};
    bool met[OSP_TIER_COUNT][OSP_TIER_COUNT] = {0}, unpinned = false;
    for (uint64_t seed = 0; seed < SEEDS(1000); seed++) {
        setup given = seeded_job(seed);
        caller loop;
        caller_start(&loop, &given);
        EXPECT_OK(caller_train(&loop, JOB_STEPS));
        osp_statistics stats = caller_stats(&loop);
        cr_assert_eq(caller_finish(&loop), expected[given.accumulation - 1], "seed %" PRIu64, seed);
        for (osp_tier weights = 0; weights < OSP_TIER_COUNT; weights++)
            for (osp_tier state = 0; state < OSP_TIER_COUNT; state++)
                met[weights][state] |=
                    stats.tiers[weights].weight_bytes && stats.tiers[state].state_bytes;
        unpinned |= given.device.pin_fails;
    }
    cr_assert(unpinned && !memchr(met, false, sizeof met), "the seeds miss a placement");
}

static void set_flag(void *flag) {
    *(bool *)flag = true;
}

Test(test_device, a_wait_outlasts_updates_on_the_device) {
    for (uint64_t seed = 0; seed < 20; seed++) {
        caller loop;
        caller_start(&loop,
                     &(setup){.host_bytes = MIB, .on_test_device = true, .device.seed = seed});
        EXPECT_OK(caller_train(&loop, 1));
        bool done = false;
        async_device_launch(loop.dev, loop.dev->compute_stream, set_flag, &done);
        EXPECT_OK(osp_wait(loop.engine));
        cr_assert(done);
        caller_close(&loop);
    }
}

/* Reads after the lease has ended, and then has a step change the weights. */
static uint64_t digest_of_late_reads(setup given, bool releases) {
    caller loop;
    caller_start(&loop, &given);
    osp_tensor id = TRAINED;
    osp_tensor_status status;
    EXPECT_OK(osp_tensor_query(loop.engine, id, &status));
    cr_assert(status.resident);
    const void *weights;
    EXPECT_OK(caller_pass(&loop, 0));
    EXPECT_OK(osp_acquire(loop.engine, &id, 1, loop.streams[1], &weights));
    EXPECT_OK(osp_release(loop.engine, &id, 1, loop.streams[1]));
    for (uint64_t tag = 1000; tag < 1020; tag++)
        caller_look(&loop, id, weights, 1, tag);
    if (releases)
        EXPECT_OK(osp_release(loop.engine, NULL, 0, loop.streams[1]));
    EXPECT_OK(caller_step(&loop));
    return caller_finish(&loop);
}

Test(test_device, an_empty_release_protects_reads_of_resident_weights) {
    uint64_t expected = digest_of_late_reads((setup){0}, true);
    for (uint64_t seed = 0; seed < 20; seed++) {
        setup given = {.on_test_device = true, .device.seed = seed};
        cr_assert_eq(digest_of_late_reads(given, true), expected, "seed %" PRIu64, seed);
    }
}

Test(test_device, reads_of_resident_weights_need_that_release) {
#ifdef __SANITIZE_THREAD__
    cr_skip_test("without it there are data races, which end the test");
#endif
    uint64_t expected = digest_of_late_reads((setup){0}, true);
    for (uint64_t seed = 0; seed < 100; seed++)
        if (digest_of_late_reads((setup){.on_test_device = true, .device.seed = seed}, false) !=
            expected)
            return;
    cr_assert_fail("no seed notices that the release is gone");
}

static void expect_wait_is_needed(unsigned ignored) {
    uint64_t expected = digest_of_job(&(setup){0}), digest = 0;
    for (uint64_t seed = 1; seed < 400; seed += 2) {
        setup given = seeded_job(seed);
        given.device.ignored_waits = ignored;
        given.device.pin_fails = false; /* pins keep a late copy from freed host memory */
        caller loop;
        bool right = caller_open(&loop, &given) == OSP_OK &&
                     caller_load_and_commit(&loop) == OSP_OK &&
                     caller_train(&loop, JOB_STEPS) == OSP_OK &&
                     caller_digest(&loop, &digest) == OSP_OK && digest == expected;
        caller_close(&loop);
        if (!right || loop.report.misuses)
            return;
    }
    cr_assert_fail("no seed notices that the waits are gone");
}

Test(test_device, uploads_need_their_waits) {
    expect_wait_is_needed(IGNORE_UPLOAD_WAITS);
}

Test(test_device, downloads_need_their_waits) {
    expect_wait_is_needed(IGNORE_DOWNLOAD_WAITS);
}

Test(test_device, the_compute_stream_needs_its_waits) {
    expect_wait_is_needed(IGNORE_COMPUTE_WAITS);
}

Test(test_device, the_callers_streams_need_their_waits) {
    expect_wait_is_needed(IGNORE_CALLER_WAITS);
}

Test(test_device, the_host_needs_its_waits) {
#ifdef __SANITIZE_THREAD__
    cr_skip_test("without these waits there are data races, which end the test");
#endif
    expect_wait_is_needed(IGNORE_HOST_WAITS);
}
