#include "cli/bench_options.h"

#include "bench/defaults.h"
#include "cli/arguments.h"

#define MAX_PARAMETERS UINT64_C(10000000000000)

enum {
    MAX_THREADS = 1024,
    OPTION_IO = 256,
    OPTION_PARAMS,
    OPTION_TENSOR_PARAMS,
    OPTION_DTYPE,
    OPTION_THREADS,
    OPTION_HOST_MEMORY,
};

static error_t parse_disk(int key, char *text, struct argp_state *state) {
    workload *job = state->input;
    if (key == OPTION_IO)
        job->io = argument_word(state, "--io", text, io_words);
    else if (key == ARGP_KEY_ARG && !job->folder)
        job->folder = text;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp disk_parser = {
    .options =
        (const struct argp_option[]){
            {"io", OPTION_IO, "NAME", .doc = "auto (the default), uring or threads"},
            {0},
        },
    .parser = parse_disk,
};

const struct argp_child disk_options[] = {{.argp = &disk_parser}, {0}};

static error_t parse_workload(int key, char *text, struct argp_state *state) {
    workload *job = state->input;
    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = job;
        return 0;
    case OPTION_PARAMS:
        job->parameters = argument_count(state, "--params", text, MAX_PARAMETERS);
        return 0;
    case OPTION_TENSOR_PARAMS:
        job->tensor_parameters = argument_count(state, "--tensor-params", text, MAX_PARAMETERS);
        return 0;
    case OPTION_DTYPE:
        job->dtype = argument_word(state, "--dtype", text, dtype_words);
        return 0;
    case OPTION_THREADS:
        job->threads = argument_count(state, "--threads", text, MAX_THREADS);
        return 0;
    case OPTION_HOST_MEMORY:
        job->host_memory = text;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static const struct argp_option workload_flags[] = {
    {"params", OPTION_PARAMS, "COUNT", .doc = "Parameters in the model, such as 1e9"},
    {"tensor-params", OPTION_TENSOR_PARAMS, "COUNT", .doc = "Parameters in its largest tensor"},
    {"dtype", OPTION_DTYPE, "NAME", .doc = "bf16 (the default), fp16 or fp32"},
    {"threads", OPTION_THREADS, "COUNT", .doc = "Threads for arithmetic (default: one a core)"},
    {"host-memory", OPTION_HOST_MEMORY, "SIZE", .doc = "The host's budget, such as 512MiB"},
    {0},
};

static const struct argp workload_parser = {workload_flags, parse_workload,
                                            .children = disk_options};

const struct argp_child workload_options[] = {{.argp = &workload_parser}, {0}};

workload workload_default(uint64_t parameters) {
    return (workload){
        .parameters = parameters,
        .dtype = OSP_BF16,
        .accumulation_steps = 1,
        .threads = default_lanes().threads,
        .offload = OSP_TIER_DISK,
    };
}

void report_workload(report *out, const workload *job, const osp_statistics *statistics) {
    report_section(out, "job", "Job");
    report_number(out, "parameters", "parameters", AS_COUNT, (double)job->parameters);
    report_word(out, "dtype", "dtype", dtype_words[job->dtype]);
    report_number(out, "threads", "threads", AS_COUNT, (double)job->threads);
    report_word(out, "instruction_set", "instruction set", statistics->instruction_set);
    report_word(out, "io", "I/O", statistics->io);
    if (job->folder)
        report_word(out, "folder", "folder", job->folder);
}
