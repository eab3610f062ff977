/* The public calls that lease weights. */
#include "src/ranks/ranks.h"

#include <inttypes.h>
#include <stdlib.h>

static osp_status check_ids(osp_engine *engine, const osp_tensor *tensors, size_t count) {
    if (count > 0)
        REQUIRE(tensors);
    tensor *t;
    for (size_t i = 0; i < count; i++)
        TRY(engine_find(engine, tensors[i], &t));
    return OSP_OK;
}

static osp_status take_leases(osp_engine *engine, const osp_tensor *ids, size_t count,
                              void *stream) {
    TRY(engine->ranks ? ranks_acquire(engine, ids, count)
                      : scheduler_lease(engine, ids, count, stream));
    for (size_t i = 0; i < count; i++)
        engine->parameters[ids[i]].leases++;
    return OSP_OK;
}

static osp_status acquire(osp_engine *engine, const osp_tensor *ids, size_t count, void *stream,
                          const void **weights) {
    REQUIRE(weights);
    TRY(check_ids(engine, ids, count));
    TRY(take_leases(engine, ids, count, stream));
    for (size_t i = 0; i < count; i++) {
        const parameter *whole = &engine->parameters[ids[i]];
        weights[i] = whole->unit ? fetched_weights(&whole->unit->shell) + whole->offset
                                 : fetched_weights(engine->pager.tensors[ids[i]]);
    }
    return OSP_OK;
}

static osp_status release(osp_engine *engine, const osp_tensor *ids, size_t count, void *stream) {
    TRY(check_ids(engine, ids, count));
    for (size_t i = 0; i < count; i++) {
        if (engine->parameters[ids[i]].leases == 0) {
            for (size_t done = 0; done < i; done++)
                engine->parameters[ids[done]].leases++;
            return FAIL(OSP_ERROR_INPUT, "%s is not leased",
                        engine->pager.tensors[ids[i]]->role.name);
        }
        engine->parameters[ids[i]].leases--;
    }
    return (engine->ranks ? ranks_release : scheduler_release)(engine, ids, count, stream);
}

osp_status osp_acquire(osp_engine *engine, const osp_tensor *tensors, size_t count, void *stream,
                       const void **weights) {
    ENGINE_CALL(engine, AFTER_COMMIT, acquire(engine, tensors, count, stream, weights));
}

osp_status osp_release(osp_engine *engine, const osp_tensor *tensors, size_t count, void *stream) {
    ENGINE_CALL(engine, AFTER_COMMIT, release(engine, tensors, count, stream));
}

static osp_status on_unit(osp_engine *engine, uint32_t unit_id, void *stream,
                          osp_status (*action)(osp_engine *, const osp_tensor *, size_t, void *)) {
    pager *tiers = &engine->pager;
    osp_tensor *members = malloc((tiers->count + 1) * sizeof *members);
    if (!members)
        return FAIL_NO_MEMORY();
    size_t count = 0;
    for (size_t i = 0; i < tiers->count && unit_id != 0; i++)
        if (tiers->tensors[i] && !engine->parameters[i].dropped &&
            tiers->tensors[i]->role.unit == unit_id)
            members[count++] = (osp_tensor)i;
    osp_status status = count > 0 ? action(engine, members, count, stream)
                                  : FAIL(OSP_ERROR_INPUT, "no tensor is in unit %" PRIu32, unit_id);
    free(members);
    return status;
}

osp_status osp_unit_enter(osp_engine *engine, uint32_t unit_id, void *stream) {
    ENGINE_CALL(engine, AFTER_COMMIT, on_unit(engine, unit_id, stream, take_leases));
}

osp_status osp_unit_leave(osp_engine *engine, uint32_t unit_id, void *stream) {
    ENGINE_CALL(engine, AFTER_COMMIT, on_unit(engine, unit_id, stream, release));
}
