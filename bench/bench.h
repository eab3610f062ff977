/* The bundled benchmarks. Each measures a figure and, in the same run, this machine's limit for it.
 * Rates are bytes read plus bytes written, per second. Nothing here prints. */
#pragma once

#include "aio/queue.h"
#include "kernels/layout.h"

/* Told the stage that is running, and how much of it is done. */
typedef void (*bench_progress)(const char *stage, double fraction);

/* A synthetic training job. */
typedef struct {
    uint64_t parameters;
    uint64_t tensor_parameters; /* in the largest tensor; 0 suits it to the model */
    osp_dtype dtype;
    state_format state;
    osp_device_kind device;
    uint64_t accumulation_steps;
    uint64_t threads; /* 0 lets the engine choose */
    io_choice io;
    osp_tier offload;                        /* the lowest tier for weights and optimizer alike */
    const char *folder;                      /* needed where that is the disk */
    const char *host_memory, *device_memory; /* as a config takes them, or NULL */
    const osp_communicator *ranks;           /* NULL for one */
} workload;

/* The words for a workload's enums. Each list ends with NULL. */
extern const char *const dtype_words[], *const state_words[], *const io_words[];
extern const char *const offload_words[], *const device_words[];

typedef enum {
    LIMIT_DISK,
    LIMIT_RAM,
    LIMIT_GPU_MEMORY,
    LIMIT_UPLOAD,
    LIMIT_DOWNLOAD,
} limit_kind;

/* One timed pass of the engine, and the limit as measured straight after it. */
typedef struct {
    double seconds;
    uint64_t read_bytes, written_bytes;
    double rate, limit_rate;
} comparison;

static inline double share_of_limit(const comparison *pair) {
    return pair->rate / pair->limit_rate;
}

/* ---- Raw I/O, for each aio setting ---- */

enum {
    SWEEP_BLOCK_SIZES = 4,
    SWEEP_MAX_DEPTHS = 7,
};

typedef struct {
    uint64_t block_bytes, queue_depth;
    double rate;
} io_trial;

typedef struct {
    const char *io;
    uint64_t file_bytes;
    size_t depth_count;
    io_trial trials[SWEEP_MAX_DEPTHS][SWEEP_BLOCK_SIZES];
    /* The engine's default, and the sweep's fastest, each as measured again after the sweep. */
    io_trial standard, best;
    io_trial advised; /* the default, unless the other is clearly faster */
} io_figures;

osp_status bench_io(const char *folder, uint64_t file_bytes, io_choice io, bench_progress progress,
                    io_figures *figures);

/* ---- Paging between host and GPU ---- */

typedef struct {
    comparison upload, download;
    osp_statistics statistics;
} copy_figures;

osp_status bench_copy(const workload *job, bench_progress progress, copy_figures *figures);

/* ---- The update alone, from the job's offload tier ---- */

typedef struct {
    comparison update; /* its bytes are those in that tier */
    osp_statistics statistics;
} adam_figures;

osp_status bench_adam(const workload *job, bench_progress progress, adam_figures *figures);

/* ---- Whole training steps ---- */

typedef struct {
    size_t tensors, units;
    double first_loss, last_loss;
    /* These three are per step. The kernel's count is NaN where it keeps none. */
    double seconds, kernel_disk_bytes, engine_disk_bytes;
    double peak_rss_bytes;
    /* The disk's bytes at its raw rate or, where it is idle, the update's at that of memory. */
    limit_kind limit;
    double limit_rate, limit_seconds;
    osp_statistics statistics;
} step_figures;

/* Times `steps` steps, after a warm-up. */
osp_status bench_step(const workload *job, uint64_t steps, bench_progress progress,
                      step_figures *figures);
