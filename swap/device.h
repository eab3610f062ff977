/* The device seam: memory, streams, events, copies and kernels. It holds no ordering logic.
 * Every operation may be called from any thread, and from several at once. The host needs no
 * events, uploads, downloads or `adam`: the workers reach its memory themselves. */
#pragma once

#include "kernels/kernels.h"

typedef struct device device;

typedef struct {
    void (*close)(device *self);

    /* Memory that could be allocated now. */
    osp_status (*available)(device *self, uint64_t *bytes);
    /* The memory is zeroed, on return, and aligned to 256 bytes; to a page if it is the host's. */
    osp_status (*allocate)(device *self, size_t bytes, void **memory);
    /* Nothing queued may still use it. */
    void (*deallocate)(device *self, void *memory, size_t bytes);
    /* Whether an address, from any allocator, is this device's. NULL if it cannot tell. */
    bool (*holds)(device *self, const void *memory);

    /* Makes copies to and from a host block faster. If it fails they still work. */
    osp_status (*pin)(device *self, void *memory, size_t bytes);
    void (*unpin)(device *self, void *memory, size_t bytes);

    /* As in CUDA: a wait is for the event's latest record at the time of the call, if any. */
    osp_status (*event_create)(device *self, void **event);
    void (*event_destroy)(device *self, void *event);
    osp_status (*record)(device *self, void *event, void *stream);
    osp_status (*stream_wait)(device *self, void *stream, void *event);
    osp_status (*host_wait)(device *self, void *event);

    /* Queued on the upload stream and on the download stream. */
    osp_status (*upload)(device *self, void *to, const void *from, size_t bytes);
    osp_status (*download)(device *self, void *to, const void *from, size_t bytes);

    /* All pointers in these are to device memory. Without a stream, it is the compute stream. */
    osp_status (*copy)(device *self, void *stream, void *to, const void *from, size_t bytes);
    osp_status (*combine)(device *self, void *stream, const combine_task *task);
    osp_status (*accumulate)(device *self, const accumulate_task *task);
    osp_status (*adam)(device *self, const adam_task *task);

    /* For NCCL, so only a GPU has them. Between `enter` and `leave` it is the thread's device. */
    osp_status (*enter)(device *self);
    void (*leave)(device *self);
    osp_status (*is_idle)(device *self, void *stream, bool *idle);
} device_ops;

struct device {
    const device_ops *ops;
    bool is_host;         /* its memory is the host's, and its work is done when a call returns */
    int numa_node;        /* -1 if it has none */
    size_t granule_bytes; /* an allocation this large, or half as large, takes whole granules */
    void *upload_stream, *download_stream, *compute_stream;
    void *exchange_stream; /* for transfers between ranks */
    char address[32];      /* on the PCI bus; empty if it has none */
};

/* The CPU as the device, with its memory on `numa_node`. */
osp_status device_open_host(const kernel_set *kernels, int numa_node, device **opened);

osp_status device_open_cuda(int index, device **opened);
