/* Shards of the mean gradient from every rank's whole one: summed in fp32 within the node, in rank
 * order, then between nodes, in node order, and rounded once. */
#include "src/ranks/ranks.h"

#include "swap/ordering.h"

#include <string.h>

static size_t member_index(const unit *u, osp_tensor id) {
    size_t i = 0;
    while (u->members[i] != id)
        i++;
    return i;
}

static bool is_present(const stash *s, size_t member) {
    return s->present[member / 64] >> member % 64 & 1;
}

static size_t mask_words(const unit *u) {
    return divide_up(u->count, 64);
}

/* ---- On the worker ---- */

static osp_status sum_parts(device *dev, wire_format in_format, const char *in, int parts,
                            wire_format out_format, char *out, uint64_t elements, float scale) {
    return dev->ops->combine(dev, dev->exchange_stream,
                             &(combine_task){in_format, out_format, in, out, (uint32_t)parts,
                                             elements, elements, scale});
}

/* Leaves this rank's shard at the start of `gradient`. */
static osp_status reduce_tensor(osp_engine *engine, const parameter *whole, wire_format own,
                                char *gradient) {
    ranks *self = engine->ranks;
    device *dev = engine->pager.device;
    const team *all = &self->team;
    int in_node = all->groups[GROUP_NODE].size, nodes = all->groups[GROUP_ACROSS].size;
    uint64_t segment = segment_elements(all, whole), shard = whole->shard_stride;
    char *inbox = self->inbox.memory, *partial = gradient;
    float mean = 1.0F / (float)all->size;
    TRY(transfer_all_to_all(self, GROUP_NODE, gradient, inbox, wire_bytes(own, segment)));
    if (nodes == 1)
        return sum_parts(dev, own, inbox, in_node, own, gradient, shard, mean);

    wire_format between = in_node > 1 ? WIRE_FP32 : own;
    if (engine->rank_settings.quantized_gradients && worth_quantizing(all, whole))
        between = WIRE_INT4;
    if (in_node > 1 || between != own) {
        partial = self->partial.memory;
        TRY(sum_parts(dev, own, in_node > 1 ? inbox : gradient, in_node, between, partial, segment,
                      1));
    }
    TRY(transfer_all_to_all(self, GROUP_ACROSS, partial, inbox, wire_bytes(between, shard)));
    return sum_parts(dev, between, inbox, nodes, own, gradient, shard, mean);
}

static osp_status reduce_task(lane *worker, void *context, uint64_t task) {
    (void)task;
    const stash *s = context;
    osp_engine *engine = s->unit->engine;
    TRY(order_exchange_after(engine->pager.device, worker->gate));
    for (size_t i = 0; i < s->unit->count; i++) {
        osp_tensor id = s->unit->members[i];
        const parameter *whole = &engine->parameters[id];
        if (is_present(s, i) && whole->elements > 0)
            TRY(reduce_tensor(engine, whole, (wire_format)engine->pager.tensors[id]->dtype,
                              s->memory.memory + whole->offset));
    }
    return engine->ranks->fabric->finish(engine->ranks->fabric);
}

/* ---- Stashes. At most one is collecting, and at most one is sent. ---- */

static osp_status retire(osp_engine *engine, stash *s) {
    if (!s->sent)
        return OSP_OK;
    TRY(lanes_wait(&engine->ranks->worker, &s->work));
    for (size_t i = 0; i < s->unit->count; i++) {
        osp_tensor id = s->unit->members[i];
        if (is_present(s, i))
            TRY(gradient_add(&engine->pager, engine->pager.tensors[id],
                             s->memory.memory + engine->parameters[id].offset,
                             engine->pager.device->compute_stream));
    }
    s->sent = false;
    s->unit = NULL;
    return OSP_OK;
}

osp_status retire_stashes(osp_engine *engine) {
    TRY(retire(engine, &engine->ranks->stashes[0]));
    return retire(engine, &engine->ranks->stashes[1]);
}

static stash *collecting(ranks *self) {
    for (stash *s = self->stashes; s < self->stashes + LENGTH(self->stashes); s++)
        if (s->unit && !s->sent)
            return s;
    return NULL;
}

/* One must be free. */
static osp_status open_stash(unit *u, stash **opened) {
    TRY(provide_stashes(u->engine));
    stash *stashes = u->engine->ranks->stashes;
    *opened = stashes[0].unit ? &stashes[1] : &stashes[0];
    (*opened)->unit = u;
    memset((*opened)->present, 0, mask_words(u) * sizeof(uint64_t));
    return OSP_OK;
}

/* Copies a gradient in, padded with zeros; with NULL, only zeros. */
static osp_status put(stash *s, size_t member, wire_format format, const void *gradient) {
    osp_engine *engine = s->unit->engine;
    device *dev = engine->pager.device;
    osp_tensor id = s->unit->members[member];
    const parameter *whole = &engine->parameters[id];
    s->present[member / 64] |= UINT64_C(1) << member % 64;
    if (whole->elements == 0)
        return OSP_OK;
    return dev->ops->combine(
        dev, dev->compute_stream,
        &(combine_task){format, (wire_format)engine->pager.tensors[id]->dtype, gradient,
                        s->memory.memory + whole->offset, gradient != NULL,
                        padded_elements(&engine->ranks->team, whole), whole->elements, 1});
}

osp_status serve_reduce(unit *u) {
    osp_engine *engine = u->engine;
    ranks *self = engine->ranks;
    TRY(retire_stashes(engine));
    stash *s = collecting(self);
    if (!s || s->unit != u)
        TRY(open_stash(u, &s));
    for (size_t i = 0; i < u->count; i++) {
        parameter *whole = &engine->parameters[u->members[i]];
        if (whole->holds_gradient)
            TRY(put(s, i, WIRE_FP32, whole->held.memory));
        whole->holds_gradient = false;
    }
    /* A tensor that any rank has a gradient for has one; the others add zeros. */
    uint64_t *anywhere = s->present + mask_words(u);
    memcpy(anywhere, s->present, mask_words(u) * sizeof *anywhere);
    TRY(team_merge(&self->team, anywhere, mask_words(u)));
    for (size_t i = 0; i < u->count; i++)
        if (anywhere[i / 64] >> i % 64 & 1 && !is_present(s, i))
            TRY(put(s, i, WIRE_FP32, NULL));
    s->sent = true;
    return transfer_submit(engine, &s->work, reduce_task, s);
}

static osp_status ask_to_reduce(const unit *u) {
    return ranks_request(u->engine, &(notice){.kind = WANTS_REDUCE, .subject = u->index}, NULL);
}

osp_status ranks_flush(osp_engine *engine, bool held_too) {
    ranks *self = engine->ranks;
    if (collecting(self))
        TRY(ask_to_reduce(collecting(self)->unit));
    for (uint32_t index = self->unit_count; held_too && index-- > 0;) {
        const unit *u = &self->units[index];
        for (size_t i = 0; i < u->count; i++)
            if (engine->parameters[u->members[i]].holds_gradient)
                TRY(ask_to_reduce(u));
    }
    return OSP_OK;
}

static osp_status hold(osp_engine *engine, osp_tensor id, const void *gradient) {
    parameter *whole = &engine->parameters[id];
    device *dev = engine->pager.device;
    bool add = whole->holds_gradient;
    whole->holds_gradient = true;
    return dev->ops->accumulate(dev, &(accumulate_task){
                                         .source_dtype = engine->pager.tensors[id]->dtype,
                                         .sum_dtype = OSP_FP32,
                                         .add = add,
                                         .source = gradient,
                                         .sum = whole->held.memory,
                                         .squares = (double *)engine->ranks->squares.memory,
                                         .elements = whole->elements,
                                     });
}

static osp_status collect(osp_engine *engine, osp_tensor id, const void *gradient) {
    unit *u = engine->parameters[id].unit;
    size_t member = member_index(u, id);
    stash *s = collecting(engine->ranks);
    if (s && (s->unit != u || is_present(s, member))) {
        TRY(ask_to_reduce(s->unit));
        s = NULL;
    }
    if (!s)
        TRY(open_stash(u, &s));
    return put(s, member, (wire_format)engine->pager.tensors[id]->dtype, gradient);
}

osp_status ranks_gradient_add(osp_engine *engine, osp_tensor id, const void *gradient,
                              void *stream) {
    device *dev = engine->pager.device;
    TRY(order_compute_after_caller(dev, engine->pager.store.event, stream));
    TRY(engine->parameters[id].held.memory ? hold(engine, id, gradient)
                                           : collect(engine, id, gradient));
    return order_caller_after_compute(dev, engine->pager.store.event, stream);
}

bool ranks_gradient_pending(const osp_engine *engine, osp_tensor id) {
    const parameter *whole = &engine->parameters[id];
    const stash *stashes = engine->ranks->stashes;
    bool pending = whole->holds_gradient;
    for (const stash *s = stashes; s < stashes + 2 && whole->unit; s++)
        pending |= s->unit == whole->unit && is_present(s, member_index(s->unit, id));
    return pending;
}

osp_status ranks_gradient_clear(osp_engine *engine, osp_tensor id) {
    parameter *whole = &engine->parameters[id];
    whole->holds_gradient = false;
    TRY(retire_stashes(engine));
    stash *s = collecting(engine->ranks);
    if (s && s->unit == whole->unit) {
        size_t member = member_index(s->unit, id);
        s->present[member / 64] &= ~(UINT64_C(1) << member % 64);
    }
    return OSP_OK;
}
