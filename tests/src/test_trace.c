#include "src/trace.h"

#include "tests/support/expect.h"
#include "tests/support/random.h"

enum {
    TENSORS = 8
};

#define TRAINING "0123456776543210"
#define EVALUATION "01234567"

static trace history;

static void open_history(void) {
    EXPECT_OK(trace_open(&history, TENSORS));
}

static void close_history(void) {
    trace_close(&history);
}

TestSuite(trace, .init = open_history, .fini = close_history);

/* Notes a use for each digit, and returns how many were surprises. A repeat is none. */
static int surprises(const char *uses) {
    static osp_tensor last = TENSORS;
    int count = 0;
    for (; *uses; uses++) {
        osp_tensor used = *uses - '0';
        count += used != last && trace_predict(&history, 0) != used;
        trace_note(&history, last = used);
    }
    return count;
}

Test(trace, expects_a_forward_and_a_backward_pass_at_first) {
    cr_assert_eq(surprises(TRAINING), 0);
}

Test(trace, learns_another_order) {
    surprises("31705264"
              "31705264");
    cr_assert_eq(surprises("31705264"), 0);
    for (uint64_t ahead = 0; ahead < TENSORS; ahead++)
        cr_assert_eq(trace_predict(&history, ahead), (osp_tensor)("31705264"[ahead] - '0'));
}

Test(trace, remembers_training_over_an_evaluation) {
    surprises(TRAINING TRAINING EVALUATION EVALUATION);
    cr_assert_eq(surprises(EVALUATION EVALUATION), 0);
    /* One surprise where it turns back, and one where the evaluation came last time. */
    cr_assert_leq(surprises(TRAINING TRAINING), 2);
    cr_assert_eq(surprises(TRAINING), 0);
}

Test(trace, a_skipped_tensor_is_one_surprise) {
    surprises(TRAINING TRAINING);
    cr_assert_eq(surprises("0124567"
                           "76543210"),
                 1);
}

Test(trace, stays_right_after_its_log_wraps) {
    surprises(TRAINING TRAINING);
    for (int pass = 0; pass < 200; pass++)
        cr_assert_eq(surprises(TRAINING), 0);
}

Test(trace, any_order_leaves_it_predicting_real_tensors) {
    uint64_t random = 1;
    for (int i = 0; i < 20000; i++) {
        /* Long stretches with few tensors let the others be forgotten. */
        trace_note(&history, random_below(&random, i / 2000 % 2 ? 2 : TENSORS));
        uint64_t period = trace_period(&history);
        if (period == 0 || period > history.capacity ||
            trace_predict(&history, period - 1) >= TENSORS)
            cr_assert_fail("after use %d", i);
    }
}
