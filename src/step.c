/* Gradients in, and the decision that a step makes of them. */
#include "src/ranks/ranks.h"

#include "base/arithmetic.h"
#include "base/log.h"
#include "swap/lagging.h"
#include "swap/ordering.h"

#include <inttypes.h>
#include <math.h>

static osp_status add_gradient(osp_engine *engine, osp_tensor id, const void *gradient,
                               void *stream) {
    tensor *t;
    TRY(engine_find(engine, id, &t));
    bool empty = engine->parameters[id].elements == 0;
    if (!empty)
        REQUIRE(gradient);
    if (t->dtype == OSP_BYTES)
        return FAIL(OSP_ERROR_INPUT, "%s is opaque bytes, which cannot be trained", t->role.name);
    device *dev = engine->pager.device;
    if (!empty && dev->ops->holds && !dev->ops->holds(dev, gradient))
        return FAIL(OSP_ERROR_INPUT, "the gradient of %s is not in the memory of the engine's GPU",
                    t->role.name);
    return engine->ranks ? ranks_gradient_add(engine, id, gradient, stream)
                         : gradient_add(&engine->pager, t, gradient, stream);
}

osp_status osp_grad_add(osp_engine *engine, osp_tensor id, const void *gradient, void *stream) {
    ENGINE_CALL(engine, AFTER_COMMIT, add_gradient(engine, id, gradient, stream));
}

osp_status engine_clear_gradient(osp_engine *engine, osp_tensor id) {
    tensor *t;
    TRY(engine_find(engine, id, &t));
    if (engine->ranks)
        TRY(ranks_gradient_clear(engine, id));
    t->has_gradient = false;
    return OSP_OK;
}

osp_status osp_grad_clear(osp_engine *engine, osp_tensor id) {
    ENGINE_CALL(engine, ANY_PHASE, engine_clear_gradient(engine, id));
}

osp_status osp_grad_divide(osp_engine *engine, double divisor) {
    if (!(divisor > 0 && isfinite(divisor)))
        return FAIL(OSP_ERROR_INPUT, "gradients cannot be divided by %g", divisor);
    ENGINE_CALL(engine, AFTER_COMMIT, (engine->gradient_divisor = divisor, OSP_OK));
}

/* What the stored gradients exceed the true ones by. */
static double excess(const osp_engine *engine) {
    return engine->scaler.scale * (engine->gradient_divisor > 0 ? engine->gradient_divisor : 1);
}

osp_status osp_loss_scale(osp_engine *engine, double *scale) {
    REQUIRE(scale);
    ENGINE_CALL(engine, ANY_PHASE, (*scale = engine->scaler.scale, OSP_OK));
}

static osp_status check_step(const osp_engine *engine, const osp_adam *groups, size_t count) {
    if (count > 0)
        REQUIRE(groups);
    else if (!engine->training.has_optimizer)
        return FAIL(OSP_ERROR_INPUT,
                    "a step needs parameter groups, or an optimizer in the config");
    TRY(adam_check_groups(groups, count));
    for (size_t i = 0; i < engine->pager.count; i++) {
        const tensor *t = engine->pager.tensors[i];
        if (t && engine->parameters[i].leases > 0)
            return FAIL(OSP_ERROR_INPUT, "%s is still leased, so a step cannot change it",
                        t->role.name);
        if (t && engine_has_gradient(engine, t) && count > 0 && t->role.group >= count)
            return FAIL(OSP_ERROR_INPUT, "%s is in group %" PRIu32 ", but the step has %zu groups",
                        t->role.name, t->role.group, count);
    }
    return OSP_OK;
}

static osp_status global_norm(osp_engine *engine, double *norm) {
    double sum;
    TRY(gradient_sum_squares(&engine->pager, &sum));
    if (engine->ranks)
        TRY(team_sum(&engine->ranks->team, &sum));
    *norm = sqrt(sum) / excess(engine);
    return OSP_OK;
}

static osp_status skip(osp_engine *engine) {
    for (size_t i = 0; i < engine->pager.count; i++)
        if (engine->pager.tensors[i])
            engine->pager.tensors[i]->has_gradient = false;
    uint64_t number = engine->applied_steps + ++engine->skipped_steps;
    TRY(scaler_update(&engine->scaler, true));
    if (engine->scaler.settings.dynamic)
        log_line(OSP_LOG_WARNING,
                 "step %" PRIu64 " skipped: a gradient is not finite; the loss "
                 "scale is now %.0f",
                 number, engine->scaler.scale);
    else
        log_line(OSP_LOG_WARNING, "step %" PRIu64 " skipped: a gradient is not finite", number);
    return OSP_OK;
}

/* Updates start in the order in which the next forward pass will want their weights. */
static osp_status start_updates(osp_engine *engine) {
    pager *tiers = &engine->pager;
    TRY(update_on_device(tiers));
    TRY(scheduler_prefetch(engine));
    uint64_t expected = trace_period(&engine->trace);
    for (uint64_t i = 0; i < expected + tiers->count; i++) {
        tensor *t = tiers->tensors[i < expected ? trace_predict(&engine->trace, i) : i - expected];
        if (t)
            TRY(update_offer(tiers, t));
    }
    return OSP_OK;
}

static osp_status apply(osp_engine *engine, const osp_adam *groups, size_t count, double norm) {
    /* PyTorch's rule, with its 1e-6. */
    double limit = engine->training.gradient_clipping;
    double scale = (limit > 0 ? fmin(1, limit / (norm + 1e-6)) : 1) / excess(engine);
    osp_adam configured = engine->training.adam;
    configured.lr = osp_schedule_lr(&engine->training.schedule, engine->training.first_iteration +
                                                                    (int64_t)engine->applied_steps);
    for (size_t i = 0; i < engine->pager.count; i++) {
        tensor *t = engine->pager.tensors[i];
        if (t && t->has_gradient)
            update_decide(t, count ? &groups[t->role.group] : &configured, scale);
    }
    TRY(lagging_choose(&engine->pager));
    engine->applied_steps++;
    TRY(scaler_update(&engine->scaler, false));
    TRY(start_updates(engine));
    return engine->ranks ? ranks_end_step(engine) : OSP_OK;
}

static osp_status step(osp_engine *engine, const osp_adam *groups, size_t count,
                       osp_step_result *result) {
    TRY(check_step(engine, groups, count));
    if (engine->ranks)
        TRY(ranks_begin_step(engine, groups, count));
    TRY(pager_settle_all(&engine->pager));
    double norm;
    TRY(global_norm(engine, &norm));
    if (result)
        *result = (osp_step_result){.applied = isfinite(norm), .gradient_norm = norm};
    osp_status status = isfinite(norm) ? apply(engine, groups, count, norm) : skip(engine);
    engine->gradient_divisor = 0;
    timeline_flush(engine->timeline);
    return status;
}

/* The caller's rounding and denormal modes must not reach the norm or Adam's factors. */
static osp_status step_in_default_modes(osp_engine *engine, const osp_adam *groups, size_t count,
                                        osp_step_result *result) {
    fenv_t callers = enter_default_arithmetic();
    osp_status status = step(engine, groups, count, result);
    fesetenv(&callers);
    return status;
}

osp_status osp_step(osp_engine *engine, const osp_adam *groups, size_t group_count,
                    osp_step_result *result) {
    ENGINE_CALL(engine, AFTER_COMMIT, step_in_default_modes(engine, groups, group_count, result));
}

static osp_status wait_for_all(osp_engine *engine) {
    pager *tiers = &engine->pager;
    if (engine->ranks)
        TRY(ranks_settle(engine));
    TRY(pager_settle_all(tiers));
    timeline_flush(engine->timeline);
    return order_host_after(tiers->device, tiers->store.event, tiers->device->compute_stream);
}

osp_status osp_wait(osp_engine *engine) {
    ENGINE_CALL(engine, ANY_PHASE, wait_for_all(engine));
}

osp_status osp_sync(osp_engine *engine) {
    ENGINE_CALL(engine, ANY_PHASE, engine->ranks ? ranks_sync(engine) : OSP_OK);
}
