#include "tests/ranks/job.h"

static osp_status work_on(caller *self, rank_job *job, int rank) {
    TRY(caller_load_and_commit(self));
    TRY(job->work ? job->work(self, rank) : caller_train(self, JOB_STEPS));
    TRY(osp_wait(self->engine));
    TRY(osp_stats(self->engine, &job->stats[rank]));
    TRY(caller_state(self, &job->states[rank]));
    TRY(osp_sync(self->engine));
    if (self->dev)
        async_device_finish(self->dev);
    job->digests[rank] = job->states[rank] + self->seen_by_host + self->seen_by_streams;
    return OSP_OK;
}

static osp_status run_rank(const osp_communicator *world, void *context) {
    rank_job *job = context;
    setup given = job->given;
    given.options.communicator = world;
    given.device.seed = given.device.seed * MOST_RANKS + (uint64_t)world->rank;
    given.timeout_s = given.timeout_s ? given.timeout_s : 100;
    if (job->vary)
        job->vary(&given, world->rank);
    caller self;
    saved_error outcome = {0};
    osp_status opened = caller_open(&self, &given);
    error_save(&outcome, opened ? opened : work_on(&self, job, world->rank));
    caller_close(&self);
    return error_restore(&outcome);
}

rank_results job_try(rank_job *job) {
    return run_ranks(job->shape, run_rank, job);
}

uint64_t job_run(rank_job *job) {
    expect_ranks_ok(job->shape, run_rank, job);
    uint64_t digest = 0;
    for (int rank = 0; rank < job->shape.size; rank++) {
        cr_assert_eq(job->states[rank], job->states[0], "ranks 0 and %d end differently", rank);
        digest = digest * 31 + job->digests[rank];
    }
    return digest;
}

void job_expect_error(rank_job job, const char *text) {
    rank_results results = job_try(&job);
    for (int rank = 0; rank < job.shape.size; rank++)
        cr_assert(results.of[rank].status && strstr(results.of[rank].message, text),
                  "rank %d gave \"%s\", not \"%s\"", rank, results.of[rank].message, text);
}

setup on_disk(setup given) {
    given.weights = given.optimizer = OSP_TIER_DISK;
    given.host_bytes = given.on_test_device ? 1024 * KIB : 640 * KIB;
    given.threads = 1;
    return given;
}
