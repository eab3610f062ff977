/* An I/O back end that wraps another and injects seeded faults. Many threads may each open it. */
#pragma once

#include "aio/backend.h"

typedef struct {
    io_backend backend; /* give its address to the code under test */
    const io_backend *inner;
    uint64_t seed;

    /* Switches, off at first. They may be set while I/O runs, and count from 1. */
    _Atomic bool jitter;         /* delay, reorder, shorten, and answer EINTR or EAGAIN */
    _Atomic uint64_t fail_at;    /* this request fails with EIO */
    _Atomic uint64_t corrupt_at; /* this read has a bit flipped in its first byte */

    /* Totals over all instances. A retry is a new request. */
    _Atomic uint64_t requests, reads, instances;
} faulty_io;

void faulty_io_init(faulty_io *self, const io_backend *inner, uint64_t seed);
