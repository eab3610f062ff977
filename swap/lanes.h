/* The workers. A lane is a thread with its own scratch memory and I/O queue, which takes one chunk
 * at a time through read, compute and write as straight-line code. Lanes outnumber cores, so while
 * some compute, the others keep the disk's queue deep. */
#pragma once

#include "base/error.h"
#include "base/timeline.h"
#include "swap/machine.h"
#include "swap/store.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

typedef struct lane lane;
typedef struct job job;
typedef struct lanes lanes;

TAILQ_HEAD(job_queue, job);

/* Tasks [next, end), which may run in any order and at once. All zeros is an idle job. */
struct job {
    osp_status (*run)(lane *self, void *context, uint64_t task);
    void *context;
    bool is_update;
    void *gate; /* see swap/ordering.h */
    atomic_bool busy;

    /* Guarded by the lanes' lock. */
    uint64_t next, end, running;
    bool begun, used_disk;
    struct job_queue *queue; /* NULL once every task is taken */
    TAILQ_ENTRY(job) link;
};

struct lane {
    lanes *all;
    pthread_t thread;
    io_queue *io;
    void *event;
    char *own_scratch;
    bool has_core;
    double core_since_s; /* kept only for a timeline */

    /* Of the task in hand. */
    void *gate;
    const char *activity; /* what its core does */
    char *scratch;        /* what is left of it */
    uint64_t scratch_bytes;
    bool reading, writing, uploading, downloading; /* under way */
    bool used_disk;
    saved_error failure;
};

typedef enum {
    JOB_URGENT, /* the caller will want it soon */
    JOB_BACKGROUND,
} job_priority;

struct lanes {
    store *store;
    const kernel_set *kernels;
    const io_backend *io; /* NULL until there is a file */
    uint64_t block_bytes;
    machine_site site;
    osp_options options;
    bool for_ranks;     /* its jobs are collectives, so none may jump the queue */
    timeline *timeline; /* usually NULL */

    lane_shape shape;
    lane *members;
    uint32_t started;
    block staging;
    double wait_seconds[OSP_WAIT_CAUSES];
    atomic_uint_fast64_t disk_read_bytes, disk_written_bytes, uploaded_bytes, downloaded_bytes;

    /* Guards what follows, and the queued jobs. */
    pthread_mutex_t lock;
    pthread_cond_t work_ready, core_ready, job_done;
    struct job_queue queues[2];
    size_t busy_jobs;
    osp_wait_cause last_retired;
    uint32_t free_cores, lanes_wanting_core;
    bool stopping;
    saved_error failure; /* the first; later tasks are skipped */
};

/* ---- For the caller's thread ---- */

/* Set the first group of fields before lanes_start. */
void lanes_init(lanes *self);
void lanes_destroy(lanes *self);

osp_status lanes_start(lanes *self, lane_shape shape);
/* Gives I/O queues to idle lanes that began without, having no swap file. */
osp_status lanes_provide_io(lanes *self, io_choice choice);
/* Lets running tasks end, and abandons the rest. */
void lanes_stop(lanes *self);

/* The job must be idle, with `run` and `context` set. */
osp_status lanes_submit(lanes *self, job *work, uint64_t first, uint64_t end,
                        job_priority priority);
/* Makes a queued background job urgent. */
void lanes_hurry(lanes *self, job *work);
/* Takes back a job, unless one of its tasks has begun. */
bool lanes_withdraw(lanes *self, job *work);

/* Wait for one job, which goes first, or for all with NULL. */
osp_status lanes_wait(lanes *self, job *work);
osp_status lanes_wait_interruptibly(lanes *self, job *work);

/* Runs tasks [first, end) and waits for them. */
osp_status lanes_run(lanes *self, osp_status (*run)(lane *, void *, uint64_t), void *context,
                     uint64_t first, uint64_t end);

/* Counts the time since `start_s` as a wait of the caller's. */
void lanes_note_wait(lanes *self, osp_wait_cause cause, double start_s);

/* OSP_INTERRUPTED if the caller wants that. */
osp_status lanes_poll_interrupt(lanes *self);

osp_status lanes_failure(lanes *self);
void lanes_fail(lanes *self, osp_status status);

/* ---- For tasks. Each begins with a core, and holds one only while it computes. ---- */

/* Aligned for I/O, and the task's until it ends. */
char *lane_take_scratch(lane *self, uint64_t bytes);

/* Starts the scratch anew with that of all lanes. No other task may run meanwhile. */
void lane_use_all_scratch(lane *self);

void lane_yield_core(lane *self);
void lane_claim_core(lane *self);

/* For a timeline, if there is one: the time now, and a span from such a time until now. */
double lane_clock(const lane *self);
void lane_note_span(const lane *self, const char *name, double start_s);
