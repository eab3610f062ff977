/* What a config says about storage. Zero means that the engine chooses. */
#pragma once

#include "aio/queue.h"
#include "base/size.h"
#include "kernels/layout.h"

#define DEFAULT_BLOCK_BYTES (4 * MIB)

enum {
    MAX_QUEUE_DEPTH = 64
};

typedef struct {
    osp_tier floor; /* the lowest tier allowed; the tiers above it serve as caches */
    size_t folder_count;
    char *folders[VOLUME_MAX_FOLDERS]; /* absolute; at least one where the floor is the disk */
} offload_settings;

typedef struct {
    offload_settings weights;   /* offload_param */
    offload_settings optimizer; /* offload_optimizer: gradients and state */
    /* These two may change until the commit, so equality ignores them. */
    state_format state;
    bool expects_l2_decay; /* under which moments cannot lag */
    uint64_t host_bytes, device_bytes;
    uint32_t threads;
    io_choice io;
    uint64_t block_bytes; /* a multiple of IO_ALIGNMENT */
    uint32_t queue_depth; /* chunks in flight */
} swap_settings;

bool offload_equal(const offload_settings *a, const offload_settings *b);
bool swap_settings_equal(const swap_settings *a, const swap_settings *b);

/* The copy owns its folder names, and must be freed even after a failure. */
osp_status swap_settings_copy(swap_settings *copy, const swap_settings *original);
void swap_settings_free(swap_settings *settings);

static inline uint64_t budget_limit(uint64_t setting_bytes) {
    return setting_bytes ? setting_bytes : UINT64_MAX;
}

static inline const char *budget_name(osp_tier tier) {
    return tier == OSP_TIER_DEVICE ? "device_memory" : "host_memory";
}
