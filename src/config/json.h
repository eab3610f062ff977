/* From text, as people save it, to a JSON tree. */
#pragma once

#include <overspill/overspill.h>

#include <cJSON.h>

enum {
    JSON_MAX_BYTES = 1 << 20
};

/* `text[length]` must be 0. The tree is an object with no duplicate key at any depth. */
osp_status json_parse(const char *text, size_t length, cJSON **tree);

/* Puts `value` in place of the member at a dotted path, which must exist. */
void json_replace(cJSON *tree, const char *path, cJSON *value);

/* The member at a dotted path, or NULL. */
const cJSON *json_find(const cJSON *tree, const char *path);
