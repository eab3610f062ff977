#include "tests/kernels/combine_cases.h"
#include "tests/kernels/harness.h"

static void run_on_set(const void *set, const combine_task *task, size_t in_bytes) {
    (void)in_bytes;
    ((const kernel_set *)set)->combine(task);
}

TEST_EACH_SET(combine, matches_the_reference) {
    expect_combine_is_right(run_on_set, set);
}
