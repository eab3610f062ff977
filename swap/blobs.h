/* Blobs: saved activations, which leave the device in the forward pass and return in reverse.
 *
 * A blob is cut into pieces, and each piece gets a slot in a pool of host memory. When the pool is
 * nearly full the lanes write the oldest pieces to disk; once blobs are being taken, they read the
 * pieces below into whatever slots come free. Copies to and from the device are queued, never
 * waited for. All functions are for the caller's thread. */
#pragma once

#include "swap/lanes.h"
#include "swap/slot_pool.h"

typedef struct blob_piece blob_piece;
typedef struct stored_blob stored_blob;

TAILQ_HEAD(piece_list, blob_piece);

typedef struct {
    lanes *workers;
    bool expected;          /* so the plan is to keep room */
    uint64_t planned_bytes; /* that room */
    slot_pool pool;
    void *gate;

    stored_blob **live; /* by rising id */
    size_t count, capacity;
    osp_blob last_id;

    struct piece_list stack; /* every piece, oldest first */
    /* Those with a slot, by whether they are on disk or on their way. The first is evicted first.
     */
    struct piece_list clean, dirty;
    size_t clean_count;
    bool rewinding;    /* a take has come since the last put */
    blob_piece *ahead; /* where reading ahead goes on, down the stack */
} blobs;

void blobs_init(blobs *self, lanes *workers);
/* The lanes must have stopped. */
void blobs_close(blobs *self);

osp_status blobs_put(blobs *self, const void *data, uint64_t bytes, void *stream, osp_blob *id);
osp_status blobs_take(blobs *self, osp_blob id, void *data, void *stream);
osp_status blobs_drop(blobs *self, osp_blob id);
