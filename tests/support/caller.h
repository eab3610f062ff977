/* A training loop for the engine's tests, on the host or on the asynchronous test device.
 *
 * It touches device memory only in work launched on its own streams, never waits for that work,
 * and spoils its gradient buffer as soon as it has handed it over. Its gradients depend on the
 * leased weights, and all that it sees goes into one digest, so any stale byte changes that. */
#pragma once

#include "aio/queue.h"
#include "base/error.h"
#include "base/size.h"
#include "tests/support/async_device.h"
#include "tests/support/expect.h"
#include "tests/support/faulty_io.h"

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
#define SEEDS(count) ((count) / 10)
#else
#define SEEDS(count) (count)
#endif

typedef struct {
    osp_dtype dtype;
    int64_t elements;
    osp_role role;
} tensor_spec;

/* A tensor's id is its index. A unit's tensors are adjacent. */
typedef struct {
    const tensor_spec *tensors;
    osp_tensor count;
} model;

/* Every dtype, and frozen, opaque, empty, tiny and ragged tensors. The large model adds one that
 * spans chunks of any size; the small one's do so only under tight budgets. */
extern const model SMALL_MODEL, LARGE_MODEL;

enum {
    TRAINED = 0, /* bf16, in unit 1 and group 0 */
    FROZEN = 3,
    OPAQUE = 4,
    SMALL_COUNT = 9,
    CLIPPING = 100, /* about a third of the small model's norm */
    STREAMS = 2,
};

extern const osp_adam GROUPS[2];

/* All zeros is the small model, wholly in memory, with the host as the device. */
typedef struct {
    model net;
    int accumulation;
    state_format state;
    const char *fp16; /* the members of that section of the config */
    const char *zero; /* likewise, of zero_optimization, in place of "stage": 3 */
    uint32_t timeout_s;
    bool pages_activations;

    osp_tier weights, optimizer; /* floors */
    uint64_t host_bytes, device_bytes, block_bytes;
    uint32_t threads, queue_depth, extra_folders;
    bool load_after_commit;

    const kernel_set *kernels;
    const io_backend *io;
    bool on_test_device;
    async_device_options device;
    osp_options options; /* with a communicator, each rank makes different gradients */
} setup;

typedef struct {
    setup given;
    osp_engine *engine;
    device *dev; /* NULL on the host */
    async_device_report report;
    void *streams[STREAMS], *gradients[STREAMS];
    size_t gradient_bytes;
    uint64_t tags, steps;
    uint64_t seen_by_host, seen_by_streams;
    uint32_t dropped; /* a bit for each tensor */
    osp_step_result last_step;
    /* Sees each gradient as it is made. */
    void (*watch)(osp_tensor id, const void *weights, const void *gradient);
} caller;

osp_config *config_of(const setup *given);

/* ---- A caller's life. It may not move, and needs caller_close even after a failure. ---- */

/* Opens an engine and adds the model's tensors. */
osp_status caller_open(caller *self, const setup *given);
osp_status caller_load(caller *self);
osp_status caller_load_and_commit(caller *self);
/* All of the above, which must succeed. */
void caller_start(caller *self, const setup *given);

/* Checks that the budgets held, and that the device was not misused unless it ignores waits. */
void caller_close(caller *self);

/* ---- Its work. `stream` is an index. ---- */

/* Launches a read of leased weights. Reads with one tag and the same bytes count alike. */
void caller_look(caller *self, osp_tensor id, const void *weights, size_t stream, uint64_t tag);
osp_status caller_backward(caller *self, osp_tensor id, size_t stream);

/* A forward and a backward pass. Tensors whose bit is in `unused` get no gradient. */
osp_status caller_pass(caller *self, uint32_t unused);
osp_status caller_step(caller *self);
osp_status caller_train(caller *self, int steps);

/* Reads into the digest. */
osp_status caller_read(caller *self, osp_tensor id, osp_part part, uint64_t first, uint64_t count);
/* Writes seeded values that suit the part. */
osp_status caller_write(caller *self, osp_tensor id, osp_part part, uint64_t first, uint64_t count,
                        uint64_t seed);

/* Of every part of every tensor as it is now. */
osp_status caller_state(caller *self, uint64_t *digest);
/* Of that and all that the caller has seen. */
osp_status caller_digest(caller *self, uint64_t *digest);
/* Closes the caller, and returns its digest. */
uint64_t caller_finish(caller *self);

osp_statistics caller_stats(const caller *self);

/* ---- Whole jobs ---- */

enum {
    JOB_STEPS = 3
};

uint64_t digest_of_job(const setup *given);

/* The budget that a refused commit asks for; 1 if the job needs none of that tier. */
uint64_t least_budget(setup given, osp_tier tier);

/* Sets each budget that far above the least. */
setup with_slack(setup given, uint64_t device_bytes, uint64_t host_bytes);

/* Everything on disk, under the least budgets. */
setup paged_out(setup given);

/* Chooses floors, budgets, lanes and the test device's behaviour. */
setup seeded_placement(setup given, uint64_t seed);
