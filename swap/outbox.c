#include "swap/outbox.h"

#include "swap/ordering.h"

#include <assert.h>

void outbox_close(outbox *self, store *memory) {
    for (size_t i = 0; i < OUTBOX_PARCELS; i++)
        order_event_destroy(memory->device, &self->parcels[i].work.gate);
    block_destroy(memory, &self->ring);
}

uint64_t outbox_parcel_bytes(const outbox *self) {
    return size_clamp(self->ring.bytes / 4, GRAIN_ELEMENTS * sizeof(float), 8 * MIB);
}

osp_status outbox_retire_until(outbox *self, lanes *workers, uint64_t end) {
    for (; self->retired < end; self->retired++)
        TRY(lanes_wait(workers, &self->parcels[self->retired % OUTBOX_PARCELS].work));
    return OSP_OK;
}

/* NULL until older parcels are retired. */
static char *find_room(const outbox *self, uint64_t bytes) {
    if (self->retired == self->issued)
        return self->ring.memory;
    if (self->issued - self->retired == OUTBOX_PARCELS)
        return NULL;
    const plane *newest = &self->parcels[(self->issued - 1) % OUTBOX_PARCELS].contents;
    char *oldest = self->parcels[self->retired % OUTBOX_PARCELS].contents.ram.memory;
    char *next = newest->ram.memory + round_up(newest->bytes, IO_ALIGNMENT);
    if (next > oldest) {
        if ((uint64_t)(self->ring.memory + self->ring.bytes - next) >= bytes)
            return next;
        next = self->ring.memory;
    }
    return (uint64_t)(oldest - next) >= bytes ? next : NULL;
}

osp_status outbox_issue(outbox *self, lanes *workers, uint64_t elements, size_t element_bytes,
                        parcel **issued) {
    uint64_t bytes = round_up(elements * element_bytes, IO_ALIGNMENT);
    assert(bytes > 0 && bytes <= self->ring.bytes);
    char *room;
    while (!(room = find_room(self, bytes)))
        TRY(outbox_retire_until(self, workers, self->retired + 1));
    *issued = &self->parcels[self->issued++ % OUTBOX_PARCELS];
    (*issued)->contents = plane_over(room, elements, element_bytes);
    return OSP_OK;
}
