/* Failures, interruptions, and work that is abandoned. */
#include "tests/support/caller.h"
#include "tests/support/scratch.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <unistd.h>

static caller loop;

static const tensor_spec TINY[] = {
    {OSP_BF16, GRAIN_ELEMENTS + 1, {0}}, {OSP_FP16, 9000, {0}}, {OSP_FP32, 3, {0}}};

/* Runs a job that may meet a fault. Returns whether it did, which must be so if `*count` reached
 * `fault_at`. */
static bool meets_fault(const setup *given, const _Atomic uint64_t *count, uint64_t fault_at,
                        osp_status expected, const char *text) {
    int files = open_files();
    uint64_t digest;
    osp_status opened = caller_open(&loop, given);
    osp_status status = opened ? opened : caller_load_and_commit(&loop);
    status = status ? status : caller_train(&loop, 2);
    status = status ? status : caller_digest(&loop, &digest);
    bool met = *count >= fault_at;
    cr_assert_eq(status, met ? expected : OSP_OK, "fault %" PRIu64 " gave %d: %s", fault_at, status,
                 osp_last_error());
    if (met && opened == OSP_OK) {
        EXPECT_ERROR(caller_step(&loop), expected, text);
        EXPECT_ERROR(caller_read(&loop, 0, OSP_WEIGHTS, 0, 1), expected, text);
    }
    caller_close(&loop);
    cr_assert_eq(open_files(), files);
    return met;
}

static void spoil_each_request(bool corrupt, bool on_test_device) {
    setup given = paged_out((setup){{TINY, LENGTH(TINY)}, 2, .on_test_device = on_test_device});
    const io_backend *inner;
    EXPECT_OK(io_choose(on_test_device ? IO_THREADS : IO_AUTO, &inner));
    faulty_io io;
    given.io = &io.backend;
    uint64_t n = 0;
    do {
        given.device.seed = ++n;
        faulty_io_init(&io, inner, n);
        *(corrupt ? &io.corrupt_at : &io.fail_at) = n;
    } while (corrupt ? meets_fault(&given, &io.reads, n, OSP_ERROR_CORRUPT, "checksum mismatch")
                     : meets_fault(&given, &io.requests, n, OSP_ERROR_IO, "Input/output error"));
    cr_assert_gt(n, 20);
}

Test(faults, any_failed_request_is_a_lasting_error, .timeout = 300) {
    spoil_each_request(false, false);
}

Test(faults, any_failed_request_is_a_lasting_error_on_the_test_device, .timeout = 300) {
    spoil_each_request(false, true);
}

Test(faults, any_corrupted_read_is_caught, .timeout = 300) {
    spoil_each_request(true, false);
}

static void fail_each_operation(osp_tier weights, osp_tier optimizer) {
    setup given = {{TINY, LENGTH(TINY)},
                   .weights = weights,
                   .optimizer = optimizer,
                   .io = &io_backend_threads,
                   .on_test_device = true};
    given = with_slack(given, 0, 0);
    do
        given.device.seed = ++given.device.fail_at;
    while (meets_fault(&given, &loop.report.operations, given.device.fail_at, OSP_ERROR_DEVICE,
                       "the test device failed"));
    cr_assert_gt(given.device.fail_at, 100);
}

Test(faults, any_failed_device_operation_is_a_lasting_error, .timeout = 300) {
    fail_each_operation(OSP_TIER_HOST, OSP_TIER_DISK);
}

Test(faults, any_failed_device_operation_is_a_lasting_error_with_state_there, .timeout = 300) {
    fail_each_operation(OSP_TIER_HOST, OSP_TIER_DEVICE);
}

Test(faults, closing_abandons_an_update_cleanly, .timeout = 300) {
    for (uint64_t seed = 0; seed < SEEDS(100); seed++) {
        setup given = seeded_placement((setup){.on_test_device = seed % 4}, seed);
        caller_start(&loop, &given);
        EXPECT_OK(caller_train(&loop, 1));
        caller_close(&loop);
    }
}

/* ---- Interruptions ---- */

static bool count_down(void *polls) {
    return --*(int *)polls == 0;
}

Test(interruption, a_commit_can_be_repeated_and_loses_no_weights) {
    uint64_t expected = digest_of_job(&(setup){0});
    for (int poll = 1; poll <= 3 * SMALL_COUNT; poll++) {
        int polls = poll;
        setup given = {.on_test_device = poll % 2, .options = {.interrupted = count_down}};
        given.options.context = &polls;
        given.weights = given.optimizer = OSP_TIER_DISK;
        given = with_slack(given, 200 * KIB, 100 * KIB); /* weights end up in every tier */
        EXPECT_OK(caller_open(&loop, &given));
        polls = -1;
        EXPECT_OK(caller_load(&loop));
        polls = poll;
        EXPECT_ERROR(osp_commit(loop.engine), OSP_INTERRUPTED, "interrupted");
        EXPECT_OK(osp_commit(loop.engine));
        EXPECT_OK(caller_train(&loop, JOB_STEPS));
        cr_assert_eq(caller_finish(&loop), expected, "poll %d", poll);
    }
}

static atomic_bool stalled;

static void stalling_adam(const adam_task *task) {
    while (stalled)
        usleep(1000);
    kernels_find(NULL)->adam(task);
}

static bool is_stalled(void *context) {
    (void)context;
    return stalled;
}

/* Returns from a step whose update cannot end before `stalled` is cleared. */
static void step_and_stall(const osp_adam *groups) {
    static kernel_set kernels;
    kernels = *kernels_find(NULL);
    kernels.adam = stalling_adam;
    caller_start(&loop, &(setup){.optimizer = OSP_TIER_HOST,
                                 .kernels = &kernels,
                                 .options.interrupted = is_stalled});
    EXPECT_OK(caller_pass(&loop, 0));
    stalled = true;
    EXPECT_OK(osp_step(loop.engine, groups, LENGTH(GROUPS), NULL));
}

static osp_status call_that_waits(int which) {
    static const uint16_t zeros[3 * GRAIN_ELEMENTS];
    switch (which) {
    case 0:
        return osp_wait(loop.engine);
    case 1:
        return caller_step(&loop);
    case 2:
        return caller_pass(&loop, 0);
    case 3:
        return osp_grad_add(loop.engine, TRAINED, zeros, NULL);
    case 4:
        return caller_read(&loop, TRAINED, OSP_MASTER, 0, 9);
    default:
        return caller_write(&loop, TRAINED, OSP_MASTER, 0, 9, 0);
    }
}

Test(interruption, an_interrupted_wait_can_be_repeated, .timeout = 300) {
    for (int which = 0; which < 6; which++) {
        uint64_t digests[2];
        for (int interrupted = 0; interrupted < 2; interrupted++) {
            step_and_stall(GROUPS);
            if (interrupted)
                EXPECT_ERROR(call_that_waits(which), OSP_INTERRUPTED, "interrupted");
            stalled = false;
            EXPECT_OK(call_that_waits(which));
            EXPECT_OK(caller_step(&loop));
            digests[interrupted] = caller_finish(&loop);
        }
        cr_assert_eq(digests[0], digests[1], "call %d", which);
    }
}

Test(deferral, a_step_keeps_its_own_hyperparameters_and_groups, .timeout = 300) {
    uint64_t digests[2];
    for (int changed = 0; changed < 2; changed++) {
        osp_adam groups[] = {GROUPS[0], GROUPS[1]};
        step_and_stall(groups);
        for (osp_tensor id = 0; id < SMALL_COUNT && changed; id++) {
            groups[id % 2].lr = 1;
            EXPECT_OK(osp_tensor_set_role(loop.engine, id, &(osp_role){.group = 0}));
        }
        stalled = false;
        digests[changed] = caller_finish(&loop);
    }
    cr_assert_eq(digests[0], digests[1]);
}
