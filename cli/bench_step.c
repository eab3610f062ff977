#include "base/error.h"
#include "cli/arguments.h"
#include "cli/bench_options.h"
#include "cli/command.h"
#include "cli/progress.h"

enum {
    MAX_REPEATS = 1000000,
    OPTION_ACCUMULATE = 256,
    OPTION_STEPS,
    OPTION_OFFLOAD,
};

typedef struct {
    workload job;
    uint64_t steps;
} step_arguments;

static error_t parse(int key, char *text, struct argp_state *state) {
    step_arguments *arguments = state->input;
    workload *job = &arguments->job;
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = job;
    else if (key == OPTION_ACCUMULATE)
        job->accumulation_steps = argument_count(state, "--accumulate", text, MAX_REPEATS);
    else if (key == OPTION_STEPS)
        arguments->steps = argument_count(state, "--steps", text, MAX_REPEATS);
    else if (key == OPTION_OFFLOAD)
        job->offload = argument_word(state, "--offload", text, offload_words);
    else if (key == ARGP_KEY_END && job->offload == OSP_TIER_DISK && !job->folder)
        argp_error(state, "FOLDER is missing; only --offload cpu and none need no folder");
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp_option options[] = {
    {"accumulate", OPTION_ACCUMULATE, "COUNT", .doc = "Micro-batches in a step (default: 1)"},
    {"steps", OPTION_STEPS, "COUNT", .doc = "Steps to time, after the warm-up (default: 4)"},
    {"offload", OPTION_OFFLOAD, "NAME", .doc = "nvme (the default), cpu or none"},
    {0},
};

static const struct argp parser = {
    options,
    parse,
    "FOLDER",
    "Trains a synthetic transformer-shaped model that swaps to FOLDER, and times whole steps "
    "beside the time that their bytes alone would take."
    "\vThe model has 1e9 parameters by default. The engine chooses any budget that is not given.",
    .children = workload_options,
};

static void report_step(report *out, double parameters, const step_figures *figures) {
    static const char *const rates[] = {[LIMIT_DISK] = "  at the rate of raw I/O",
                                        [LIMIT_RAM] = "  at the rate of RAM",
                                        [LIMIT_GPU_MEMORY] = "  at the rate of GPU memory"};
    report_section(out, "step", "One step");
    report_number(out, "seconds", "time", AS_TIME, figures->seconds);
    report_number(out, "limit_seconds",
                  figures->limit == LIMIT_DISK ? "limit: its disk traffic alone"
                                               : "limit: its update's bytes alone",
                  AS_TIME, figures->limit_seconds);
    report_number(out, "limit_bytes_per_second", rates[figures->limit], AS_RATE,
                  figures->limit_rate);
    report_number(out, "share_of_limit", "share of the limit", AS_SHARE,
                  figures->limit_seconds / figures->seconds);
    report_number(out, "disk_bytes_per_parameter", "disk bytes a parameter", AS_REAL,
                  figures->kernel_disk_bytes / parameters);
    report_number(out, "engine_disk_bytes_per_parameter", "  by the engine's own count", AS_REAL,
                  figures->engine_disk_bytes / parameters);

    report_section(out, "run", "The whole run");
    report_number(out, "first_loss", "first loss", AS_REAL, figures->first_loss);
    report_number(out, "last_loss", "last loss", AS_REAL, figures->last_loss);
    report_number(out, "peak_rss_bytes", "peak RSS", AS_SIZE, figures->peak_rss_bytes);
}

static void report_tier(report *out, const char *key, const char *label,
                        const osp_tier_usage *tier) {
    report_section(out, key, label);
    report_number(out, "weight_bytes", "weights", AS_SIZE, (double)tier->weight_bytes);
    report_number(out, "gradient_bytes", "gradients", AS_SIZE, (double)tier->gradient_bytes);
    report_number(out, "state_bytes", "optimizer state", AS_SIZE, (double)tier->state_bytes);
    report_number(out, "peak_bytes", "peak, with buffers", AS_SIZE, (double)tier->peak_bytes);
}

static osp_status run(int argc, char **argv, report *out) {
    step_arguments arguments = {.job = workload_default(1000000000), .steps = 4};
    command_parse(&parser, argc, argv, &arguments, out);
    const workload *job = &arguments.job;
    step_figures figures;
    TRY(bench_step(job, arguments.steps, progress_show, &figures));

    report_workload(out, job, &figures.statistics);
    report_word(out, "offload", "offload", offload_words[job->offload]);
    report_number(out, "tensors", "tensors", AS_COUNT, (double)figures.tensors);
    report_number(out, "units", "units", AS_COUNT, (double)figures.units);
    report_number(out, "micro_batches", "micro-batches", AS_COUNT, (double)job->accumulation_steps);
    const osp_tier_usage *tiers = figures.statistics.tiers;
    report_tier(out, "device", "On the device", &tiers[OSP_TIER_DEVICE]);
    report_tier(out, "host", "In host memory", &tiers[OSP_TIER_HOST]);
    report_tier(out, "disk", "On disk", &tiers[OSP_TIER_DISK]);
    report_step(out, (double)job->parameters, &figures);
    return OSP_OK;
}

const command bench_step_command = {"step", "Time whole training steps", .run = run};
