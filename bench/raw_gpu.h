/* The limits of a GPU: one plain copy within its memory, or between that and pinned memory. */
#pragma once

#include "bench/bench.h"
#include "swap/device.h"

typedef struct {
    limit_kind kind;
    size_t bytes;
    device *dev;
    void *event;
    char *on_device, *on_host;
    bool pinned;
} raw_gpu;

osp_status raw_gpu_open(limit_kind kind, size_t bytes, raw_gpu *gpu);
void raw_gpu_close(raw_gpu *gpu);

osp_status raw_gpu_rate(const raw_gpu *gpu, double *rate);
