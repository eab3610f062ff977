/* The outbox: a ring of device memory in which gradients wait for the lanes to take them home, so
 * that the caller's buffer is free at once. A full outbox makes the caller wait. */
#pragma once

#include "swap/tensor.h"

enum {
    OUTBOX_PARCELS = 256
};

/* Some whole grains of one gradient, on their way into its plane. */
typedef struct {
    job work;
    const tensor *owner;
    plane contents; /* in the owner's dtype */
    uint64_t first_grain;
    bool add;
    double *squares; /* the owner's */
} parcel;

typedef struct {
    block ring;
    parcel parcels[OUTBOX_PARCELS];
    uint64_t retired, issued; /* parcels, since the start */
} outbox;

void outbox_close(outbox *self, store *memory);

/* The most that one parcel should hold, so that several are under way at once. */
uint64_t outbox_parcel_bytes(const outbox *self);

/* Waits for room, and gives a parcel with `contents` set. */
osp_status outbox_issue(outbox *self, lanes *workers, uint64_t elements, size_t element_bytes,
                        parcel **issued);

/* Waits for the first `end` parcels. */
osp_status outbox_retire_until(outbox *self, lanes *workers, uint64_t end);
