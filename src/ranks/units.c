/* Commit for many ranks: groups the tensors into units, and reserves the memory to hold them whole.
 */
#include "src/ranks/ranks.h"

#include "swap/host_memory.h"
#include "swap/ordering.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MEMBER_ALIGNMENT = 256,
};

static osp_status agree_on_tensors(osp_engine *engine) {
    static const char *const dtypes[] = {"fp32", "bf16", "fp16", "bytes"};
    char *lines = NULL;
    size_t length;
    FILE *text = open_memstream(&lines, &length);
    if (!text)
        return FAIL_NO_MEMORY();
    for (size_t id = 0; id < engine->pager.count; id++) {
        const tensor *t = engine->pager.tensors[id];
        if (!t)
            continue;
        fprintf(text, "%s (%s", t->role.name, dtypes[t->dtype]);
        for (size_t i = 0; i < engine->parameters[id].dimensions; i++)
            fprintf(text, "%s%" PRId64, i ? " x " : ", ", engine->parameters[id].shape[i]);
        fprintf(text, ", tensor %zu, unit %" PRIu32 ", %s)\n", id, t->role.unit,
                t->role.frozen ? "frozen" : "trained");
    }
    osp_status status = fclose(text) == 0
                            ? team_compare(&engine->ranks->team, "their tensors", lines)
                            : FAIL_NO_MEMORY();
    free(lines);
    return status;
}

static int by_unit(const void *a, const void *b, void *tensors) {
    const tensor *left = ((tensor **)tensors)[*(const osp_tensor *)a];
    const tensor *right = ((tensor **)tensors)[*(const osp_tensor *)b];
    if (left->role.unit != right->role.unit)
        return left->role.unit < right->role.unit ? -1 : 1;
    return left->id < right->id ? -1 : 1;
}

static int by_first_member(const void *a, const void *b) {
    return ((const unit *)a)->members[0] < ((const unit *)b)->members[0] ? -1 : 1;
}

/* Units are numbered in the order of their first tensors, which is that of the forward pass. */
static osp_status form_units(osp_engine *engine) {
    ranks *self = engine->ranks;
    tensor **tensors = engine->pager.tensors;
    self->members = calloc(engine->pager.count + 1, sizeof *self->members);
    self->units = calloc(engine->pager.count + 1, sizeof *self->units);
    if (!self->members || !self->units)
        return FAIL_NO_MEMORY();
    size_t count = 0;
    for (osp_tensor id = 0; id < engine->pager.count; id++)
        if (tensors[id])
            self->members[count++] = id;
    qsort_r(self->members, count, sizeof *self->members, by_unit, tensors);
    for (size_t i = 0; i < count; i++) {
        uint32_t number = tensors[self->members[i]]->role.unit;
        if (i == 0 || number == 0 || number != tensors[self->members[i - 1]]->role.unit)
            self->units[self->unit_count++].members = &self->members[i];
        self->units[self->unit_count - 1].count++;
    }
    qsort(self->units, self->unit_count, sizeof *self->units, by_first_member);
    return trace_open(&self->trace, self->unit_count + 1);
}

static uint64_t append(uint64_t *end, uint64_t bytes) {
    uint64_t start = *end;
    *end += round_up(bytes, MEMBER_ALIGNMENT);
    return start;
}

static void lay_out(osp_engine *engine, unit *u) {
    ranks *self = engine->ranks;
    const team *all = &self->team;
    const rank_settings *settings = &engine->rank_settings;
    bool two_levels = all->groups[GROUP_NODE].size > 1 && all->groups[GROUP_ACROSS].size > 1;
    uint64_t end = 0;
    for (size_t i = 0; i < u->count; i++) {
        parameter *whole = &engine->parameters[u->members[i]];
        size_t width = dtype_bytes(engine->pager.tensors[u->members[i]]->dtype);
        uint64_t segment = segment_elements(all, whole);
        whole->unit = u;
        whole->offset = append(&end, padded_elements(all, whole) * width);
        whole->segment_offset = append(&u->secondary_bytes, segment * width);
        uint64_t partial = two_levels                      ? wire_bytes(WIRE_FP32, segment)
                           : settings->quantized_gradients ? wire_bytes(WIRE_INT4, segment)
                                                           : 0;
        self->partial_bytes = size_max(self->partial_bytes, partial);
        self->inbox_bytes = size_max(self->inbox_bytes, size_max(partial, end - whole->offset));
    }
    self->stash_bytes = size_max(self->stash_bytes, end);
    for (size_t i = 0; i < u->count; i++) {
        parameter *whole = &engine->parameters[u->members[i]];
        const tensor *t = engine->pager.tensors[u->members[i]];
        bool asked =
            t->role.frozen ? settings->quantized_frozen_weights : settings->quantized_weights;
        if (asked && t->dtype != OSP_BYTES && worth_quantizing(all, whole))
            whole->codes_offset = append(&end, wire_bytes(WIRE_INT8, segment_elements(all, whole)));
    }
    if (settings->secondary_ranks == 1 || !two_levels)
        u->secondary_bytes = 0;
    u->shell.dtype = OSP_BYTES;
    u->shell.elements = u->shell.weights.bytes = size_max(end, 1);
}

/* Device blocks are first only counted, for the plan, and then made. */
typedef struct {
    osp_engine *engine;
    bool counting;
    uint64_t counted_bytes;
} reservation;

static osp_status reserve(reservation *r, uint64_t bytes, block *made) {
    pager *local = &r->engine->pager;
    r->counted_bytes +=
        footprint(OSP_TIER_DEVICE, bytes, host_page_bytes(), local->device->granule_bytes);
    return r->counting ? OSP_OK : block_create(&local->store, OSP_TIER_DEVICE, bytes, made);
}

static osp_status reserve_stashes(reservation *r) {
    ranks *self = r->engine->ranks;
    for (stash *s = self->stashes; s < self->stashes + LENGTH(self->stashes); s++) {
        TRY(reserve(r, self->stash_bytes, &s->memory));
        /* Twice over: this rank's mask, and all ranks'. */
        if (!s->present)
            s->present = calloc(2 * divide_up(r->engine->pager.count, 64) + 1, sizeof(uint64_t));
        if (!s->present)
            return FAIL_NO_MEMORY();
    }
    TRY(reserve(r, self->inbox_bytes, &self->inbox));
    TRY(reserve(r, self->partial_bytes, &self->partial));
    self->has_stashes = !r->counting;
    return OSP_OK;
}

osp_status provide_stashes(osp_engine *engine) {
    return engine->ranks->has_stashes ? OSP_OK : reserve_stashes(&(reservation){.engine = engine});
}

static osp_status reserve_all(reservation *r) {
    osp_engine *engine = r->engine;
    ranks *self = engine->ranks;
    bool holds = ranks_sum_whole(&engine->training);
    bool trains = false;
    uint64_t most_grains = 0;
    for (size_t id = 0; id < engine->pager.count; id++) {
        const tensor *t = engine->pager.tensors[id];
        parameter *whole = &engine->parameters[id];
        trains |= t && !t->role.frozen;
        if (!t || t->role.frozen || !holds)
            continue;
        TRY(reserve(r, whole->elements * sizeof(float), &whole->held));
        most_grains = size_max(most_grains, grain_count(whole->elements));
    }
    TRY(reserve(r, most_grains * sizeof(double), &self->squares));
    if (trains)
        TRY(reserve_stashes(r));
    for (unit *u = self->units; u < self->units + self->unit_count; u++)
        TRY(reserve(r, u->secondary_bytes, &u->secondary));
    return OSP_OK;
}

static uint64_t window_bytes(const osp_engine *engine) {
    const ranks *self = engine->ranks;
    uint64_t all = 0, largest = 0;
    for (const unit *u = self->units; u < self->units + self->unit_count; u++) {
        all += window_share(&u->shell);
        largest = size_max(largest, window_share(&u->shell));
    }
    return ranks_window_bytes(engine->training.stage, all, largest,
                              engine->pager.settings.device_bytes);
}

static osp_status open_fabric(osp_engine *engine) {
    ranks *self = engine->ranks;
    device *dev = engine->pager.device;
    /* NCCL refuses two ranks on one GPU. */
    if (!dev->ops->enter || self->team.devices_shared)
        return OSP_OK;
    return fabric_open_nccl(&self->team, dev, engine->rank_settings.timeout_s, &self->fabric);
}

static osp_status plan_and_reserve(osp_engine *engine) {
    ranks *self = engine->ranks;
    pager *local = &engine->pager;
    TRY(open_fabric(engine));
    reservation r = {.engine = engine, .counting = true};
    TRY(reserve(&r, window_bytes(engine), NULL));
    TRY(reserve_all(&r));
    plan_machine machine;
    TRY(pager_survey(local, &machine));
    machine.reserved_device_bytes = r.counted_bytes;
    /* The same on all ranks, since it sets the size of their messages. */
    if (!self->fabric && !local->device->is_host)
        machine.reserved_host_bytes =
            round_up(size_clamp(2 * self->stash_bytes, MIB / 4, 16 * MIB), MIB / 4);
    /* No rank takes memory until all have seen how much there is. */
    TRY(team_check(&self->team));
    uint64_t passes = (uint64_t)engine->training.accumulation_steps;
    TRY(pager_commit(local, &machine, passes,
                     shard_sums(&engine->training, (uint64_t)engine->rank_count)));
    r.counting = false;
    TRY(reserve_all(&r));
    TRY(window_open(&self->window, &local->store, window_bytes(engine)));
    if (!self->fabric)
        TRY(fabric_open_host(&self->team, &local->store, machine.reserved_host_bytes,
                             &self->fabric));
    return lanes_start(&self->worker, (lane_shape){.lanes = 1, .threads = 1});
}

osp_status ranks_commit(osp_engine *engine) {
    ranks *self = engine->ranks;
    TRY(ranks_request(engine, &(notice){.kind = AT_COMMIT}, NULL));
    TRY(ranks_agree_on_config(engine));
    TRY(agree_on_tensors(engine));
    TRY(form_units(engine));
    for (uint32_t index = 0; index < self->unit_count; index++) {
        self->units[index].engine = engine;
        self->units[index].index = index;
        lay_out(engine, &self->units[index]);
    }
    osp_status status = plan_and_reserve(engine);
    /* All take the first refusal's text: the first shards are the largest, so its need is too. */
    if (status == OSP_ERROR_BUDGET)
        team_meet(&self->team, &(notice){.kind = SAYS_FAILED});
    TRY(status);
    for (uint32_t index = 0; index < self->unit_count; index++)
        TRY(unit_changed(&self->units[index]));
    TRY(lanes_wait(&self->worker, NULL));
    return team_check(&self->team);
}

void units_destroy(osp_engine *engine) {
    ranks *self = engine->ranks;
    store *memory = &engine->pager.store;
    for (size_t id = 0; id < engine->pager.count; id++)
        block_destroy(memory, &engine->parameters[id].held);
    for (uint32_t index = 0; index < self->unit_count; index++) {
        block_destroy(memory, &self->units[index].secondary);
        order_event_destroy(memory->device, &self->units[index].shell.work.gate);
    }
    for (stash *s = self->stashes; s < self->stashes + LENGTH(self->stashes); s++) {
        block_destroy(memory, &s->memory);
        order_event_destroy(memory->device, &s->work.gate);
        free(s->present);
    }
    block_destroy(memory, &self->inbox);
    block_destroy(memory, &self->partial);
    block_destroy(memory, &self->squares);
    window_close(&self->window, memory);
    trace_close(&self->trace);
    free(self->units);
    free(self->members);
}
