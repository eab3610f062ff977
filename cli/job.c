#include "cli/job.h"

#include "base/error.h"
#include "src/config/phrase.h"
#include "src/ranks/sizes.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Cuts whole tensors down to one rank's shards, and returns the device memory to join them in. */
static uint64_t shard(const planned_job *job, plan_tensor *tensors, size_t count) {
    uint64_t all = 0, unit = 0, largest_unit = 0, largest_tensor = 0, sums = 0;
    for (size_t i = 0; i < count; i++) {
        plan_tensor *t = &tensors[i];
        uint64_t bytes = t->elements * dtype_bytes(t->dtype);
        unit = bytes + (i > 0 && t->unit && t->unit == tensors[i - 1].unit ? unit : 0);
        all += bytes;
        largest_unit = size_max(largest_unit, unit);
        largest_tensor = size_max(largest_tensor, bytes);
        sums += t->frozen || !ranks_sum_whole(&job->training) ? 0 : t->elements * sizeof(float);
        t->elements = size_min(t->elements, shard_stride_of(t->elements, job->ranks));
    }
    bool copies = job->secondary_ranks > 1 && job->secondary_ranks < job->ranks;
    return (copies ? all / job->secondary_ranks : 0) +
           ranks_window_bytes(job->training.stage, all, largest_unit, job->storage.device_bytes) +
           RANK_STASHES * largest_unit + largest_tensor + sums;
}

static osp_status fit_activations(planned_job *job) {
    const plan_machine *share = &job->machine.share;
    const osp_tier_usage *tiers = job->expected.tiers;
    uint64_t held = tiers[OSP_TIER_DEVICE].held_bytes +
                    (share->device_is_host ? tiers[OSP_TIER_HOST].held_bytes : 0);
    uint64_t left = size_minus(share->device_available_bytes, held);
    double least = job_activation_bytes(job, true);
    job->needs_checkpoints = job_activation_bytes(job, false) > (double)left;
    if (least <= (double)left || job->training.cpu_checkpointing)
        return OSP_OK;
    return FAIL(OSP_ERROR_BUDGET,
                "even with checkpoints, the activations of %" PRIu64
                " tokens take about %s, and the "
                "engine leaves %s of the device: enough for %.0f tokens in a micro-batch",
                job->tokens, SIZE_TEXT((uint64_t)least), SIZE_TEXT(left),
                floor((double)job->tokens * (double)left / least));
}

static osp_status fit_disk(const char *purpose, uint64_t needed_bytes, uint64_t free_bytes) {
    if (needed_bytes > free_bytes)
        return FAIL(OSP_ERROR_BUDGET,
                    "this job needs %s of disk%s on each node, but only %s is free",
                    SIZE_TEXT(needed_bytes), purpose, SIZE_TEXT(free_bytes));
    return OSP_OK;
}

static osp_status fit_disks(const planned_job *job) {
    const target_machine *on = &job->machine;
    const osp_tier_usage *disk = &job->expected.tiers[OSP_TIER_DISK];
    uint64_t apart = on->weights_disk_bytes ? disk->weight_bytes : 0;
    TRY(fit_disk(" for its weights", apart * on->ranks_per_node, on->weights_disk_bytes));
    return fit_disk("", (disk->held_bytes - apart) * on->ranks_per_node, on->disk_bytes);
}

static osp_status place(planned_job *job) {
    plan_tensor *tensors;
    size_t count;
    TRY(outline_tensors(&job->model, job->training.dtype, job->lora_rank, &tensors, &count));
    job->parameters = job->trained = 0;
    for (size_t i = 0; i < count; i++) {
        job->parameters += (double)tensors[i].elements;
        job->trained += tensors[i].frozen ? 0 : (double)tensors[i].elements;
    }
    plan_machine share = job->machine.share;
    share.expects_blobs = job->training.cpu_checkpointing;
    uint64_t passes = (uint64_t)job->training.accumulation_steps;
    bool sums = shard_sums(&job->training, job->ranks);
    if (job->ranks > 1)
        share.reserved_device_bytes = shard(job, tensors, count);
    swap_settings storage = shard_storage(&job->storage, job->training.stage, job->ranks);
    plan made;
    osp_status status = plan_make(&storage, &share, sums, tensors, count, &made);
    if (status == OSP_OK)
        job->expected = forecast_make(&made, &share, tensors, count, passes, sums);
    free(tensors);
    TRY(status);
    TRY(fit_disks(job));
    return fit_activations(job);
}

static void offer(phrase *remedies, planned_job changed, const char *remedy) {
    if (place(&changed) == OSP_OK)
        phrase_list(remedies, remedy);
}

static osp_status refuse_with_remedies(const planned_job *job) {
    saved_error refusal = {0};
    error_save(&refusal, OSP_ERROR_BUDGET);
    phrase remedies = {0};
    planned_job changed = *job;
    changed.training.stage = 3;
    changed.storage.optimizer.floor = OSP_TIER_DISK;
    changed.storage.weights.floor = OSP_TIER_DISK;
    offer(&remedies, changed, "stage 3 and both offloads on nvme");
    changed = *job;
    changed.storage.host_bytes = changed.storage.device_bytes = 0;
    offer(&remedies, changed, "the default budgets");
    changed = *job;
    changed.storage.state = STATE_INT8;
    offer(&remedies, changed, "\"state\": \"int8\"");
    changed = *job;
    changed.training.cpu_checkpointing = true;
    offer(&remedies, changed, "cpu_checkpointing");
    changed = *job;
    changed.lora_rank = 16;
    offer(&remedies, changed, "LoRA of rank 16");
    changed = *job;
    while (changed.ranks < 4096 && place(&changed) != OSP_OK)
        changed.ranks *= 2;
    offer(&remedies, changed,
          phrase_format("%" PRIu64 " such nodes, with train_batch_size to suit",
                        changed.ranks / job->machine.ranks_per_node)
              .text);
    return FAIL(OSP_ERROR_BUDGET, "%s%s%s", refusal.message,
                remedies.text[0] ? ". It would fit with any one of: " : "", remedies.text);
}

osp_status job_fit(planned_job *job) {
    osp_status status = place(job);
    return status == OSP_ERROR_BUDGET ? refuse_with_remedies(job) : status;
}
