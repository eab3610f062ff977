/* Gradients on their way into their planes, and their sums of squares. */
#include "base/crew.h"
#include "swap/lagging.h"
#include "swap/ordering.h"

static uint64_t elements_in(const parcel *p) {
    return p->contents.bytes / dtype_bytes(p->owner->dtype);
}

static bool is_stored_as_it_comes(const tensor *t) {
    return !t->has_gradient && t->gradient_dtype == t->dtype;
}

/* Sums, squares and seals one of a tensor's grains. */
static void sum_grain(const lanes *all, const tensor *t, uint64_t grain, bool add,
                      const char *source, char *sum, double *squares) {
    all->kernels->accumulate(&(accumulate_task){
        .source_dtype = t->dtype,
        .sum_dtype = t->gradient_dtype,
        .add = add,
        .source = source,
        .sum = sum,
        .squares = &squares[grain],
        .elements = grain_length(t->elements, grain),
    });
    plane_seal(all, &t->gradient, grain, sum);
}

static osp_status deliver_task(lane *self, void *context, uint64_t index) {
    const parcel *p = context;
    const tensor *t = p->owner;
    chunk part = chunk_at(self->all, elements_in(p), index);
    uint64_t first = p->first_grain + part.first_grain;
    operand source = operand_of(self, &p->contents, part.first_grain, part.grains, NULL);
    operand sum = operand_of(self, &t->gradient, first, part.grains, NULL);
    operand_fetch(self, &source);
    if (p->add)
        operand_fetch(self, &sum);
    TRY(lane_finish_transfers(self));

    lane_claim_core(self);
    for (uint64_t grain = 0; grain < part.grains; grain++) {
        TRY(operand_verify(self, &source, grain));
        if (p->add)
            TRY(operand_verify(self, &sum, grain));
        sum_grain(self->all, t, first + grain, p->add, operand_grain(&source, grain),
                  operand_grain(&sum, grain), p->squares);
    }
    operand_flush(self, &sum);
    return lane_finish_transfers(self);
}

/* Delivers all of a plane in the tensor's dtype, and waits for that. */
static osp_status deliver_now(pager *self, const tensor *t, plane contents, bool add) {
    parcel whole = {
        .owner = t, .contents = contents, .add = add, .squares = self->squares + t->first_square};
    return lanes_run(&self->lanes, deliver_task, &whole, 0, chunk_count(&self->lanes, t->elements));
}

/* A second backward pass that the config did not announce: from now on this sum is fp32. */
static osp_status widen_gradient(pager *self, tensor *t) {
    TRY(lagging_end(self, t));
    lagging_leave(self, t);
    plane narrow = t->gradient;
    osp_status status = plane_create(&self->store, PLANE_GRADIENT, self->settings.optimizer.floor,
                                     t->elements, sizeof(float), &t->gradient);
    if (status != OSP_OK)
        return FAIL(status,
                    "%s got a second gradient in one step, and there is no room for an fp32 sum "
                    "(gradient_accumulation_steps would plan for it): %s",
                    t->role.name, osp_last_error());
    t->gradient_dtype = OSP_FP32;
    status = deliver_now(self, t, narrow, false);
    plane_destroy(&self->store, &narrow);
    return status;
}

/* Where the CPU is the device: some grains of the caller's gradient, and where they go. */
typedef struct {
    const pager *tiers;
    const tensor *owner;
    const char *source;
    char *sum; /* laid out as the owner's gradient plane */
    uint64_t first_grain, elements;
    atomic_uint_fast64_t taken_grains;
} intake;

static void take_grain(const intake *in, uint64_t grain) {
    const tensor *t = in->owner;
    sum_grain(&in->tiers->lanes, t, in->first_grain + grain, t->has_gradient,
              in->source + grain * GRAIN_ELEMENTS * dtype_bytes(t->dtype),
              in->sum + grain * t->gradient.grain_bytes, in->tiers->squares + t->first_square);
}

static void take_grains(void *context) {
    intake *in = context;
    uint64_t grains = grain_count(in->elements);
    /* Runs are long for the prefetcher's sake, but not so long that a thread gets none. */
    uint64_t run = size_clamp(grains / in->tiers->lanes.shape.threads / 2, 1, 16);
    for (uint64_t first; (first = atomic_fetch_add(&in->taken_grains, run)) < grains;)
        for (uint64_t grain = first; grain < size_min(first + run, grains); grain++)
            take_grain(in, grain);
}

/* The device sums and squares some grains of the caller's gradient. */
static osp_status take_in(const pager *self, const tensor *t, const char *source, char *sum,
                          uint64_t first_grain, uint64_t elements) {
    device *dev = self->device;
    if (dev->is_host) {
        /* The caller would only wait for the lanes, so it works. */
        intake in = {self, t, source, sum, first_grain, elements, 0};
        crew_run(take_grains, &in, self->lanes.shape.threads,
                 elements * (dtype_bytes(t->dtype) + dtype_bytes(t->gradient_dtype)));
        return OSP_OK;
    }
    double *squares = (double *)self->device_squares.memory + t->first_square + first_grain;
    return dev->ops->accumulate(dev, &(accumulate_task){
                                         .source_dtype = t->dtype,
                                         .sum_dtype = t->gradient_dtype,
                                         .add = t->has_gradient,
                                         .source = source,
                                         .sum = sum,
                                         .squares = squares,
                                         .elements = elements,
                                     });
}

static osp_status write_sealed_task(lane *self, void *context, uint64_t task) {
    (void)task;
    const parcel *p = context;
    operand sum = operand_of(self, &p->owner->gradient, p->first_grain, grain_count(elements_in(p)),
                             p->contents.ram.memory);
    operand_flush(self, &sum);
    return lane_finish_transfers(self);
}

static osp_status download_task(lane *self, void *context, uint64_t task) {
    const parcel *p = context;
    plane home = plane_from(&p->owner->gradient, p->first_grain);
    return plane_copy_task(self, &(plane_copy){&p->contents, &home}, task);
}

static osp_status send_parcel(pager *self, parcel *p, const char *source) {
    device *dev = self->device;
    char *contents = p->contents.ram.memory;
    uint64_t tasks;
    if (is_stored_as_it_comes(p->owner)) {
        /* The device squares it as it makes the copy, so the lanes only move it. */
        TRY(take_in(self, p->owner, source, contents, p->first_grain, elements_in(p)));
        p->work.run = dev->is_host ? write_sealed_task : download_task;
        tasks = dev->is_host ? 1 : plane_copy_tasks(&self->lanes, &p->contents);
    } else {
        TRY(dev->ops->copy(dev, dev->compute_stream, contents, source, p->contents.bytes));
        p->work.run = deliver_task;
        tasks = chunk_count(&self->lanes, elements_in(p));
    }
    p->work.context = p;
    return lanes_submit(&self->lanes, &p->work, 0, tasks, JOB_URGENT);
}

static osp_status send_through_outbox(pager *self, tensor *t, const char *gradient) {
    size_t element_bytes = dtype_bytes(t->dtype);
    uint64_t step = outbox_parcel_bytes(&self->outbox) / (GRAIN_ELEMENTS * element_bytes);
    for (uint64_t grain = 0; grain < grain_count(t->elements); grain += step) {
        uint64_t first = grain * GRAIN_ELEMENTS;
        uint64_t elements = size_min(step * GRAIN_ELEMENTS, t->elements - first);
        parcel *p;
        TRY(outbox_issue(&self->outbox, &self->lanes, elements, element_bytes, &p));
        t->parcels_end = self->outbox.issued;
        p->owner = t;
        p->first_grain = grain;
        p->add = t->has_gradient;
        p->squares = self->squares + t->first_square;
        TRY(send_parcel(self, p, gradient + first * element_bytes));
    }
    return OSP_OK;
}

osp_status gradient_add(pager *self, tensor *t, const void *gradient, void *stream) {
    device *dev = self->device;
    TRY(provide_training(self, t));
    TRY(update_finish(self, t));
    TRY(lagging_vacate(self, t));
    TRY(outbox_retire_until(&self->outbox, &self->lanes, t->parcels_end));
    if (t->has_gradient && t->gradient_dtype != OSP_FP32)
        TRY(widen_gradient(self, t));
    if (t->elements > 0) {
        bool in_place = device_reaches(dev->is_host, t->gradient.tier);
        TRY(order_compute_after_caller(dev, self->store.event, stream));
        TRY(in_place ? take_in(self, t, gradient, t->gradient.ram.memory, 0, t->elements)
                     : send_through_outbox(self, t, gradient));
        TRY(order_caller_after_compute(dev, self->store.event, stream));
        t->squares_on_device = !dev->is_host && (in_place || is_stored_as_it_comes(t));
    }
    t->has_gradient = true;
    return OSP_OK;
}

osp_status gradient_sum_squares(pager *self, double *sum) {
    double *downloaded = self->squares + self->square_count;
    bool fetched = false;
    *sum = 0;
    for (size_t i = 0; i < self->count; i++) {
        const tensor *t = self->tensors[i];
        if (!t || !t->has_gradient)
            continue;
        if (t->squares_on_device && !fetched) {
            plane from =
                plane_over(self->device_squares.memory, self->square_count, sizeof(double));
            plane to = plane_over((char *)downloaded, self->square_count, sizeof(double));
            to.tier = OSP_TIER_HOST;
            TRY(lanes_run(&self->lanes, plane_copy_task, &(plane_copy){&from, &to}, 0,
                          plane_copy_tasks(&self->lanes, &from)));
            fetched = true;
        }
        const double *squares = (t->squares_on_device ? downloaded : self->squares);
        for (uint64_t grain = 0; grain < grain_count(t->elements); grain++)
            *sum += squares[t->first_square + grain];
    }
    return OSP_OK;
}
