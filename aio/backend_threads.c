/* pread and pwrite on the queue's own thread. The depth comes from the number of queues. */
#include "aio/backend.h"

#include "base/error.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    io_request *started[IO_DEPTH];
    size_t head, tail;
} backlog;

static osp_status threads_open(const io_backend *self, void *buffer, size_t buffer_bytes,
                               void **state) {
    (void)self, (void)buffer, (void)buffer_bytes;
    *state = calloc(1, sizeof(backlog));
    return *state ? OSP_OK : FAIL_NO_MEMORY();
}

static void threads_start(void *state, io_request *request) {
    backlog *pending = state;
    pending->started[pending->tail++ % IO_DEPTH] = request;
}

static io_request *threads_collect(void *state) {
    backlog *pending = state;
    io_request *request = pending->started[pending->head++ % IO_DEPTH];
    off_t offset = (off_t)request->offset;
    ssize_t moved = request->direction == IO_READ
                        ? pread(request->fd, request->memory, request->bytes, offset)
                        : pwrite(request->fd, request->memory, request->bytes, offset);
    request->result = moved < 0 ? -errno : moved;
    return request;
}

const io_backend io_backend_threads = {"threads", threads_open, free, threads_start,
                                       threads_collect};
