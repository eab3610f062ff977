#include "swap/slot_pool.h"

#include "base/error.h"
#include "swap/host_memory.h"

#include <stdlib.h>

enum {
    LEAST_SLOTS = 32, /* so that several transfers are under way at once */
    MOST_SLOT_BYTES = 2 * MIB,
    MOST_SLAB_SLOTS = 128,
};

void slot_pool_limit(slot_pool *self, uint64_t bytes) {
    uint64_t page = host_page_bytes();
    self->slot_bytes = size_clamp(bytes / LEAST_SLOTS / page * page, page, MOST_SLOT_BYTES);
    self->most = bytes / self->slot_bytes;
}

void slot_pool_close(slot_pool *self, store *memory) {
    for (size_t i = 0; i < self->slab_count; i++)
        block_destroy(memory, &self->slabs[i]);
    free(self->slabs);
    free(self->vacant);
}

static osp_status grow(slot_pool *self, store *memory) {
    /* Something that the plan did not foresee may have taken the room. */
    self->most = size_min(self->most, self->count + store_spare_bytes(memory, OSP_TIER_HOST) /
                                                        self->slot_bytes);
    size_t added =
        size_min(size_clamp(self->count / 4, 1, MOST_SLAB_SLOTS), self->most - self->count);
    if (added == 0)
        return OSP_OK;
    block *slabs = realloc(self->slabs, (self->slab_count + 1) * sizeof *slabs);
    if (!slabs)
        return FAIL_NO_MEMORY();
    self->slabs = slabs;
    char **vacant = realloc(self->vacant, (self->count + added) * sizeof *vacant);
    if (!vacant)
        return FAIL_NO_MEMORY();
    self->vacant = vacant;
    block *slab = &slabs[self->slab_count];
    TRY(block_create(memory, OSP_TIER_HOST, added * self->slot_bytes, slab));
    self->slab_count++;
    self->count += added;
    for (size_t i = 0; i < added; i++)
        slot_pool_give_back(self, slab->memory + i * self->slot_bytes);
    return OSP_OK;
}

osp_status slot_pool_take(slot_pool *self, store *memory, char **slot) {
    if (self->vacant_count == 0)
        TRY(grow(self, memory));
    *slot = self->vacant_count > 0 ? self->vacant[--self->vacant_count] : NULL;
    return OSP_OK;
}
