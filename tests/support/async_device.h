/* A test device with memory of its own and in-order streams. By its seed, work runs at once, or
 * only when something waits for it, or in between, so a missing wait gives wrong bytes for many
 * seeds. Its addresses fault on the host. Work runs inside calls to the device, on their thread. */
#pragma once

#include "swap/device.h"

/* The test owns this, so it outlives the device. Start it at zero. */
typedef struct {
    /* Accesses outside a live allocation; memory freed or unpinned while queued work uses it; and
     * allocations, events or pins that are left at close. */
    _Atomic uint64_t misuses;
    const char *_Atomic first_misuse;
    _Atomic uint64_t operations; /* those that `fail_at` counts */
    _Atomic uint64_t peak_bytes;
} async_device_report;

/* Waits that the device can drop, to show that a test would notice their absence. */
enum {
    IGNORE_UPLOAD_WAITS = 1, /* stream_wait, by the stream that is to wait */
    IGNORE_DOWNLOAD_WAITS = 2,
    IGNORE_COMPUTE_WAITS = 4,
    IGNORE_CALLER_WAITS = 8,
    IGNORE_HOST_WAITS = 16,
    IGNORE_EXCHANGE_WAITS = 32,
};

typedef struct {
    uint64_t seed;
    uint64_t memory_bytes;
    async_device_report *report; /* may be NULL */
    bool pin_fails;
    /* This operation, from 1, fails with OSP_ERROR_DEVICE and leaves nothing running, as a lost
     * context does. All that return a status count, except pin, whose failure is harmless. */
    uint64_t fail_at;
    unsigned ignored_waits;
} async_device_options;

/* Closing it runs what is still queued, so a launch's context must live until then. */
device *async_device_open(const async_device_options *options);

/* A new stream for a caller. NULL is one too, and is no more ordered with the rest than they. */
void *async_device_stream(device *base);

/* Queues a caller's kernel. It may run on any thread, and may call only async_device_resolve. */
void async_device_launch(device *base, void *stream, void (*work)(void *context), void *context);

/* The bytes at a device address. It is misuse if they were freed (they are then all 0xff, a NaN in
 * every dtype) or never allocated (the result is then NULL). */
void *async_device_resolve(device *base, const void *address);

/* Runs everything that is queued. */
void async_device_finish(device *base);
