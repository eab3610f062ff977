/* The manifest: what a checkpoint holds, and in which files. docs/checkpoints.md has the format. */
#pragma once

#include "src/checkpoint/json.h"

#define MANIFEST_NAME "manifest.json"

enum {
    CHECKPOINT_VERSION = 1
};

typedef struct saved_tensor saved_tensor;

struct saved_tensor {
    const char *name;
    const saved_tensor *original; /* itself, unless this is a second name for another */
    osp_dtype dtype;
    const char *element_type; /* what OSP_BYTES stand for, or NULL */
    shape extents;
    uint64_t shard_stride; /* shard i holds this many elements, or the rest, from i times as many */
    uint64_t updates;
    osp_tensor id; /* in the engine that this describes, if any */
};

/* Whether any element_type is as wide as the last dimension. */
bool saved_tensor_type_fits(const saved_tensor *t);

typedef struct {
    uint64_t bytes;
    uint64_t preamble_bytes, preamble_checksum;
} saved_shard;

typedef struct {
    cJSON *tree; /* owns the names of a parsed manifest; others borrow theirs */
    uint64_t version;
    uint64_t id; /* random, and in the shards' names, so that two saves never share a file */
    bool skips_frozen;
    uint64_t applied_steps, skipped_steps;
    bool has_scaler;
    double loss_scale;
    uint64_t overflow_credit, clean_steps;

    saved_shard *shards;
    size_t shard_count;
    saved_tensor *tensors;
    const saved_tensor **by_name;
    size_t count;
} manifest;

/* Makes room in a manifest of zeros. `count` stays 0. */
osp_status manifest_reserve(manifest *self, size_t tensors, size_t shards);
void manifest_free(manifest *self);

/* Sorts `by_name`. Returns a name that two tensors have, or NULL. */
const char *manifest_index(manifest *self);
const saved_tensor *manifest_find(const manifest *self, const char *name);

/* Free the text with cJSON_free. */
osp_status manifest_print(const manifest *self, char **text);

/* `text` is overwritten. Free the manifest either way. */
osp_status manifest_parse(const char *file, char *text, size_t length, manifest *self);
osp_status manifest_read(const char *file, manifest *self);

typedef struct {
    char text[64];
} shard_name;

shard_name shard_name_of(uint64_t id, size_t index);
/* Whether a file is a shard, and of which save. */
bool shard_name_parse(const char *name, uint64_t *id);

/* XXH3, 64 bits. */
uint64_t checkpoint_checksum(const void *bytes, size_t size);
