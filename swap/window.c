#include "swap/window.h"

#include <assert.h>

osp_status window_open(window *self, store *memory, uint64_t bytes) {
    *self = (window){.clock = 1};
    TAILQ_INIT(&self->replicas);
    return block_create(memory, OSP_TIER_DEVICE, bytes, &self->arena);
}

void window_close(window *self, store *memory) {
    block_destroy(memory, &self->arena);
}

static uint64_t start_of(const window *self, const tensor *t) {
    return t ? (uint64_t)(t->replica.ram.memory - self->arena.memory) : self->arena.bytes;
}

static uint64_t end_of(const window *self, const tensor *t) {
    return t ? start_of(self, t) + window_share(t) : 0;
}

static tensor *successor(window *self, tensor *t) {
    return t ? TAILQ_NEXT(t, window_link) : TAILQ_FIRST(&self->replicas);
}

static bool may_evict(const window *self, const tensor *t, eviction allowed) {
    return t->leases == 0 &&
           (allowed == EVICT_UNLEASED || (t->wanted_at != self->clock && !t->work.busy));
}

/* Looks past *left for two neighbours with enough room between them, once all that lies between is
 * evicted. NULL stands for either end of the arena. */
static bool find_room(window *self, uint64_t bytes, eviction allowed, tensor **left,
                      tensor **right) {
    for (*right = successor(self, *left);; *right = successor(self, *right)) {
        if (start_of(self, *right) - end_of(self, *left) >= bytes)
            return true;
        if (!*right)
            return false;
        if (!may_evict(self, *right, allowed))
            *left = *right;
    }
}

void window_evict(window *self, tensor *t) {
    if (!t->replica.exists)
        return;
    assert(!t->work.busy && t->leases == 0);
    if (self->newest == t)
        self->newest = TAILQ_PREV(t, replica_list, window_link);
    TAILQ_REMOVE(&self->replicas, t, window_link);
    t->replica = (plane){0};
    t->replica_filled = false;
}

static osp_status evict_between(window *self, lanes *workers, tensor *left, tensor *right) {
    for (tensor *t = successor(self, left), *next; t != right; t = next) {
        next = successor(self, t);
        if (t->leases > 0)
            continue;
        TRY(lanes_wait(workers, &t->work));
        window_evict(self, t);
    }
    return OSP_OK;
}

osp_status window_place(window *self, lanes *workers, tensor *t, eviction allowed) {
    tensor *left = self->newest, *right;
    if (!find_room(self, window_share(t), allowed, &left, &right)) {
        left = NULL;
        if (!find_room(self, window_share(t), allowed, &left, &right))
            return OSP_OK;
    }
    TRY(evict_between(self, workers, left, right));
    t->replica =
        plane_over(self->arena.memory + end_of(self, left), t->elements, dtype_bytes(t->dtype));
    if (left)
        TAILQ_INSERT_AFTER(&self->replicas, left, t, window_link);
    else
        TAILQ_INSERT_HEAD(&self->replicas, t, window_link);
    self->newest = t;
    return OSP_OK;
}

osp_status window_clear(window *self, lanes *workers) {
    self->newest = NULL;
    return evict_between(self, workers, NULL, NULL);
}
