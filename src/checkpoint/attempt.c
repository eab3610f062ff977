#include "src/checkpoint/attempt.h"

#include "swap/ordering.h"

#include <stdlib.h>

void attempt_note(attempt *self, osp_status status) {
    if (status != OSP_OK && !atomic_exchange(&self->refused, true))
        error_save(&self->refusal, status);
}

osp_status attempt_agree(attempt *self, uint64_t digest) {
    team *all = self->others;
    if (!all)
        return OSP_OK;
    TRY(team_meet(all, &(notice){.kind = SAYS_READY, .words = {self->refused, digest}}));
    for (int rank = 0; rank < all->size; rank++) {
        if (all->notices[rank].words[0]) {
            saved_error theirs = self->refusal;
            TRY(team_broadcast(all, &theirs, sizeof theirs, rank));
            attempt_note(self, FAIL(theirs.status, "on rank %d: %s", rank, theirs.message));
            return OSP_OK;
        }
    }
    for (int rank = 1; rank < all->size; rank++)
        if (all->notices[rank].words[1] != all->notices[0].words[1])
            attempt_note(self, FAIL(OSP_ERROR_INPUT,
                                    "ranks 0 and %d differ in the checkpoint's tag, "
                                    "contents or options",
                                    rank));
    return OSP_OK;
}

void attempt_report(const attempt *self, const char *stage, double fraction) {
    if (stage && self->options->progress)
        self->options->progress(self->options->context, stage, fraction);
}

typedef struct {
    attempt *owner;
    const sweep *pass;
    uint64_t part_elements;
    uint64_t *starts; /* each array's first task, and then the number of tasks */
    atomic_uint_fast64_t done;
    osp_options callers;
} sweep_job;

static osp_status run_part(lane *worker, void *context, uint64_t task) {
    sweep_job *self = context;
    const sweep *pass = self->pass;
    size_t low = 0;
    for (size_t high = pass->count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(self->starts[middle] <= task ? &low : &high) = middle;
    }
    uint64_t first = (task - self->starts[low]) * self->part_elements;
    uint64_t count = size_min(self->part_elements, pass->elements_of(pass->context, low) - first);
    ATTEMPT(self->owner, pass->run(worker, pass->context, low, first, count));
    self->done++;
    /* A failure of the engine's own storage must still end it. */
    return error_restore(&worker->failure);
}

/* With the smallest lanes, a grain needs the scratch of two. */
static osp_status run_parts_alone(lane *worker, void *context, uint64_t task) {
    const sweep_job *self = context;
    for (; task < self->starts[self->pass->count]; task++) {
        lane_use_all_scratch(worker);
        TRY(run_part(worker, context, task));
    }
    return OSP_OK;
}

/* Stands in for the caller's `interrupted`, which the lanes poll while they are waited for. */
static bool watch(void *context) {
    sweep_job *self = context;
    attempt_report(self->owner, self->pass->stage,
                   (double)self->done / (double)self->starts[self->pass->count]);
    if (!self->pass->uninterruptible && !self->owner->refused && self->callers.interrupted &&
        self->callers.interrupted(self->callers.context))
        attempt_note(self->owner, FAIL(OSP_INTERRUPTED, "interrupted"));
    return false;
}

static osp_status run_all(sweep_job *self) {
    lanes *workers = self->owner->workers;
    const sweep *pass = self->pass;
    for (size_t i = 0; i < pass->count; i++)
        self->starts[i + 1] =
            self->starts[i] + divide_up(pass->elements_of(pass->context, i), self->part_elements);
    bool alone = workers->shape.chunk_grains == 1;
    uint64_t tasks = self->starts[pass->count];
    job work = {.run = alone ? run_parts_alone : run_part, .context = self};
    workers->options = (osp_options){.interrupted = watch, .context = self};
    osp_status status = lanes_submit(workers, &work, 0, alone ? tasks > 0 : tasks, JOB_URGENT);
    if (status == OSP_OK)
        status = lanes_wait_interruptibly(workers, &work);
    workers->options = self->callers;
    order_event_destroy(workers->store->device, &work.gate);
    return status;
}

void attempt_sweep(attempt *self, const sweep *pass) {
    if (self->refused)
        return;
    uint64_t chunk_grains = self->workers->shape.chunk_grains;
    sweep_job work = {
        .owner = self,
        .pass = pass,
        .part_elements =
            (pass->only_checks ? 4 * chunk_grains : divide_up(chunk_grains, 2)) * GRAIN_ELEMENTS,
        .starts = calloc(pass->count + 1, sizeof(uint64_t)),
        .callers = self->workers->options,
    };
    attempt_note(self, work.starts ? run_all(&work) : FAIL_NO_MEMORY());
    free(work.starts);
    if (!self->refused)
        attempt_report(self, pass->stage, 1);
}
