/* Gradients on their way into their planes, and their sums of squares. */
#include "swap/ordering.h"
#include "swap/pager.h"

static uint64_t elements_in(const parcel *p) {
    return p->contents.bytes / dtype_bytes(p->owner->dtype);
}

static osp_status deliver_task(lane *self, void *context, uint64_t index) {
    const parcel *p = context;
    const tensor *t = p->owner;
    chunk part = chunk_at(self->all, elements_in(p), index);
    uint64_t first = p->first_grain + part.first_grain;
    /* A gradient that is stored as it comes needs only one buffer. */
    bool as_is = !p->add && t->gradient_dtype == t->dtype;
    operand source = operand_of(self, &p->contents, part.first_grain, part.grains,
                                as_is ? plane_in_place(self, &t->gradient, first) : NULL);
    operand sum = operand_of(self, &t->gradient, first, part.grains, as_is ? source.memory : NULL);
    operand_fetch(self, &source);
    if (p->add)
        operand_fetch(self, &sum);
    TRY(lane_finish_transfers(self));

    lane_claim_core(self);
    for (uint64_t grain = 0; grain < part.grains; grain++) {
        TRY(operand_verify(self, &source, grain));
        if (p->add)
            TRY(operand_verify(self, &sum, grain));
        self->all->kernels->accumulate(&(accumulate_task){
            .source_dtype = t->dtype,
            .sum_dtype = t->gradient_dtype,
            .add = p->add,
            .source = operand_grain(&source, grain),
            .sum = sum.memory == source.memory ? NULL : operand_grain(&sum, grain),
            .squares = &p->squares[first + grain],
            .elements = grain_length(t->elements, first + grain),
        });
        operand_seal(self, &sum, grain);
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
        p->work.run = deliver_task;
        p->work.context = p;
        TRY(self->device->ops->copy(self->device, self->device->compute_stream,
                                    p->contents.ram.memory, gradient + first * element_bytes,
                                    p->contents.bytes));
        TRY(lanes_submit(&self->lanes, &p->work, 0, chunk_count(&self->lanes, elements),
                         JOB_URGENT));
    }
    return OSP_OK;
}

static osp_status sum_in_place(pager *self, const tensor *t, const void *gradient) {
    device *dev = self->device;
    if (dev->is_host && chunk_count(&self->lanes, t->elements) > 1)
        return deliver_now(self, t,
                           plane_over((char *)gradient, t->elements, dtype_bytes(t->dtype)),
                           t->has_gradient);
    double *squares = dev->is_host ? self->squares : (double *)self->device_squares.memory;
    return dev->ops->accumulate(dev, &(accumulate_task){
                                         .source_dtype = t->dtype,
                                         .sum_dtype = t->gradient_dtype,
                                         .add = t->has_gradient,
                                         .source = gradient,
                                         .sum = t->gradient.ram.memory,
                                         .squares = squares + t->first_square,
                                         .elements = t->elements,
                                     });
}

osp_status gradient_add(pager *self, tensor *t, const void *gradient, void *stream) {
    device *dev = self->device;
    TRY(provide_training(self, t));
    /* A prefetch that is under way does not touch the gradient, so it need not be waited for. */
    TRY(t->update_due || t->work.is_update
            ? pager_settle(self, t)
            : outbox_retire_until(&self->outbox, &self->lanes, t->parcels_end));
    if (t->has_gradient && t->gradient_dtype != OSP_FP32)
        TRY(widen_gradient(self, t));
    if (t->elements > 0) {
        bool in_place = device_reaches(dev->is_host, t->gradient.tier);
        TRY(order_compute_after_caller(dev, self->store.event, stream));
        TRY(in_place ? sum_in_place(self, t, gradient) : send_through_outbox(self, t, gradient));
        TRY(order_caller_after_compute(dev, self->store.event, stream));
        t->squares_on_device = in_place && !dev->is_host;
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
