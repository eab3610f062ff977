/* Tensors through the caller's communicator: directly, or from a device by way of pinned memory. */
#include "src/ranks/fabric.h"

#include "swap/ordering.h"

#include <stdlib.h>

typedef struct {
    fabric base;
    const team *ranks;
    store *memory;
    block staging;
    void *gate, *event;
} host_fabric;

static osp_status exchange(const osp_communicator *group, const char *send, char *receive,
                           size_t bytes) {
    return transport_status(send ? group->all_to_all(group->context, send, receive, bytes)
                                 : group->all_gather(group->context, receive, bytes));
}

/* An all-to-all, or with no `send` an all-gather, of `bytes` out of each `stride`. */
static osp_status exchange_piece(host_fabric *self, const osp_communicator *group, const char *send,
                                 char *receive, size_t stride, size_t bytes) {
    device *dev = self->memory->device;
    size_t size = (size_t)group->size, me = (size_t)group->rank;
    char *in = self->staging.memory, *out = in + size * bytes;
    for (size_t rank = 0; rank < size && send; rank++)
        TRY(order_download(dev, self->gate, out + rank * bytes, send + rank * stride, bytes));
    if (!send)
        TRY(order_download(dev, self->gate, in + me * bytes, receive + me * stride, bytes));
    TRY(order_host_after(dev, self->event, dev->download_stream));
    TRY(exchange(group, send ? out : NULL, in, bytes));
    for (size_t rank = 0; rank < size; rank++)
        if (send || rank != me)
            TRY(order_upload(dev, self->gate, receive + rank * stride, in + rank * bytes, bytes));
    return order_host_after(dev, self->event, dev->upload_stream);
}

static osp_status host_all_to_all(fabric *base, group_kind kind, const char *send, char *receive,
                                  size_t bytes) {
    host_fabric *self = (host_fabric *)base;
    const osp_communicator *group = &self->ranks->groups[kind];
    if (self->memory->device->is_host)
        return exchange(group, send, receive, bytes);
    TRY(order_set_exchange_gate(self->memory->device, self->gate));
    size_t step = self->staging.bytes / 2 / (size_t)group->size;
    for (size_t done = 0; done < bytes; done += step)
        TRY(exchange_piece(self, group, send ? send + done : NULL, receive + done, bytes,
                           size_min(step, bytes - done)));
    return OSP_OK;
}

static osp_status host_all_gather(fabric *base, group_kind kind, char *buffer, size_t bytes) {
    return host_all_to_all(base, kind, NULL, buffer, bytes);
}

static osp_status host_finish(fabric *base) {
    host_fabric *self = (host_fabric *)base;
    device *dev = self->memory->device;
    return order_host_after(dev, self->event, dev->exchange_stream);
}

static void host_close(fabric *base) {
    host_fabric *self = (host_fabric *)base;
    device *dev = self->memory->device;
    /* A transfer that failed half way may have left copies queued. */
    void *streams[] = {dev->download_stream, dev->upload_stream, dev->exchange_stream};
    for (size_t i = 0; i < LENGTH(streams) && self->event; i++)
        order_host_after(dev, self->event, streams[i]);
    order_event_destroy(dev, &self->gate);
    order_event_destroy(dev, &self->event);
    block_destroy(self->memory, &self->staging);
    free(self);
}

osp_status fabric_open_host(const team *ranks, store *memory, uint64_t staging_bytes,
                            fabric **opened) {
    host_fabric *self = malloc(sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    *self = (host_fabric){
        .base = {"host", host_all_gather, host_all_to_all, host_finish, host_close},
        .ranks = ranks,
        .memory = memory,
    };
    *opened = &self->base;
    TRY(order_event_create(memory->device, &self->gate));
    TRY(order_event_create(memory->device, &self->event));
    return block_create(memory, OSP_TIER_HOST, staging_bytes, &self->staging);
}
