/* Host memory in slots of one size. It grows by slabs, so unneeded room is never touched. */
#pragma once

#include "swap/store.h"

typedef struct {
    uint64_t slot_bytes;
    size_t most, count; /* slots allowed, and made */
    block *slabs;
    size_t slab_count;
    char **vacant;
    size_t vacant_count;
} slot_pool;

/* Sizes a pool that may grow to `bytes`. */
void slot_pool_limit(slot_pool *self, uint64_t bytes);
void slot_pool_close(slot_pool *self, store *memory);

static inline size_t slot_pool_spare(const slot_pool *self) {
    return self->vacant_count + self->most - self->count;
}

/* *slot is NULL if the pool is full. */
osp_status slot_pool_take(slot_pool *self, store *memory, char **slot);

static inline void slot_pool_give_back(slot_pool *self, char *slot) {
    self->vacant[self->vacant_count++] = slot;
}
