/* Whole tensors over many ranks. Below this, the engine pages each rank's shards exactly as it
 * pages whole tensors for one rank. Here they are gathered a unit at a time, and gradients are
 * summed into them. All decisions are made on the caller's thread, in program order; one worker
 * then runs the agreed transfers in that order, while the caller computes. */
#pragma once

#include "src/engine.h"
#include "src/ranks/fabric.h"
#include "src/ranks/sizes.h"

struct unit {
    osp_engine *engine;
    uint32_t index;
    osp_tensor *members;
    size_t count;
    /* Stands for the unit in the window: its replica holds all members, whole, and its job is the
     * gather. */
    tensor shell;
    uint64_t secondary_bytes;
    block secondary; /* zero_hpz_partition_size: this rank's segment of every member */
    bool secondary_filled, from_secondary;
};

/* One unit's whole gradients, as they collect and then while they are exchanged. */
typedef struct {
    unit *unit; /* NULL if free */
    block memory;
    uint64_t *present; /* a bit for each member */
    bool sent;
    job work;
} stash;

struct ranks {
    team team;
    fabric *fabric;
    lanes worker;
    notice *requests; /* of the round in hand, by rank */
    char *piece;      /* for reads and writes */
    atomic_uint_fast64_t sent_bytes[GROUP_COUNT];

    /* Set by ranks_commit. */
    unit *units;
    uint32_t unit_count;
    osp_tensor *members;
    window window;
    trace trace; /* of units, with unit_count standing for a step */
    stash stashes[RANK_STASHES];
    bool has_stashes;
    uint64_t stash_bytes, inbox_bytes, partial_bytes;
    block inbox, partial; /* the worker's, for sums */
    block squares;        /* unused results of sums into `held` */
};

/* ---- ranks.c. The engine owns what ranks_open makes, even if it fails. ---- */

/* `opening` is how this rank's own opening went, for the others to learn. */
osp_status ranks_open(osp_engine *engine, const osp_communicator *world, osp_status opening);
void ranks_close(osp_engine *engine);

/* Before commit and each step, so that what follows is the same on all ranks. */
osp_status ranks_agree_on_config(osp_engine *engine);
osp_status ranks_begin_step(osp_engine *engine, const osp_adam *groups, size_t count);
osp_status ranks_end_step(osp_engine *engine);
osp_status ranks_sync(osp_engine *engine);

/* Finishes the transfers that are under way. It needs no other rank's call. */
osp_status ranks_settle(osp_engine *engine);

/* ---- units.c ---- */

osp_status ranks_commit(osp_engine *engine);
osp_status provide_stashes(osp_engine *engine);
void units_destroy(osp_engine *engine);

/* ---- rounds.c ---- */

/* Posts a notice, and serves other ranks until it is granted. `values` receives a read. */
osp_status ranks_request(osp_engine *engine, const notice *mine, void *values);

/* Gives a job whose task is `run` to the worker. */
osp_status transfer_submit(osp_engine *engine, job *work,
                           osp_status (*run)(lane *, void *, uint64_t), void *context);
/* For that task. These do nothing in a group of one. */
osp_status transfer_all_gather(ranks *self, group_kind group, char *buffer, size_t bytes);
osp_status transfer_all_to_all(ranks *self, group_kind group, const char *send, char *receive,
                               size_t bytes);

/* ---- gather.c ---- */

osp_status ranks_acquire(osp_engine *engine, const osp_tensor *ids, size_t count);
osp_status ranks_release(osp_engine *engine, const osp_tensor *ids, size_t count, void *stream);

/* Every rank calls these together. A gather that nobody `needs` is dropped if any lacks room. */
osp_status serve_gather(unit *u, bool needed);
osp_status unit_changed(unit *u);

/* ---- reduce.c ---- */

osp_status ranks_gradient_add(osp_engine *engine, osp_tensor id, const void *gradient,
                              void *stream);
osp_status ranks_gradient_clear(osp_engine *engine, osp_tensor id);
bool ranks_gradient_pending(const osp_engine *engine, osp_tensor id);

/* Has this rank's stashed gradients exchanged, and with `held_too` its sums over micro-batches. */
osp_status ranks_flush(osp_engine *engine, bool held_too);

/* Every rank calls this together. */
osp_status serve_reduce(unit *u);

/* Waits for the exchanges under way, and adds their results to the shards. */
osp_status retire_stashes(osp_engine *engine);

/* ---- values.c ---- */

enum {
    /* Several chunks, so that the lanes share the work. */
    PIECE_ELEMENTS = 64 * GRAIN_ELEMENTS
};

osp_status ranks_access(osp_engine *engine, osp_tensor id, const access_request *request);

/* Every rank calls this together. `values` is NULL on those that did not ask. */
osp_status serve_read(osp_engine *engine, const notice *request, void *values);

/* ---- Sizes ---- */

static inline uint64_t segment_elements(const team *all, const parameter *whole) {
    return whole->shard_stride * (uint64_t)all->groups[GROUP_ACROSS].size;
}

static inline uint64_t padded_elements(const team *all, const parameter *whole) {
    return whole->shard_stride * (uint64_t)all->size;
}

/* Small tensors cost little and often matter much, so they always travel exactly. */
static inline bool worth_quantizing(const team *all, const parameter *whole) {
    return all->groups[GROUP_ACROSS].size > 1 && whole->elements > GRAIN_ELEMENTS;
}
