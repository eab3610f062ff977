#include "src/checkpoint/manifest.h"

#include "base/error.h"
#include "kernels/kernels.h"
#include "src/checkpoint/paths.h"
#include "src/checkpoint/safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FORMAT_NAME "overspill-checkpoint"

enum {
    HEX_DIGITS = 16
};

uint64_t checkpoint_checksum(const void *bytes, size_t size) {
    return kernels_find(NULL)->checksum(bytes, size);
}

shard_name shard_name_of(uint64_t id, size_t index) {
    shard_name name;
    snprintf(name.text, sizeof name.text, "shard-%05zu.%016" PRIx64 ".safetensors", index, id);
    return name;
}

bool shard_name_parse(const char *name, uint64_t *id) {
    const char *dash = strchr(name, '-'), *dot = strchr(name, '.');
    if (!dash || !dot)
        return false;
    *id = strtoull(dot + 1, NULL, 16);
    return strcmp(name, shard_name_of(*id, strtoull(dash + 1, NULL, 10)).text) == 0;
}

osp_status manifest_reserve(manifest *self, size_t tensors, size_t shards) {
    self->tensors = calloc(tensors + 1, sizeof *self->tensors);
    self->by_name = calloc(tensors + 1, sizeof(void *));
    self->shards = calloc(shards + 1, sizeof *self->shards);
    self->shard_count = shards;
    return self->tensors && self->by_name && self->shards ? OSP_OK : FAIL_NO_MEMORY();
}

void manifest_free(manifest *self) {
    cJSON_Delete(self->tree);
    free(self->tensors);
    free(self->by_name);
    free(self->shards);
}

static int against_name(const void *name, const void *item) {
    return strcmp(name, (*(const saved_tensor **)item)->name);
}

static int by_name(const void *a, const void *b) {
    return against_name((*(const saved_tensor **)a)->name, b);
}

const char *manifest_index(manifest *self) {
    for (size_t i = 0; i < self->count; i++)
        self->by_name[i] = &self->tensors[i];
    qsort(self->by_name, self->count, sizeof(void *), by_name);
    for (size_t i = 1; i < self->count; i++)
        if (by_name(&self->by_name[i - 1], &self->by_name[i]) == 0)
            return self->by_name[i]->name;
    return NULL;
}

const saved_tensor *manifest_find(const manifest *self, const char *name) {
    const saved_tensor **found =
        bsearch(name, self->by_name, self->count, sizeof(void *), against_name);
    return found ? *found : NULL;
}

/* ---- Writing ---- */

static bool add_tensor(cJSON *entry, const saved_tensor *t) {
    if (!cJSON_AddStringToObject(entry, "name", t->name))
        return false;
    if (t->original != t)
        return cJSON_AddStringToObject(entry, "tied_to", t->original->name);
    return cJSON_AddStringToObject(entry, "dtype", safetensors_type_of(t->dtype)) &&
           (!t->element_type || cJSON_AddStringToObject(entry, "element_type", t->element_type)) &&
           json_add_numbers(entry, "shape", t->extents.extents, t->extents.dimensions) &&
           json_add_count(entry, "shard_elements", t->shard_stride) &&
           json_add_count(entry, "updates", t->updates);
}

static bool add_lists(cJSON *tree, const manifest *self) {
    cJSON *shards = cJSON_AddArrayToObject(tree, "shards");
    for (size_t i = 0; i < self->shard_count; i++) {
        cJSON *entry = json_append_object(shards);
        if (!cJSON_AddStringToObject(entry, "file", shard_name_of(self->id, i).text) ||
            !json_add_count(entry, "bytes", self->shards[i].bytes) ||
            !json_add_count(entry, "preamble_bytes", self->shards[i].preamble_bytes) ||
            !json_add_hex(entry, "preamble_checksum", self->shards[i].preamble_checksum))
            return false;
    }
    cJSON *tensors = cJSON_AddArrayToObject(tree, "tensors");
    for (size_t i = 0; i < self->count; i++)
        if (!add_tensor(json_append_object(tensors), &self->tensors[i]))
            return false;
    return tensors;
}

static bool add_scaler(cJSON *tree, const manifest *self) {
    cJSON *entry = cJSON_AddObjectToObject(tree, "loss_scaler");
    return cJSON_AddNumberToObject(entry, "scale", self->loss_scale) &&
           json_add_count(entry, "overflow_credit", self->overflow_credit) &&
           json_add_count(entry, "clean_steps", self->clean_steps);
}

/* The checksum is of the text with its own digits as zeros. It comes first, so no other string can
 * be taken for it. */
static char *checksum_digits(char *text, size_t length, uint64_t checksum) {
    char digits[HEX_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, checksum);
    return memmem(text, length, digits, HEX_DIGITS);
}

osp_status manifest_print(const manifest *self, char **text) {
    cJSON *tree = cJSON_CreateObject();
    bool whole = cJSON_AddStringToObject(tree, "format", FORMAT_NAME) &&
                 json_add_count(tree, "version", CHECKPOINT_VERSION) &&
                 json_add_hex(tree, "checksum", 0) && json_add_hex(tree, "id", self->id) &&
                 json_add_count(tree, "applied_steps", self->applied_steps) &&
                 json_add_count(tree, "skipped_steps", self->skipped_steps) &&
                 cJSON_AddBoolToObject(tree, "skips_frozen", self->skips_frozen) &&
                 (!self->has_scaler || add_scaler(tree, self)) && add_lists(tree, self);
    *text = whole ? cJSON_Print(tree) : NULL;
    cJSON_Delete(tree);
    if (!*text)
        return FAIL_NO_MEMORY();
    size_t length = strlen(*text);
    if (length > CHECKPOINT_JSON_MAX_BYTES)
        return FAIL(OSP_ERROR_INPUT, "there are too many tensors: the manifest would exceed %s",
                    SIZE_TEXT(CHECKPOINT_JSON_MAX_BYTES));
    char digits[HEX_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, checkpoint_checksum(*text, length));
    memcpy(checksum_digits(*text, length, 0), digits, HEX_DIGITS);
    return OSP_OK;
}

/* ---- Reading ---- */

static osp_status check_text(const char *file, char *text, size_t length, manifest *self) {
    const char *format = json_text(self->tree, "format");
    if (!format || strcmp(format, FORMAT_NAME) != 0 ||
        !json_count(self->tree, "version", &self->version))
        return FAIL(OSP_ERROR_CORRUPT, "%s is altered, or is not an Overspill manifest", file);
    if (self->version > CHECKPOINT_VERSION)
        return FAIL(OSP_ERROR_UNSUPPORTED,
                    "%s has format version %" PRIu64 ", which is newer than "
                    "this Overspill's %d; upgrade Overspill",
                    file, self->version, CHECKPOINT_VERSION);
    uint64_t checksum = 0;
    char *digits = json_hex(self->tree, "checksum", &checksum)
                       ? checksum_digits(text, length, checksum)
                       : NULL;
    if (digits)
        memset(digits, '0', HEX_DIGITS);
    if (!digits || checkpoint_checksum(text, length) != checksum)
        return FAIL(OSP_ERROR_CORRUPT, "%s is altered: its checksum does not match", file);
    return OSP_OK;
}

static bool read_counters(manifest *self) {
    const cJSON *scaler = cJSON_GetObjectItemCaseSensitive(self->tree, "loss_scaler");
    self->skips_frozen = cJSON_IsTrue(cJSON_GetObjectItemCaseSensitive(self->tree, "skips_frozen"));
    self->has_scaler = scaler;
    self->loss_scale = cJSON_GetNumberValue(cJSON_GetObjectItemCaseSensitive(scaler, "scale"));
    return json_hex(self->tree, "id", &self->id) &&
           json_count(self->tree, "applied_steps", &self->applied_steps) &&
           json_count(self->tree, "skipped_steps", &self->skipped_steps) &&
           (!scaler || (self->loss_scale > 0 && isfinite(self->loss_scale) &&
                        json_count(scaler, "overflow_credit", &self->overflow_credit) &&
                        json_count(scaler, "clean_steps", &self->clean_steps)));
}

static bool read_shards(manifest *self, const cJSON *list) {
    saved_shard *shard = self->shards;
    for (const cJSON *entry = list->child; entry; entry = entry->next, shard++)
        if (!json_count(entry, "bytes", &shard->bytes) ||
            !json_count(entry, "preamble_bytes", &shard->preamble_bytes) ||
            !json_hex(entry, "preamble_checksum", &shard->preamble_checksum) ||
            shard->preamble_bytes > shard->bytes)
            return false;
    return self->shard_count > 0;
}

static bool read_tensor(const manifest *self, const cJSON *entry, saved_tensor *t) {
    t->original = t;
    t->element_type = json_text(entry, "element_type");
    if (!safetensors_dtype_of(json_text(entry, "dtype"), &t->dtype) ||
        !json_shape(entry, "shape", &t->extents) || !json_count(entry, "updates", &t->updates) ||
        !json_count(entry, "shard_elements", &t->shard_stride))
        return false;
    return t->shard_stride >= divide_up(t->extents.elements, self->shard_count) &&
           saved_tensor_type_fits(t);
}

bool saved_tensor_type_fits(const saved_tensor *t) {
    int64_t width = (int64_t)safetensors_type_bytes(t->element_type);
    return !t->element_type || (t->dtype == OSP_BYTES && width > 0 && t->extents.dimensions > 0 &&
                                t->extents.extents[t->extents.dimensions - 1] == width);
}

static bool read_tensors(manifest *self, const cJSON *list) {
    for (const cJSON *entry = list->child; entry; entry = entry->next) {
        saved_tensor *t = &self->tensors[self->count++];
        t->name = json_text(entry, "name");
        if (!t->name || (!json_text(entry, "tied_to") && !read_tensor(self, entry, t)))
            return false;
    }
    if (manifest_index(self))
        return false;
    saved_tensor *t = self->tensors;
    for (const cJSON *entry = list->child; entry; entry = entry->next, t++) {
        if (t->original)
            continue;
        const saved_tensor *other = manifest_find(self, json_text(entry, "tied_to"));
        if (!other || other->original != other)
            return false;
        t->original = other;
    }
    return true;
}

osp_status manifest_parse(const char *file, char *text, size_t length, manifest *self) {
    *self = (manifest){0};
    TRY(json_parse_object(file, text, length, &self->tree));
    TRY(check_text(file, text, length, self));
    const cJSON *shards = cJSON_GetObjectItemCaseSensitive(self->tree, "shards");
    const cJSON *tensors = cJSON_GetObjectItemCaseSensitive(self->tree, "tensors");
    TRY(manifest_reserve(self, (size_t)cJSON_GetArraySize(tensors),
                         (size_t)cJSON_GetArraySize(shards)));
    if (!cJSON_IsArray(shards) || !cJSON_IsArray(tensors) || !read_counters(self) ||
        !read_shards(self, shards) || !read_tensors(self, tensors))
        return FAIL(OSP_ERROR_CORRUPT, "%s is altered: an entry is missing or makes no sense",
                    file);
    return OSP_OK;
}

osp_status manifest_read(const char *file, manifest *self) {
    *self = (manifest){0};
    char *text = NULL;
    size_t length;
    osp_status status = path_read(file, CHECKPOINT_JSON_MAX_BYTES, &text, &length);
    if (status == OSP_OK)
        status = manifest_parse(file, text, length, self);
    free(text);
    return status;
}
