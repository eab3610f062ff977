/* A checkpoint gives back the state that was saved, wherever and by however many it is loaded. */
#include "src/checkpoint/paths.h"
#include "tests/ranks/job.h"
#include "tests/support/scratch.h"

#include <unistd.h>

static path folder(void) {
    return path_join(scratch_folder(), "checkpoints");
}

static osp_status save(caller *self) {
    return osp_save(self->engine, folder().text, "tag", NULL);
}

static osp_status load(caller *self) {
    return osp_load(self->engine, folder().text, NULL, NULL);
}

static uint64_t state_of(caller *self) {
    uint64_t digest;
    EXPECT_OK(caller_state(self, &digest));
    return digest;
}

static void expect_unbroken(setup before, setup after) {
    caller first, second;
    caller_start(&first, &before);
    EXPECT_OK(caller_train(&first, 3));
    EXPECT_OK(save(&first));
    caller_start(&second, &after);
    /* Leaves stale replicas, a deferred update and gradients for the load to replace. */
    EXPECT_OK(caller_train(&second, 1));
    EXPECT_OK(caller_pass(&second, 0));
    EXPECT_OK(load(&second));
    cr_assert_eq(state_of(&second), state_of(&first));
    second.tags = first.tags;
    EXPECT_OK(caller_train(&first, 3));
    EXPECT_OK(caller_train(&second, 3));
    cr_assert_eq(state_of(&second), state_of(&first));
    cr_assert_eq(caller_stats(&second).applied_steps, caller_stats(&first).applied_steps);
    caller_close(&first);
    caller_close(&second);
}

Test(resume, gives_the_bits_of_an_unbroken_run_across_placements) {
    for (uint64_t seed = 0; seed < SEEDS(30); seed++) {
        setup job = {.state = seed % 3 ? STATE_EXACT : STATE_INT8};
        if (seed % 5 == 0)
            job.net = LARGE_MODEL;
        expect_unbroken(seeded_placement(job, seed), seeded_placement(job, seed + 1000));
    }
}

Test(resume, works_within_the_least_budgets) {
    expect_unbroken(paged_out((setup){.net = LARGE_MODEL}), paged_out((setup){.net = LARGE_MODEL}));
}

Test(resume, keeps_the_loss_scaler_in_step) {
    setup job = {.fp16 = "\"initial_scale_power\": 1, \"loss_scale_window\": 2"};
    expect_unbroken(job, job);
}

static void expect_only_weights_to_load(setup given) {
    caller self;
    caller_start(&self, &given);
    EXPECT_OK(caller_train(&self, 1));
    float saved_master, moment, found;
    EXPECT_OK(osp_read(self.engine, TRAINED, OSP_MASTER, 7, 1, &saved_master));
    EXPECT_OK(save(&self));
    EXPECT_OK(caller_train(&self, 2)); /* after which moments on disk lag */
    EXPECT_OK(osp_read(self.engine, TRAINED, OSP_EXP_AVG, 7, 1, &moment));
    EXPECT_OK(osp_load(self.engine, folder().text, "tag",
                       &(osp_checkpoint_options){.weights_only = true}));
    EXPECT_OK(osp_read(self.engine, TRAINED, OSP_MASTER, 7, 1, &found));
    cr_assert_eq(found, saved_master);
    EXPECT_OK(osp_read(self.engine, TRAINED, OSP_EXP_AVG, 7, 1, &found));
    cr_assert_eq(found, moment);
    cr_assert_eq(caller_stats(&self).applied_steps, 3);
    caller_close(&self);
}

Test(resume, weights_only_leaves_the_moments_and_step_counts) {
    expect_only_weights_to_load((setup){0});
    expect_only_weights_to_load(paged_out((setup){0}));
}

static osp_status train_and_save(caller *self, int rank) {
    (void)rank;
    TRY(caller_train(self, 2));
    return save(self);
}

static osp_status train_and_load(caller *self, int rank) {
    (void)rank;
    TRY(caller_train(self, 1));
    TRY(caller_pass(self, 0));
    return load(self);
}

Test(resume, loads_at_any_rank_count_and_stage) {
    const job_shape shapes[] = {{.size = 3}, {.size = 1}, {.size = 2}, TWO_BY_TWO};
    for (size_t from = 0; from < LENGTH(shapes); from++) {
        rank_job saving = {shapes[from], on_disk((setup){.zero = STAGE(3)}),
                           .work = train_and_save};
        job_run(&saving);
        for (size_t to = 0; to < LENGTH(shapes); to++) {
            setup given = {.zero = STAGES[(from + to) % 4], .on_test_device = to % 2};
            rank_job loading = {shapes[to], given, .work = train_and_load};
            job_run(&loading);
            cr_assert_eq(loading.states[0], saving.states[0], "from %d ranks to %d",
                         shapes[from].size, shapes[to].size);
        }
    }
}

static osp_status resume_and_train(caller *self, int rank) {
    (void)rank;
    uint64_t tags = self->tags;
    TRY(train_and_load(self, rank));
    self->tags = tags + 1000;
    return caller_train(self, 2);
}

static osp_status save_and_train(caller *self, int rank) {
    uint64_t tags = self->tags;
    TRY(train_and_save(self, rank));
    self->tags = tags + 1000;
    return caller_train(self, 2);
}

Test(resume, replaces_the_gathered_weights_on_every_rank) {
    const char *const plans[] = {STAGE(1), STAGE(3), HPZ};
    for (size_t i = 0; i < LENGTH(plans); i++) {
        rank_job unbroken = {TWO_BY_TWO, {.zero = plans[i]}, .work = save_and_train};
        rank_job resumed = {TWO_BY_TWO, {.zero = plans[i]}, .work = resume_and_train};
        job_run(&unbroken);
        job_run(&resumed);
        cr_assert_eq(resumed.states[0], unbroken.states[0], "%s", plans[i]);
    }
}

static osp_status disagree_then_train(caller *self, int rank) {
    osp_status status = osp_save(self->engine, folder().text, rank == 1 ? "other" : "tag", NULL);
    if (status != OSP_ERROR_INPUT || !strstr(osp_last_error(), "ranks 0 and 1 differ"))
        return FAIL(OSP_ERROR_RANKS, "the save was not refused for its tag");
    status = osp_save(self->engine, rank == 2 ? scratch_folder() : folder().text, "tag", NULL);
    if (status != OSP_ERROR_IO || !strstr(osp_last_error(), "shared file system"))
        return FAIL(OSP_ERROR_RANKS, "the save was not refused for its folder");
    return caller_train(self, 1);
}

Test(resume, a_save_that_one_rank_cannot_make_is_refused_on_all_and_they_go_on) {
    job_run(&(rank_job){{.size = 3}, .work = disagree_then_train});
    cr_assert_eq(rmdir(folder().text), 0, "something was left in the folder");
}
