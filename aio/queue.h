/* A queue of transfers between memory and files. Each queue belongs to one thread. */
#pragma once

#include "aio/backend.h"
#include "aio/volume.h"

typedef enum {
    IO_AUTO,
    IO_URING,
    IO_THREADS,
} io_choice;

/* IO_AUTO takes io_uring unless the kernel refuses it. */
osp_status io_choose(io_choice choice, const io_backend **backend);

typedef struct io_queue io_queue;

/* Transfers are cut into requests of at most `block_bytes`, a multiple of IO_ALIGNMENT. Those
 * within `buffer` are cheaper if the back end can register it. */
osp_status io_queue_open(const io_backend *backend, uint64_t block_bytes, void *buffer,
                         size_t buffer_bytes, io_queue **opened);
void io_queue_close(io_queue *queue);

/* Adds a transfer, and waits only if the queue is full. io_queue_drain reports its result. */
void io_queue_add(io_queue *queue, io_direction direction, const volume *disk, uint64_t offset,
                  void *memory, size_t bytes);
void io_queue_add_at(io_queue *queue, io_direction direction, file_place place, void *memory);

/* Waits until nothing is in flight, even after a failure, and returns the first failure. */
osp_status io_queue_drain(io_queue *queue);
