#include "src/checkpoint/json.h"

#include "base/error.h"
#include "src/parameter.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool shape_make(const int64_t *extents, size_t dimensions, shape *made) {
    if (dimensions > SHAPE_MAX_DIMENSIONS)
        return false;
    *made = (shape){.dimensions = dimensions, .elements = 1};
    for (size_t i = 0; i < dimensions; i++) {
        made->extents[i] = extents[i];
        if (extents[i] < 0 || __builtin_mul_overflow(made->elements, extents[i], &made->elements) ||
            made->elements > MOST_ELEMENTS)
            return false;
    }
    return true;
}

bool shape_equal(const shape *a, const shape *b) {
    return a->dimensions == b->dimensions &&
           memcmp(a->extents, b->extents, a->dimensions * sizeof a->extents[0]) == 0;
}

shape_text shape_format(const shape *self) {
    shape_text words = {"["};
    char *end = words.text + 1;
    for (size_t i = 0; i < self->dimensions; i++)
        end += sprintf(end, "%s%" PRId64, i ? ", " : "", self->extents[i]);
    *end = ']';
    return words;
}

osp_status json_parse_object(const char *file, const char *text, size_t length, cJSON **tree) {
    errno = 0;
    *tree = cJSON_ParseWithLength(text, length);
    if (!*tree && errno == ENOMEM)
        return FAIL_NO_MEMORY();
    if (cJSON_IsObject(*tree))
        return OSP_OK;
    return FAIL(OSP_ERROR_CORRUPT,
                "%s is truncated or altered: its JSON is broken, or nested over %d deep", file,
                CJSON_NESTING_LIMIT);
}

const char *json_text(const cJSON *object, const char *key) {
    return cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(object, key));
}

bool json_is_count(const cJSON *item, uint64_t *count) {
    if (!cJSON_IsNumber(item) || !(item->valuedouble >= 0 && item->valuedouble <= 0x1p53))
        return false;
    *count = (uint64_t)item->valuedouble;
    return (double)*count == item->valuedouble;
}

bool json_count(const cJSON *object, const char *key, uint64_t *count) {
    return json_is_count(cJSON_GetObjectItemCaseSensitive(object, key), count);
}

bool json_hex(const cJSON *object, const char *key, uint64_t *bits) {
    const char *text = json_text(object, key);
    if (!text || strspn(text, "0123456789abcdef") != 16 || text[16])
        return false;
    *bits = strtoull(text, NULL, 16);
    return true;
}

bool json_shape(const cJSON *object, const char *key, shape *found) {
    const cJSON *list = cJSON_GetObjectItemCaseSensitive(object, key);
    if (!cJSON_IsArray(list))
        return false;
    int64_t extents[SHAPE_MAX_DIMENSIONS];
    size_t dimensions = 0;
    for (const cJSON *item = list->child; item; item = item->next) {
        uint64_t length;
        if (dimensions == SHAPE_MAX_DIMENSIONS || !json_is_count(item, &length))
            return false;
        extents[dimensions++] = (int64_t)length;
    }
    return shape_make(extents, dimensions, found);
}

static cJSON *append(cJSON *list, cJSON *item) {
    if (cJSON_AddItemToArray(list, item))
        return item;
    cJSON_Delete(item);
    return NULL;
}

cJSON *json_append_object(cJSON *list) {
    return append(list, cJSON_CreateObject());
}

bool json_add_count(cJSON *object, const char *key, uint64_t count) {
    return cJSON_AddNumberToObject(object, key, (double)count);
}

bool json_add_hex(cJSON *object, const char *key, uint64_t bits) {
    char text[17];
    snprintf(text, sizeof text, "%016" PRIx64, bits);
    return cJSON_AddStringToObject(object, key, text);
}

bool json_add_numbers(cJSON *object, const char *key, const int64_t *numbers, size_t count) {
    cJSON *list = cJSON_AddArrayToObject(object, key);
    for (size_t i = 0; i < count; i++)
        if (!append(list, cJSON_CreateNumber((double)numbers[i])))
            return false;
    return list;
}
