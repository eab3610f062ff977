/* Overspill: train models larger than device memory by paging weights, gradients and optimizer
 * state between the device, host memory and NVMe.
 *
 * A job, in outline:
 *
 *     osp_config_load, osp_open
 *     osp_tensor_add and osp_write for each parameter, then osp_commit
 *     each step:  forward    osp_acquire, compute, osp_release
 *                 backward   the same, and osp_grad_add for each gradient
 *                 osp_step
 *     osp_read the results, osp_close
 *
 * A call that can fail returns an osp_status, and osp_last_error gives the cause. A refused call
 * changes nothing. After a failed transfer or a device error, every call on that engine but
 * osp_close returns that failure. The library never prints or exits.
 *
 * Any thread may call; calls on one engine run one at a time. A forked child cannot use its
 * parent's engine. */
#ifndef OVERSPILL_OVERSPILL_H
#define OVERSPILL_OVERSPILL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OSP_API __attribute__((visibility("default")))

/* ---- Errors and logging ---- */

typedef enum {
    OSP_OK = 0,
    OSP_ERROR_INPUT,       /* a bad config, argument or order of calls */
    OSP_ERROR_UNSUPPORTED, /* a valid request for something that Overspill lacks */
    OSP_ERROR_BUDGET,      /* the job does not fit in host_memory or device_memory */
    OSP_ERROR_MEMORY,      /* the system refused memory or a thread */
    OSP_ERROR_IO,          /* a file could not be made, grown, read or written */
    OSP_ERROR_CORRUPT,     /* bytes read back differ from the bytes written */
    OSP_ERROR_DEVICE,      /* the GPU or its driver failed */
    OSP_ERROR_DIVERGED,    /* fp16 gradients overflow even at min_loss_scale */
    OSP_ERROR_RANKS,       /* another rank failed, vanished or disagrees with this one */
    OSP_INTERRUPTED,       /* osp_options.interrupted ended a wait; the call may be repeated */
} osp_status;

/* The cause of this thread's latest failure, valid until its next call. */
OSP_API const char *osp_last_error(void);

OSP_API const char *osp_version(void);

typedef enum {
    OSP_LOG_INFO,
    OSP_LOG_WARNING,
} osp_log_level;

typedef void (*osp_logger)(void *context, osp_log_level level, const char *line);

/* Sends the process's log lines to `logger`, on the thread whose call caused them. Set it before
 * other calls. With NULL, the default, lines are dropped. */
OSP_API void osp_set_logger(osp_logger logger, void *context);

/* ---- Threads ---- */

/* Runs work(argument) on each thread of a pool, and returns true once all have finished. Or it
 * runs nothing and returns false. */
typedef bool (*osp_thread_pool)(void (*work)(void *argument), void *argument);

/* Lends the process's own compute threads, for arithmetic that a call finishes before it returns.
 * That is faster than new threads where idle ones spin, as OpenMP's do. NULL is the default. */
OSP_API void osp_set_thread_pool(osp_thread_pool pool);

/* ---- Config ---- */

typedef enum {
    OSP_FP32,
    OSP_BF16,
    OSP_FP16,
    OSP_BYTES, /* opaque data, which cannot be trained */
} osp_dtype;

/* The hyperparameters of one parameter group. */
typedef struct {
    double lr, beta1, beta2, eps, weight_decay;
    bool decoupled_decay; /* AdamW; false adds the decay to the gradient, as Adam does */
    bool bias_correction;
} osp_adam;

typedef enum {
    OSP_SCHEDULE_NONE,   /* max_lr throughout */
    OSP_SCHEDULE_WARMUP, /* WarmupLR: from min_lr to max_lr */
    OSP_SCHEDULE_DECAY,  /* WarmupDecayLR: and straight back to min_lr */
    OSP_SCHEDULE_COSINE, /* WarmupCosineLR: from min_ratio to 1 to final_ratio, times max_lr */
} osp_schedule_kind;

/* The learning rate of one parameter group over time. */
typedef struct {
    osp_schedule_kind kind;
    bool linear_warmup; /* otherwise logarithmic */
    int64_t warmup_steps, total_steps;
    double min_lr, max_lr;
    double min_ratio, final_ratio;
} osp_schedule;

/* As in DeepSpeed, `iteration` is -1 for the first update and rises after each applied one. */
OSP_API double osp_schedule_lr(const osp_schedule *schedule, int64_t iteration);

/* What a training loop needs to know of a config. */
typedef struct {
    osp_dtype dtype;
    int stage;
    int64_t micro_batch_size;
    int64_t accumulation_steps;
    double gradient_clipping;  /* 0 is off */
    bool auto_cast;            /* fp16.auto_cast: cast the model's inputs to fp16 */
    bool drop_last;            /* dataloader_drop_last */
    bool quantized_weights;    /* leases give rounded weights, and only osp_read exact ones */
    bool cpu_checkpointing;    /* page saved activations too */
    bool gather_16bit_weights; /* stage3_gather_16bit_weights_on_model_save */
    int64_t steps_per_print;   /* 0 is never */
    bool has_optimizer;        /* if not, `adam` holds the defaults */
    osp_adam adam;
    osp_schedule schedule; /* of the first group, where the config lists rates */
    int64_t first_iteration;
} osp_training;

typedef struct osp_config osp_config;

/* Read DeepSpeed's JSON from text or from a file. Free the result with osp_config_free. */
OSP_API osp_status osp_config_parse(const char *text, osp_config **config);
OSP_API osp_status osp_config_load(const char *path, osp_config **config);
OSP_API void osp_config_free(osp_config *config);

/* Fails if values are still "auto" for a trainer to fill in. Such a config reads as if it lacked
 * them. It can open an engine, but osp_configure must replace it before osp_commit. */
OSP_API osp_status osp_config_check_filled(const osp_config *config);

/* The config as strict JSON, with each honoured value in its plainest spelling. free() the text. */
OSP_API osp_status osp_config_json(const osp_config *config, char **text);

/* The settings for a job of `ranks` ranks. Fails if train_batch_size does not suit that many. */
OSP_API osp_status osp_config_training(const osp_config *config, int ranks, osp_training *training);

/* ---- Adam without an engine ---- */

/* Arrays in host memory. No two tensors of a call may overlap. */
typedef struct {
    osp_dtype dtype; /* of weights and gradient; there is no master, so each update rounds */
    uint32_t group;
    uint64_t elements;
    uint64_t update; /* this one's number, from 1 */
    void *weights;
    const void *gradient;
    float *exp_avg, *exp_avg_sq;
} osp_adam_tensor;

/* Updates the tensors in place, on at most `threads` threads, the caller's among them. */
OSP_API osp_status osp_adam_update(const osp_adam_tensor *tensors, size_t count,
                                   const osp_adam *groups, size_t group_count, uint32_t threads);

/* ---- Ranks ----
 *
 * With a communicator, each rank holds, pages and updates one shard of every tensor, and gradients
 * are averaged over the ranks. All ranks must add the same tensors in the same order, and make the
 * same calls to osp_open, osp_write, osp_commit and osp_step. In between, each may lease, read and
 * add gradients to any tensors in any order: what one rank needs, the others serve from inside
 * their own calls. A failure on one rank ends the engine on all. */

typedef struct osp_communicator osp_communicator;

/* Blocking collectives on host memory. Each returns NULL, or the cause of its failure. */
struct osp_communicator {
    int rank, size;
    void *context;
    /* Ranks with the same number share a node; 0 lets the engine find out. */
    int node;
    /* Otherwise the parts made by `split` are used from two threads at once, to overlap. */
    bool one_thread;

    /* Makes a communicator of the ranks whose entry in `colors` equals this rank's, in rank order.
     * Its calls must fail, not wait, after `timeout_s`. */
    const char *(*split)(void *context, const int *colors, double timeout_s,
                         osp_communicator *part);
    /* In place: rank r's share is at buffer + r * bytes. */
    const char *(*all_gather)(void *context, void *buffer, size_t bytes);
    /* The share at send + r * bytes goes to rank r, and rank r's comes to receive + r * bytes. */
    const char *(*all_to_all)(void *context, const void *send, void *receive, size_t bytes);
    const char *(*broadcast)(void *context, void *buffer, size_t bytes, int root);
    void (*close)(void *context);
};

/* A communicator over `*mpi_comm`, an MPI_Comm. With NULL it is over MPI_COMM_WORLD, and MPI is
 * started, and ended at exit, if the program has not started it. Close it when done. */
OSP_API osp_status osp_mpi_communicator(const void *mpi_comm, osp_communicator *communicator);

/* ---- Engine ---- */

typedef struct osp_engine osp_engine;

typedef enum {
    OSP_DEVICE_CPU,
    OSP_DEVICE_CUDA,
} osp_device_kind;

/* All zeros is the default. */
typedef struct {
    osp_device_kind device;
    int device_index;
    /* NULL for one rank. Used only during osp_open. Between GPUs, tensors go by NCCL. */
    const osp_communicator *communicator;
    /* Polled on the calling thread during long waits; true ends the call with OSP_INTERRUPTED. */
    bool (*interrupted)(void *context);
    void *context;
} osp_options;

/* Creates any missing nvme_path and checks that it can be written. `options` may be NULL, and
 * `config` may be freed afterwards. */
OSP_API osp_status osp_open(const osp_config *config, const osp_options *options,
                            osp_engine **engine);

/* Replaces the training settings before osp_commit, for a caller that must build its model before
 * it knows them. Refuses a config that differs in offload devices, paths, budgets or I/O. */
OSP_API osp_status osp_configure(osp_engine *engine, const osp_config *config);

/* Abandons unfinished work and frees everything. No other call may be running. NULL is allowed. */
OSP_API void osp_close(osp_engine *engine);

/* ---- Tensors ---- */

typedef uint32_t osp_tensor;

/* What a tensor is for. It can change at any time without loss of optimizer state. */
typedef struct {
    const char *name; /* for messages; copied */
    uint32_t unit;    /* tensors used together share a unit; 0 is a unit of its own */
    uint32_t group;   /* index into the groups of osp_step */
    bool frozen;      /* plan no room for gradients and state; a first gradient claims it later */
} osp_role;

/* Adds a tensor of zeros, before osp_commit. Add tensors in the order of the forward pass if it is
 * known: the first step prefetches in that order. */
OSP_API osp_status osp_tensor_add(osp_engine *engine, osp_dtype dtype, const int64_t *shape,
                                  size_t dimensions, const osp_role *role, osp_tensor *tensor);
OSP_API osp_status osp_tensor_set_role(osp_engine *engine, osp_tensor tensor, const osp_role *role);
OSP_API osp_status osp_tensor_drop(osp_engine *engine, osp_tensor tensor);

/* Plans where every byte lives and reserves the memory and disk for it. A job that does not fit is
 * refused with the least budget that would do. Training calls need it first. */
OSP_API osp_status osp_commit(osp_engine *engine);

typedef enum {
    OSP_WEIGHTS,    /* in the tensor's dtype; the rest are fp32, and need osp_commit */
    OSP_MASTER,     /* the full-precision weights; writing them sets OSP_WEIGHTS too */
    OSP_EXP_AVG,    /* Adam's first moment */
    OSP_EXP_AVG_SQ, /* Adam's second moment */
    OSP_GRADIENT,   /* the sum since the last step, without the loss scale; zeros if none */
} osp_part;

/* Copy `count` elements, starting at element `first`, to or from the caller's host memory. Where a
 * write changes a weight, its master takes the new value; other masters keep their precision. A
 * leased tensor's weights cannot be written. Of several ranks' values, rank 0's are written. */
OSP_API osp_status osp_read(osp_engine *engine, osp_tensor tensor, osp_part part, uint64_t first,
                            uint64_t count, void *values);
OSP_API osp_status osp_write(osp_engine *engine, osp_tensor tensor, osp_part part, uint64_t first,
                             uint64_t count, const void *values);

/* ---- Training ----
 *
 * `stream` is the CUstream on which the caller's work on these buffers is queued; NULL is CUDA's
 * default stream. It is ignored where the CPU is the device. */

/* Leases the tensors' current weights in device memory, read-only, and stores their addresses in
 * `weights`. Leases nest. The engine learns the order of these calls and fetches ahead of it.
 * Leases that cannot fit in device_memory together are an error, never a wait. */
OSP_API osp_status osp_acquire(osp_engine *engine, const osp_tensor *tensors, size_t count,
                               void *stream, const void **weights);

/* Ends the leases. Work already queued on `stream` may still be using them. */
OSP_API osp_status osp_release(osp_engine *engine, const osp_tensor *tensors, size_t count,
                               void *stream);

/* Lease and release a whole unit, so that osp_acquire on its tensors neither waits nor fails. */
OSP_API osp_status osp_unit_enter(osp_engine *engine, uint32_t unit_id, void *stream);
OSP_API osp_status osp_unit_leave(osp_engine *engine, uint32_t unit_id, void *stream);

/* Adds one backward pass's gradient: device memory in the tensor's dtype, of the loss times
 * osp_loss_scale. Passes are summed in fp32. The buffer may be reused, on `stream`, at once. */
OSP_API osp_status osp_grad_add(osp_engine *engine, osp_tensor tensor, const void *gradient,
                                void *stream);
OSP_API osp_status osp_grad_clear(osp_engine *engine, osp_tensor tensor);

/* Makes the next osp_step divide all gradients by `divisor`, at no cost: for a caller that has
 * summed micro-batches without dividing their losses. */
OSP_API osp_status osp_grad_divide(osp_engine *engine, double divisor);

/* What to multiply the loss by before the backward pass: 1 unless fp16 is enabled. */
OSP_API osp_status osp_loss_scale(osp_engine *engine, double *scale);

typedef struct {
    bool applied;         /* false if a gradient was not finite, which leaves all state as it was */
    double gradient_norm; /* before clipping, without the loss scale */
} osp_step_result;

/* Clips the gradients by their global norm, applies Adam to each tensor that has one, and clears
 * them. With no groups, every tensor uses the config's optimizer and scheduler. No lease may be
 * held. The update goes on in the background, and later calls see its result. `result` may be
 * NULL. */
OSP_API osp_status osp_step(osp_engine *engine, const osp_adam *groups, size_t group_count,
                            osp_step_result *result);

/* Serves the other ranks until each has reached an osp_sync or a call that all ranks make. Call it
 * before waiting for them by other means, such as MPI_Allreduce: after a backward pass, and at
 * stage 3 after a forward pass too. With one rank it does nothing. */
OSP_API osp_status osp_sync(osp_engine *engine);

/* Finishes all background work. Needed only to time a step or to learn of a failure early. */
OSP_API osp_status osp_wait(osp_engine *engine);

/* ---- Activations ----
 *
 * A blob is device memory that is put aside until the backward pass: in host memory, and beyond
 * that in an nvme_path. The config's cpu_checkpointing plans room for blobs within host_memory.
 * They are read ahead in the reverse order of their puts, and belong to one rank. */

typedef uint64_t osp_blob;

/* `data` may be reused, on `stream`, at once. */
OSP_API osp_status osp_blob_put(osp_engine *engine, const void *data, uint64_t size_bytes,
                                void *stream, osp_blob *blob);

/* Copies the blob to `data`, for work on `stream`. It can be taken again until it is dropped. */
OSP_API osp_status osp_blob_take(osp_engine *engine, osp_blob blob, void *data, void *stream);
OSP_API osp_status osp_blob_drop(osp_engine *engine, osp_blob blob);

/* ---- Checkpoints ----
 *
 * All ranks make these calls together, after osp_commit, on a folder that they all see. A call that
 * fails for its files fails on every rank and leaves the engine as it was. */

/* A tensor under a name. Listing one tensor under several names ties them. */
typedef struct {
    const char *name; /* NULL takes its role's */
    osp_tensor tensor;
    /* Optional, for OSP_BYTES: the safetensors type that its last dimension spells, as "I16". */
    const char *element_type;
} osp_entry;

typedef enum {
    OSP_EXTRA_PRIVATE, /* only for the caller, such as its place in the data */
    OSP_EXTRA_BUFFER,  /* part of the model, and exported with its weights */
    OSP_EXTRA_FILE,    /* exported as a file of that name beside them */
    OSP_EXTRA_KINDS,
} osp_extra_kind;

/* An array of the caller's own, in host memory, that is saved with its rank's shard. */
typedef struct {
    osp_extra_kind kind;
    const char *name;
    const char *type; /* as safetensors names it: "U8", "F32", "I64" */
    const int64_t *shape;
    size_t dimensions;
    const void *data;
} osp_extra;

/* All zeros, or NULL, is the default. */
typedef struct {
    const osp_entry *entries; /* NULL is every tensor, under the name of its role */
    size_t entry_count;
    bool skip_frozen; /* leave out frozen tensors that have had no update */
    /* Called now and then on the calling thread. */
    void (*progress)(void *context, const char *stage, double fraction);
    void *context;

    /* For osp_save and osp_export. */
    const osp_extra *extras;
    size_t extra_count;

    /* For osp_save. */
    bool keep_latest; /* leave FOLDER/latest as it is */

    /* For osp_load. */
    bool weights_only; /* leave the moments, step counts and loss scale as they are */
    bool partial;      /* allow tensors that only one side has */
    /* Sees this rank's extras, or rank 0's if the number of ranks has changed, before anything is
     * loaded. They last for the call. Returns NULL, or a reason to refuse the checkpoint. */
    const char *(*accept)(void *context, const char *folder, const osp_extra *extras, size_t count);

    /* For osp_export. */
    bool convert; /* to `dtype`, from the masters; otherwise each tensor keeps its own */
    osp_dtype dtype;
    uint64_t file_bytes; /* split into files of at most this size, as far as tensors allow */
} osp_checkpoint_options;

/* Saves weights, masters, moments, step counts and the loss scale as FOLDER/TAG, and names the tag
 * in FOLDER/latest. Whatever happens, the old checkpoint or the new one is there whole. */
OSP_API osp_status osp_save(osp_engine *engine, const char *folder, const char *tag,
                            const osp_checkpoint_options *options);

/* Loads a checkpoint from any placement, stage or number of ranks, and clears all gradients. With a
 * NULL tag it is the one in FOLDER/latest, or else `folder` is the tag's own. No lease may be held.
 * Everything is checked first; only a drive that fails after that ends the engine. */
OSP_API osp_status osp_load(osp_engine *engine, const char *folder, const char *tag,
                            const osp_checkpoint_options *options);

/* Has rank 0 write the weights to `file`, such as "out/model.safetensors", in the layout of the
 * Hugging Face hub. It replaces any earlier export of that name. */
OSP_API osp_status osp_export(osp_engine *engine, const char *file,
                              const osp_checkpoint_options *options);

/* ---- Inspection ---- */

typedef struct {
    bool has_gradient;
    uint64_t updates;                  /* Adam's step count */
    uint64_t shard_first, shard_count; /* the elements that this rank holds */
    /* Its weights keep one address, and may be read after a lease has ended, until a step, a write
     * or a load. Before those, call osp_release, with no tensors, on each stream that read them. */
    bool resident;
} osp_tensor_status;

OSP_API osp_status osp_tensor_query(osp_engine *engine, osp_tensor tensor,
                                    osp_tensor_status *status);

typedef enum {
    OSP_TIER_DEVICE,
    OSP_TIER_HOST,
    OSP_TIER_DISK,
    OSP_TIER_COUNT,
} osp_tier;

typedef struct {
    uint64_t weight_bytes, gradient_bytes, state_bytes; /* what has its home in this tier */
    uint64_t held_bytes;                                /* those, with buffers and padding */
    uint64_t peak_bytes;
} osp_tier_usage;

/* What a caller may have to wait for. */
typedef enum {
    OSP_WAIT_DISK,
    OSP_WAIT_COPIES, /* between host and device, or within memory */
    OSP_WAIT_RANKS,
    OSP_WAIT_UPDATE, /* its own transfers included */
    OSP_WAIT_CAUSES,
} osp_wait_cause;

typedef struct {
    osp_tier_usage tiers[OSP_TIER_COUNT];
    uint64_t disk_read_bytes, disk_written_bytes;
    uint64_t uploaded_bytes, downloaded_bytes;
    uint64_t sent_in_node_bytes, sent_off_node_bytes; /* weights and gradients, by this rank */
    uint64_t applied_steps, skipped_steps;
    uint64_t prefetched_leases; /* paged tensors that were in the window, or on their way */
    uint64_t demand_leases;     /* and those that had to be fetched when asked for */
    double wait_seconds;        /* callers' time blocked on transfers and updates */
    const char *io;             /* "uring" or "threads"; "none" until a file is used */
    const char *swap_folder;    /* the first nvme_path in use, or NULL */
    const char *instruction_set;
    const char *transport; /* of tensors between ranks: "host", "nccl" or "none" */
    double seconds_by_cause[OSP_WAIT_CAUSES]; /* the parts of wait_seconds */
} osp_statistics;

OSP_API osp_status osp_stats(osp_engine *engine, osp_statistics *statistics);

#ifdef __cplusplus
}
#endif

#endif
