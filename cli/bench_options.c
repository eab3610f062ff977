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
    OPTION_STATE,
    OPTION_THREADS,
    OPTION_HOST_MEMORY,
    OPTION_DEVICE_MEMORY,
    OPTION_DEVICE,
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

static error_t parse_model(int key, char *text, struct argp_state *state) {
    workload *job = state->input;
    switch (key) {
    case OPTION_PARAMS:
        job->parameters = argument_count(state, "--params", text, MAX_PARAMETERS);
        return 0;
    case OPTION_TENSOR_PARAMS:
        job->tensor_parameters = argument_count(state, "--tensor-params", text, MAX_PARAMETERS);
        return 0;
    case OPTION_DTYPE:
        job->dtype = argument_word(state, "--dtype", text, dtype_words);
        return 0;
    case OPTION_STATE:
        job->state = argument_word(state, "--state", text, state_words);
        return 0;
    case OPTION_THREADS:
        job->threads = argument_count(state, "--threads", text, MAX_THREADS);
        return 0;
    case OPTION_HOST_MEMORY:
        job->host_memory = text;
        return 0;
    case OPTION_DEVICE_MEMORY:
        job->device_memory = text;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static const struct argp_option model_flags[] = {
    {"params", OPTION_PARAMS, "COUNT", .doc = "Parameters in the model, such as 1e9"},
    {"tensor-params", OPTION_TENSOR_PARAMS, "COUNT", .doc = "Parameters in its largest tensor"},
    {"dtype", OPTION_DTYPE, "NAME", .doc = "bf16 (the default), fp16 or fp32"},
    {"state", OPTION_STATE, "NAME", .doc = "Optimizer state: exact (the default) or int8"},
    {"threads", OPTION_THREADS, "COUNT", .doc = "Threads for arithmetic (default: one a core)"},
    {"host-memory", OPTION_HOST_MEMORY, "SIZE", .doc = "The host's budget, such as 512MiB"},
    {"device-memory", OPTION_DEVICE_MEMORY, "SIZE", .doc = "The device's budget, such as 512MiB"},
    {0},
};

static const struct argp model_parser = {.options = model_flags, .parser = parse_model};

const struct argp_child model_options[] = {{.argp = &model_parser}, {0}};

static error_t parse_workload(int key, char *text, struct argp_state *state) {
    workload *job = state->input;
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = state->child_inputs[1] = job;
    else if (key == OPTION_DEVICE)
        job->device = argument_word(state, "--device", text, device_words);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp workload_parser = {
    .options =
        (const struct argp_option[]){
            {"device", OPTION_DEVICE, "NAME",
             .doc = "cpu (the default), or cuda for the first GPU"},
            {0},
        },
    .parser = parse_workload,
    .children = (const struct argp_child[]){{.argp = &model_parser}, {.argp = &disk_parser}, {0}},
};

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
    report_word(out, "state", "optimizer state", state_words[job->state]);
    report_word(out, "device", "device", device_words[job->device]);
    report_number(out, "threads", "threads", AS_COUNT, (double)job->threads);
    report_word(out, "instruction_set", "instruction set", statistics->instruction_set);
    report_word(out, "io", "I/O", statistics->io);
    if (job->folder)
        report_word(out, "folder", "folder", job->folder);
}

void report_comparison(report *out, const char *limit_label, const comparison *pair) {
    report_number(out, "seconds", "time", AS_TIME, pair->seconds);
    report_number(out, "read_bytes", "read", AS_SIZE, (double)pair->read_bytes);
    if (pair->written_bytes > 0)
        report_number(out, "written_bytes", "written", AS_SIZE, (double)pair->written_bytes);
    report_number(out, "bytes_per_second", "rate", AS_RATE, pair->rate);
    report_number(out, "limit_bytes_per_second", limit_label, AS_RATE, pair->limit_rate);
    report_number(out, "share_of_limit", "share of the limit", AS_SHARE, share_of_limit(pair));
}
