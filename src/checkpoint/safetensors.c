#include "src/checkpoint/safetensors.h"

#include "aio/file.h"
#include "base/error.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    size_t bytes;
} types[] = {
    [OSP_FP32] = {"F32", 4},
    [OSP_BF16] = {"BF16", 2},
    [OSP_FP16] = {"F16", 2},
    [OSP_BYTES] = {"U8", 1},
    {"BOOL", 1},
    {"I8", 1},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
    {"I16", 2},
    {"U16", 2},
    {"I32", 4},
    {"U32", 4},
    {"I64", 8},
    {"U64", 8},
    {"F64", 8},
    {"C64", 8},
};

static size_t type_index(const char *type) {
    size_t i = 0;
    while (i < LENGTH(types) && (!type || strcmp(types[i].name, type) != 0))
        i++;
    return i;
}

size_t safetensors_type_bytes(const char *type) {
    size_t i = type_index(type);
    return i < LENGTH(types) ? types[i].bytes : 0;
}

const char *safetensors_type_of(osp_dtype dtype) {
    return types[dtype].name;
}

bool safetensors_dtype_of(const char *type, osp_dtype *dtype) {
    size_t i = type_index(type);
    *dtype = (osp_dtype)size_min(i, OSP_BYTES);
    return i <= OSP_BYTES;
}

/* ---- Writing ---- */

static cJSON *tree_of(safetensors_builder *self) {
    if (!self->tree) {
        self->tree = cJSON_CreateObject();
        /* transformers asks for it. */
        cJSON *metadata = cJSON_AddObjectToObject(self->tree, "__metadata__");
        self->out_of_memory |= !cJSON_AddStringToObject(metadata, "format", "pt");
    }
    return self->tree;
}

uint64_t safetensors_add(safetensors_builder *self, const char *prefix, const char *name,
                         const char *type, const shape *extents) {
    uint64_t offset = self->data_bytes;
    self->data_bytes += extents->elements * safetensors_type_bytes(type);
    char *key = text_format("%s%s", prefix, name);
    cJSON *entry = cJSON_AddObjectToObject(tree_of(self), key);
    free(key);
    int64_t range[] = {(int64_t)offset, (int64_t)self->data_bytes};
    self->out_of_memory |=
        !cJSON_AddStringToObject(entry, "dtype", type) ||
        !json_add_numbers(entry, "shape", extents->extents, extents->dimensions) ||
        !json_add_numbers(entry, "data_offsets", range, 2);
    return offset;
}

void safetensors_pad(safetensors_builder *self, uint64_t alignment) {
    uint64_t bytes = round_up(self->data_bytes, alignment) - self->data_bytes;
    if (bytes == 0)
        return;
    char number[24];
    snprintf(number, sizeof number, "%" PRIu64, self->paddings++);
    safetensors_add(self, "padding/", number, "U8", &(shape){{(int64_t)bytes}, 1, bytes});
}

static osp_status frame(const char *text, uint64_t more_bytes, char **memory,
                        uint64_t *header_bytes) {
    uint64_t used = strlen(text);
    *header_bytes = round_up(sizeof used + used, IO_ALIGNMENT);
    uint64_t length = *header_bytes - sizeof used;
    if (length > CHECKPOINT_JSON_MAX_BYTES)
        return FAIL(OSP_ERROR_INPUT, "there are too many tensors: a file's header would exceed %s",
                    SIZE_TEXT(CHECKPOINT_JSON_MAX_BYTES));
    *memory = aligned_alloc(IO_ALIGNMENT, round_up(*header_bytes + more_bytes, IO_ALIGNMENT));
    if (!*memory)
        return FAIL_NO_MEMORY();
    memcpy(*memory, &length, sizeof length);
    memset(mempcpy(*memory + sizeof length, text, used), ' ', length - used);
    memset(*memory + *header_bytes, 0, more_bytes);
    return OSP_OK;
}

osp_status safetensors_finish(safetensors_builder *self, uint64_t more_bytes, char **memory,
                              uint64_t *header_bytes) {
    char *text = cJSON_PrintUnformatted(tree_of(self));
    cJSON_Delete(self->tree);
    osp_status status = text && !self->out_of_memory ? frame(text, more_bytes, memory, header_bytes)
                                                     : FAIL_NO_MEMORY();
    cJSON_free(text);
    return status;
}

/* ---- Reading ---- */

static bool read_array(const cJSON *entry, uint64_t data_start, safetensors_array *array) {
    const cJSON *range = cJSON_GetObjectItemCaseSensitive(entry, "data_offsets");
    *array = (safetensors_array){.name = entry->string, .type = json_text(entry, "dtype")};
    size_t width = safetensors_type_bytes(array->type);
    uint64_t begin, end;
    if (width == 0 || !json_shape(entry, "shape", &array->extents) ||
        !json_is_count(cJSON_GetArrayItem(range, 0), &begin) ||
        !json_is_count(cJSON_GetArrayItem(range, 1), &end))
        return false;
    array->offset = data_start + begin;
    array->bytes = array->extents.elements * width;
    return end == begin + array->bytes;
}

static int by_place(const void *a, const void *b) {
    const safetensors_array *left = a, *right = b;
    if (left->offset != right->offset)
        return left->offset < right->offset ? -1 : 1;
    return (left->bytes > right->bytes) - (left->bytes < right->bytes);
}

static int by_name(const void *a, const void *b) {
    return strcmp((*(const safetensors_array **)a)->name, (*(const safetensors_array **)b)->name);
}

static osp_status index_arrays(const char *file, uint64_t data_start, uint64_t file_bytes,
                               safetensors_header *self) {
    qsort(self->arrays, self->count, sizeof *self->arrays, by_place);
    uint64_t end = data_start;
    for (size_t i = 0; i < self->count; i++) {
        if (self->arrays[i].offset != end)
            return FAIL(OSP_ERROR_CORRUPT,
                        "%s is altered: %.200s overlaps an array or follows a gap", file,
                        self->arrays[i].name);
        end += self->arrays[i].bytes;
        self->by_name[i] = &self->arrays[i];
    }
    if (end != file_bytes)
        return FAIL(OSP_ERROR_CORRUPT,
                    "%s is truncated or altered: its arrays end at byte %" PRIu64
                    ", and it has %" PRIu64,
                    file, end, file_bytes);
    qsort(self->by_name, self->count, sizeof(void *), by_name);
    for (size_t i = 1; i < self->count; i++)
        if (by_name(&self->by_name[i - 1], &self->by_name[i]) == 0)
            return FAIL(OSP_ERROR_CORRUPT, "%s has two arrays called %.200s", file,
                        self->by_name[i]->name);
    return OSP_OK;
}

osp_status safetensors_parse(const char *file, const char *start, uint64_t start_bytes,
                             uint64_t file_bytes, safetensors_header *self) {
    *self = (safetensors_header){0};
    uint64_t length = 0;
    if (start_bytes >= sizeof length)
        memcpy(&length, start, sizeof length);
    if (length > CHECKPOINT_JSON_MAX_BYTES || length + sizeof length > start_bytes)
        return FAIL(OSP_ERROR_CORRUPT, "%s is truncated or altered, or its header is over %s", file,
                    SIZE_TEXT(CHECKPOINT_JSON_MAX_BYTES));
    TRY(json_parse_object(file, start + sizeof length, length, &self->tree));
    size_t most = (size_t)cJSON_GetArraySize(self->tree) + 1;
    self->arrays = calloc(most, sizeof *self->arrays);
    self->by_name = calloc(most, sizeof(void *));
    if (!self->arrays || !self->by_name)
        return FAIL_NO_MEMORY();
    for (const cJSON *entry = self->tree->child; entry; entry = entry->next) {
        if (strcmp(entry->string, "__metadata__") != 0 &&
            (!cJSON_IsObject(entry) ||
             !read_array(entry, sizeof length + length, &self->arrays[self->count++])))
            return FAIL(OSP_ERROR_CORRUPT,
                        "%s is altered: the type, shape and size of %.200s do not agree", file,
                        entry->string);
    }
    return index_arrays(file, sizeof length + length, file_bytes, self);
}

void safetensors_free(safetensors_header *self) {
    cJSON_Delete(self->tree);
    free(self->arrays);
    free(self->by_name);
}

static int against_parts(const void *key, const void *item) {
    const char *const *parts = key, *name = (*(const safetensors_array **)item)->name;
    size_t length = strlen(parts[0]);
    int order = strncmp(parts[0], name, length);
    return order ? order : strcmp(parts[1], name + length);
}

const safetensors_array *safetensors_find(const safetensors_header *self, const char *prefix,
                                          const char *name) {
    const char *parts[] = {prefix, name};
    const safetensors_array **found =
        bsearch(parts, self->by_name, self->count, sizeof(void *), against_parts);
    return found ? *found : NULL;
}
