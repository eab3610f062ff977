/* What one JSON value means for one key. Numbers and flags may be strings, in any letter case. */
#pragma once

#include "src/config/json.h"
#include "src/config/keys.h"
#include "src/config/phrase.h"

typedef struct {
    const config_key *key; /* NULL if the config does not give it */
    const cJSON *json;
    double number; /* also of a flag or a choice; the default if it is not given */
    double second; /* of a pair */
    bool unfilled; /* "auto", for a trainer to replace; otherwise as if not given */
} setting;

/* For an honoured key. A null or "auto" that stands for the default leaves `result` not given. */
osp_status value_read(const config_key *key, const cJSON *json, setting *result);

setting value_default(const config_key *key);

/* A given setting in its plainest spelling, as a new JSON value. NULL for a lack of memory. */
cJSON *value_tidy(const setting *given);

/* What the key takes, in words. */
phrase value_expectation(const config_key *key);

/* Whether the value switches on something that is not built. */
bool value_is_on(const config_key *key, const cJSON *json);

/* Refuses a value that asks for something not built. */
osp_status value_refuse(const config_key *key, const cJSON *json);

bool value_is_one_of(const cJSON *json, const char *const *words);

/* For messages. */
phrase value_show(const cJSON *json);
