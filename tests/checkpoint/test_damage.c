/* Kills and flipped bits. */
#include "src/checkpoint/paths.h"
#include "tests/support/caller.h"
#include "tests/support/random.h"
#include "tests/support/scratch.h"

#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static path folder(void) {
    return path_join(scratch_folder(), "checkpoints");
}

static uint64_t state_of(caller *self) {
    uint64_t digest;
    EXPECT_OK(caller_state(self, &digest));
    return digest;
}

/* ---- Kills ---- */

typedef struct {
    _Atomic bool training, saving;
    _Atomic uint64_t saved_steps;
} victim_progress;

/* A step's gradients depend only on its number. */
static osp_status train_a_step(caller *self) {
    osp_statistics stats;
    TRY(osp_stats(self->engine, &stats));
    self->tags = 1000 * stats.applied_steps;
    return caller_train(self, 1);
}

/* Two of three saves replace the tag that `latest` names. */
static osp_status save_as(caller *self, uint64_t steps) {
    return osp_save(self->engine, folder().text, steps / 3 % 2 ? "odd" : "even", NULL);
}

static osp_status train_until_killed(caller *self, const setup *given, victim_progress *progress) {
    TRY(caller_open(self, given));
    TRY(osp_commit(self->engine));
    TRY(osp_load(self->engine, folder().text, NULL, NULL));
    for (progress->training = true;; progress->saved_steps++) {
        TRY(train_a_step(self));
        progress->saving = true;
        TRY(save_as(self, progress->saved_steps + 1));
        progress->saving = false;
    }
}

static void kill_a_run(const setup *given, victim_progress *progress, useconds_t after_us) {
    progress->training = progress->saving = false;
    pid_t child = fork();
    cr_assert_geq(child, 0);
    if (child == 0) {
        caller victim;
        _exit(train_until_killed(&victim, given, progress));
    }
    int status;
    while (!progress->training) {
        cr_assert_eq(waitpid(child, &status, WNOHANG), 0, "it could not resume");
        usleep(200);
    }
    usleep(after_us);
    kill(child, SIGKILL);
    waitpid(child, &status, 0);
    cr_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

static int files_found;

static int count_file(const char *name, const struct stat *about, int kind, struct FTW *place) {
    (void)about;
    files_found += kind != FTW_D || name[place->base] == '.';
    return 0;
}

static int files_under(const char *top) {
    files_found = 0;
    cr_assert_eq(nftw(top, count_file, 8, FTW_PHYS), 0);
    return files_found;
}

/* KILLS=200 makes it the long run. */
Test(damage, a_kill_leaves_the_old_checkpoint_or_the_new_one) {
#ifdef __SANITIZE_THREAD__
    cr_skip_test("TSan allows no threads after a fork");
#endif
    const char *asked = getenv("KILLS");
    uint64_t kills = asked ? strtoull(asked, NULL, 10) : 2 + SEEDS(20), random = 1, in_save = 0;
    victim_progress *progress =
        mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    setup on_disk = paged_out((setup){.io = &io_backend_threads});
    /* No engine is open across a fork, so an unbroken run's states are taken first. */
    uint64_t most_steps = 60 * kills, *states = calloc(most_steps, sizeof *states), known = 0;
    path unbroken = path_join(scratch_folder(), "unbroken");
    caller self;
    caller_start(&self, &(setup){0});
    EXPECT_OK(save_as(&self, 3));
    EXPECT_OK(save_as(&self, 0));
    EXPECT_OK(osp_save(self.engine, unbroken.text, "tag", NULL));
    states[0] = state_of(&self);
    caller_close(&self);
    int clean_files = files_under(scratch_folder());

    for (uint64_t round = 0; round < kills; round++) {
        on_disk.io = round % 2 ? NULL : &io_backend_threads;
        kill_a_run(&on_disk, progress, (useconds_t)random_below(&random, 60000));
        in_save += progress->saving;
        cr_assert_eq(files_under(path_join(scratch_folder(), "0").text), 0, "a swap file is left");

        caller_start(&self, &(setup){0});
        EXPECT_OK(osp_load(self.engine, unbroken.text, NULL, NULL));
        for (; known <= progress->saved_steps && known + 1 < most_steps; known++) {
            EXPECT_OK(train_a_step(&self));
            states[known + 1] = state_of(&self);
        }
        EXPECT_OK(osp_save(self.engine, unbroken.text, "tag", NULL));

        EXPECT_OK(osp_load(self.engine, folder().text, NULL, NULL));
        uint64_t steps = caller_stats(&self).applied_steps;
        cr_assert_leq(steps - progress->saved_steps, 1, "kill %" PRIu64, round);
        cr_assert_eq(state_of(&self), states[steps], "kill %" PRIu64, round);
        progress->saved_steps = steps;
        /* Sometimes the debris is left for the next victim to meet. */
        if (round % 3 != 0) {
            EXPECT_OK(save_as(&self, steps + 3 * (round % 2)));
            cr_assert_eq(files_under(scratch_folder()), clean_files, "kill %" PRIu64, round);
        }
        caller_close(&self);
    }
    if (asked)
        cr_log_warn("%" PRIu64 " of %" PRIu64 " kills fell in a save", in_save, kills);
    free(states);
}

/* ---- Flipped bits ---- */

static void flip(int fd, off_t offset, int bit) {
    unsigned char byte;
    cr_assert_eq(pread(fd, &byte, 1, offset), 1);
    byte ^= 1 << bit;
    cr_assert_eq(pwrite(fd, &byte, 1, offset), 1);
}

Test(damage, any_flipped_bit_is_refused_and_changes_nothing, .timeout = 600) {
    caller self;
    caller_start(&self, &(setup){0});
    EXPECT_OK(caller_train(&self, 1));
    EXPECT_OK(osp_save(self.engine, folder().text, "tag", NULL));
    EXPECT_OK(caller_train(&self, 1));
    uint64_t before = state_of(&self), random = 1;
    glob_t files;
    cr_assert_eq(glob(path_join(folder().text, "tag/*").text, 0, NULL, &files), 0);
    cr_assert_eq(files.gl_pathc, 2);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        int fd = open(files.gl_pathv[i], O_RDWR);
        off_t size = lseek(fd, 0, SEEK_END);
        /* Every byte of the manifest, and every page of the shard. */
        uint64_t stride = (size < 8192 ? 1 : 4096) * 10 / SEEDS(10);
        for (off_t at = 0; at < size; at += 1 + (off_t)random_below(&random, stride)) {
            int bit = (int)random_below(&random, 8);
            flip(fd, at, bit);
            cr_assert_neq(osp_load(self.engine, folder().text, NULL, NULL), OSP_OK,
                          "byte %jd of %s", (intmax_t)at, files.gl_pathv[i]);
            cr_assert(strstr(osp_last_error(), files.gl_pathv[i]), "%s", osp_last_error());
            flip(fd, at, bit);
        }
        close(fd);
    }
    globfree(&files);
    cr_assert_eq(state_of(&self), before);
    EXPECT_OK(osp_load(self.engine, folder().text, NULL, NULL));
    caller_close(&self);
}
