/* io_uring: one ring for each queue, with the queue's buffer registered. */
#include "aio/backend.h"

#include "base/error.h"

#include <assert.h>
#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Pauses of a millisecond after which a kernel that is short of memory counts as refusing. */
    MAX_PAUSES = 1000
};

typedef struct {
    struct io_uring ring;
    uintptr_t registered_start, registered_end;
    /* Started requests that the kernel has not taken yet, oldest first. */
    io_request *unsent[IO_DEPTH];
    size_t unsent_head, unsent_tail;
    size_t in_kernel;
    int broken; /* a negative errno, once the ring refuses submissions for good */
} uring;

static void uring_close(void *state) {
    uring *self = state;
    /* A ring is torn down in the background. This returns its locked pages at once. */
    if (self->registered_end)
        io_uring_unregister_buffers(&self->ring);
    io_uring_queue_exit(&self->ring);
    free(self);
}

static struct io_uring_cqe *next_completion(struct io_uring *ring) {
    /* The kernel owns the buffer until it answers, so a failed wait can only be repeated. */
    struct io_uring_cqe *completion;
    while (io_uring_wait_cqe(ring, &completion) != 0)
        usleep(1000);
    return completion;
}

/* Sends one empty request round the ring. Returns a negative errno if it is refused. */
static int try_ring(struct io_uring *ring) {
    io_uring_prep_nop(io_uring_get_sqe(ring));
    int result = io_uring_submit(ring);
    if (result > 0)
        io_uring_cqe_seen(ring, next_completion(ring));
    return result;
}

static osp_status uring_open(const io_backend *backend, void *buffer, size_t buffer_bytes,
                             void **state) {
    (void)backend;
    uring *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    int result = io_uring_queue_init(IO_DEPTH, &self->ring, 0);
    if (result < 0) {
        free(self);
        return FAIL(OSP_ERROR_IO, "io_uring is not available: %s", strerror(-result));
    }
    /* This feature came with Linux 5.6, as plain reads and writes did. */
    if (!(self->ring.features & IORING_FEAT_RW_CUR_POS)) {
        uring_close(self);
        return FAIL(OSP_ERROR_IO, "io_uring needs Linux 5.6 or later");
    }
    /* A sandbox may allow a ring to be made and still forbid its use. */
    result = try_ring(&self->ring);
    if (result < 0) {
        uring_close(self);
        return FAIL(OSP_ERROR_IO, "io_uring is not available: %s", strerror(-result));
    }
    /* Registration only saves pinning pages for each request, and RLIMIT_MEMLOCK may forbid it. */
    struct iovec whole = {buffer, buffer_bytes};
    if (buffer && io_uring_register_buffers(&self->ring, &whole, 1) == 0) {
        self->registered_start = (uintptr_t)buffer;
        self->registered_end = (uintptr_t)buffer + buffer_bytes;
    }
    *state = self;
    return OSP_OK;
}

static void uring_start(void *state, io_request *request) {
    uring *self = state;
    self->unsent[self->unsent_tail++ % IO_DEPTH] = request;
    if (self->broken)
        return;
    uintptr_t start = (uintptr_t)request->memory;
    bool fixed = start >= self->registered_start && start + request->bytes <= self->registered_end;
    int operation = request->direction == IO_READ
                        ? (fixed ? IORING_OP_READ_FIXED : IORING_OP_READ)
                        : (fixed ? IORING_OP_WRITE_FIXED : IORING_OP_WRITE);
    struct io_uring_sqe *entry = io_uring_get_sqe(&self->ring);
    assert(entry);
    io_uring_prep_rw(operation, entry, request->fd, request->memory, (unsigned)request->bytes,
                     request->offset);
    entry->buf_index = 0;
    io_uring_sqe_set_data(entry, request);
}

static void submit(uring *self) {
    for (int pauses = 0; self->unsent_head < self->unsent_tail && !self->broken;) {
        int taken = io_uring_submit(&self->ring);
        bool busy = taken == -EAGAIN || taken == -EBUSY || taken == -EINTR;
        if (taken > 0) {
            self->unsent_head += (size_t)taken;
            self->in_kernel += (size_t)taken;
        } else if (busy && self->in_kernel > 0) {
            return; /* collecting a completion frees what the kernel is short of */
        } else if (busy && pauses++ < MAX_PAUSES) {
            usleep(1000);
        } else {
            self->broken = taken < 0 ? taken : -EIO;
        }
    }
}

static io_request *uring_collect(void *state) {
    uring *self = state;
    submit(self);
    if (self->in_kernel == 0) {
        io_request *refused = self->unsent[self->unsent_head++ % IO_DEPTH];
        refused->result = self->broken;
        return refused;
    }
    struct io_uring_cqe *completion = next_completion(&self->ring);
    io_request *request = io_uring_cqe_get_data(completion);
    request->result = completion->res;
    io_uring_cqe_seen(&self->ring, completion);
    self->in_kernel--;
    return request;
}

const io_backend io_backend_uring = {"uring", uring_open, uring_close, uring_start, uring_collect};
