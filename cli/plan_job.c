/* A job's plan in words. */
#include "base/error.h"
#include "bench/bench.h"
#include "cli/job.h"
#include "src/config.h"

#include <inttypes.h>

enum {
    TOKENS_A_ROW = 2048
};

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
    report_section(out, "activations", "Activations on the device, besides (an estimate)");
    report_number(out, "plain_bytes", "without checkpointing", AS_SIZE,
                  job_activation_bytes(job, false));
    report_number(out, "checkpointed_bytes", "with a checkpoint for each layer", AS_SIZE,
                  job_activation_bytes(job, true));
    report_word(out, "checkpointing", "checkpointing",
                job->needs_checkpoints ? "needed, and counted in the time" : "not needed");
}

static void report_step(report *out, const planned_job *job) {
    const forecast *expected = &job->expected;
    const target_machine *on = &job->machine;
    pace step = job_pace(job);
    double seconds = step.seconds, sharers = (double)on->ranks_per_node;
    report_section(out, "step",
                   job->ranks > 1 ? "A step of each rank, leaving out the network" : "A step");
    report_number(out, "disk_bytes", "read from and written to disk", AS_SIZE,
                  (double)(expected->disk_bytes[0] + expected->disk_bytes[1]));
    report_number(out, "copied_bytes", "copied to and from the GPU", AS_SIZE,
                  (double)(expected->copied_bytes[0] + expected->copied_bytes[1]));
    report_number(out, "seconds", "expected time", AS_TIME, seconds);
    report_word(out, "bottleneck", "bottleneck", step.bottleneck);
    report_number(out, "terabytes_written_a_day", "TB written a day, on each node", AS_REAL,
                  sharers * (double)expected->disk_written_bytes / seconds * 86400 / 1e12);
    report_section(out, "rates", "This rests on");
    report_number(out, "tflops", "TFLOP/s of a rank (--tflops)", AS_REAL, on->flops / 1e12);
    report_number(out, "disk_bytes_per_second", "a node's disk (--disk-rate)", AS_RATE,
                  sharers * on->disk_rate);
    report_word(out, "disk_source", "which is", on->disk_rate_source);
    report_number(out, "cores", "cores of a rank (--cores)", AS_COUNT, on->share.cores);
    report_word(out, "disk_space", "free disk (--disk-space)",
                on->disk_bytes == UINT64_MAX ? "not checked" : SIZE_TEXT(on->disk_bytes));
}

static uint64_t ranks_for(const osp_config *config, const plan_question *asked) {
    return asked->ranks
               ? asked->ranks
               : size_max(asked->nodes, (uint64_t)size_max(1, config_implied_ranks(config)));
}

osp_status plan_report_job(report *out, const osp_config *config, const plan_question *asked) {
    planned_job job = {
        .storage = config->swap, .ranks = ranks_for(config, asked), .lora_rank = asked->lora_rank};
    uint64_t ranks_per_node = job.ranks / size_max(1, asked->nodes);
    job.secondary_ranks = (uint64_t)config->ranks.secondary_ranks;
    if (job.ranks % size_max(1, asked->nodes) ||
        (job.ranks > 1 && ranks_per_node % job.secondary_ranks))
        return FAIL(OSP_ERROR_INPUT,
                    "%" PRIu64 " ranks cannot be spread evenly over --nodes, in whole groups of "
                    "zero_hpz_partition_size",
                    job.ranks);
    TRY(osp_config_training(config, (int)job.ranks, &job.training));
    if (job.training.dtype == OSP_FP32 && config_awaits(config, "16.enabled"))
        job.training.dtype = OSP_BF16;
    if (asked->accumulation_steps)
        job.training.accumulation_steps = (int64_t)asked->accumulation_steps;
    job.tokens =
        asked->tokens ? asked->tokens : TOKENS_A_ROW * (uint64_t)job.training.micro_batch_size;
    if (asked->model)
        TRY(outline_read(asked->model, &job.model));
    else
        job.model = outline_of_size(asked->parameters);
    job.machine = target_survey(asked, &job.storage, ranks_per_node);
    TRY(job_fit(&job));
    bool uses_disk = job.expected.tiers[OSP_TIER_DISK].held_bytes > 0;
    target_time_disk(&job.machine, asked, uses_disk ? &job.storage : &(swap_settings){0});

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
