#include "swap/blobs.h"

#include "swap/operand.h"
#include "swap/ordering.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* The planes' element: wide, for few checksums, and a lane's scratch still spans a grain. */
    WORD_BYTES = 16,
    /* Writing begins when less than this part of the pool could be had without it. */
    WRITE_BEHIND_DIVISOR = 4,
};

struct blob_piece {
    uint64_t bytes;
    plane in_slot, on_disk; /* at least one exists */
    plane_copy copy;
    job work;
    TAILQ_ENTRY(blob_piece) stack_link, slot_link;
};

struct stored_blob {
    osp_blob id;
    size_t count;
    blob_piece pieces[];
};

static store *store_of(const blobs *self) {
    return self->workers->store;
}

/* ---- Between slots and the disk ---- */

static osp_status transfer_task(lane *self, void *context, uint64_t task) {
    /* The device may still be copying to or from the slot. */
    if (self->gate)
        lane_yield_core(self);
    TRY(order_host_after_gate(self->all->store->device, self->gate));
    return plane_copy_task(self, context, task);
}

static osp_status transfer(blobs *self, blob_piece *p, const plane *from, const plane *to) {
    p->copy = (plane_copy){from, to};
    p->work.run = transfer_task;
    p->work.context = &p->copy;
    return lanes_submit(self->workers, &p->work, 0, plane_copy_tasks(self->workers, from),
                        JOB_URGENT);
}

static struct piece_list *list_of(blobs *self, const blob_piece *p) {
    return p->on_disk.exists ? &self->clean : &self->dirty;
}

static void occupy(blobs *self, blob_piece *p, char *slot) {
    p->in_slot = plane_over(slot, divide_up(p->bytes, WORD_BYTES), WORD_BYTES);
    p->in_slot.tier = OSP_TIER_HOST;
    TAILQ_INSERT_TAIL(list_of(self, p), p, slot_link);
    self->clean_count += p->on_disk.exists;
}

/* Its job must be idle. */
static void vacate(blobs *self, blob_piece *p) {
    TAILQ_REMOVE(list_of(self, p), p, slot_link);
    self->clean_count -= p->on_disk.exists;
    slot_pool_give_back(&self->pool, p->in_slot.ram.memory);
    p->in_slot = (plane){0};
}

static osp_status write_oldest(blobs *self) {
    blob_piece *p = TAILQ_FIRST(&self->dirty);
    TRY(plane_create(store_of(self), PLANE_BLOB, OSP_TIER_DISK, divide_up(p->bytes, WORD_BYTES),
                     WORD_BYTES, &p->on_disk));
    TAILQ_REMOVE(&self->dirty, p, slot_link);
    TAILQ_INSERT_TAIL(&self->clean, p, slot_link);
    self->clean_count++;
    return transfer(self, p, &p->in_slot, &p->on_disk);
}

static bool can_write(const blobs *self) {
    return store_disk_for(store_of(self), PLANE_BLOB) && !TAILQ_EMPTY(&self->dirty);
}

static osp_status write_behind(blobs *self) {
    while (can_write(self) && slot_pool_spare(&self->pool) + self->clean_count <
                                  self->pool.most / WRITE_BEHIND_DIVISOR)
        TRY(write_oldest(self));
    return OSP_OK;
}

static osp_status refuse_room(const blobs *self) {
    return FAIL(OSP_ERROR_BUDGET,
                "saved activations need more than the %s of host memory that is left for them; %s",
                SIZE_TEXT(self->pool.count * self->pool.slot_bytes),
                self->expected ? "raise overspill.host_memory, or offload to nvme"
                               : "set activation_checkpointing.cpu_checkpointing in the config, "
                                 "which plans room for them");
}

/* Waits for a slot if need be. */
static osp_status find_slot(blobs *self, char **slot) {
    TRY(slot_pool_take(&self->pool, store_of(self), slot));
    if (*slot)
        return OSP_OK;
    if (TAILQ_EMPTY(&self->clean))
        TRY(can_write(self) ? write_oldest(self) : refuse_room(self));
    blob_piece *victim = TAILQ_FIRST(&self->clean);
    TRY(lanes_wait(self->workers, &victim->work));
    vacate(self, victim);
    TRY(slot_pool_take(&self->pool, store_of(self), slot));
    assert(*slot);
    return OSP_OK;
}

static osp_status begin_read(blobs *self, blob_piece *p, char *slot) {
    occupy(self, p, slot);
    return transfer(self, p, &p->on_disk, &p->in_slot);
}

static blob_piece *below(blob_piece *p) {
    return TAILQ_PREV(p, piece_list, stack_link);
}

static osp_status read_ahead(blobs *self) {
    for (; self->ahead; self->ahead = below(self->ahead)) {
        if (self->ahead->in_slot.exists)
            continue;
        char *slot;
        TRY(slot_pool_take(&self->pool, store_of(self), &slot));
        if (!slot)
            break;
        TRY(begin_read(self, self->ahead, slot));
    }
    return OSP_OK;
}

/* ---- Between the device and slots ---- */

/* The compute stream joins each copy, so any later gate is after it. */
static osp_status copy_with_device(blobs *self, void *to, const void *from, uint64_t bytes,
                                   bool upload) {
    device *dev = store_of(self)->device;
    assert(to && from);
    if (dev->is_host) {
        memcpy(to, from, bytes);
        return OSP_OK;
    }
    *(upload ? &self->workers->uploaded_bytes : &self->workers->downloaded_bytes) += bytes;
    TRY(order_set_gate(dev, &self->gate));
    TRY((upload ? order_upload : order_download)(dev, self->gate, to, from, bytes));
    return order_compute_after_caller(dev, store_of(self)->event,
                                      upload ? dev->upload_stream : dev->download_stream);
}

static osp_status put_pieces(blobs *self, stored_blob *made, const char *data, uint64_t bytes) {
    for (uint64_t offset = 0; offset < bytes; offset += self->pool.slot_bytes) {
        char *slot;
        TRY(find_slot(self, &slot));
        blob_piece *p = &made->pieces[made->count++];
        p->bytes = size_min(self->pool.slot_bytes, bytes - offset);
        TAILQ_INSERT_TAIL(&self->stack, p, stack_link);
        occupy(self, p, slot);
        TRY(copy_with_device(self, slot, data + offset, p->bytes, false));
        TRY(write_behind(self));
    }
    return OSP_OK;
}

static osp_status take_piece(blobs *self, blob_piece *p, char *data) {
    if (!self->rewinding || !p->in_slot.exists)
        self->ahead = below(p);
    self->rewinding = true;
    if (!p->in_slot.exists) {
        char *slot;
        TRY(find_slot(self, &slot));
        TRY(begin_read(self, p, slot));
    }
    TRY(read_ahead(self));
    TRY(lanes_wait(self->workers, &p->work));
    TRY(copy_with_device(self, data, p->in_slot.ram.memory, p->bytes, true));
    if (self->ahead == p)
        self->ahead = below(p);
    if (p->on_disk.exists)
        vacate(self, p);
    return OSP_OK;
}

static osp_status take_pieces(blobs *self, stored_blob *taken, char *data) {
    for (size_t i = taken->count; i-- > 0;)
        TRY(take_piece(self, &taken->pieces[i], data + i * self->pool.slot_bytes));
    return read_ahead(self);
}

/* ---- Whole blobs ---- */

/* Its jobs must be idle, or the lanes stopped. */
static void destroy(blobs *self, size_t index) {
    stored_blob *doomed = self->live[index];
    for (size_t i = doomed->count; i-- > 0;) {
        blob_piece *p = &doomed->pieces[i];
        if (self->ahead == p)
            self->ahead = below(p);
        if (p->in_slot.exists)
            vacate(self, p);
        TAILQ_REMOVE(&self->stack, p, stack_link);
        plane_destroy(store_of(self), &p->on_disk);
        order_event_destroy(store_of(self)->device, &p->work.gate);
    }
    free(doomed);
    self->count--;
    memmove(&self->live[index], &self->live[index + 1],
            (self->count - index) * sizeof(stored_blob *));
}

static osp_status discard(blobs *self, size_t index) {
    stored_blob *doomed = self->live[index];
    for (size_t i = 0; i < doomed->count; i++)
        lanes_withdraw(self->workers, &doomed->pieces[i].work);
    for (size_t i = 0; i < doomed->count; i++)
        TRY(lanes_wait(self->workers, &doomed->pieces[i].work));
    destroy(self, index);
    return OSP_OK;
}

static int by_id(const void *id, const void *entry) {
    osp_blob wanted = *(const osp_blob *)id, found = (*(stored_blob *const *)entry)->id;
    return (wanted > found) - (wanted < found);
}

static osp_status find(const blobs *self, osp_blob id, size_t *index) {
    stored_blob **found =
        self->count ? bsearch(&id, self->live, self->count, sizeof(stored_blob *), by_id) : NULL;
    if (!found)
        return FAIL(OSP_ERROR_INPUT, "there is no blob %" PRIu64, id);
    *index = (size_t)(found - self->live);
    return OSP_OK;
}

/* With no disk the pool is all there is. With one, it needs only be a buffer. */
static uint64_t pool_bytes(const blobs *self) {
    uint64_t spare = store_spare_bytes(store_of(self), OSP_TIER_HOST);
    if (!store_disk_for(store_of(self), PLANE_BLOB))
        return spare;
    return self->expected ? self->planned_bytes : spare / 4;
}

static osp_status add_blob(blobs *self, uint64_t bytes) {
    if (self->count == self->capacity) {
        size_t capacity = 2 * self->capacity + 64;
        stored_blob **grown = realloc(self->live, capacity * sizeof(stored_blob *));
        if (!grown)
            return FAIL_NO_MEMORY();
        self->live = grown;
        self->capacity = capacity;
    }
    stored_blob *made =
        calloc(1, sizeof *made + (bytes / self->pool.slot_bytes + 1) * sizeof(blob_piece));
    if (!made)
        return FAIL_NO_MEMORY();
    made->id = ++self->last_id;
    self->live[self->count++] = made;
    return OSP_OK;
}

void blobs_init(blobs *self, lanes *workers) {
    *self = (blobs){.workers = workers};
    TAILQ_INIT(&self->stack);
    TAILQ_INIT(&self->clean);
    TAILQ_INIT(&self->dirty);
}

void blobs_close(blobs *self) {
    if (self->gate) {
        device *dev = store_of(self)->device;
        /* If the wait fails the device is broken, and runs nothing that could use the slots. */
        order_host_after(dev, store_of(self)->event, dev->compute_stream);
        order_event_destroy(dev, &self->gate);
    }
    while (self->count > 0)
        destroy(self, self->count - 1);
    free(self->live);
    slot_pool_close(&self->pool, store_of(self));
}

/* Even after a refusal, the caller's buffer is not free before the copies queued so far. */
static osp_status hand_back(blobs *self, void *stream, osp_status status) {
    TRY(order_caller_after_compute(store_of(self)->device, store_of(self)->event, stream));
    return status;
}

osp_status blobs_put(blobs *self, const void *data, uint64_t bytes, void *stream, osp_blob *id) {
    if (self->pool.count == 0)
        slot_pool_limit(&self->pool, pool_bytes(self));
    self->rewinding = false;
    self->ahead = NULL;
    TRY(order_compute_after_caller(store_of(self)->device, store_of(self)->event, stream));
    TRY(add_blob(self, bytes));
    osp_status status =
        hand_back(self, stream, put_pieces(self, self->live[self->count - 1], data, bytes));
    if (status == OSP_OK)
        *id = self->last_id;
    else
        TRY(discard(self, self->count - 1));
    return status;
}

osp_status blobs_take(blobs *self, osp_blob id, void *data, void *stream) {
    size_t index;
    TRY(find(self, id, &index));
    if (!data && self->live[index]->count > 0)
        return FAIL(OSP_ERROR_INPUT, "the argument `data` is NULL");
    TRY(order_compute_after_caller(store_of(self)->device, store_of(self)->event, stream));
    return hand_back(self, stream, take_pieces(self, self->live[index], data));
}

osp_status blobs_drop(blobs *self, osp_blob id) {
    size_t index;
    TRY(find(self, id, &index));
    TRY(discard(self, index));
    return read_ahead(self);
}
