/* Carries the plan out, and finds homes for what it did not foresee. */
#include "swap/host_memory.h"
#include "swap/lagging.h"

#include <stdlib.h>

osp_status pager_survey(pager *self, plan_machine *machine) {
    device *dev = self->device;
    uint64_t on_host = self->store.usage[OSP_TIER_HOST].held_bytes;
    uint64_t on_device = self->store.usage[OSP_TIER_DEVICE].held_bytes;
    *machine = (plan_machine){
        .host_available_bytes = machine_available_bytes() / size_max(1, self->sharers.memory) +
                                on_host + (dev->is_host ? on_device : 0),
        .page_bytes = host_page_bytes(),
        .granule_bytes = dev->granule_bytes,
        .device_is_host = dev->is_host,
        .expects_blobs = self->blobs.expected,
        .cores = self->lanes.site.cores / (uint32_t)size_max(1, self->sharers.cores),
    };
    const disk *swap = self->store.optimizer_disk;
    if (swap)
        machine->disk_available_bytes =
            volume_free_bytes(swap->files) / size_max(1, self->sharers.memory) + swap->live_bytes;
    TRY(dev->ops->available(dev, &machine->device_available_bytes));
    machine->device_available_bytes /= size_max(1, self->sharers.device);
    machine->device_available_bytes += on_device + (dev->is_host ? on_host : 0);
    return OSP_OK;
}

/* The lanes that serve before the plan exists. They leave the budget to weights kept in it. */
static osp_status start_early_lanes(pager *self) {
    if (self->lanes.members)
        return OSP_OK;
    plan_machine machine;
    TRY(pager_survey(self, &machine));
    store *memory = &self->store;
    uint64_t *limit = &memory->limit_bytes[OSP_TIER_HOST];
    *limit = size_min(*limit, machine.host_available_bytes);
    bool tight = self->settings.weights.floor == OSP_TIER_HOST && self->settings.host_bytes;
    uint64_t spare = tight ? 0 : store_spare_bytes(memory, OSP_TIER_HOST);
    return lanes_start(&self->lanes, plan_lanes(&self->settings, &machine, spare));
}

static osp_status create_weights(pager *self, const tensor *t, osp_tier tier, plane *created) {
    return plane_create(&self->store, PLANE_WEIGHTS, tier, t->elements, dtype_bytes(t->dtype),
                        created);
}

osp_status provide_weights(pager *self, tensor *t) {
    TRY(start_early_lanes(self));
    return t->weights.exists ? OSP_OK
                             : create_weights(self, t, self->settings.weights.floor, &t->weights);
}

static osp_status move_weights(pager *self, tensor *t, osp_tier tier) {
    if (t->weights.exists && t->weights.tier == tier)
        return OSP_OK;
    plane moved;
    TRY(create_weights(self, t, tier, &moved));
    osp_status status = OSP_OK;
    if (t->weights.exists)
        status = lanes_run(&self->lanes, plane_copy_task, &(plane_copy){&t->weights, &moved}, 0,
                           plane_copy_tasks(&self->lanes, &moved));
    plane_destroy(&self->store, &t->weights);
    t->weights = moved;
    return status;
}

static osp_status create_training_planes(pager *self, tensor *t, const plan_tensor *homes) {
    store *memory = &self->store;
    uint64_t cached =
        cached_elements(t->elements, self->lanes.shape.chunk_grains, homes->cached_chunks);
    t->format = homes->format;
    t->cached_chunks = homes->cached_chunks;
    t->gradient_dtype = gradient_dtype_for(t->dtype, self->sums);
    TRY(plane_create(memory, PLANE_GRADIENT, homes->home[PLANE_GRADIENT], t->elements,
                     dtype_bytes(t->gradient_dtype), &t->gradient));
    if (homes->has_spare)
        TRY(plane_create(memory, PLANE_GRADIENT, OSP_TIER_DISK, t->elements,
                         dtype_bytes(t->gradient_dtype), &t->spare.gradient));
    if (remainder_bytes(layout_of(t)) > 0)
        TRY(plane_create(memory, PLANE_REMAINDER, homes->home[PLANE_REMAINDER], t->elements,
                         remainder_bytes(layout_of(t)), &t->remainder));
    TRY(moments_plane_create(memory, OSP_TIER_HOST, t->format, cached, &t->cached_moments));
    return moments_plane_create(memory, homes->home[PLANE_MOMENTS], t->format,
                                whole_blocks(t->elements) - cached, &t->moments);
}

void destroy_training_planes(pager *self, tensor *t) {
    plane_destroy(&self->store, &t->moments);
    plane_destroy(&self->store, &t->cached_moments);
    plane_destroy(&self->store, &t->remainder);
    lagging_leave(self, t);
    plane_destroy(&self->store, &t->gradient);
}

osp_status provide_training(pager *self, tensor *t) {
    if (has_state(t))
        return OSP_OK;
    plan_tensor homes = {0};
    plan_at_floors(&self->settings, &homes);
    osp_status status = create_training_planes(self, t, &homes);
    if (status == OSP_OK)
        return OSP_OK;
    destroy_training_planes(self, t);
    return FAIL(status, "%s was frozen when memory was planned, and cannot be trained now: %s",
                t->role.name, osp_last_error());
}

/* Finds a disk that is too small before any memory is touched, and names the whole need. */
static osp_status reserve_disks(pager *self, const plan_tensor *homes, const plan *made) {
    uint64_t weights = 0, leaving = 0, optimizer = 0;
    for (size_t i = 0; i < self->count; i++) {
        const plan_tensor *t = &homes[i];
        if (self->tensors[i] && self->tensors[i]->weights.tier == OSP_TIER_DISK)
            leaving += plan_disk_bytes(made, t, PLANE_WEIGHTS, self->sums);
        for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
            if (t->home[kind] == OSP_TIER_DISK)
                *(kind == PLANE_WEIGHTS ? &weights : &optimizer) +=
                    plan_disk_bytes(made, t, kind, self->sums);
    }
    store *memory = &self->store;
    if (memory->weights_disk == memory->optimizer_disk)
        return disk_expect(memory->weights_disk, size_minus(weights + optimizer, leaving));
    TRY(disk_expect(memory->weights_disk, size_minus(weights, leaving)));
    return disk_expect(memory->optimizer_disk, optimizer);
}

static osp_status create_buffers(pager *self, const plan *made) {
    store *memory = &self->store;
    TRY(store_charge(memory, OSP_TIER_HOST, made->bookkeeping_bytes));
    self->bookkeeping_bytes = made->bookkeeping_bytes;
    self->blobs.planned_bytes = made->blob_bytes;
    /* The second half receives the sums that are taken on the device. */
    self->squares = calloc(2 * self->square_count + 1, sizeof(double));
    if (!self->squares)
        return FAIL_NO_MEMORY();
    TRY(block_create(memory, OSP_TIER_DEVICE, made->squares_bytes, &self->device_squares));
    TRY(block_create(memory, OSP_TIER_DEVICE, made->outbox_bytes, &self->outbox.ring));
    return window_open(&self->window, memory, made->window_bytes);
}

void destroy_buffers(pager *self) {
    store_refund(&self->store, OSP_TIER_HOST, self->bookkeeping_bytes);
    self->bookkeeping_bytes = 0;
    free(self->squares);
    self->squares = NULL;
    block_destroy(&self->store, &self->device_squares);
    outbox_close(&self->outbox, &self->store);
    window_close(&self->window, &self->store);
}

static osp_status carry_out(pager *self, const plan_tensor *homes, const plan *made) {
    TRY(reserve_disks(self, homes, made));
    self->store.limit_bytes[OSP_TIER_HOST] = made->host_limit_bytes;
    /* Weights move first: those that leave the host make room that the plan has counted on. */
    for (size_t i = 0; i < self->count; i++) {
        tensor *t = self->tensors[i];
        TRY(lanes_poll_interrupt(&self->lanes));
        if (t && t->weights.exists && homes[i].home[PLANE_WEIGHTS] == OSP_TIER_DEVICE) {
            TRY(start_early_lanes(self));
            TRY(move_weights(self, t, OSP_TIER_DEVICE));
        }
    }
    lanes_stop(&self->lanes);
    TRY(lanes_start(&self->lanes, made->lanes));
    self->square_count = 0;
    for (size_t i = 0; i < self->count; i++) {
        TRY(lanes_poll_interrupt(&self->lanes));
        if (!self->tensors[i])
            continue;
        TRY(move_weights(self, self->tensors[i], homes[i].home[PLANE_WEIGHTS]));
        self->tensors[i]->first_square = self->square_count;
        self->square_count += grain_count(self->tensors[i]->elements);
    }
    for (size_t i = 0; i < self->count; i++) {
        TRY(lanes_poll_interrupt(&self->lanes));
        if (!homes[i].frozen)
            TRY(create_training_planes(self, self->tensors[i], &homes[i]));
    }
    for (size_t i = 0; i < self->count; i++)
        if (homes[i].may_lag)
            self->tensors[i]->partner = self->tensors[homes[i].partner];
    return create_buffers(self, made);
}

osp_status pager_commit(pager *self, const plan_machine *machine, uint64_t passes, bool sums) {
    plan_tensor *homes = calloc(self->count + 1, sizeof *homes);
    if (!homes)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < self->count; i++) {
        const tensor *t = self->tensors[i];
        homes[i] = t ? (plan_tensor){.elements = t->elements,
                                     .dtype = t->dtype,
                                     .unit = t->role.unit,
                                     .frozen = t->role.frozen}
                     : (plan_tensor){.frozen = true};
    }
    self->sums = sums;
    plan made;
    osp_status status = plan_make(&self->settings, machine, sums, homes, self->count, &made);
    if (status == OSP_OK) {
        self->expected = forecast_make(&made, machine, homes, self->count, passes, sums);
        status = carry_out(self, homes, &made);
    }
    free(homes);
    self->committed = status == OSP_OK;
    if (!self->committed) {
        destroy_buffers(self);
        for (size_t i = self->count; i-- > 0;)
            if (self->tensors[i])
                destroy_training_planes(self, self->tensors[i]);
    }
    return status;
}
