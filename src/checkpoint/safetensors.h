/* The header of a safetensors file: its length in 8 bytes, then JSON that places each array in the
 * data that follows. The arrays leave no gaps. */
#pragma once

#include "src/checkpoint/json.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors are little-endian");

/* 0 if safetensors has no such type. */
size_t safetensors_type_bytes(const char *type);
const char *safetensors_type_of(osp_dtype dtype);
/* False for any other type, or for NULL. */
bool safetensors_dtype_of(const char *type, osp_dtype *dtype);

/* ---- Writing. All zeros is an empty header, and it must end in safetensors_finish. ---- */

typedef struct {
    cJSON *tree;
    uint64_t data_bytes;
    uint64_t paddings;
    bool out_of_memory;
} safetensors_builder;

/* Appends an array called `prefix` and `name`, and returns its offset in the data. */
uint64_t safetensors_add(safetensors_builder *self, const char *prefix, const char *name,
                         const char *type, const shape *extents);

/* Appends an array of padding, if the data does not end at a multiple of `alignment`. */
void safetensors_pad(safetensors_builder *self, uint64_t alignment);

/* Gives memory fit for direct I/O: the header, padded to *header_bytes, and `more_bytes` zeros. */
osp_status safetensors_finish(safetensors_builder *self, uint64_t more_bytes, char **memory,
                              uint64_t *header_bytes);

/* ---- Reading ---- */

typedef struct {
    const char *name, *type;
    shape extents;
    uint64_t offset, bytes; /* in the file */
} safetensors_array;

typedef struct {
    cJSON *tree;
    safetensors_array *arrays; /* in the order of the file */
    const safetensors_array **by_name;
    size_t count;
} safetensors_header;

/* `start` holds the first `start_bytes` of a file of `file_bytes`. Free the result either way. */
osp_status safetensors_parse(const char *file, const char *start, uint64_t start_bytes,
                             uint64_t file_bytes, safetensors_header *self);
void safetensors_free(safetensors_header *self);

const safetensors_array *safetensors_find(const safetensors_header *self, const char *prefix,
                                          const char *name);
