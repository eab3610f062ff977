/* What a config says about storage. Zero means that the engine chooses. */
#pragma once

#include "aio/queue.h"

typedef struct {
    osp_tier floor; /* the lowest tier allowed; the tiers above it serve as caches */
    size_t folder_count;
    char *folders[VOLUME_MAX_FOLDERS]; /* absolute; at least one where the floor is the disk */
} offload_settings;

typedef struct {
    offload_settings weights;   /* offload_param */
    offload_settings optimizer; /* offload_optimizer: gradients and state */
    uint64_t host_bytes, device_bytes;
    uint32_t threads;
    io_choice io;
    uint64_t block_bytes; /* a multiple of IO_ALIGNMENT */
    uint32_t queue_depth; /* chunks in flight */
} swap_settings;
