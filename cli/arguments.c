#include "cli/arguments.h"

#include "bench/workload.h"
#include "src/config.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

uint64_t argument_count(struct argp_state *state, const char *option, const char *text,
                        uint64_t most) {
    char *end;
    double count = strtod(text, &end);
    if (*end || count < 1 || count > (double)most || count != floor(count))
        argp_error(state, "%s takes a whole number from 1 to %" PRIu64 ", not '%s'", option, most,
                   text);
    return (uint64_t)count;
}

double argument_positive(struct argp_state *state, const char *option, const char *text) {
    char *end;
    double number = strtod(text, &end);
    if (*end || !(number > 0 && isfinite(number)))
        argp_error(state, "%s takes a number above 0, not '%s'", option, text);
    return number;
}

/* Asks the config reader, so that a size means the same in both places. 0 if it is refused. */
static uint64_t read_size(const char *text) {
    cJSON *json = cJSON_CreateObject();
    cJSON_AddNumberToObject(json, "train_batch_size", 1);
    cJSON_AddStringToObject(cJSON_AddObjectToObject(json, "overspill"), "host_memory", text);
    osp_config *config;
    if (config_from_tree(json, &config) != OSP_OK)
        return 0;
    uint64_t bytes = config->swap.host_bytes;
    osp_config_free(config);
    return bytes;
}

uint64_t argument_size(struct argp_state *state, const char *option, const char *text) {
    uint64_t bytes = read_size(text);
    if (bytes == 0)
        argp_error(state, "%s takes a size such as 512MiB, not '%s'", option, text);
    return bytes;
}

int argument_word(struct argp_state *state, const char *option, const char *text,
                  const char *const *words) {
    char choices[128] = "";
    for (int i = 0; words[i]; i++) {
        if (strcmp(words[i], text) == 0)
            return i;
        const char *joint = i == 0 ? "" : words[i + 1] ? ", " : " or ";
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%s", joint, words[i]);
    }
    argp_error(state, "%s takes %s, not '%s'", option, choices, text);
    return 0;
}
