/* Tensors from GPU to GPU through NCCL, loaded at run time, on the exchange stream. */
#include "src/ranks/fabric.h"

#include "base/clock.h"
#include "base/log.h"

#include <dlfcn.h>
#include <nccl.h>
#include <stdlib.h>
#include <unistd.h>

#define NCCL_FUNCTIONS(X)                                                                          \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRank)                                                                            \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommAbort)                                                                               \
    X(ncclAllGather)                                                                               \
    X(ncclGroupStart)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclSend)                                                                                    \
    X(ncclRecv)

#define NCCL_DECLARE(name) __typeof__(name) *(name);

typedef struct {
    fabric base;
    const team *ranks;
    device *gpu;
    double timeout_s;
    ncclComm_t groups[GROUP_COUNT];
    NCCL_FUNCTIONS(NCCL_DECLARE)
} nccl_fabric;

static osp_status check(const nccl_fabric *self, ncclResult_t result) {
    if (result == ncclSuccess)
        return OSP_OK;
    return FAIL(OSP_ERROR_RANKS, "NCCL failed (NCCL_DEBUG=WARN tells more): %s",
                self->ncclGetErrorString(result));
}

static osp_status leave_gpu(const nccl_fabric *self, ncclResult_t result) {
    self->gpu->ops->leave(self->gpu);
    return check(self, result);
}

static osp_status nccl_all_gather(fabric *base, group_kind kind, char *buffer, size_t bytes) {
    nccl_fabric *self = (nccl_fabric *)base;
    const char *mine = buffer + (size_t)self->ranks->groups[kind].rank * bytes;
    TRY(self->gpu->ops->enter(self->gpu));
    return leave_gpu(self, self->ncclAllGather(mine, buffer, bytes, ncclUint8, self->groups[kind],
                                               self->gpu->exchange_stream));
}

static osp_status nccl_all_to_all(fabric *base, group_kind kind, const char *send, char *receive,
                                  size_t bytes) {
    nccl_fabric *self = (nccl_fabric *)base;
    ncclComm_t group = self->groups[kind];
    cudaStream_t stream = self->gpu->exchange_stream;
    TRY(self->gpu->ops->enter(self->gpu));
    ncclResult_t result = self->ncclGroupStart();
    for (int rank = 0; rank < self->ranks->groups[kind].size && result == ncclSuccess; rank++) {
        size_t offset = (size_t)rank * bytes;
        result = self->ncclSend(send + offset, bytes, ncclUint8, rank, group, stream);
        if (result == ncclSuccess)
            result = self->ncclRecv(receive + offset, bytes, ncclUint8, rank, group, stream);
    }
    ncclResult_t ended = self->ncclGroupEnd();
    return leave_gpu(self, result == ncclSuccess ? ended : result);
}

/* Unlike ncclCommDestroy this ends kernels that wait for a dead peer, and waits for no peer. */
static void abort_groups(nccl_fabric *self) {
    if (self->gpu->ops->enter(self->gpu) != OSP_OK)
        return;
    for (group_kind kind = 0; kind < GROUP_COUNT; kind++) {
        if (self->groups[kind])
            self->ncclCommAbort(self->groups[kind]);
        self->groups[kind] = NULL;
    }
    self->gpu->ops->leave(self->gpu);
}

/* Polls, since a wait on the stream would never end if a peer has died. */
static osp_status await_stream(nccl_fabric *self) {
    for (double deadline = clock_seconds() + self->timeout_s; clock_seconds() < deadline;) {
        bool idle;
        TRY(self->gpu->ops->is_idle(self->gpu, self->gpu->exchange_stream, &idle));
        for (group_kind kind = 0; kind < GROUP_COUNT; kind++) {
            ncclResult_t result = ncclSuccess;
            if (self->groups[kind])
                TRY(check(self, self->ncclCommGetAsyncError(self->groups[kind], &result)));
            TRY(check(self, result));
        }
        if (idle)
            return OSP_OK;
        usleep(20);
    }
    return transport_status("NCCL timed out");
}

static osp_status nccl_finish(fabric *base) {
    osp_status status = await_stream((nccl_fabric *)base);
    if (status != OSP_OK)
        abort_groups((nccl_fabric *)base);
    return status;
}

static void nccl_close(fabric *base) {
    abort_groups((nccl_fabric *)base);
    free(base);
}

const bool fabric_has_nccl = true;

/* Under PyTorch, this name finds the copy that it has loaded. */
static bool load(nccl_fabric *self) {
    void *library = dlopen(NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    bool complete = library;
#define NCCL_RESOLVE(name)                                                                         \
    complete = complete && (self->name = (__typeof__(self->name))dlsym(library, #name));
    NCCL_FUNCTIONS(NCCL_RESOLVE)
    if (!complete)
        log_line(OSP_LOG_WARNING,
                 "no NCCL, so tensors pass through host memory, which is slower: %s", dlerror());
    return complete;
}

static osp_status join_group(nccl_fabric *self, team *ranks, group_kind kind) {
    const osp_communicator *group = &ranks->groups[kind];
    if (group->size == 1)
        return OSP_OK;
    ncclUniqueId id = {0};
    if (group->rank == 0) {
        TRY(self->gpu->ops->enter(self->gpu));
        TRY(leave_gpu(self, self->ncclGetUniqueId(&id)));
    }
    TRY(team_check(ranks));
    TRY(transport_status(group->broadcast(group->context, &id, sizeof id, 0)));
    TRY(self->gpu->ops->enter(self->gpu));
    return leave_gpu(self,
                     self->ncclCommInitRank(&self->groups[kind], group->size, id, group->rank));
}

osp_status fabric_open_nccl(team *ranks, device *gpu, double timeout_s, fabric **opened) {
    nccl_fabric *self = malloc(sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    *self = (nccl_fabric){
        .base = {"nccl", nccl_all_gather, nccl_all_to_all, nccl_finish, nccl_close},
        .ranks = ranks,
        .gpu = gpu,
        .timeout_s = timeout_s,
    };
    bool loaded = load(self);
    uint64_t missing_anywhere = !loaded;
    osp_status status = team_merge(ranks, &missing_anywhere, 1);
    if (status != OSP_OK || !loaded || missing_anywhere) {
        free(self);
        return status;
    }
    *opened = &self->base;
    TRY(join_group(self, ranks, GROUP_NODE));
    return join_group(self, ranks, GROUP_ACROSS);
}
