/* The pager: a set of tensors, and everything that holds and moves their bytes.
 * All of its functions are for the caller's thread. */
#pragma once

#include "swap/blobs.h"
#include "swap/forecast.h"
#include "swap/outbox.h"
#include "swap/window.h"

/* How many ranks, this one included, use the same RAM, cores and device. 0 counts as 1. */
typedef struct {
    uint32_t memory, cores, device;
} sharers;

typedef struct {
    swap_settings settings;
    sharers sharers;
    device *device;
    store store;
    lanes lanes;
    blobs blobs;

    tensor **tensors; /* by id; NULL once dropped */
    size_t count, capacity;

    /* Set by pager_commit. */
    bool committed, sums;
    forecast expected;
    uint64_t bookkeeping_bytes;
    window window;
    outbox outbox;
    double *squares;
    uint64_t square_count;
    block device_squares;
} pager;

/* The back ends that a pager runs on. */
typedef struct {
    const kernel_set *kernels;
    device *device;       /* becomes the pager's; NULL for the CPU */
    const io_backend *io; /* NULL for the one that the settings choose */
} pager_parts;

/* ---- pager.c. Call pager_close even if pager_open fails. ---- */

osp_status pager_open(pager *self, const swap_settings *settings, const pager_parts *parts,
                      const osp_options *options);
void pager_close(pager *self);

osp_status pager_add(pager *self, osp_dtype dtype, uint64_t elements, tensor **added);
osp_status pager_drop(pager *self, tensor *t);

/* ---- placement.c ---- */

/* This rank's share of the machine, with what it holds already counted as available. */
osp_status pager_survey(pager *self, plan_machine *machine);

/* A step has `passes` micro-batches, and `sums` says that their gradients are added up here. */
osp_status pager_commit(pager *self, const plan_machine *machine, uint64_t passes, bool sums);

/* Give a tensor what the plan has not, in the lowest tier allowed. */
osp_status provide_weights(pager *self, tensor *t);
osp_status provide_training(pager *self, tensor *t);

void destroy_training_planes(pager *self, tensor *t);
void destroy_buffers(pager *self);

/* ---- fetch.c ---- */

static inline bool needs_window(const pager *self, const tensor *t) {
    return !device_reaches(self->device->is_host, t->weights.tier);
}

/* Starts making the tensor's weights current in the device's reach. Where `allowed` leaves no
 * room for them, *started is false. They are ready once the tensor's job is idle. */
osp_status fetch_begin(pager *self, tensor *t, eviction allowed, bool *started);

static inline char *fetched_weights(const tensor *t) {
    return (t->replica.exists ? &t->replica : &t->weights)->ram.memory;
}

/* Starts a copy between the tensor's weights and its replica. */
osp_status fetch_copy(pager *self, tensor *t, const plane *from, const plane *to);

/* ---- gradient.c ---- */

osp_status gradient_add(pager *self, tensor *t, const void *gradient, void *stream);

/* The sum of the squares of all gradients. The lanes must be idle. */
osp_status gradient_sum_squares(pager *self, double *sum);

/* ---- update.c ---- */

/* Decides the tensor's update, which consumes its gradient. The lanes must be idle. */
void update_decide(tensor *t, const osp_adam *adam, double gradient_scale);

/* State on the device is updated there at once, not deferred. No lease may be held. */
osp_status update_on_device(pager *self);

/* Sets a due update going, unless it is to wait for room in the window. */
osp_status update_offer(pager *self, tensor *t);

/* Gives a due update to the lanes. If the tensor has a replica, the new weights go there too. */
osp_status update_begin(pager *self, tensor *t, job_priority priority);

/* Takes back an update that has not begun, so that it is due again. */
void update_withdraw(pager *self, tensor *t);

/* Waits for the tensor's update, but not for a prefetch. It may be interrupted. */
osp_status update_finish(pager *self, tensor *t);

/* Finish all work on one tensor, or on all. They may be interrupted. */
osp_status pager_settle(pager *self, tensor *t);
osp_status pager_settle_all(pager *self);

/* ---- access.c ---- */

typedef struct {
    osp_part part;
    uint64_t first, count;
    void *values;
    bool write;
    double loss_scale;
} access_request;

static inline size_t value_bytes(const tensor *t, osp_part part) {
    return part == OSP_WEIGHTS ? dtype_bytes(t->dtype) : sizeof(float);
}

osp_status pager_access(pager *self, tensor *t, const access_request *request);
