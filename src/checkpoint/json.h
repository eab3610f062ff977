/* The JSON in checkpoints. Unlike a config it is strict, and may be large. */
#pragma once

#include "base/size.h"

#include <cJSON.h>
#include <overspill/overspill.h>

#define CHECKPOINT_JSON_MAX_BYTES (64 * MIB)

enum {
    SHAPE_MAX_DIMENSIONS = 16
};

typedef struct {
    int64_t extents[SHAPE_MAX_DIMENSIONS];
    size_t dimensions;
    uint64_t elements;
} shape;

/* False past the limits on dimensions and elements. */
bool shape_make(const int64_t *extents, size_t dimensions, shape *made);
bool shape_equal(const shape *a, const shape *b);

typedef struct {
    char text[SHAPE_MAX_DIMENSIONS * 24];
} shape_text;

shape_text shape_format(const shape *self);

/* Gives an object, or an error that names `file`. */
osp_status json_parse_object(const char *file, const char *text, size_t length, cJSON **tree);

/* These read a member. They are false, or NULL, if it is missing or is something else. */
const char *json_text(const cJSON *object, const char *key);
bool json_count(const cJSON *object, const char *key, uint64_t *count);
bool json_hex(const cJSON *object, const char *key, uint64_t *bits);
bool json_shape(const cJSON *object, const char *key, shape *found);

/* A whole number from 0 to 2^53. */
bool json_is_count(const cJSON *item, uint64_t *count);

/* These are false, or NULL, without memory or without a parent, so calls can be chained. */
cJSON *json_append_object(cJSON *list);
bool json_add_count(cJSON *object, const char *key, uint64_t count);
bool json_add_hex(cJSON *object, const char *key, uint64_t bits);
bool json_add_numbers(cJSON *object, const char *key, const int64_t *numbers, size_t count);
