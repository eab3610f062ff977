/* The engine behind the public API. */
#pragma once

#include "src/parameter.h"
#include "src/scaler.h"
#include "src/trace.h"
#include "swap/pager.h"

#include <sys/types.h>

typedef struct ranks ranks;

struct osp_engine {
    pid_t process;
    /* Held through each call, so it guards all the rest. */
    pthread_mutex_t lock;

    osp_training training;
    phrase unfilled; /* of the config */
    scaler scaler;
    double gradient_divisor; /* for the next step; 0 is none */
    rank_settings rank_settings;
    int rank_count;
    ranks *ranks;          /* NULL with one rank */
    parameter *parameters; /* by id */
    size_t parameter_capacity;
    pager pager;
    trace trace;
    char *timeline_path; /* overspill.trace_file, or NULL */
    timeline *timeline;
    double left_at_s; /* when the latest call ended; kept only for the timeline */
    uint64_t applied_steps, skipped_steps, prefetched_leases, demand_leases;
};

/* osp_open on chosen back ends. The engine takes parts->device, even if it fails. */
osp_status engine_open(const osp_config *config, const osp_options *options,
                       const pager_parts *parts, osp_engine **opened);

typedef enum {
    ANY_PHASE,
    BEFORE_COMMIT,
    AFTER_COMMIT,
} engine_phase;

osp_status engine_enter(osp_engine *engine, engine_phase phase, const char *call);
osp_status engine_leave(osp_engine *engine, osp_status status);

/* The body of a public function: evaluates `work` with the engine locked and sound. */
#define ENGINE_CALL(engine, phase, work)                                                           \
    do {                                                                                           \
        TRY(engine_enter(engine, phase, __func__));                                                \
        return engine_leave(engine, work);                                                         \
    } while (0)

#define REQUIRE(pointer)                                                                           \
    do {                                                                                           \
        if (!(pointer))                                                                            \
            return FAIL(OSP_ERROR_INPUT, "the argument `%s` is NULL", #pointer);                   \
    } while (0)

/* Gives this rank's shard. */
osp_status engine_find(osp_engine *engine, osp_tensor id, tensor **found);

bool engine_has_gradient(const osp_engine *engine, const tensor *t);
osp_status engine_clear_gradient(osp_engine *engine, osp_tensor id);

/* osp_read or osp_write, with arguments that are known to be good. */
osp_status engine_access(osp_engine *engine, osp_tensor id, const access_request *request);

/* ---- scheduler.c: this rank's own tensors ---- */

osp_status scheduler_lease(osp_engine *engine, const osp_tensor *ids, size_t count, void *stream);
osp_status scheduler_release(osp_engine *engine, const osp_tensor *ids, size_t count, void *stream);

/* Fetches ahead along the trace, as far as the window allows. */
osp_status scheduler_prefetch(osp_engine *engine);
