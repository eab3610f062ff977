/* The update alone, beside the same traffic with no arithmetic. */
#include "bench/bench.h"

#include "base/clock.h"
#include "base/error.h"
#include "bench/limit.h"
#include "bench/model.h"
#include "bench/workload.h"

static const struct {
    const char *stage;
    limit_kind limit;
} tiers[] = {
    [OSP_TIER_DEVICE] = {"Updating on the GPU", LIMIT_GPU_MEMORY},
    [OSP_TIER_HOST] = {"Updating from RAM", LIMIT_RAM},
    [OSP_TIER_DISK] = {"Updating from disk", LIMIT_DISK},
};

static osp_status time_update(void *context, sample *timed) {
    model *net = context;
    model_report_progress(net, tiers[net->job->offload].stage);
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

static osp_status time_updates(model *net, adam_figures *figures) {
    /* The first update is left out: it reads no moments. */
    TRY(time_update(net, &(sample){0}));
    TRY(limit_compare(tiers[net->job->offload].limit, net->job, time_update, net,
                      &figures->update));
    return osp_stats(net->engine, &figures->statistics);
}

osp_status bench_adam(const workload *job, bench_progress progress, adam_figures *figures) {
    model net;
    osp_status status = model_open(job, progress, &net);
    if (status == OSP_OK)
        status = time_updates(&net, figures);
    model_close(&net);
    return status;
}
