/* The three tiers: allocation within the budgets, and the account of it. For the caller's thread.
 */
#pragma once

#include "swap/device.h"
#include "swap/disk.h"
#include "swap/plan.h"

/* Memory in the device or host tier. */
typedef struct {
    osp_tier tier;
    char *memory;
    uint64_t bytes;
    bool pinned;
} block;

/* One array of a tensor, in its home tier. A new plane reads as zeros. */
typedef struct {
    bool exists;
    plane_kind kind;
    osp_tier tier;
    uint64_t bytes, grain_bytes;
    block ram; /* unless on disk */
    disk *disk;
    uint64_t offset;
    uint64_t *checksums; /* on disk: one for each grain, 0 until the grain is written */
} plane;

typedef struct {
    device *device;
    void *event; /* scratch for swap/ordering.h */
    int numa_node;
    uint64_t limit_bytes[OSP_TIER_COUNT];
    osp_tier_usage usage[OSP_TIER_COUNT];
    disk disks[2];
    disk *weights_disk, *optimizer_disk; /* the same where the folders are; NULL if unused */
    bool pin_failed;
} store;

osp_status store_open(store *self, const swap_settings *settings, device *dev, int numa_node);
void store_close(store *self);

/* Counts memory from malloc against the host budget. */
osp_status store_charge(store *self, osp_tier tier, uint64_t bytes);
void store_refund(store *self, osp_tier tier, uint64_t bytes);
uint64_t store_spare_bytes(const store *self, osp_tier tier);

osp_status block_create(store *self, osp_tier tier, uint64_t bytes, block *created);
void block_destroy(store *self, block *doomed);

disk *store_disk_for(const store *self, plane_kind kind);

osp_status plane_create(store *self, plane_kind kind, osp_tier tier, uint64_t elements,
                        size_t element_bytes, plane *created);
osp_status moments_plane_create(store *self, osp_tier tier, state_format format, uint64_t elements,
                                plane *created);
void plane_destroy(store *self, plane *doomed);

/* A plane over device memory that something else owns. */
plane plane_over(char *memory, uint64_t elements, size_t element_bytes);
/* A view of a plane from one of its grains on, which owns nothing either. */
plane plane_from(const plane *whole, uint64_t grain);

/* Of a plane that is not on disk. NULL if it has no memory. */
static inline char *plane_grain(const plane *source, uint64_t grain) {
    return source->ram.memory ? source->ram.memory + grain * source->grain_bytes : NULL;
}

static inline bool host_reaches(const device *dev, osp_tier tier) {
    return tier == OSP_TIER_HOST || (tier == OSP_TIER_DEVICE && dev->is_host);
}
