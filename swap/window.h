/* The window: device memory for the replicas of leased and prefetched weights.
 * It is filled as a ring, since weights leave in about the order in which they came. */
#pragma once

#include "swap/tensor.h"

typedef struct {
    block arena;
    TAILQ_HEAD(replica_list, tensor) replicas; /* by address */
    tensor *newest;                            /* the search for room starts after it */
    uint64_t clock;                            /* counts prefetch passes */
} window;

/* What may be evicted to make room. Leased tensors never are. */
typedef enum {
    EVICT_UNWANTED, /* idle tensors that the latest prefetch pass did not ask for */
    EVICT_UNLEASED, /* any other too, once its work has finished */
} eviction;

osp_status window_open(window *self, store *memory, uint64_t bytes);
void window_close(window *self, store *memory);

static inline uint64_t window_share(const tensor *t) {
    return round_up(t->weights.bytes, IO_ALIGNMENT);
}

/* Gives `t` an unfilled replica, if room can be made. */
osp_status window_place(window *self, lanes *workers, tensor *t, eviction allowed);

/* The tensor's job must be idle. */
void window_evict(window *self, tensor *t);

/* Evicts every unleased tensor, so that what is placed next lies together. */
osp_status window_clear(window *self, lanes *workers);
