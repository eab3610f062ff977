/* Adam on the caller's own arrays, outside any engine. */
#include "src/config.h"

#include "base/crew.h"
#include "base/error.h"
#include "kernels/kernels.h"

#include <pthread.h>

enum {
    /* Taken at a time, so that the threads end together however the sizes are spread. */
    SHARE_ELEMENTS = 8 * GRAIN_ELEMENTS,
};

typedef struct {
    size_t tensor;
    uint64_t element;
} position;

typedef struct {
    const osp_adam_tensor *tensors;
    size_t count;
    const osp_adam *groups;
    const kernel_set *kernels;
    pthread_mutex_t lock; /* guards `next` */
    position next;
} adam_job;

/* Moves on by at most `most` elements, within one tensor, and returns how far. */
static uint64_t advance(const adam_job *job, position *at, uint64_t most) {
    uint64_t rest = job->tensors[at->tensor].elements - at->element;
    *at = rest > most ? (position){at->tensor, at->element + most} : (position){at->tensor + 1, 0};
    return size_min(rest, most);
}

/* Returns the elements taken, which may span many small tensors. */
static uint64_t take_share(adam_job *job, position *start) {
    pthread_mutex_lock(&job->lock);
    *start = job->next;
    uint64_t taken = 0;
    while (taken < SHARE_ELEMENTS && job->next.tensor < job->count)
        taken += advance(job, &job->next, SHARE_ELEMENTS - taken);
    pthread_mutex_unlock(&job->lock);
    return taken;
}

static void update_stretch(const adam_job *job, position start, uint64_t elements) {
    const osp_adam_tensor *t = &job->tensors[start.tensor];
    size_t offset = start.element * dtype_bytes(t->dtype);
    job->kernels->adam_apart(&(adam_apart_task){
        .dtype = t->dtype,
        .weights = (char *)t->weights + offset,
        .gradient = (const char *)t->gradient + offset,
        .exp_avg = t->exp_avg + start.element,
        .exp_avg_sq = t->exp_avg_sq + start.element,
        .elements = elements,
        .factors = adam_factors_for(&job->groups[t->group], t->update, 1),
    });
}

static void work(void *argument) {
    adam_job *job = argument;
    position at;
    for (uint64_t left; (left = take_share(job, &at)) > 0;) {
        while (left > 0) {
            position start = at;
            uint64_t elements = advance(job, &at, left);
            if (elements > 0)
                update_stretch(job, start, elements);
            left -= elements;
        }
    }
}

static osp_status check_tensor(const osp_adam_tensor *t, size_t index, size_t group_count) {
    const char *fault = NULL;
    if ((unsigned)t->dtype >= OSP_BYTES)
        fault = "is not fp32, bf16 or fp16";
    else if (t->group >= group_count)
        fault = "is in a group that was not given";
    else if (t->update == 0)
        fault = "has update 0, but updates count from 1";
    else if (t->elements > 0 && !(t->weights && t->gradient && t->exp_avg && t->exp_avg_sq))
        fault = "has an array that is NULL";
    return fault ? FAIL(OSP_ERROR_INPUT, "tensor %zu %s", index, fault) : OSP_OK;
}

osp_status osp_adam_update(const osp_adam_tensor *tensors, size_t count, const osp_adam *groups,
                           size_t group_count, uint32_t threads) {
    if ((count > 0 && !tensors) || (group_count > 0 && !groups) || threads == 0)
        return FAIL(OSP_ERROR_INPUT, "osp_adam_update was given NULL, or no threads");
    TRY(adam_check_groups(groups, group_count));
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        TRY(check_tensor(&tensors[i], i, group_count));
        bytes += tensors[i].elements * 2 * (dtype_bytes(tensors[i].dtype) + sizeof(float));
    }
    adam_job job = {tensors, count, groups, kernels_find(NULL), .lock = PTHREAD_MUTEX_INITIALIZER};
    crew_run(work, &job, threads, bytes);
    return OSP_OK;
}
