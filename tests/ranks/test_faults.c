/* Ranks that disagree, fail or vanish. Every rank must end with an error, and long before
 * timeout_s unless the test is of that. */
#include "src/engine.h"
#include "tests/ranks/job.h"

#include <inttypes.h>
#include <semaphore.h>

#define NO_TIMEOUT 100000

TestSuite(ranks_faults, .timeout = 300);

static const job_shape THREE = {.size = 3};

/* ---- Disagreement ---- */

static setup odd;

static void make_rank_1_odd(setup *given, int rank) {
    if (rank != 1)
        return;
    osp_options options = given->options;
    *given = odd;
    given->options = options;
}

static void expect_odd_rank_is_named(setup given, const char *text) {
    odd = given;
    job_expect_error((rank_job){.shape = THREE, .vary = make_rank_1_odd}, text);
}

Test(ranks_faults, a_different_config_is_named) {
    expect_odd_rank_is_named((setup){.zero = STAGE(2)},
                             "stage = 3, but rank 1 has zero_optimization.stage = 2");
    expect_odd_rank_is_named((setup){.accumulation = 4},
                             "rank 1 has gradient_accumulation_steps = 4");
    expect_odd_rank_is_named((setup){.zero = STAGE(3) QUANTIZED}, "zero_quantized_weights = 1");
    expect_odd_rank_is_named((setup){.zero = HPZ}, "is 1 on rank 0, but 2 on rank 1");
    expect_odd_rank_is_named((setup){.on_test_device = true}, "rank 1 has a GPU = 1");
    job_expect_error((rank_job){.shape = THREE, .given.zero = HPZ}, "must divide");
}

Test(ranks_faults, a_different_tensor_is_named) {
    tensor_spec tensors[SMALL_COUNT];
    const struct {
        tensor_spec last;
        const char *text;
    } cases[] = {
        {{OSP_BF16, 16000, {.name = "head"}}, "rank 1 has head (bf16, 16000"},
        {{OSP_FP16, GRAIN_ELEMENTS, {.name = "head"}}, "rank 1 has head (fp16"},
        {{OSP_BF16, GRAIN_ELEMENTS, {.name = "tail"}}, "rank 1 has tail"},
        {{OSP_BF16, GRAIN_ELEMENTS, {"head", .unit = 3}}, "unit 3"},
        {{OSP_BF16, GRAIN_ELEMENTS, {"head", .frozen = true}}, "frozen"},
    };
    memcpy(tensors, SMALL_MODEL.tensors, sizeof tensors);
    for (size_t i = 0; i < LENGTH(cases); i++) {
        tensors[SMALL_COUNT - 1] = cases[i].last;
        odd = (setup){.net = {tensors, SMALL_COUNT}, .load_after_commit = true};
        job_expect_error(
            (rank_job){.shape = THREE, .given.load_after_commit = true, .vary = make_rank_1_odd},
            cases[i].text);
    }
    /* Writes come before the commit, and must notice by themselves. */
    tensors[SMALL_COUNT - 1] = cases[0].last;
    expect_odd_rank_is_named((setup){.net = {tensors, SMALL_COUNT}}, "rank 1 writes 16000");
    expect_odd_rank_is_named((setup){.net = {tensors, SMALL_COUNT - 1}}, "rank 1 commits");
    tensors[SMALL_COUNT - 1] = (tensor_spec){OSP_BF16, GRAIN_ELEMENTS, {"head", .group = 0}};
    expect_odd_rank_is_named((setup){.net = {tensors, SMALL_COUNT}}, "different parameter groups");
}

static osp_status step_at_another_rate(caller *self, int rank) {
    osp_adam groups[] = {GROUPS[0], GROUPS[1]};
    groups[1].lr *= rank == 2 ? 2 : 1;
    TRY(caller_pass(self, 0));
    return osp_step(self->engine, groups, 2, NULL);
}

static osp_status write_while_others_step(caller *self, int rank) {
    return rank == 2 ? caller_write(self, TRAINED, OSP_WEIGHTS, 0, 5, 0) : caller_train(self, 1);
}

Test(ranks_faults, different_calls_are_named) {
    job_expect_error((rank_job){.shape = THREE, .work = step_at_another_rate},
                     "ranks 0 and 2 take a step with different");
    job_expect_error((rank_job){.shape = THREE, .work = write_while_others_step},
                     "rank 0 takes a step, but rank 2 writes 5 elements from 0 of trained");
}

static osp_status make_a_bad_call(caller *self, int rank) {
    if (rank == 1 && osp_grad_add(self->engine, OPAQUE, self, NULL) != OSP_ERROR_INPUT)
        return FAIL(OSP_ERROR_CORRUPT, "the call was not refused");
    return caller_train(self, JOB_STEPS);
}

Test(ranks_faults, a_refused_call_changes_nothing) {
    cr_assert_eq(job_run(&(rank_job){.shape = THREE, .work = make_a_bad_call}),
                 job_run(&(rank_job){.shape = THREE}));
}

/* ---- Failure ---- */

Test(ranks_faults, a_rank_that_cannot_start_tells_the_others) {
    expect_odd_rank_is_named((setup){.optimizer = OSP_TIER_HOST, .host_bytes = 1}, "host_memory");
}

static faulty_io io;
static uint64_t device_fails_at;

static void spoil_rank_1(setup *given, int rank) {
    if (rank != 1)
        return;
    given->io = &io.backend;
    given->device.fail_at = device_fails_at;
}

static rank_job spoiled_job(setup given) {
    given.timeout_s = NO_TIMEOUT;
    faulty_io_init(&io, &io_backend_threads, 0);
    return (rank_job){.shape = TWO_BY_TWO, .given = on_disk(given), .vary = spoil_rank_1};
}

/* Returns how many of the other ranks were told the cause. */
static int expect_all_fail(rank_job *trial, osp_status own, const char *cause) {
    rank_results results = job_try(trial);
    int told = 0;
    for (int rank = 0; rank < trial->shape.size; rank++) {
        const saved_error *got = &results.of[rank];
        cr_assert_eq(got->status, rank == 1 ? own : OSP_ERROR_RANKS, "rank %d gave %d: %s", rank,
                     got->status, got->message);
        told += strstr(got->message, "rank 1 failed") && strstr(got->message, cause);
    }
    return told;
}

Test(ranks_faults, a_failed_request_on_one_rank_ends_all_with_its_cause) {
    for (size_t stage = 1; stage < LENGTH(STAGES); stage++) {
        const setup given = {.net = LARGE_MODEL, .zero = STAGES[stage]};
        rank_job trial = spoiled_job(given);
        job_run(&trial);
        /* The count varies a little with the lanes' timing. */
        uint64_t requests = io.requests * 9 / 10;
        cr_assert_gt(requests, 20);
        for (uint64_t n = stage; n < requests; n += 1 + requests / SEEDS(20)) {
            trial = spoiled_job(given);
            io.fail_at = n;
            cr_assert_eq(expect_all_fail(&trial, OSP_ERROR_IO, "Input/output error"), 3,
                         "stage %zu, request %" PRIu64, stage, n);
        }
    }
}

/* Within a transfer, the other ranks learn of it only when this one closes its engine. */
Test(ranks_faults, a_failed_device_on_one_rank_ends_all) {
    for (device_fails_at = 30; device_fails_at < 500; device_fails_at *= 4) {
        rank_job trial = spoiled_job((setup){.on_test_device = true});
        expect_all_fail(&trial, OSP_ERROR_DEVICE, "");
    }
}

static sem_t released;

static void release_the_others(void) {
    sem_post(&released);
    sem_post(&released);
}

/* As at a barrier of the script's own, the others wait for rank 1 outside the engine. */
static osp_status fail_while_others_are_away(caller *self, int rank) {
    TRY(osp_sync(self->engine));
    if (rank != 1) {
        sem_wait(&released);
        return osp_sync(self->engine);
    }
    lanes_fail(&self->engine->pager.lanes, FAIL(OSP_ERROR_IO, "a late write failed"));
    osp_status status = osp_wait(self->engine);
    release_the_others();
    return status;
}

Test(ranks_faults, a_rank_that_fails_does_not_wait_for_ranks_that_wait_for_it) {
    sem_init(&released, 0, 0);
    rank_job trial = {.shape = THREE, .given.timeout_s = NO_TIMEOUT};
    trial.work = fail_while_others_are_away;
    cr_assert_eq(expect_all_fail(&trial, OSP_ERROR_IO, "a late write failed"), 2);
}

/* ---- Absence ---- */

static osp_tensor vanishes_after;

static osp_status vanish(caller *self, int rank) {
    TRY(caller_train(self, 1));
    if (rank != 1)
        return caller_train(self, 1);
    for (osp_tensor id = 0; id < vanishes_after; id++)
        TRY(caller_backward(self, id, 0));
    return FAIL(OSP_ERROR_INPUT, "another rank has ended: this one");
}

Test(ranks_faults, a_rank_that_vanishes_ends_all) {
    for (size_t stage = 0; stage < LENGTH(STAGES); stage++)
        for (vanishes_after = 0; vanishes_after < OPAQUE; vanishes_after++) {
            rank_job trial = {.shape = TWO_BY_TWO, .work = vanish};
            trial.given = (setup){.zero = STAGES[stage], .timeout_s = NO_TIMEOUT};
            job_expect_error(trial, "another rank has ended");
        }
}

static osp_status stall(caller *self, int rank) {
    if (rank == 1)
        sem_wait(&released);
    osp_status status = caller_train(self, 1);
    release_the_others();
    return status;
}

Test(ranks_faults, a_rank_that_stalls_is_waited_for_until_timeout_s) {
    sem_init(&released, 0, 0);
    job_expect_error((rank_job){.shape = THREE, .given.timeout_s = 3, .work = stall},
                     "overspill.timeout_s");
}
