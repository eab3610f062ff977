/* Whole weights from shards: between nodes first, so that each byte enters a node once, and then
 * within the node. */
#include "src/ranks/ranks.h"

#include "swap/ordering.h"

enum {
    MOST_UNITS_AHEAD = 4
};

static osp_status gather_segment(const unit *u, const parameter *whole, osp_dtype dtype,
                                 char *segment) {
    ranks *self = u->engine->ranks;
    device *dev = u->engine->pager.device;
    if (!whole->codes_offset)
        return transfer_all_gather(self, GROUP_ACROSS, segment,
                                   whole->shard_stride * dtype_bytes(dtype));
    char *codes = u->shell.replica.ram.memory + whole->codes_offset;
    uint64_t elements = segment_elements(&self->team, whole);
    TRY(transfer_all_gather(self, GROUP_ACROSS, codes, wire_bytes(WIRE_INT8, whole->shard_stride)));
    return dev->ops->combine(
        dev, dev->exchange_stream,
        &(combine_task){WIRE_INT8, (wire_format)dtype, codes, segment, 1, elements, elements, 1});
}

static osp_status gather_task(lane *worker, void *context, uint64_t task) {
    (void)task;
    const unit *u = context;
    ranks *self = u->engine->ranks;
    device *dev = u->engine->pager.device;
    TRY(order_exchange_after(dev, worker->gate));
    for (size_t i = 0; i < u->count; i++) {
        const parameter *whole = &u->engine->parameters[u->members[i]];
        osp_dtype dtype = u->engine->pager.tensors[u->members[i]]->dtype;
        size_t bytes = segment_elements(&self->team, whole) * dtype_bytes(dtype);
        if (bytes == 0)
            continue;
        char *all = u->shell.replica.ram.memory + whole->offset;
        char *segment = all + (size_t)self->team.groups[GROUP_NODE].rank * bytes;
        char *kept = u->secondary.memory ? u->secondary.memory + whole->segment_offset : NULL;
        TRY(u->from_secondary ? dev->ops->copy(dev, dev->exchange_stream, segment, kept, bytes)
                              : gather_segment(u, whole, dtype, segment));
        if (kept && !u->from_secondary)
            TRY(dev->ops->copy(dev, dev->exchange_stream, kept, segment, bytes));
        TRY(transfer_all_gather(self, GROUP_NODE, all, bytes));
    }
    return self->fabric->finish(self->fabric);
}

/* Puts this rank's shard where the gather takes it from. */
static osp_status contribute(unit *u, osp_tensor id) {
    osp_engine *engine = u->engine;
    const team *all = &engine->ranks->team;
    device *dev = engine->pager.device;
    const parameter *whole = &engine->parameters[id];
    const tensor *shard = engine->pager.tensors[id];
    char *replica = u->shell.replica.ram.memory;
    if (shard->elements == 0)
        return OSP_OK;
    TRY(scheduler_lease(engine, &id, 1, dev->compute_stream));
    if (whole->codes_offset) {
        uint64_t before = (uint64_t)all->groups[GROUP_ACROSS].rank * whole->shard_stride;
        char *codes = replica + whole->codes_offset + wire_bytes(WIRE_INT8, before);
        TRY(dev->ops->combine(dev, dev->compute_stream,
                              &(combine_task){(wire_format)shard->dtype, WIRE_INT8,
                                              fetched_weights(shard), codes, 1, whole->shard_stride,
                                              shard->elements, 1}));
    } else {
        TRY(dev->ops->copy(dev, dev->compute_stream,
                           replica + whole->offset + whole->shard_first * dtype_bytes(shard->dtype),
                           fetched_weights(shard), shard->weights.bytes));
    }
    return scheduler_release(engine, &id, 1, dev->compute_stream);
}

osp_status serve_gather(unit *u, bool needed) {
    osp_engine *engine = u->engine;
    ranks *self = engine->ranks;
    tensor *shell = &u->shell;
    TRY(lanes_wait(&self->worker, &shell->work));
    for (eviction allowed = EVICT_UNWANTED;
         !shell->replica.exists && allowed <= (needed ? EVICT_UNLEASED : EVICT_UNWANTED); allowed++)
        TRY(window_place(&self->window, &self->worker, shell, allowed));
    if (needed && !shell->replica.exists)
        return FAIL(OSP_ERROR_BUDGET,
                    "the unit of %s needs %s, but other leases fill the window of %s; use fewer "
                    "units at once, or raise overspill.device_memory",
                    engine->pager.tensors[u->members[0]]->role.name, SIZE_TEXT(window_share(shell)),
                    SIZE_TEXT(self->window.arena.bytes));
    u->from_secondary = u->secondary_filled;
    /* A rank that has the unit already takes part too, and is sent the bytes that it has. */
    for (size_t i = 0; i < u->count && shell->replica.exists; i++)
        if (!u->from_secondary && !shell->replica_filled)
            TRY(contribute(u, u->members[i]));
    uint64_t no_room = !shell->replica.exists;
    TRY(team_merge(&self->team, &no_room, 1));
    if (no_room)
        return OSP_OK;
    bool in_use = shell->replica_filled && shell->leases > 0;
    shell->replica_filled = true;
    shell->wanted_at = self->window.clock;
    u->secondary_filled = u->secondary.memory;
    TRY(transfer_submit(engine, &shell->work, gather_task, u));
    /* A transport may use its buffer as scratch, so the caller must not read it meanwhile. */
    return in_use ? lanes_wait(&self->worker, &shell->work) : OSP_OK;
}

osp_status unit_changed(unit *u) {
    u->shell.replica_filled = u->secondary_filled = false;
    /* Below stage 3 every rank keeps all weights, so that a forward pass needs no other rank. */
    return u->engine->training.stage < 3 ? serve_gather(u, true) : OSP_OK;
}

static osp_status ask_for(unit *u, bool needed) {
    if (u->shell.replica_filled)
        return OSP_OK;
    return ranks_request(u->engine, &(notice){WANTS_GATHER, u->index, {needed}}, NULL);
}

static osp_status gather_ahead(ranks *self, const unit *current) {
    unit *next[MOST_UNITS_AHEAD];
    uint64_t room = size_minus(self->window.arena.bytes, window_share(&current->shell));
    size_t count = 0;
    self->window.clock++;
    /* Not past a step, which would make them stale. */
    for (; count < size_min(trace_period(&self->trace), MOST_UNITS_AHEAD); count++) {
        uint32_t index = trace_predict(&self->trace, count);
        if (index == self->unit_count || window_share(&self->units[index].shell) > room)
            break;
        next[count] = &self->units[index];
        next[count]->shell.wanted_at = self->window.clock;
        room -= window_share(&next[count]->shell);
    }
    for (size_t i = 0; i < count && (i == 0 || next[i - 1]->shell.replica_filled); i++)
        TRY(ask_for(next[i], false));
    return OSP_OK;
}

osp_status ranks_acquire(osp_engine *engine, const osp_tensor *ids, size_t count) {
    ranks *self = engine->ranks;
    uint64_t noted = self->trace.end;
    for (size_t i = 0; i < count; i++) {
        unit *u = engine->parameters[ids[i]].unit;
        if (u->shell.leases == 0)
            trace_note(&self->trace, u->index);
        /* Leased first, so that serving other ranks cannot evict it. */
        u->shell.leases++;
        TRY(ask_for(u, true));
    }
    if (self->trace.end != noted)
        TRY(gather_ahead(self, engine->parameters[ids[count - 1]].unit));
    for (size_t i = 0; i < count; i++)
        TRY(lanes_wait(&self->worker, &engine->parameters[ids[i]].unit->shell.work));
    return OSP_OK;
}

osp_status ranks_release(osp_engine *engine, const osp_tensor *ids, size_t count, void *stream) {
    for (size_t i = 0; i < count; i++)
        engine->parameters[ids[i]].unit->shell.leases--;
    return order_compute_after_caller(engine->pager.device, engine->pager.store.event, stream);
}
