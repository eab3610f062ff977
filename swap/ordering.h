/* Every wait on the device, in one place.
 *
 * The compute stream is the timeline. Callers' streams join it whenever they have finished with our
 * memory, so an event recorded on it is after every earlier use of that memory. A transfer waits
 * for such an event, its gate, and the lane that queued it waits for the transfer. A finished job
 * therefore has nothing in flight. On the host all of this is a no-op. */
#pragma once

#include "swap/device.h"

/* Creates *event if it is NULL and the device needs one. */
osp_status order_event_create(device *dev, void **event);
void order_event_destroy(device *dev, void **event);

/* `event` is scratch. */
osp_status order_compute_after_caller(device *dev, void *event, void *caller_stream);
osp_status order_caller_after_compute(device *dev, void *event, void *caller_stream);
osp_status order_host_after(device *dev, void *event, void *stream);

osp_status order_set_gate(device *dev, void **gate);
osp_status order_host_after_gate(device *dev, void *gate);
/* A gate that is after the exchange stream's work so far instead. */
osp_status order_set_exchange_gate(device *dev, void *gate);
osp_status order_exchange_after(device *dev, void *gate);
osp_status order_upload(device *dev, void *gate, void *to, const void *from, size_t bytes);
osp_status order_download(device *dev, void *gate, void *to, const void *from, size_t bytes);
