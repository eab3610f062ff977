#include "tests/kernels/harness.h"

static const sum_mode MODES[] = {SUM_NONE, SUM_COPY, SUM_WIDEN, SUM_ADD};

static accumulate_task task_new(osp_dtype dtype, sum_mode mode, size_t count, filler *fill) {
    osp_dtype sum_dtype = mode == SUM_WIDEN || mode == SUM_ADD ? OSP_FP32 : dtype;
    void *source = guarded_new(count * dtype_bytes(dtype));
    void *sum = mode == SUM_NONE ? NULL : guarded_new(count * dtype_bytes(sum_dtype));
    uint64_t seed = count;
    fill(dtype, source, count, &seed);
    if (sum)
        fill(sum_dtype, sum, count, &seed);
    double *squares = guarded_new(grain_count(count) * sizeof(double));
    for (size_t grain = 0; grain < grain_count(count); grain++)
        squares[grain] = 1e300; /* to be replaced, not added to */
    return (accumulate_task){dtype, sum_dtype, mode == SUM_ADD, source, sum, squares, count};
}

static void task_free(const accumulate_task *task) {
    guarded_free((void *)task->source, task->elements * dtype_bytes(task->source_dtype));
    guarded_free(task->squares, grain_count(task->elements) * sizeof(double));
    if (task->sum)
        guarded_free(task->sum, task->elements * dtype_bytes(task->sum_dtype));
}

/* Gives `check` two tasks with equal contents, for each dtype, length and kind of values. */
static void for_each_case(const kernel_set *set, sum_mode mode,
                          void (*check)(const accumulate_task *done,
                                        const accumulate_task *fresh)) {
    EACH(osp_dtype, dtype, DTYPES) {
        EACH(size_t, count, LENGTHS) {
            for (int wild = 0; wild < 2; wild++) {
                filler *fill = wild ? fill_wild : fill_normal;
                accumulate_task done = task_new(*dtype, mode, *count, fill);
                accumulate_task fresh = task_new(*dtype, mode, *count, fill);
                set->accumulate(&done);
                check(&done, &fresh);
                task_free(&done);
                task_free(&fresh);
            }
        }
    }
}

static void match_long_double(const accumulate_task *done, const accumulate_task *fresh) {
    for (size_t grain = 0, i = 0; grain < grain_count(done->elements); grain++) {
        long double total = 0;
        for (size_t end = i + grain_length(done->elements, grain); i < end; i++) {
            long double exact = load_value(fresh->source_dtype, fresh->source, i);
            float wanted = (float)(fresh->add ? exact + ((float *)fresh->sum)[i] : exact);
            if (done->sum && bits_of(load_value(done->sum_dtype, done->sum, i)) != bits_of(wanted))
                cr_assert_fail("dtype %d, element %zu", done->source_dtype, i);
            total += (long double)wanted * wanted;
        }
        double got = done->squares[grain];
        cr_assert(isinf(total) ? got == total : fabsl(got - total) <= 1e-14L * total,
                  "dtype %d: %.17g, not %.17Lg", done->source_dtype, got, total);
    }
}

TEST_EACH_SET(accumulate, takes_only_squares) {
    for_each_case(set, SUM_NONE, match_long_double);
}

TEST_EACH_SET(accumulate, copies) {
    for_each_case(set, SUM_COPY, match_long_double);
}

TEST_EACH_SET(accumulate, widens) {
    for_each_case(set, SUM_WIDEN, match_long_double);
}

TEST_EACH_SET(accumulate, adds) {
    for_each_case(set, SUM_ADD, match_long_double);
}

static void match_scalar(const accumulate_task *done, const accumulate_task *fresh) {
    kernels_find("scalar")->accumulate(fresh);
    cr_assert_arr_eq(done->squares, fresh->squares, grain_count(done->elements) * sizeof(double));
    if (done->sum)
        cr_assert_arr_eq(done->sum, fresh->sum, done->elements * dtype_bytes(done->sum_dtype));
}

TEST_VECTOR_SETS(accumulate, bits_equal_scalar) {
    EACH(sum_mode, mode, MODES) {
        for_each_case(set, *mode, match_scalar);
    }
}

TEST_EACH_SET(accumulate, squares_are_finite_just_when_their_grain_is) {
    static const size_t places[] = {0, 255, GRAIN_ELEMENTS - 1, GRAIN_ELEMENTS + 2};
    EACH(osp_dtype, dtype, DTYPES) {
        EACH(sum_mode, mode, MODES) {
            EACH(size_t, place, places) {
                EACH(float, value, EXTREMES) {
                    accumulate_task task = task_new(*dtype, *mode, GRAIN_ELEMENTS + 3, fill_normal);
                    float stored = store_value(*dtype, (void *)task.source, *place, *value);
                    set->accumulate(&task);
                    size_t grain = *place / GRAIN_ELEMENTS;
                    if (!isfinite(task.squares[grain]) != !isfinite(stored) ||
                        !isfinite(task.squares[1 - grain]))
                        cr_assert_fail("dtype %d, mode %d: %g at %zu", *dtype, *mode, stored,
                                       *place);
                    task_free(&task);
                }
            }
        }
    }
}

TEST_EACH_SET(accumulate, a_sum_that_overflows_is_seen) {
    float source = FLT_MAX, sum = FLT_MAX;
    double squares;
    set->accumulate(&(accumulate_task){OSP_FP32, OSP_FP32, true, &source, &sum, &squares, 1});
    cr_assert(isinf(squares));
}
