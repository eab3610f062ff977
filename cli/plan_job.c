/* A job on a machine: the engine's own plan for it, and what follows from that. */
#include "base/error.h"
#include "bench/bench.h"
#include "cli/outline.h"
#include "cli/plan_machine.h"
#include "src/config.h"
#include "src/ranks/sizes.h"
#include "swap/forecast.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    TOKENS_A_ROW = 2048,
    /* How often a CPU's two passes go over the weights' bytes, fresh gradient pages included. */
    CPU_SWEEPS = 18,
};

/* Of its raw rate, over a phase: the queue runs dry at each end. */
#define DISK_EFFICIENCY 0.9

typedef struct {
    osp_training training;
    swap_settings storage;
    outline model;
    uint64_t ranks, tokens, lora_rank;
    target_machine machine;

    /* Filled in by `place`. */
    double parameters, trained;
    forecast expected;
} planned_job;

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
    return ranks_window_bytes(job->training.stage, all, largest_unit, job->storage.device_bytes) +
           RANK_STASHES * largest_unit + largest_tensor + sums;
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
    bool sums = passes > 1 && !(job->ranks > 1 && ranks_sum_whole(&job->training));
    if (job->ranks > 1)
        share.reserved_device_bytes = shard(job, tensors, count);
    swap_settings storage = shard_storage(&job->storage, job->training.stage, job->ranks);
    plan made;
    osp_status status = plan_make(&storage, &share, sums, tensors, count, &made);
    if (status == OSP_OK)
        job->expected = forecast_make(&made, &share, tensors, count, passes, sums);
    free(tensors);
    TRY(status);
    uint64_t disk = job->expected.tiers[OSP_TIER_DISK].held_bytes * job->machine.ranks_per_node;
    if (disk > job->machine.disk_bytes)
        return FAIL(OSP_ERROR_BUDGET, "this job needs %s of disk on each node, but only %s is free",
                    SIZE_TEXT(disk), SIZE_TEXT(job->machine.disk_bytes));
    return OSP_OK;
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
    changed.lora_rank = 16;
    offer(&remedies, changed, "LoRA of rank 16");
    changed = *job;
    while (changed.ranks < 4096 && place(&changed) != OSP_OK)
        changed.ranks *= 2;
    offer(
        &remedies, changed,
        phrase_format("%" PRIu64 " such nodes", changed.ranks / job->machine.ranks_per_node).text);
    return FAIL(OSP_ERROR_BUDGET, "%s%s%s", refusal.message,
                remedies.text[0] ? ". It would fit with any one of: " : "", remedies.text);
}

typedef struct {
    double seconds;
    const char *bottleneck;
} pace;

/* Within a phase everything overlaps, so the slowest part is its time. */
static pace phase_pace(const planned_job *job, step_phase phase) {
    const target_machine *on = &job->machine;
    const forecast *expected = &job->expected;
    double passes = (double)job->training.accumulation_steps;
    /* In forward passes. A frozen weight saves the product that would be its gradient. */
    double both = 2 + job->trained / job->parameters + job->training.cpu_checkpointing;
    double work = phase == PHASE_UPDATE ? 1 : passes * both - 1;
    double active = outline_active_parameters(&job->model);
    double compute = work * 2 * active * (double)job->tokens / on->flops;
    double adam = phase == PHASE_UPDATE ? (double)expected->host_update_bytes / on->memory_rate : 0;
    if (on->share.device_is_host)
        compute += adam + work / 3 * CPU_SWEEPS * active *
                              (double)dtype_bytes(job->training.dtype) / on->memory_rate;
    const pace parts[] = {
        {compute, "compute"},
        {adam, "the update on the CPU"},
        {(double)expected->disk_bytes[phase] / on->disk_rate / DISK_EFFICIENCY, "the disk"},
        {(double)expected->copied_bytes[phase] / on->copy_rate, "copies to and from the GPU"},
    };
    pace slowest = parts[0];
    for (size_t i = 1; i < LENGTH(parts); i++)
        slowest = parts[i].seconds > slowest.seconds ? parts[i] : slowest;
    return slowest;
}

static void report_tiers(report *out, const planned_job *job) {
    static const char *const keys[] = {"device", "host", "disk"};
    const char *labels[] = {job->machine.share.device_is_host
                                ? "Device memory of each rank (RAM, since there is no GPU)"
                                : "GPU memory of each rank",
                            "Host memory of each rank", "Disk of each rank"};
    for (osp_tier tier = 0; tier < OSP_TIER_COUNT; tier++) {
        const osp_tier_usage *usage = &job->expected.tiers[tier];
        report_section(out, keys[tier], labels[tier]);
        report_number(out, "weight_bytes", "weights", AS_SIZE, (double)usage->weight_bytes);
        report_number(out, "gradient_bytes", "gradients", AS_SIZE, (double)usage->gradient_bytes);
        report_number(out, "state_bytes", "optimizer state", AS_SIZE, (double)usage->state_bytes);
        report_number(out, "held_bytes", "in all, with buffers", AS_SIZE,
                      (double)usage->held_bytes);
    }
    double tokens = (double)job->tokens;
    report_section(out, "activations", "Activations on the device, besides (an estimate)");
    report_number(out, "plain_bytes", "without checkpointing", AS_SIZE,
                  tokens * outline_activation_bytes(&job->model, job->training.dtype, false));
    report_number(out, "checkpointed_bytes", "with a checkpoint for each layer", AS_SIZE,
                  tokens * outline_activation_bytes(&job->model, job->training.dtype, true));
}

static void report_step(report *out, const planned_job *job) {
    const forecast *expected = &job->expected;
    const target_machine *on = &job->machine;
    pace update = phase_pace(job, PHASE_UPDATE), rest = phase_pace(job, PHASE_REST);
    double seconds = update.seconds + rest.seconds, sharers = (double)on->ranks_per_node;
    report_section(out, "step",
                   job->ranks > 1 ? "A step of each rank, leaving out the network" : "A step");
    report_number(out, "disk_bytes", "read from and written to disk", AS_SIZE,
                  (double)(expected->disk_bytes[0] + expected->disk_bytes[1]));
    report_number(out, "copied_bytes", "copied to and from the GPU", AS_SIZE,
                  (double)(expected->copied_bytes[0] + expected->copied_bytes[1]));
    report_number(out, "seconds", "expected time", AS_TIME, seconds);
    report_word(out, "bottleneck", "bottleneck",
                (update.seconds > rest.seconds ? update : rest).bottleneck);
    report_number(out, "terabytes_written_a_day", "TB written a day, on each node", AS_REAL,
                  sharers * (double)expected->disk_written_bytes / seconds * 86400 / 1e12);
    report_section(out, "rates", "That time rests on");
    report_number(out, "tflops", "TFLOP/s of a rank (--tflops)", AS_REAL, on->flops / 1e12);
    report_number(out, "disk_bytes_per_second", "a node's disk (--disk-rate)", AS_RATE,
                  sharers * on->disk_rate);
    report_word(out, "disk_source", "which is", on->disk_rate_source);
}

static uint64_t ranks_for(const osp_config *config, const plan_question *asked) {
    return asked->ranks
               ? asked->ranks
               : size_max(asked->nodes, (uint64_t)size_max(1, config_implied_ranks(config)));
}

osp_status plan_report_job(report *out, const osp_config *config, const plan_question *asked) {
    planned_job job = {
        .storage = config->swap, .ranks = ranks_for(config, asked), .lora_rank = asked->lora_rank};
    TRY(osp_config_training(config, (int)job.ranks, &job.training));
    if (job.training.dtype == OSP_FP32 && strstr(config->unfilled.text, "16.enabled"))
        job.training.dtype = OSP_BF16;
    if (asked->accumulation_steps)
        job.training.accumulation_steps = (int64_t)asked->accumulation_steps;
    job.tokens =
        asked->tokens ? asked->tokens : TOKENS_A_ROW * (uint64_t)job.training.micro_batch_size;
    if (asked->model)
        TRY(outline_read(asked->model, &job.model));
    else
        job.model = outline_of_size(asked->parameters);
    job.machine =
        target_survey(asked, &job.storage, divide_up(job.ranks, size_max(1, asked->nodes)));
    osp_status status = place(&job);
    TRY(status == OSP_ERROR_BUDGET ? refuse_with_remedies(&job) : status);
    target_time_disk(&job.machine, asked, &job.storage);

    report_section(out, "job", "Job");
    report_number(out, "parameters", "parameters", AS_COUNT, job.parameters);
    report_number(out, "trained", "trained", AS_COUNT, job.trained);
    report_word(out, "dtype", "dtype", dtype_words[job.training.dtype]);
    report_number(out, "ranks", "ranks", AS_COUNT, (double)job.ranks);
    report_number(out, "tokens", "tokens in a micro-batch", AS_COUNT, (double)job.tokens);
    report_number(out, "accumulation_steps", "micro-batches in a step", AS_COUNT,
                  (double)job.training.accumulation_steps);
    report_tiers(out, &job);
    report_step(out, &job);
    return OSP_OK;
}
