/* The collectives seam for tensors. It only moves bytes: every sum is the engine's own kernel, in a
 * fixed order, so all transports give the same bits. Buffers are device memory, and calls are
 * ordered with the device's exchange stream. */
#pragma once

#include "src/ranks/team.h"

typedef struct fabric fabric;

struct fabric {
    const char *name;
    /* As in osp_communicator. */
    osp_status (*all_gather)(fabric *self, group_kind group, char *buffer, size_t bytes);
    osp_status (*all_to_all)(fabric *self, group_kind group, const char *send, char *receive,
                             size_t bytes);
    /* Waits for the exchange stream, but not for ever. */
    osp_status (*finish)(fabric *self);
    void (*close)(fabric *self);
};

/* Through the team's communicators. A device that is not the host needs `staging_bytes`. */
osp_status fabric_open_host(const team *ranks, store *memory, uint64_t staging_bytes,
                            fabric **opened);

/* Every rank calls it. If any rank lacks NCCL, all succeed and leave *opened alone. */
osp_status fabric_open_nccl(team *ranks, device *gpu, double timeout_s, fabric **opened);

#define NCCL_LIBRARY "libnccl.so.2"

/* False in a build without nccl.h. */
extern const bool fabric_has_nccl;
