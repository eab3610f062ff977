#include "aio/queue.h"

#include "base/error.h"
#include "base/log.h"
#include "base/size.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Retries in a row, with no byte moved, after which a transient error counts as a failure. */
enum {
    MAX_STALLS = 1000
};

struct io_queue {
    const io_backend *backend;
    void *state;
    uint64_t block_bytes;
    io_request requests[IO_DEPTH];
    io_request *idle[IO_DEPTH];
    size_t idle_count;
    unsigned stalls;
    saved_error failure;
};

osp_status io_choose(io_choice choice, const io_backend **backend) {
    *backend = &io_backend_threads;
    if (choice == IO_THREADS)
        return OSP_OK;
    void *probe;
    osp_status status = io_backend_uring.open(&io_backend_uring, NULL, 0, &probe);
    if (status == OSP_OK) {
        io_backend_uring.close(probe);
        *backend = &io_backend_uring;
    } else if (choice == IO_URING) {
        return FAIL(status, "%s; set overspill.io to \"auto\" or \"threads\"", osp_last_error());
    } else {
        log_line(OSP_LOG_INFO, "%s; using threads for I/O", osp_last_error());
    }
    return OSP_OK;
}

osp_status io_queue_open(const io_backend *backend, uint64_t block_bytes, void *buffer,
                         size_t buffer_bytes, io_queue **opened) {
    assert(block_bytes > 0 && block_bytes % IO_ALIGNMENT == 0);
    io_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return FAIL_NO_MEMORY();
    osp_status status = backend->open(backend, buffer, buffer_bytes, &queue->state);
    if (status != OSP_OK) {
        free(queue);
        return status;
    }
    queue->backend = backend;
    queue->block_bytes = size_min(block_bytes, GIB);
    for (; queue->idle_count < IO_DEPTH; queue->idle_count++)
        queue->idle[queue->idle_count] = &queue->requests[queue->idle_count];
    *opened = queue;
    return OSP_OK;
}

void io_queue_close(io_queue *queue) {
    if (!queue)
        return;
    assert(queue->idle_count == IO_DEPTH);
    queue->backend->close(queue->state);
    free(queue);
}

/* Returns whether the request has more to do, and leaves it describing the rest. */
static bool account(io_queue *queue, io_request *request) {
    int64_t result = request->result;
    /* Direct I/O can only resume at a block boundary, so the odd bytes are moved again. */
    size_t moved = result > 0 ? (size_t)result / IO_ALIGNMENT * IO_ALIGNMENT : 0;
    if (moved > 0) {
        queue->stalls = 0;
        request->offset += moved;
        request->memory += moved;
        request->bytes -= moved;
        return request->bytes > 0;
    }
    if ((result > 0 || result == -EINTR || result == -EAGAIN) && ++queue->stalls < MAX_STALLS)
        return true;
    error_save(&queue->failure,
               FAIL(OSP_ERROR_IO, "%s %s failed: %s",
                    request->direction == IO_READ ? "reading" : "writing", request->name,
                    result < 0 ? strerror((int)-result) : "the transfer stopped short"));
    return false;
}

static void collect_one(io_queue *queue) {
    io_request *request = queue->backend->collect(queue->state);
    if (account(queue, request))
        queue->backend->start(queue->state, request);
    else
        queue->idle[queue->idle_count++] = request;
}

void io_queue_add_at(io_queue *queue, io_direction direction, file_place place, void *memory) {
    assert((place.offset | (uintptr_t)memory | place.bytes) % IO_ALIGNMENT == 0);
    for (size_t done = 0; done < place.bytes && queue->failure.status == OSP_OK;) {
        while (queue->idle_count == 0)
            collect_one(queue);
        io_request *request = queue->idle[--queue->idle_count];
        *request = (io_request){
            .direction = direction,
            .fd = place.fd,
            .offset = place.offset + done,
            .memory = (char *)memory + done,
            .bytes = size_min(place.bytes - done, queue->block_bytes),
            .name = place.name,
        };
        done += request->bytes;
        queue->backend->start(queue->state, request);
    }
}

void io_queue_add(io_queue *queue, io_direction direction, const volume *disk, uint64_t offset,
                  void *memory, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        file_place place = volume_locate(disk, offset + done);
        place.bytes = size_min(place.bytes, bytes - done);
        io_queue_add_at(queue, direction, place, (char *)memory + done);
        done += place.bytes;
    }
}

osp_status io_queue_drain(io_queue *queue) {
    while (queue->idle_count < IO_DEPTH)
        collect_one(queue);
    osp_status status = error_restore(&queue->failure);
    queue->failure.status = OSP_OK;
    queue->stalls = 0;
    return status;
}
