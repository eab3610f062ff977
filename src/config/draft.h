/* A config on its way from a JSON tree to struct osp_config. */
#pragma once

#include "src/config.h"
#include "src/config/values.h"

typedef struct {
    setting settings[SLOT_COUNT];
    /* Lists, each logged as one line if the config is accepted. */
    phrase ignored, unknown, idle;
} config_draft;

/* Judges the keys that are not in the table, and checks that sections are objects. */
osp_status strays_check(config_draft *draft, const cJSON *tree);

/* Fills `config` from the settings, the defaults, and the rules that span keys. */
osp_status rules_apply(config_draft *draft, osp_config *config);

/* The part of rules_apply for the scheduler section, once the optimizer is settled. */
osp_status schedule_settle(const setting *given, osp_training *training);

/* Stores the folders of an nvme_path, made absolute. `path` is its key; `json` may be NULL. */
osp_status folders_read(const char *path, const cJSON *json, offload_settings *offload);
osp_status absolute_path_read(const char *path, const cJSON *json, char **absolute);
