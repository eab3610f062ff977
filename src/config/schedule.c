/* The learning-rate schedules: their section of a config, and their formulas. */
#include "src/config/draft.h"

#include "base/error.h"

#include <math.h>

static bool takes(osp_schedule_kind kind, key_slot slot) {
    switch (slot) {
    case SLOT_TOTAL_STEPS:
        return kind != OSP_SCHEDULE_WARMUP;
    case SLOT_MIN_LR:
    case SLOT_MAX_LR:
        return kind != OSP_SCHEDULE_COSINE;
    case SLOT_MIN_RATIO:
    case SLOT_FINAL_RATIO:
        return kind == OSP_SCHEDULE_COSINE;
    default:
        return true;
    }
}

static bool is_written(const setting *given) {
    return given->key || given->unfilled;
}

static osp_status check_parameters(const setting *given, osp_schedule_kind kind) {
    const setting *type = &given[SLOT_SCHEDULE];
    for (key_slot slot = SLOT_WARMUP_STEPS; slot <= SLOT_FINAL_RATIO; slot++) {
        const char *path = key_for_slot(slot)->path;
        if (is_written(&given[slot]) && !kind)
            return FAIL(OSP_ERROR_INPUT, "%s is set, but scheduler.type is not; use %s", path,
                        value_expectation(key_for_slot(SLOT_SCHEDULE)).text);
        if (is_written(&given[slot]) && !takes(kind, slot))
            return FAIL(OSP_ERROR_INPUT,
                        "%s is set, but %s does not take it; remove it, or change "
                        "scheduler.type",
                        path, value_show(type->json).text);
    }
    if (kind && takes(kind, SLOT_TOTAL_STEPS) && !is_written(&given[SLOT_TOTAL_STEPS]))
        return FAIL(OSP_ERROR_INPUT, "scheduler.params.total_num_steps is not set, but %s needs it",
                    value_show(type->json).text);
    return OSP_OK;
}

osp_status schedule_settle(const setting *given, osp_training *training) {
    const setting *type = &given[SLOT_SCHEDULE], *peak = &given[SLOT_MAX_LR];
    osp_schedule_kind kind =
        type->key ? OSP_SCHEDULE_WARMUP + (int)type->number : OSP_SCHEDULE_NONE;
    TRY(check_parameters(given, kind));
    double default_peak = kind == OSP_SCHEDULE_DECAY ? 1e-3 : training->adam.lr;
    training->schedule = (osp_schedule){
        .kind = kind,
        .linear_warmup = given[SLOT_WARMUP_TYPE].number != 0,
        .warmup_steps = (int64_t)given[SLOT_WARMUP_STEPS].number,
        .total_steps = (int64_t)given[SLOT_TOTAL_STEPS].number,
        .min_lr = given[SLOT_MIN_LR].number,
        .max_lr = peak->key ? peak->number : default_peak,
        .min_ratio = given[SLOT_MIN_RATIO].number,
        .final_ratio = given[SLOT_FINAL_RATIO].number,
    };
    training->first_iteration = (int64_t)given[SLOT_LAST_ITERATION].number;
    return OSP_OK;
}

static double between(double from, double to, double share) {
    return from + (to - from) * share;
}

double osp_schedule_lr(const osp_schedule *schedule, int64_t iteration) {
    bool cosine = schedule->kind == OSP_SCHEDULE_COSINE;
    double low = schedule->min_lr, high = schedule->max_lr;
    if (schedule->kind == OSP_SCHEDULE_NONE)
        return high;
    if (iteration < 0)
        return cosine ? 0 : low;
    double i = (double)iteration, warmup = fmax(2, (double)schedule->warmup_steps);
    if (i < warmup) {
        double share = schedule->linear_warmup ? i / warmup : log(i + 1) / log(warmup);
        return cosine ? high * between(schedule->min_ratio, 1, share) : between(low, high, share);
    }
    double total = (double)schedule->total_steps, decline = fmax(1, total - warmup);
    if (cosine) {
        double progress = fmin(1, (i - warmup + 1) / decline);
        return high * between(schedule->final_ratio, 1, (1 + cos(M_PI * progress)) / 2);
    }
    bool decays = schedule->kind == OSP_SCHEDULE_DECAY;
    return decays ? between(low, high, fmax(0, (total - i) / decline)) : high;
}
