/* overspill plan: what a config means and what a job needs, on any machine. */
#include "cli/plan.h"
#include "base/error.h"
#include "cli/arguments.h"
#include "cli/command.h"
#include "cli/outline.h"

enum {
    OPTION_KEYS = 512,
    OPTION_MODEL,
    OPTION_PARAMS,
    OPTION_LORA,
    OPTION_TOKENS,
    OPTION_ACCUMULATION,
    OPTION_RANKS,
    OPTION_NODES,
    OPTION_GPU_MEMORY,
    OPTION_RAM,
    OPTION_CORES,
    OPTION_DISK_SPACE,
    OPTION_DISK_RATE,
    OPTION_TFLOPS,
    MOST_COUNT = 1 << 20,
};

typedef struct {
    const char *config_path;
    bool keys, has_options;
    plan_question job;
} plan_request;

static bool parse_job(int key, const char *text, struct argp_state *state, plan_question *job) {
    if (key == OPTION_MODEL)
        job->model = text;
    else if (key == OPTION_PARAMS)
        job->parameters = argument_count(state, "--params", text, OUTLINE_MOST_PARAMETERS);
    else if (key == OPTION_LORA)
        job->lora_rank = argument_count(state, "--lora", text, MOST_COUNT);
    else if (key == OPTION_TOKENS)
        job->tokens = argument_count(state, "--tokens", text, UINT32_MAX);
    else if (key == OPTION_ACCUMULATION)
        job->accumulation_steps = argument_count(state, "--accumulation", text, UINT16_MAX);
    else if (key == OPTION_RANKS)
        job->ranks = argument_count(state, "--ranks", text, MOST_COUNT);
    else if (key == OPTION_NODES)
        job->nodes = argument_count(state, "--nodes", text, MOST_COUNT);
    else if (key == OPTION_GPU_MEMORY)
        job->gpu_bytes = argument_size(state, "--gpu-memory", text);
    else if (key == OPTION_RAM)
        job->ram_bytes = argument_size(state, "--ram", text);
    else if (key == OPTION_CORES)
        job->cores = argument_count(state, "--cores", text, MOST_COUNT);
    else if (key == OPTION_DISK_SPACE)
        job->disk_bytes = argument_size(state, "--disk-space", text);
    else if (key == OPTION_DISK_RATE)
        job->disk_rate = (double)argument_size(state, "--disk-rate", text);
    else if (key == OPTION_TFLOPS)
        job->flops = 1e12 * argument_positive(state, "--tflops", text);
    else
        return false;
    return true;
}

static void check_request(struct argp_state *state, const plan_request *request) {
    const plan_question *job = &request->job;
    if (request->keys == (request->config_path != NULL))
        argp_error(state, "give the path of one config, or --keys");
    if (request->has_options && !job->model == !job->parameters)
        argp_error(state, "give either --model or --params");
}

static error_t parse_option(int key, char *text, struct argp_state *state) {
    plan_request *request = state->input;
    if (parse_job(key, text, state, &request->job))
        request->has_options = true;
    else if (key == OPTION_KEYS)
        request->keys = true;
    else if (key == ARGP_KEY_ARG && !request->config_path)
        request->config_path = text;
    else if (key == ARGP_KEY_END)
        check_request(state, request);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp_option options[] = {
    {"keys", OPTION_KEYS, .doc = "List every key that a config may have, as Markdown"},
    {.doc = "The job:"},
    {"model", OPTION_MODEL, "PATH", .doc = "A Hugging Face config.json, or its folder"},
    {"params", OPTION_PARAMS, "COUNT", .doc = "Or a Llama of this size, such as 70e9"},
    {"lora", OPTION_LORA, "RANK", .doc = "Train only adapters on the queries and values"},
    {"tokens", OPTION_TOKENS, "COUNT", .doc = "In one rank's micro-batch (default: 2048 a row)"},
    {"accumulation", OPTION_ACCUMULATION, "COUNT", .doc = "Micro-batches in a step"},
    {"ranks", OPTION_RANKS, "COUNT", .doc = "On all nodes together"},
    {"nodes", OPTION_NODES, "COUNT", .doc = "Default: 1"},
    {.doc = "Another machine than this one:"},
    {"gpu-memory", OPTION_GPU_MEMORY, "SIZE", .doc = "Of each rank's GPU, such as 80GB"},
    {"ram", OPTION_RAM, "SIZE", .doc = "Available on each node"},
    {"cores", OPTION_CORES, "COUNT", .doc = "On each node"},
    {"disk-space", OPTION_DISK_SPACE, "SIZE", .doc = "Free on each node"},
    {"disk-rate", OPTION_DISK_RATE, "SIZE", .doc = "Read plus written a second, such as 6GB"},
    {"tflops", OPTION_TFLOPS, "NUMBER", .doc = "That one rank sustains in a pass"},
    {0},
};

static const struct argp parser = {
    .options = options,
    .parser = parse_option,
    .args_doc = "CONFIG\n--keys",
    .doc =
        "Checks a DeepSpeed JSON config and says what it means. With a model, it says what "
        "lives where, and how long a step will take."
        "\vThe config's folders and GPUs need not exist here, and values may be \"auto\" where a "
        "trainer fills them in. With a model and no --disk-rate, the disk is timed for a moment. "
        "The exit status is 2 if training would refuse the config, or the job does not fit.",
};

static osp_status run(int argc, char **argv, report *out) {
    plan_request request = {0};
    command_parse(&parser, argc, argv, &request, out);
    if (request.keys) {
        plan_report_keys(out);
        return OSP_OK;
    }
    osp_config *config;
    TRY(osp_config_load(request.config_path, &config));
    osp_status status = request.has_options ? plan_report_job(out, config, &request.job)
                                            : plan_report_config(out, config);
    if (status == OSP_OK && !request.has_options)
        plan_report_config_keys(out, config);
    osp_config_free(config);
    return status;
}

const command plan_command = {"plan", "Check a config, and size and time a job", .run = run};
