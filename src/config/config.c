/* The public calls. Text becomes a tree, the table of keys draws settings from the tree, what is
 * left over is judged, and the rules make a config of the settings. */
#include "src/config/draft.h"

#include "base/error.h"
#include "base/log.h"

#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static osp_status honour(config_draft *draft, const config_key *key, const cJSON *json,
                         osp_config *config) {
    setting found, *kept = &draft->settings[key->slot];
    TRY(value_read(key, json, &found));
    if (found.unfilled) {
        kept->unfilled = true;
        phrase_list(&config->unfilled, key->path);
    }
    if (!found.key)
        return OSP_OK;
    if (kept->key && kept->number != found.number) {
        phrase clash = phrase_format("%s is %s, but its other spelling %s is %s", kept->key->path,
                                     value_show(kept->json).text, key->path, value_show(json).text);
        if (key->use != KEY_TUNING)
            return FAIL(OSP_ERROR_INPUT, "%s; keep one of them", clash.text);
        phrase_list(&draft->idle, phrase_format("%s and does nothing", clash.text).text);
        return OSP_OK;
    }
    *kept = found;
    return OSP_OK;
}

static osp_status read_key(config_draft *draft, const config_key *key, const cJSON *json,
                           osp_config *config) {
    switch (key->use) {
    case KEY_REFUSED:
        return value_is_on(key, json) ? value_refuse(key, json) : OSP_OK;
    case KEY_IGNORED:
        if (value_is_on(key, json))
            phrase_list(&draft->ignored, key->path);
        return OSP_OK;
    case KEY_NEEDLESS: {
        /* Most configs have a dozen of these, all in one section. */
        const char *brief = key_within(key, "zero_optimization");
        phrase_list(&config->needless, brief ? brief : key->path);
        return OSP_OK;
    }
    default:
        /* The one key that may also be a section has rows for its members. */
        if (cJSON_IsObject(json) && key_is_section(key->path))
            return OSP_OK;
        return honour(draft, key, json, config);
    }
}

/* The settings point into the tree, so this comes last. */
static osp_status tidy_tree(cJSON *tree) {
    for (const config_key *key = config_keys; key->path; key++) {
        const cJSON *json = key->slot ? json_find(tree, key->path) : NULL;
        setting found;
        if (!json || cJSON_IsObject(json) || value_read(key, json, &found) != OSP_OK || !found.key)
            continue;
        cJSON *value = value_tidy(&found);
        if (!value)
            return FAIL_NO_MEMORY();
        json_replace(tree, key->path, value);
    }
    return OSP_OK;
}

static osp_status read_tree(config_draft *draft, cJSON *tree, osp_config *config) {
    for (key_slot slot = SLOT_NONE + 1; slot < SLOT_COUNT; slot++)
        draft->settings[slot] = value_default(key_for_slot(slot));
    for (const config_key *key = config_keys; key->path; key++) {
        const cJSON *json = json_find(tree, key->path);
        if (json)
            TRY(read_key(draft, key, json, config));
    }
    TRY(strays_check(draft, tree));
    TRY(rules_apply(draft, config));
    return tidy_tree(tree);
}

static osp_status read_text(config_draft *draft, const char *text, size_t length,
                            osp_config *config) {
    /* The caller's locale may have another decimal mark, or another capital of "i". */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return FAIL_NO_MEMORY();
    locale_t callers = uselocale(plain);
    osp_status status = json_parse(text, length, &config->tree);
    if (status == OSP_OK)
        status = read_tree(draft, config->tree, config);
    uselocale(callers);
    freelocale(plain);
    return status;
}

static void log_list(osp_log_level level, const char *heading, const phrase *list) {
    if (list->text[0])
        log_line(level, "%s%s", heading, list->text);
}

static osp_status parse(const char *text, size_t length, osp_config **parsed) {
    osp_config *config = calloc(1, sizeof *config);
    if (!config)
        return FAIL_NO_MEMORY();
    config_draft draft = {0};
    osp_status status = read_text(&draft, text, length, config);
    if (status != OSP_OK) {
        osp_config_free(config);
        return status;
    }
    log_list(OSP_LOG_INFO, "config keys that Overspill does not need: ", &config->needless);
    log_list(OSP_LOG_WARNING, "not built, and ignored as harmless to the result: ", &draft.ignored);
    log_list(OSP_LOG_WARNING, "unknown config keys, ignored: ", &draft.unknown);
    log_list(OSP_LOG_WARNING, "", &draft.idle);
    *parsed = config;
    return OSP_OK;
}

osp_status osp_config_parse(const char *text, osp_config **config) {
    if (!text || !config)
        return FAIL(OSP_ERROR_INPUT, "osp_config_parse was given NULL");
    return parse(text, strlen(text), config);
}

/* Reads at most one byte past the limit, so that an endless file is refused too. */
static osp_status read_file(const char *path, char *text, size_t *length) {
    FILE *file = fopen(path, "re");
    if (!file)
        return FAIL(OSP_ERROR_INPUT, "cannot open the config: %s", strerror(errno));
    *length = fread(text, 1, JSON_MAX_BYTES + 1, file);
    text[*length] = '\0';
    osp_status status = OSP_OK;
    if (ferror(file))
        status = FAIL(OSP_ERROR_INPUT, "cannot read the config: %s", strerror(errno));
    fclose(file);
    return status;
}

osp_status osp_config_load(const char *path, osp_config **config) {
    if (!path || !config)
        return FAIL(OSP_ERROR_INPUT, "osp_config_load was given NULL");
    char *text = malloc(JSON_MAX_BYTES + 2);
    if (!text)
        return FAIL_NO_MEMORY();
    size_t length = 0;
    osp_status status = read_file(path, text, &length);
    if (status == OSP_OK)
        status = parse(text, length, config);
    free(text);
    return status == OSP_OK ? OSP_OK : FAIL(status, "%.300s: %s", path, osp_last_error());
}

osp_status unfilled_refuse(const phrase *unfilled) {
    if (!unfilled->text[0])
        return OSP_OK;
    return FAIL(OSP_ERROR_INPUT,
                "\"auto\" is for a trainer such as Hugging Face's Trainer or Accelerate to fill "
                "in, but none has; give a value for %s",
                unfilled->text);
}

bool config_awaits(const osp_config *config, const char *part) {
    return strstr(config->unfilled.text, part);
}

osp_status osp_config_check_filled(const osp_config *config) {
    if (!config)
        return FAIL(OSP_ERROR_INPUT, "osp_config_check_filled was given NULL");
    return unfilled_refuse(&config->unfilled);
}

osp_status osp_config_json(const osp_config *config, char **text) {
    if (!config || !text)
        return FAIL(OSP_ERROR_INPUT, "osp_config_json was given NULL");
    *text = cJSON_PrintUnformatted(config->tree);
    return *text ? OSP_OK : FAIL_NO_MEMORY();
}

void osp_config_free(osp_config *config) {
    if (!config)
        return;
    swap_settings_free(&config->swap);
    free(config->trace_file);
    cJSON_Delete(config->tree);
    free(config);
}
