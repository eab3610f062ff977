/* Paging between host and GPU, beside plain pinned copies. */
#include "bench/bench.h"

#include "base/clock.h"
#include "base/error.h"
#include "bench/limit.h"
#include "bench/model.h"

typedef struct {
    model *net;
    const void *gradient; /* NULL times weights going up, and otherwise gradients coming down */
} paging;

static osp_status send_gradients(const paging *run) {
    const model *net = run->net;
    for (size_t i = net->tensor_count; i-- > 0;) {
        TRY(osp_grad_clear(net->engine, net->tensors[i].id));
        TRY(osp_grad_add(net->engine, net->tensors[i].id, run->gradient, NULL));
    }
    return OSP_OK;
}

static osp_status time_pass(void *context, sample *timed) {
    const paging *run = context;
    osp_engine *engine = run->net->engine;
    model_report_progress(run->net, run->gradient ? "Paging gradients out" : "Paging weights in");
    osp_statistics before, after;
    TRY(osp_wait(engine));
    TRY(osp_stats(engine, &before));
    double start = clock_seconds();
    TRY(run->gradient ? send_gradients(run) : model_forward(run->net));
    TRY(osp_wait(engine));
    double seconds = clock_seconds() - start;
    TRY(osp_stats(engine, &after));
    *timed = (sample){.seconds = seconds,
                      .read_bytes = run->gradient ? after.downloaded_bytes - before.downloaded_bytes
                                                  : after.uploaded_bytes - before.uploaded_bytes};
    if (timed->read_bytes == 0)
        return FAIL(OSP_ERROR_INPUT, "the weights fit in device_memory, so nothing is paged; raise "
                                     "--params or lower --device-memory");
    return OSP_OK;
}

static osp_status time_both_ways(model *net, copy_figures *figures) {
    paging run = {.net = net};
    /* The first pass has no trace to prefetch from. */
    TRY(model_forward(net));
    TRY(limit_compare(LIMIT_UPLOAD, net->job, time_pass, &run, &figures->upload));
    /* The largest tensor's weights serve as every tensor's gradient, so that nothing goes up. */
    TRY(osp_acquire(net->engine, &net->largest, 1, NULL, &run.gradient));
    TRY(limit_compare(LIMIT_DOWNLOAD, net->job, time_pass, &run, &figures->download));
    TRY(osp_release(net->engine, &net->largest, 1, NULL));
    return osp_stats(net->engine, &figures->statistics);
}

osp_status bench_copy(const workload *job, bench_progress progress, copy_figures *figures) {
    model net;
    osp_status status = model_open(job, progress, &net);
    if (status == OSP_OK)
        status = time_both_ways(&net, figures);
    model_close(&net);
    return status;
}
