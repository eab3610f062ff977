#include "bench/limit.h"

#include "base/error.h"
#include "bench/defaults.h"
#include "bench/raw_disk.h"
#include "bench/raw_gpu.h"
#include "bench/raw_memory.h"
#include "swap/host_memory.h"

#include <stdlib.h>

/* Far beyond any cache, and small enough to lie beside the model. */
#define MOST_BYTES (4 * GIB)
#define DISK_SECONDS 0.75

typedef struct {
    limit_kind kind;
    const workload *job;
    uint64_t bytes; /* 0 until it is open */
    void *memory;
    raw_disk disk;
    raw_gpu gpu;
} limit;

static osp_status limit_open(limit *self, uint64_t bytes) {
    bytes = size_min(bytes, MOST_BYTES);
    TRY(self->kind == LIMIT_DISK
            ? raw_disk_open(self->job->folder, bytes, self->job->io, &self->disk)
        : self->kind == LIMIT_RAM ? host_map(bytes, -1, &self->memory)
                                  : raw_gpu_open(self->kind, bytes, &self->gpu));
    self->bytes = bytes;
    return OSP_OK;
}

static void limit_close(limit *self) {
    if (self->bytes == 0)
        return;
    if (self->kind == LIMIT_DISK)
        raw_disk_close(&self->disk);
    else if (self->kind == LIMIT_RAM)
        host_unmap(self->memory, self->bytes);
    else
        raw_gpu_close(&self->gpu);
}

static osp_status limit_rate(const limit *self, double *rate) {
    if (self->kind == LIMIT_DISK)
        return raw_disk_rate(&self->disk, DEFAULT_BLOCK_BYTES, default_lanes().lanes, DISK_SECONDS,
                             rate);
    if (self->kind == LIMIT_RAM)
        return raw_memory_rate(self->memory, self->bytes, self->job->threads, rate);
    return raw_gpu_rate(&self->gpu, rate);
}

static osp_status take_pair(limit *self, sampler work, void *context, comparison *pair) {
    sample timed;
    TRY(work(context, &timed));
    *pair = (comparison){timed.seconds, timed.read_bytes, timed.written_bytes,
                         .rate = (double)(timed.read_bytes + timed.written_bytes) / timed.seconds};
    if (self->bytes == 0)
        TRY(limit_open(self, timed.read_bytes));
    return limit_rate(self, &pair->limit_rate);
}

static int by_share(const void *a, const void *b) {
    return (share_of_limit(a) > share_of_limit(b)) - (share_of_limit(a) < share_of_limit(b));
}

osp_status limit_compare(limit_kind kind, const workload *job, sampler work, void *context,
                         comparison *median) {
    limit raw = {.kind = kind, .job = job};
    comparison pairs[SAMPLES];
    osp_status status = OSP_OK;
    for (size_t i = 0; i < SAMPLES && status == OSP_OK; i++)
        status = take_pair(&raw, work, context, &pairs[i]);
    limit_close(&raw);
    TRY(status);
    qsort(pairs, SAMPLES, sizeof *pairs, by_share);
    *median = pairs[SAMPLES / 2];
    return OSP_OK;
}

/* Beside work of a constant rate, the median ratio is at the limit's own median. */
static osp_status constant_work(void *bytes, sample *timed) {
    *timed = (sample){.seconds = 1, .read_bytes = *(uint64_t *)bytes};
    return OSP_OK;
}

osp_status limit_measure(limit_kind kind, const workload *job, uint64_t bytes, double *rate) {
    comparison median;
    TRY(limit_compare(kind, job, constant_work, &bytes, &median));
    *rate = median.limit_rate;
    return OSP_OK;
}
