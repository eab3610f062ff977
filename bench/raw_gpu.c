#include "bench/raw_gpu.h"

#include "base/clock.h"
#include "base/error.h"
#include "swap/host_memory.h"
#include "swap/ordering.h"

static osp_status allocate(raw_gpu *gpu) {
    device *dev = gpu->dev;
    TRY(order_event_create(dev, &gpu->event));
    TRY(dev->ops->allocate(dev, gpu->bytes, (void **)&gpu->on_device));
    if (gpu->kind == LIMIT_GPU_MEMORY)
        return OSP_OK;
    TRY(host_map(gpu->bytes, dev->numa_node, (void **)&gpu->on_host));
    TRY(dev->ops->pin(dev, gpu->on_host, gpu->bytes));
    gpu->pinned = true;
    return OSP_OK;
}

osp_status raw_gpu_open(limit_kind kind, size_t bytes, raw_gpu *gpu) {
    *gpu = (raw_gpu){.kind = kind, .bytes = bytes};
    TRY(device_open_cuda(0, &gpu->dev));
    osp_status status = allocate(gpu);
    if (status != OSP_OK)
        raw_gpu_close(gpu);
    return status;
}

void raw_gpu_close(raw_gpu *gpu) {
    device *dev = gpu->dev;
    if (gpu->pinned)
        dev->ops->unpin(dev, gpu->on_host, gpu->bytes);
    if (gpu->on_host)
        host_unmap(gpu->on_host, gpu->bytes);
    if (gpu->on_device)
        dev->ops->deallocate(dev, gpu->on_device, gpu->bytes);
    order_event_destroy(dev, &gpu->event);
    dev->ops->close(dev);
}

osp_status raw_gpu_rate(const raw_gpu *gpu, double *rate) {
    device *dev = gpu->dev;
    void *stream = dev->compute_stream;
    double start = clock_seconds();
    if (gpu->kind == LIMIT_UPLOAD) {
        stream = dev->upload_stream;
        TRY(dev->ops->upload(dev, gpu->on_device, gpu->on_host, gpu->bytes));
    } else if (gpu->kind == LIMIT_DOWNLOAD) {
        stream = dev->download_stream;
        TRY(dev->ops->download(dev, gpu->on_host, gpu->on_device, gpu->bytes));
    } else {
        /* One half is read and the other written, so here too each byte counts once. */
        size_t half = gpu->bytes / 512 * 256;
        TRY(dev->ops->copy(dev, stream, gpu->on_device + half, gpu->on_device, half));
    }
    TRY(order_host_after(dev, gpu->event, stream));
    *rate = (double)gpu->bytes / (clock_seconds() - start);
    return OSP_OK;
}
