/* What single calls promise: skipped steps, the loss scale, edits, and refusals. */
#include "kernels/formulas.h"
#include "tests/support/caller.h"

#include <fenv.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

static caller loop;
static char warning[256];

static void keep_warning(void *context, osp_log_level level, const char *line) {
    (void)context;
    if (level == OSP_LOG_WARNING)
        snprintf(warning, sizeof warning, "%s", line);
}

static void start(setup given) {
    osp_set_logger(keep_warning, NULL);
    caller_start(&loop, &given);
}

static uint64_t state(void) {
    uint64_t digest;
    EXPECT_OK(caller_state(&loop, &digest));
    return digest;
}

static void put(osp_tensor id, osp_part part, uint64_t index, float value) {
    EXPECT_OK(osp_write(loop.engine, id, part, index, 1, &value));
}

static float get(osp_tensor id, osp_part part, uint64_t index) {
    float value;
    EXPECT_OK(osp_read(loop.engine, id, part, index, 1, &value));
    return value;
}

/* ---- Skipped steps ---- */

Test(skipping, a_gradient_that_is_not_finite_leaves_the_state_and_is_logged) {
    start(paged_out((setup){0}));
    EXPECT_OK(caller_train(&loop, 1));
    uint64_t before = state();
    static float gradient[3 * GRAIN_ELEMENTS];
    for (osp_tensor id = 0; id < 3; id++) { /* one of each dtype */
        const tensor_spec *spec = &SMALL_MODEL.tensors[id];
        memset(gradient, 0, sizeof gradient);
        store_value(spec->dtype, gradient, spec->elements - 1, id % 2 ? NAN : -INFINITY);
        EXPECT_OK(caller_pass(&loop, 1U << id));
        EXPECT_OK(osp_grad_add(loop.engine, id, gradient, NULL));
        EXPECT_OK(caller_step(&loop));
        cr_assert_not(loop.last_step.applied);
        cr_assert_eq(state(), before);
    }
    cr_assert_str_eq(warning, "step 4 skipped: a gradient is not finite");
    EXPECT_OK(caller_train(&loop, 1));
    cr_assert(caller_stats(&loop).applied_steps == 2 && caller_stats(&loop).skipped_steps == 3);
    caller_close(&loop);
}

#define SCALER "\"initial_scale_power\": 4, \"loss_scale_window\": 3, \"hysteresis\": 2"

/* In `steps`, X is an overflow. `scales` has the scale after each step. */
static void expect_scales(const char *fp16, const char *steps, const double *scales) {
    start((setup){.fp16 = fp16});
    for (size_t i = 0; steps[i]; i++) {
        put(1, OSP_GRADIENT, 0, steps[i] == 'X' ? INFINITY : 1);
        EXPECT_OK(caller_step(&loop));
        double scale;
        EXPECT_OK(osp_loss_scale(loop.engine, &scale));
        cr_assert_eq(scale, scales[i], "%s: %g after step %zu", steps, scale, i);
        cr_assert_eq(loop.last_step.applied, steps[i] != 'X');
    }
    caller_close(&loop);
}

Test(loss_scale, follows_deepspeed) {
    expect_scales(SCALER, "..........", (double[]){16, 16, 16, 32, 32, 32, 64, 64, 64, 128});
    expect_scales(SCALER, "XXXX......", (double[]){16, 8, 4, 2, 2, 2, 2, 4, 4, 4});
    expect_scales(SCALER, "X.X.X.....", (double[]){16, 16, 8, 8, 4, 4, 4, 4, 8, 8});
}

Test(loss_scale, consecutive_hysteresis_forgives_lone_overflows) {
    expect_scales(SCALER ", \"consecutive_hysteresis\": true", "X.X.XX",
                  (double[]){16, 16, 16, 16, 16, 8});
}

Test(loss_scale, a_static_scale_stays_and_still_skips) {
    expect_scales("\"loss_scale\": 8", "XXX..", (double[]){8, 8, 8, 8, 8});
}

Test(loss_scale, an_overflow_at_the_least_scale_is_divergence) {
    start((setup){.fp16 = "\"initial_scale_power\": 0, \"hysteresis\": 1"});
    put(1, OSP_GRADIENT, 0, NAN);
    EXPECT_ERROR(caller_step(&loop), OSP_ERROR_DIVERGED, "min_loss_scale");
    caller_close(&loop);
}

/* ---- Edits ---- */

Test(edit, only_a_changed_weight_loses_its_masters_precision) {
    start(paged_out((setup){0}));
    EXPECT_OK(caller_train(&loop, 1));
    for (osp_tensor id = TRAINED; id <= 2; id += 2) {
        osp_dtype dtype = SMALL_MODEL.tensors[id].dtype;
        uint64_t first = GRAIN_ELEMENTS - 1;
        float master = get(id, OSP_MASTER, first);
        uint16_t weights[2];
        EXPECT_OK(osp_read(loop.engine, id, OSP_WEIGHTS, first, 2, weights));
        cr_assert_neq(master, load_value(dtype, weights, 0));
        values_from_fp32(dtype, &weights[1], 1, &(float){7}, 1);
        EXPECT_OK(osp_write(loop.engine, id, OSP_WEIGHTS, first, 2, weights));
        cr_assert_eq(get(id, OSP_MASTER, first), master);
        cr_assert_eq(get(id, OSP_MASTER, first + 1), 7);
    }
    caller_close(&loop);
}

Test(edit, a_write_reads_back_and_leaves_its_neighbours) {
    start(paged_out((setup){0}));
    EXPECT_OK(caller_train(&loop, 1));
    for (osp_part part = OSP_MASTER; part <= OSP_GRADIENT; part++) {
        uint64_t at = GRAIN_ELEMENTS;
        float value = part == OSP_GRADIENT ? 0.5F : 0.123456F; /* the gradient is bf16 */
        float left = get(TRAINED, part, at - 1), right = get(TRAINED, part, at + 1);
        put(TRAINED, part, at, value);
        cr_assert(get(TRAINED, part, at - 1) == left && get(TRAINED, part, at) == value &&
                  get(TRAINED, part, at + 1) == right);
    }
    EXPECT_OK(caller_step(&loop));
    cr_assert_eq(loop.last_step.gradient_norm, 0.5);
    caller_close(&loop);
}

Test(edit, opaque_bytes_outlast_training) {
    start(paged_out((setup){0}));
    char text[] = "any bytes", read[sizeof text];
    EXPECT_OK(osp_write(loop.engine, OPAQUE, OSP_WEIGHTS, GRAIN_ELEMENTS - 3, sizeof text, text));
    EXPECT_OK(caller_train(&loop, 2));
    EXPECT_OK(osp_read(loop.engine, OPAQUE, OSP_WEIGHTS, GRAIN_ELEMENTS - 3, sizeof text, read));
    cr_assert_str_eq(read, text);
    caller_close(&loop);
}

/* ---- The caller's floating-point modes ---- */

static uint64_t digest_of_denormal_steps(void (*set_mode)(void)) {
    static float gradient[2 * GRAIN_ELEMENTS];
    for (uint32_t i = 0; i < LENGTH(gradient); i++)
        gradient[i] = i % 2 ? float_of(i) : (float)i * 1e-23F;
    osp_adam groups[] = {GROUPS[0], GROUPS[0]};
    groups[1].eps = 1e-40;
    EXPECT_OK(caller_open(&loop, &(setup){.accumulation = 2, .load_after_commit = true}));
    set_mode();
    EXPECT_OK(osp_commit(loop.engine));
    for (int pass = 1; pass <= 5; pass++) {
        EXPECT_OK(osp_grad_add(loop.engine, 6, gradient, NULL));
        if (pass % 2 == 0)
            EXPECT_OK(osp_step(loop.engine, groups, LENGTH(groups), NULL));
    }
    uint64_t digest = caller_finish(&loop);
    fesetenv(FE_DFL_ENV);
    return digest;
}

static void keep_modes(void) {
}

static void flush_denormals(void) {
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040);
#else
    cr_skip_test("the test cannot set this processor's denormal mode");
#endif
}

static void round_upward(void) {
    fesetround(FE_UPWARD);
}

Test(modes, flushing_denormals_changes_no_bits) {
    cr_assert_eq(digest_of_denormal_steps(flush_denormals), digest_of_denormal_steps(keep_modes));
}

Test(modes, the_rounding_mode_changes_no_bits) {
    cr_assert_eq(digest_of_denormal_steps(round_upward), digest_of_denormal_steps(keep_modes));
}

/* ---- Refusals ---- */

#define EXPECT_REFUSED(call, text) EXPECT_ERROR(call, OSP_ERROR_INPUT, text)

static void start_paged(void) {
    start(paged_out((setup){0}));
}

static void open_paged(void) {
    setup given = paged_out((setup){0});
    EXPECT_OK(caller_open(&loop, &given));
}

/* A refused call changes nothing, so the job must still give its usual bits. */
static void expect_unharmed(void) {
    EXPECT_OK(caller_train(&loop, JOB_STEPS));
    cr_assert_eq(caller_finish(&loop), digest_of_job(&(setup){0}));
}

Test(refusal, a_forked_child_cannot_use_the_engine) {
    start_paged();
    pid_t child = fork();
    if (child == 0) {
        bool refused = osp_wait(loop.engine) == OSP_ERROR_INPUT && strstr(osp_last_error(), "fork");
        osp_close(loop.engine);
        _exit(refused ? 0 : 1);
    }
    int status;
    cr_assert(waitpid(child, &status, 0) == child && status == 0);
    expect_unharmed();
}

Test(refusal, calls_in_the_wrong_phase) {
    open_paged();
    float value;
    osp_tensor id;
    EXPECT_REFUSED(caller_step(&loop), "osp_step must come after osp_commit");
    EXPECT_REFUSED(caller_backward(&loop, TRAINED, 0), "osp_acquire must come after");
    EXPECT_REFUSED(osp_read(loop.engine, TRAINED, OSP_MASTER, 0, 1, &value), "only weights before");
    EXPECT_OK(caller_load_and_commit(&loop));
    EXPECT_REFUSED(osp_commit(loop.engine), "osp_commit must come before");
    EXPECT_REFUSED(osp_tensor_add(loop.engine, OSP_FP32, NULL, 0, NULL, &id), "must come before");
    expect_unharmed();
}

Test(refusal, bad_shapes_and_dtypes) {
    open_paged();
    osp_tensor id;
    EXPECT_REFUSED(osp_tensor_add(loop.engine, 9, NULL, 0, NULL, &id), "9 is not an osp_dtype");
    EXPECT_REFUSED(osp_tensor_add(loop.engine, OSP_FP32, (int64_t[]){2, -1}, 2, NULL, &id),
                   "dimension 1 of a tensor is -1");
    EXPECT_REFUSED(osp_tensor_add(loop.engine, OSP_FP32, (int64_t[]){4, INT64_MAX}, 2, NULL, &id),
                   "2^44");
    EXPECT_OK(caller_load_and_commit(&loop));
    expect_unharmed();
}

Test(refusal, a_new_config_cannot_move_the_bytes) {
    open_paged();
    osp_config *elsewhere = config_of(&(setup){0}), *same = config_of(&loop.given);
    EXPECT_REFUSED(osp_configure(loop.engine, elsewhere), "cannot change once the engine is open");
    EXPECT_OK(osp_configure(loop.engine, same));
    osp_config_free(elsewhere);
    osp_config_free(same);
    EXPECT_OK(caller_load_and_commit(&loop));
    expect_unharmed();
}

Test(refusal, null_arguments) {
    start_paged();
    EXPECT_REFUSED(osp_wait(NULL), "`engine` is NULL");
    EXPECT_REFUSED(osp_open(NULL, NULL, &loop.engine), "`config` is NULL");
    EXPECT_REFUSED(osp_stats(loop.engine, NULL), "`statistics` is NULL");
    EXPECT_REFUSED(osp_grad_add(loop.engine, TRAINED, NULL, NULL), "`gradient` is NULL");
    EXPECT_REFUSED(osp_read(loop.engine, TRAINED, OSP_WEIGHTS, 0, 1, NULL), "`values` is NULL");
    EXPECT_REFUSED(osp_release(loop.engine, NULL, 1, NULL), "`tensors` is NULL");
    EXPECT_REFUSED(osp_step(loop.engine, NULL, 1, NULL), "`groups` is NULL");
    osp_close(NULL);
    expect_unharmed();
}

Test(refusal, tensors_units_parts_and_ranges_that_do_not_exist) {
    start_paged();
    float value = 0;
    EXPECT_REFUSED(osp_grad_clear(loop.engine, 99), "tensor 99 was dropped or never added");
    EXPECT_REFUSED(osp_unit_enter(loop.engine, 99, NULL), "no tensor is in unit 99");
    EXPECT_REFUSED(osp_read(loop.engine, TRAINED, 9, 0, 1, &value), "9 is not an osp_part");
    EXPECT_REFUSED(osp_write(loop.engine, 1, OSP_WEIGHTS, 1, 1, &value), "scalar has 1 elements");
    EXPECT_REFUSED(osp_write(loop.engine, 1, OSP_WEIGHTS, 1, UINT64_MAX, &value), "too many");
    EXPECT_REFUSED(osp_read(loop.engine, OPAQUE, OSP_MASTER, 0, 1, &value), "has only weights");
    EXPECT_REFUSED(osp_grad_add(loop.engine, OPAQUE, &value, NULL), "cannot be trained");
    expect_unharmed();
}

Test(refusal, changes_to_a_leased_tensor) {
    start_paged();
    EXPECT_OK(osp_unit_enter(loop.engine, 1, NULL));
    EXPECT_REFUSED(caller_write(&loop, TRAINED, OSP_MASTER, 0, 1, 0), "while it is leased");
    EXPECT_REFUSED(osp_tensor_drop(loop.engine, TRAINED), "while it is leased");
    EXPECT_REFUSED(caller_step(&loop), "trained is still leased");
    EXPECT_REFUSED(osp_release(loop.engine, (osp_tensor[]){TRAINED, FROZEN}, 2, NULL),
                   "frozen is not leased");
    EXPECT_OK(osp_unit_leave(loop.engine, 1, NULL));
    expect_unharmed();
}

Test(refusal, a_step_with_missing_or_bad_groups) {
    start_paged();
    osp_adam bad[] = {GROUPS[0], GROUPS[1]};
    bad[1].beta1 = 1;
    EXPECT_OK(osp_grad_add(loop.engine, 1, &(float){1}, NULL));
    EXPECT_REFUSED(osp_step(loop.engine, NULL, 0, NULL), "an optimizer in the config");
    EXPECT_REFUSED(osp_step(loop.engine, GROUPS, 1, NULL), "scalar is in group 1");
    EXPECT_REFUSED(osp_step(loop.engine, bad, 2, NULL), "parameter group 1");
    EXPECT_OK(osp_grad_clear(loop.engine, 1));
    expect_unharmed();
}

static void call_back_in(void *calls, osp_log_level level, const char *line) {
    (void)level, (void)line;
    EXPECT_REFUSED(osp_wait(loop.engine), "from inside another call");
    ++*(int *)calls;
}

Test(refusal, a_call_from_a_callback, .timeout = 300) {
    open_paged();
    int calls = 0;
    osp_set_logger(call_back_in, &calls);
    EXPECT_OK(caller_load_and_commit(&loop));
    osp_set_logger(NULL, NULL);
    cr_assert_gt(calls, 0);
    expect_unharmed();
}
