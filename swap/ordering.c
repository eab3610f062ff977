#include "swap/ordering.h"

#include "base/error.h"

osp_status order_event_create(device *dev, void **event) {
    return dev->is_host || *event ? OSP_OK : dev->ops->event_create(dev, event);
}

void order_event_destroy(device *dev, void **event) {
    if (*event)
        dev->ops->event_destroy(dev, *event);
    *event = NULL;
}

static osp_status chain(device *dev, void *event, void *earlier, void *later) {
    if (dev->is_host)
        return OSP_OK;
    TRY(dev->ops->record(dev, event, earlier));
    return dev->ops->stream_wait(dev, later, event);
}

osp_status order_compute_after_caller(device *dev, void *event, void *caller_stream) {
    return chain(dev, event, caller_stream, dev->compute_stream);
}

osp_status order_caller_after_compute(device *dev, void *event, void *caller_stream) {
    return chain(dev, event, dev->compute_stream, caller_stream);
}

osp_status order_host_after(device *dev, void *event, void *stream) {
    if (dev->is_host)
        return OSP_OK;
    TRY(dev->ops->record(dev, event, stream));
    return dev->ops->host_wait(dev, event);
}

osp_status order_set_gate(device *dev, void **gate) {
    if (dev->is_host)
        return OSP_OK;
    TRY(order_event_create(dev, gate));
    return dev->ops->record(dev, *gate, dev->compute_stream);
}

osp_status order_host_after_gate(device *dev, void *gate) {
    return dev->is_host ? OSP_OK : dev->ops->host_wait(dev, gate);
}

osp_status order_set_exchange_gate(device *dev, void *gate) {
    return dev->ops->record(dev, gate, dev->exchange_stream);
}

osp_status order_exchange_after(device *dev, void *gate) {
    return dev->is_host ? OSP_OK : dev->ops->stream_wait(dev, dev->exchange_stream, gate);
}

osp_status order_upload(device *dev, void *gate, void *to, const void *from, size_t bytes) {
    TRY(dev->ops->stream_wait(dev, dev->upload_stream, gate));
    return dev->ops->upload(dev, to, from, bytes);
}

osp_status order_download(device *dev, void *gate, void *to, const void *from, size_t bytes) {
    TRY(dev->ops->stream_wait(dev, dev->download_stream, gate));
    return dev->ops->download(dev, to, from, bytes);
}
