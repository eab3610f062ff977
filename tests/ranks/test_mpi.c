/* A C program under mpirun. */
#include "tests/ranks/least_squares.h"
#include "tests/ranks/mpi_paths.h"
#include "tests/support/scratch.h"
#include "tests/support/thread_ranks.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

TestSuite(ranks_mpi, .timeout = 300);

static char output[4096];

/* Returns whether it succeeded. */
static bool mpirun(int ranks, const char *mode) {
    if (!*MPI_JOB)
        cr_skip_test("this build has no MPI, or has sanitizers, which Open MPI upsets");
    char line[9000];
    snprintf(line, sizeof line,
             "mpirun --allow-run-as-root --oversubscribe --quiet -n %d '%s' %s '%s' </dev/null",
             ranks, MPI_JOB, mode, scratch_folder());
    FILE *job = popen(line, "r");
    cr_assert(job);
    output[fread(output, 1, sizeof output - 1, job)] = 0;
    return pclose(job) == 0;
}

static osp_status check_as_thread(const osp_communicator *world, void *digests) {
    return least_squares_check(world, scratch_folder(), (uint64_t *)digests + world->rank);
}

static void expect_bits_of_threads(int ranks, const char *mode) {
    cr_assert(mpirun(ranks, mode), "%s", output);
    uint64_t digests[MOST_RANKS];
    expect_ranks_ok((job_shape){.size = ranks}, check_as_thread, digests);
    cr_assert_eq(strtoull(output, NULL, 16), digests[0]);
}

Test(ranks_mpi, ranks_match_one_rank_and_another_transport) {
    for (int ranks = 2; ranks <= 4; ranks++)
        expect_bits_of_threads(ranks, "world");
}

Test(ranks_mpi, a_program_may_bring_its_own_communicator) {
    expect_bits_of_threads(3, "own");
}

Test(ranks_mpi, a_rank_that_stalls_ends_the_job) {
    cr_assert_not(mpirun(2, "stall"));
    cr_assert(strstr(output, "overspill.timeout_s: MPI timed out"), "%s", output);
}
