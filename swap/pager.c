#include "swap/pager.h"

#include "swap/lagging.h"
#include "swap/ordering.h"

#include <stdlib.h>

osp_status pager_open(pager *self, const swap_settings *settings, const pager_parts *parts,
                      const osp_options *options) {
    *self = (pager){.device = parts->device};
    lanes *workers = &self->lanes;
    lanes_init(workers);
    blobs_init(&self->blobs, workers);
    workers->store = &self->store;
    workers->kernels = parts->kernels;
    workers->block_bytes = settings->block_bytes ? settings->block_bytes : DEFAULT_BLOCK_BYTES;
    workers->site = machine_choose_site(self->device ? self->device->numa_node : -1);
    workers->options = *options;
    TRY(swap_settings_copy(&self->settings, settings));
    if (!self->device)
        TRY(device_open_host(parts->kernels, workers->site.node, &self->device));
    TRY(store_open(&self->store, settings, self->device, workers->site.node));
    if (!self->store.weights_disk && !self->store.optimizer_disk)
        return OSP_OK;
    workers->io = parts->io;
    return workers->io ? OSP_OK : io_choose(settings->io, &workers->io);
}

static void destroy_tensor(pager *self, tensor *t) {
    plane_destroy(&self->store, &t->weights);
    destroy_training_planes(self, t);
    order_event_destroy(self->device, &t->work.gate);
    self->tensors[t->id] = NULL;
    free((char *)t->role.name);
    free(t);
}

void pager_close(pager *self) {
    lanes_destroy(&self->lanes);
    blobs_close(&self->blobs);
    /* Last first, so that the disk's free list stays short. */
    for (size_t i = self->count; i-- > 0;)
        if (self->tensors[i])
            destroy_tensor(self, self->tensors[i]);
    free(self->tensors);
    destroy_buffers(self);
    store_close(&self->store);
    swap_settings_free(&self->settings);
    if (self->device)
        self->device->ops->close(self->device);
}

osp_status pager_add(pager *self, osp_dtype dtype, uint64_t elements, tensor **added) {
    if (self->count == self->capacity) {
        size_t capacity = 2 * self->capacity + 64;
        tensor **grown = realloc(self->tensors, capacity * sizeof *grown);
        if (!grown)
            return FAIL_NO_MEMORY();
        self->tensors = grown;
        self->capacity = capacity;
    }
    tensor *t = calloc(1, sizeof *t);
    if (!t)
        return FAIL_NO_MEMORY();
    t->id = (osp_tensor)self->count;
    t->dtype = dtype;
    t->elements = elements;
    *added = self->tensors[self->count++] = t;
    return OSP_OK;
}

osp_status pager_drop(pager *self, tensor *t) {
    TRY(lagging_vacate(self, t));
    TRY(lanes_wait(&self->lanes, &t->work));
    TRY(outbox_retire_until(&self->outbox, &self->lanes, t->parcels_end));
    window_evict(&self->window, t);
    destroy_tensor(self, t);
    return OSP_OK;
}
