/* The I/O seam: start a request, collect a finished one. Back ends neither retry nor judge. */
#pragma once

#include <overspill/overspill.h>

enum {
    /* Requests in flight on one back-end instance, at most. */
    IO_DEPTH = 32
};

typedef enum {
    IO_READ,
    IO_WRITE,
} io_direction;

typedef struct {
    io_direction direction;
    int fd;
    uint64_t offset;
    char *memory;
    size_t bytes;
    const char *name; /* for messages */
    int64_t result;   /* bytes moved, or a negative errno */
} io_request;

typedef struct io_backend io_backend;

struct io_backend {
    const char *name;
    osp_status (*open)(const io_backend *self, void *buffer, size_t buffer_bytes, void **state);
    void (*close)(void *state);
    /* The request may not begin until the next `collect`. */
    void (*start)(void *state, io_request *request);
    /* Waits for any started request, and returns it with its result set. */
    io_request *(*collect)(void *state);
};

extern const io_backend io_backend_uring, io_backend_threads;
