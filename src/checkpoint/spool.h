/* A new file that the caller fills from front to back, while the lanes write what came before. */
#pragma once

#include "src/checkpoint/paths.h"
#include "swap/lanes.h"

typedef struct spool spool;

typedef struct {
    spool *owner;
    job work;
    char *memory;
    uint64_t offset, filled_bytes;
    saved_error failure;
} spool_buffer;

struct spool {
    lanes *workers;
    path name;
    int fd;
    uint64_t buffer_bytes;
    spool_buffer buffers[2], *filling;
};

/* The file will have `bytes`, which is above 0. Close the spool either way; it must not move. */
osp_status spool_open(spool *self, lanes *workers, const path *name, uint64_t bytes);
void spool_close(spool *self);

/* Where the next bytes go. The room ends at a multiple of IO_ALIGNMENT in the file. */
static inline char *spool_room(const spool *self, uint64_t *bytes) {
    *bytes = self->buffer_bytes - self->filling->filled_bytes;
    return self->filling->memory + self->filling->filled_bytes;
}

/* Says that `bytes` of the room are filled. */
osp_status spool_advance(spool *self, uint64_t bytes);

osp_status spool_append(spool *self, const void *data, uint64_t bytes);

/* Makes the file whole and durable. */
osp_status spool_finish(spool *self);
