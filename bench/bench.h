/* The bundled benchmarks. Each measures a figure and, in the same run, this machine's limit for it.
 * Rates are bytes read plus bytes written, per second. Nothing here prints. */
#pragma once

#include "aio/queue.h"

/* Told the stage that is running, and how much of it is done. */
typedef void (*bench_progress)(const char *stage, double fraction);

/* A synthetic training job. */
typedef struct {
    uint64_t parameters;
    uint64_t tensor_parameters; /* in the largest tensor; 0 suits it to the model */
    osp_dtype dtype;
    uint64_t accumulation_steps;
    uint64_t threads;
    io_choice io;
    osp_tier offload;                        /* the lowest tier for weights and optimizer alike */
    const char *folder;                      /* needed where that is the disk */
    const char *host_memory, *device_memory; /* as a config takes them, or NULL */
} workload;

/* The config's words for osp_dtype, io_choice and osp_tier. Each list ends with NULL. */
extern const char *const dtype_words[], *const io_words[], *const offload_words[];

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
    io_trial standard, best; /* `standard` is the engine's default */
} io_figures;

osp_status bench_io(const char *folder, uint64_t file_bytes, io_choice io, bench_progress progress,
                    io_figures *figures);

/* ---- The update alone, from the job's offload tier ---- */

typedef struct {
    double seconds;                     /* of the median update */
    uint64_t read_bytes, written_bytes; /* by it, in that tier */
    double rate, limit_rate;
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
    /* The disk's bytes at its raw rate or, where it is idle, the update's at the rate of RAM. */
    bool limit_is_disk;
    double limit_rate, limit_seconds;
    osp_statistics statistics;
} step_figures;

/* Times `steps` steps, after a warm-up. */
osp_status bench_step(const workload *job, uint64_t steps, bench_progress progress,
                      step_figures *figures);
