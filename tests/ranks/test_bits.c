#include "tests/ranks/job.h"

Test(ranks_bits, every_stage_gives_the_same_bits) {
    for (int size = 2; size <= 4; size++) {
        uint64_t expected = job_run(&(rank_job){.shape.size = size});
        for (size_t stage = 0; stage < 3; stage++)
            cr_assert_eq(job_run(&(rank_job){.shape.size = size, .given.zero = STAGES[stage]}),
                         expected);
    }
}
