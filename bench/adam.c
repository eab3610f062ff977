/* The update alone, beside the same traffic with no arithmetic. */
#include "bench/bench.h"

#include "base/clock.h"
#include "base/error.h"
#include "bench/model.h"
#include "bench/raw_disk.h"
#include "bench/raw_memory.h"
#include "bench/sample.h"
#include "bench/workload.h"

static osp_status time_update(model *net, sample *timed) {
    TRY(model_backward(net));
    TRY(osp_wait(net->engine));
    osp_statistics before, after;
    TRY(osp_stats(net->engine, &before));
    double start = clock_seconds();
    TRY(model_step(net));
    TRY(osp_wait(net->engine));
    *timed = (sample){clock_seconds() - start, update_read_bytes(net->job),
                      update_written_bytes(net->job)};
    if (net->job->offload != OSP_TIER_DISK)
        return OSP_OK;
    TRY(osp_stats(net->engine, &after));
    timed->read_bytes = after.disk_read_bytes - before.disk_read_bytes;
    timed->written_bytes = after.disk_written_bytes - before.disk_written_bytes;
    if (timed->written_bytes == 0)
        return FAIL(OSP_ERROR_INPUT, "the model fits in host_memory, so its update leaves the disk "
                                     "idle; raise --params or lower --host-memory");
    return OSP_OK;
}

static osp_status time_updates(model *net, bench_progress progress, adam_figures *figures) {
    /* The first update is left out: it reads no moments. */
    sample samples[1 + SAMPLES];
    for (size_t i = 0; i < 1 + SAMPLES; i++) {
        progress(net->job->offload == OSP_TIER_DISK ? "Updating from disk" : "Updating from RAM",
                 (double)i / (1 + SAMPLES));
        TRY(time_update(net, &samples[i]));
    }
    const sample *median = sample_median(samples + 1);
    *figures = (adam_figures){
        .seconds = median->seconds,
        .read_bytes = median->read_bytes,
        .written_bytes = median->written_bytes,
        .rate = sample_rate(median),
    };
    return osp_stats(net->engine, &figures->statistics);
}

osp_status bench_adam(const workload *job, bench_progress progress, adam_figures *figures) {
    model net;
    osp_status status = model_open(job, progress, &net);
    if (status == OSP_OK)
        status = time_updates(&net, progress, figures);
    model_close(&net);
    TRY(status);

    progress("Measuring the limit", 0);
    if (job->offload == OSP_TIER_DISK)
        return raw_disk_limit(job->folder, figures->statistics.tiers[OSP_TIER_DISK].held_bytes,
                              job->io, &figures->limit_rate);
    return raw_memory_limit(figures->read_bytes, job->threads, &figures->limit_rate);
}
