/* Leases, and the prefetching that keeps callers from waiting for them. */
#include "src/engine.h"

#include "swap/ordering.h"

/* Bounds the work of one prefetch pass where tensors are small. */
enum {
    MOST_AHEAD = 96
};

static tensor *predicted(osp_engine *engine, uint64_t ahead) {
    return engine->pager.tensors[trace_predict(&engine->trace, ahead)];
}

osp_status scheduler_prefetch(osp_engine *engine) {
    pager *tiers = &engine->pager;
    uint64_t clock = ++tiers->window.clock, room = tiers->window.arena.bytes;
    uint64_t most = size_min(trace_period(&engine->trace), MOST_AHEAD), horizon = 0;
    /* Mark everything within reach first, so that fetching one does not evict another. */
    for (; horizon < most; horizon++) {
        tensor *t = predicted(engine, horizon);
        if (!t || t->wanted_at == clock || !needs_window(tiers, t))
            continue;
        if (window_share(t) > room)
            break;
        room -= window_share(t);
        t->wanted_at = clock;
    }
    bool started = true;
    for (uint64_t ahead = 0; ahead < horizon && started; ahead++)
        if (predicted(engine, ahead))
            TRY(fetch_begin(tiers, predicted(engine, ahead), EVICT_UNWANTED, &started));
    return OSP_OK;
}

static void unlease(osp_engine *engine, const osp_tensor *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        engine->pager.tensors[ids[i]]->leases--;
}

/* Leases all of the tensors, or none if the window has no room. */
static osp_status lease(osp_engine *engine, const osp_tensor *ids, size_t count, bool *fits) {
    *fits = true;
    for (size_t i = 0; i < count; i++) {
        tensor *t = engine->pager.tensors[ids[i]];
        osp_status status = fetch_begin(&engine->pager, t, EVICT_UNLEASED, fits);
        if (status != OSP_OK || !*fits) {
            unlease(engine, ids, i);
            return status;
        }
        t->leases++;
    }
    return OSP_OK;
}

static osp_status refuse_leases(osp_engine *engine, const osp_tensor *ids, size_t count) {
    pager *tiers = &engine->pager;
    uint64_t asked = 0, held = 0;
    for (size_t i = 0; i < count; i++)
        if (needs_window(tiers, tiers->tensors[ids[i]]))
            asked += window_share(tiers->tensors[ids[i]]);
    const tensor *t;
    TAILQ_FOREACH(t, &tiers->window.replicas, window_link)
    held += t->leases > 0 ? window_share(t) : 0;
    return FAIL(OSP_ERROR_BUDGET,
                "%s and the %zu tensors used with it need %s at once, but the window is %s and "
                "other leases hold %s of it; raise overspill.device_memory",
                tiers->tensors[ids[0]]->role.name, count - 1, SIZE_TEXT(asked),
                SIZE_TEXT(tiers->window.arena.bytes), SIZE_TEXT(held));
}

static osp_status await_leases(osp_engine *engine, const osp_tensor *ids, size_t count,
                               void *stream) {
    pager *tiers = &engine->pager;
    TRY(scheduler_prefetch(engine));
    for (size_t i = 0; i < count; i++)
        TRY(lanes_wait_interruptibly(&tiers->lanes, &tiers->tensors[ids[i]]->work));
    /* An update on the device may still be writing them. */
    return order_caller_after_compute(tiers->device, tiers->store.event, stream);
}

osp_status scheduler_lease(osp_engine *engine, const osp_tensor *ids, size_t count, void *stream) {
    pager *tiers = &engine->pager;
    for (size_t i = 0; i < count; i++) {
        tensor *t = tiers->tensors[ids[i]];
        if (t->leases > 0)
            continue;
        trace_note(&engine->trace, t->id);
        t->wanted_at = tiers->window.clock;
        if (needs_window(tiers, t))
            ++*(t->replica.exists ? &engine->prefetched_leases : &engine->demand_leases);
    }
    bool fits;
    TRY(lease(engine, ids, count, &fits));
    if (!fits) {
        TRY(window_clear(&tiers->window, &tiers->lanes));
        TRY(lease(engine, ids, count, &fits));
    }
    if (!fits)
        return refuse_leases(engine, ids, count);
    osp_status status = await_leases(engine, ids, count, stream);
    if (status != OSP_OK)
        unlease(engine, ids, count);
    return status;
}

osp_status scheduler_release(osp_engine *engine, const osp_tensor *ids, size_t count,
                             void *stream) {
    unlease(engine, ids, count);
    TRY(order_compute_after_caller(engine->pager.device, engine->pager.store.event, stream));
    return scheduler_prefetch(engine);
}
