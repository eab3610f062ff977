#include "src/checkpoint/spool.h"

#include "aio/file.h"
#include "base/size.h"
#include "swap/host_memory.h"
#include "swap/ordering.h"

#include <string.h>
#include <unistd.h>

#define BUFFER_BYTES (8 * MIB)

static osp_status write_buffer(lane *worker, void *context, uint64_t task) {
    (void)task;
    spool_buffer *buffer = context;
    const spool *self = buffer->owner;
    file_place place = {self->fd, buffer->offset, round_up(buffer->filled_bytes, IO_ALIGNMENT),
                        self->name.text};
    lane_yield_core(worker);
    io_queue_add_at(worker->io, IO_WRITE, place, buffer->memory);
    /* Not returned, which would end the engine. */
    error_save(&buffer->failure, io_queue_drain(worker->io));
    return OSP_OK;
}

osp_status spool_open(spool *self, lanes *workers, const path *name, uint64_t bytes) {
    uint64_t padded_bytes = round_up(bytes, IO_ALIGNMENT);
    *self = (spool){
        .workers = workers,
        .name = *name,
        .fd = -1,
        .buffer_bytes = size_min(padded_bytes, BUFFER_BYTES),
        .filling = self->buffers,
    };
    for (spool_buffer *each = self->buffers; each < self->buffers + LENGTH(self->buffers); each++) {
        *each = (spool_buffer){.owner = self, .work = {.run = write_buffer, .context = each}};
        TRY(host_map(self->buffer_bytes, -1, (void **)&each->memory));
    }
    TRY(path_create(name->text, padded_bytes, &self->fd));
    file_enable_direct_io(self->fd);
    return OSP_OK;
}

void spool_close(spool *self) {
    for (spool_buffer *each = self->buffers; each < self->buffers + LENGTH(self->buffers); each++) {
        lanes_wait(self->workers, &each->work);
        order_event_destroy(self->workers->store->device, &each->work.gate);
        if (each->memory)
            host_unmap(each->memory, self->buffer_bytes);
    }
    path_close(&self->fd);
}

static osp_status await_buffer(spool *self, spool_buffer *buffer) {
    TRY(lanes_wait(self->workers, &buffer->work));
    return error_restore(&buffer->failure);
}

static osp_status swap_buffers(spool *self) {
    spool_buffer *full = self->filling, *next = &self->buffers[full == self->buffers];
    TRY(lanes_submit(self->workers, &full->work, 0, 1, JOB_URGENT));
    TRY(await_buffer(self, next));
    next->offset = full->offset + full->filled_bytes;
    next->filled_bytes = 0;
    self->filling = next;
    return OSP_OK;
}

osp_status spool_advance(spool *self, uint64_t bytes) {
    self->filling->filled_bytes += bytes;
    return self->filling->filled_bytes == self->buffer_bytes ? swap_buffers(self) : OSP_OK;
}

osp_status spool_append(spool *self, const void *data, uint64_t bytes) {
    for (uint64_t done = 0, length; done < bytes; done += length) {
        char *room = spool_room(self, &length);
        length = size_min(length, bytes - done);
        memcpy(room, (const char *)data + done, length);
        TRY(spool_advance(self, length));
    }
    return OSP_OK;
}

osp_status spool_finish(spool *self) {
    TRY(swap_buffers(self));
    TRY(await_buffer(self, &self->buffers[self->filling == self->buffers]));
    /* Direct I/O has written the last block whole. */
    if (ftruncate(self->fd, (off_t)self->filling->offset) != 0)
        return path_failure(self->name.text, "cut to size");
    return path_finish(self->name.text, &self->fd);
}
