/* overspill plan: what a config means, on any machine. */
#include "cli/plan.h"
#include "base/error.h"
#include "cli/command.h"

enum {
    OPTION_KEYS = 512,
};

typedef struct {
    const char *config_path;
    bool keys;
} plan_request;

static error_t parse_option(int key, char *text, struct argp_state *state) {
    plan_request *request = state->input;
    if (key == OPTION_KEYS)
        request->keys = true;
    else if (key == ARGP_KEY_ARG && !request->config_path)
        request->config_path = text;
    else if (key == ARGP_KEY_END && request->keys == (request->config_path != NULL))
        argp_error(state, "give the path of one config, or --keys");
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp parser = {
    .options =
        (const struct argp_option[]){
            {"keys", OPTION_KEYS, .doc = "List every key that a config may have, as Markdown"},
            {0},
        },
    .parser = parse_option,
    .args_doc = "CONFIG\n--keys",
    .doc =
        "Checks a DeepSpeed JSON config and says what it means."
        "\vThe config's folders and GPUs need not exist here, and values may be \"auto\" where a "
        "trainer fills them in. The exit status is 2 if training would refuse the config.",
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
    osp_status status = plan_report_config(out, config);
    osp_config_free(config);
    return status;
}

const command plan_command = {"plan", "Check a config and say what it means", .run = run};
