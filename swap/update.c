/* The update: Adam over a tensor's chunks, wherever their planes live. */
#include "swap/pager.h"

#include "base/crew.h"
#include "swap/section.h"

#include <assert.h>

/* `arrays` has one for each kind of plane. */
static adam_task adam_task_of(const tensor *t, char *const *arrays, uint64_t elements) {
    return (adam_task){
        .dtype = t->dtype,
        .gradient_dtype = t->gradient_dtype,
        .weights = arrays[PLANE_WEIGHTS],
        .gradient = arrays[PLANE_GRADIENT],
        .remainder = arrays[PLANE_REMAINDER],
        .moments = arrays[PLANE_MOMENTS],
        .elements = elements,
        .factors = t->factors,
        .format = t->format,
    };
}

static void update_grain(const section *run, uint64_t grain) {
    char *arrays[PLANE_KINDS];
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        arrays[kind] = section_grain(run, kind, grain);
    adam_task task = adam_task_of(run->owner, arrays, section_grain_length(run, grain));
    run->worker->all->kernels->adam(&task);
}

static osp_status update_task(lane *self, void *context, uint64_t index) {
    const tensor *t = context;
    chunk part = chunk_at(self->all, t->elements, index);
    /* Where the host reaches the window, weights are read, updated and written from there. */
    char *in_window = plane_in_place(self, &t->replica, part.first_grain);
    plane_set read = t->update_reads_home || !in_window ? EVERY_PLANE : EVERY_PLANE & ~THE_WEIGHTS;
    section run = section_of(self, t, part, THE_REMAINDER | THE_MOMENTS,
                             t->replayed.gradient.exists ? &t->replayed : NULL);
    section_hold(&run, &t->weights, in_window);
    section_hold(&run, t->moments_lag ? &t->spare.gradient : &t->gradient, NULL);
    bool lags = t->moments_lag && section_is_on_disk(&run, PLANE_MOMENTS);
    plane_set written = lags ? THE_MASTERS : THE_MASTERS | THE_MOMENTS;
    TRY(section_fetch(&run, read));

    /* Grain by grain, so that each is checked, updated and sealed while it is in cache. */
    for (uint64_t grain = 0; grain < part.grains; grain++) {
        TRY(section_verify(&run, read, grain));
        update_grain(&run, grain);
        section_seal(&run, written, grain);
    }

    if (t->replica.exists) {
        operand replica = operand_of(self, &t->replica, part.first_grain, part.grains,
                                     section_grain(&run, PLANE_WEIGHTS, 0));
        operand_flush(self, &replica);
    }
    return section_flush(&run, written);
}

void update_decide(tensor *t, const osp_adam *adam, double gradient_scale) {
    assert(t->has_gradient && !t->update_due && !t->work.busy);
    t->factors = adam_factors_for(adam, ++t->updates, gradient_scale);
    t->replayed = t->moments_lag ? t->spare : (kept_update){0};
    t->moments_lag = false;
    t->has_gradient = false;
    t->has_remainder = t->remainder.exists;
    t->update_due = t->elements > 0;
}

osp_status update_begin(pager *self, tensor *t, job_priority priority) {
    t->update_due = false;
    t->update_reads_home = !t->replica_filled;
    t->replica_filled = t->replica.exists;
    t->work.run = update_task;
    t->work.context = t;
    t->work.is_update = true;
    return lanes_submit(&self->lanes, &t->work, 0, chunk_count(&self->lanes, t->elements),
                        priority);
}

void update_withdraw(pager *self, tensor *t) {
    assert(!t->replica.exists);
    if (t->work.busy && lanes_withdraw(&self->lanes, &t->work))
        t->update_due = true;
}

osp_status update_offer(pager *self, tensor *t) {
    /* Weights on disk wait: handing them to the window saves the forward pass from reading them. */
    if (!t->update_due || t->weights.tier == OSP_TIER_DISK)
        return OSP_OK;
    return update_begin(self, t, JOB_BACKGROUND);
}

osp_status update_finish(pager *self, tensor *t) {
    if (t->update_due)
        TRY(update_begin(self, t, JOB_URGENT));
    return t->work.is_update ? lanes_wait_interruptibly(&self->lanes, &t->work) : OSP_OK;
}

osp_status pager_settle(pager *self, tensor *t) {
    TRY(update_finish(self, t));
    TRY(lanes_wait_interruptibly(&self->lanes, &t->work));
    return outbox_retire_until(&self->outbox, &self->lanes, t->parcels_end);
}

osp_status pager_settle_all(pager *self) {
    for (size_t i = 0; i < self->count; i++)
        if (self->tensors[i] && self->tensors[i]->update_due)
            TRY(update_begin(self, self->tensors[i], JOB_BACKGROUND));
    return lanes_wait_interruptibly(&self->lanes, NULL);
}

/* ---- State on the device ---- */

static bool is_due_on_device(const pager *self, const tensor *t) {
    return t && t->update_due && t->moments.tier == OSP_TIER_DEVICE &&
           t->gradient.tier == OSP_TIER_DEVICE && !(self->device->is_host && needs_window(self, t));
}

static adam_task task_in_place(const tensor *t, uint64_t grain, uint64_t elements) {
    char *arrays[PLANE_KINDS] = {
        [PLANE_WEIGHTS] = plane_grain(t->replica.exists ? &t->replica : &t->weights, grain),
        [PLANE_GRADIENT] = plane_grain(&t->gradient, grain),
        [PLANE_REMAINDER] = plane_grain(&t->remainder, grain),
        [PLANE_MOMENTS] = plane_grain(&t->moments, grain),
    };
    return adam_task_of(t, arrays, elements);
}

static osp_status update_on_gpu(pager *self, tensor *t) {
    t->update_due = false;
    bool started;
    TRY(fetch_begin(self, t, EVICT_UNLEASED, &started));
    assert(started);
    TRY(lanes_wait(&self->lanes, &t->work));
    adam_task task = task_in_place(t, 0, t->elements);
    TRY(self->device->ops->adam(self->device, &task));
    return t->replica.exists ? fetch_copy(self, t, &t->replica, &t->weights) : OSP_OK;
}

typedef struct {
    const pager *tiers;
    atomic_uint_fast64_t taken_grains; /* counted through all due tensors */
} cpu_update;

static void update_grains(void *context) {
    cpu_update *self = context;
    const pager *tiers = self->tiers;
    uint64_t passed = 0, taken = self->taken_grains++;
    for (size_t i = 0; i < tiers->count; i++) {
        const tensor *t = tiers->tensors[i];
        if (!is_due_on_device(tiers, t))
            continue;
        for (; taken - passed < grain_count(t->elements); taken = self->taken_grains++) {
            uint64_t grain = taken - passed;
            adam_task task = task_in_place(t, grain, grain_length(t->elements, grain));
            tiers->lanes.kernels->adam(&task);
        }
        passed += grain_count(t->elements);
    }
}

/* Deferring this would only take cores from the next forward pass. */
static void update_on_cpu(pager *self) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < self->count; i++)
        if (is_due_on_device(self, self->tensors[i]))
            bytes += 2 * self->tensors[i]->moments.bytes;
    crew_run(update_grains, &(cpu_update){.tiers = self}, self->lanes.shape.threads, bytes);
    for (size_t i = 0; i < self->count; i++)
        if (is_due_on_device(self, self->tensors[i]))
            self->tensors[i]->update_due = false;
}

osp_status update_on_device(pager *self) {
    if (self->device->is_host)
        update_on_cpu(self);
    for (size_t i = 0; i < self->count; i++)
        if (is_due_on_device(self, self->tensors[i]))
            TRY(update_on_gpu(self, self->tensors[i]));
    return OSP_OK;
}
