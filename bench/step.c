/* Whole training steps, beside the time that their bytes alone would take. */
#include "bench/bench.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "bench/limit.h"
#include "bench/model.h"
#include "bench/workload.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* The first update reads no moments, and the first pass has no trace to prefetch from. */
    WARM_UP_STEPS = 2
};

/* The number after `label` in a file under /proc, or NaN if the kernel offers none. */
static double proc_number(const char *path, const char *label) {
    double number = NAN;
    FILE *file = fopen(path, "re");
    if (!file)
        return number;
    for (char line[256]; fgets(line, sizeof line, file);)
        if (strncmp(line, label, strlen(label)) == 0)
            number = strtod(line + strlen(label), NULL);
    fclose(file);
    return number;
}

typedef struct {
    double seconds, kernel_disk_bytes, engine_disk_bytes;
} meters;

static osp_status read_meters(osp_engine *engine, meters *now) {
    osp_statistics statistics;
    TRY(osp_stats(engine, &statistics));
    *now = (meters){
        .seconds = clock_seconds(),
        .kernel_disk_bytes = proc_number("/proc/self/io", "read_bytes:") +
                             proc_number("/proc/self/io", "write_bytes:"),
        .engine_disk_bytes = (double)(statistics.disk_read_bytes + statistics.disk_written_bytes),
    };
    return OSP_OK;
}

/* From one return of osp_step to a later one there is exactly one update per step. Draining it
 * with osp_wait instead would keep it from handing its weights to the next forward pass. */
static osp_status train(model *net, uint64_t steps, bench_progress progress,
                        step_figures *figures) {
    *figures = (step_figures){.tensors = net->tensor_count, .units = net->unit_count};
    meters start = {0}, end;
    for (uint64_t step = 0; step < WARM_UP_STEPS + steps; step++) {
        progress("Training", (double)step / (double)(WARM_UP_STEPS + steps));
        if (step == WARM_UP_STEPS)
            TRY(read_meters(net->engine, &start));
        TRY(model_train(net));
        *(step == 0 ? &figures->first_loss : &figures->last_loss) = net->loss;
    }
    TRY(read_meters(net->engine, &end));
    figures->seconds = (end.seconds - start.seconds) / (double)steps;
    figures->kernel_disk_bytes = (end.kernel_disk_bytes - start.kernel_disk_bytes) / (double)steps;
    figures->engine_disk_bytes = (end.engine_disk_bytes - start.engine_disk_bytes) / (double)steps;
    /* Not getrusage, whose peak includes that of the process which started this one. */
    figures->peak_rss_bytes = proc_number("/proc/self/status", "VmHWM:") * KIB;
    return osp_stats(net->engine, &figures->statistics);
}

static osp_status measure_limit(const workload *job, step_figures *figures) {
    const osp_tier_usage *tiers = figures->statistics.tiers;
    double bytes = (double)(update_read_bytes(job) + update_written_bytes(job));
    uint64_t span_bytes = update_read_bytes(job), on_host = tiers[OSP_TIER_HOST].state_bytes;
    figures->limit = LIMIT_RAM;
    if (figures->engine_disk_bytes > 0) {
        figures->limit = LIMIT_DISK;
        /* The kernel counts nothing on a file system with no block device. */
        bytes = fmax(figures->kernel_disk_bytes, figures->engine_disk_bytes);
        span_bytes = tiers[OSP_TIER_DISK].held_bytes;
    } else if (job->device == OSP_DEVICE_CUDA && on_host == 0) {
        figures->limit = LIMIT_GPU_MEMORY;
    } else if (job->device == OSP_DEVICE_CUDA) {
        /* The state that the GPU caches is updated there, at the same time. */
        bytes *= (double)on_host / (double)(on_host + tiers[OSP_TIER_DEVICE].state_bytes);
    }
    TRY(limit_measure(figures->limit, job, span_bytes, &figures->limit_rate));
    figures->limit_seconds = bytes / figures->limit_rate;
    return OSP_OK;
}

osp_status bench_step(const workload *job, uint64_t steps, bench_progress progress,
                      step_figures *figures) {
    model net;
    osp_status status = model_open(job, progress, &net);
    if (status == OSP_OK)
        status = train(&net, steps, progress, figures);
    model_close(&net);
    TRY(status);

    progress("Measuring the limit", 0);
    return measure_limit(job, figures);
}
