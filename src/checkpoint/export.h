/* Weights as safetensors in the layout of the Hugging Face hub: one file, or several and an index.
 */
#pragma once

#include "src/checkpoint/attempt.h"
#include "src/checkpoint/manifest.h"

typedef struct {
    const manifest *contents;
    const osp_extra *extras;
    size_t extra_count;
    /* In any dtype but the tensor's own, the values are rounded from its master. */
    osp_status (*read)(void *context, const saved_tensor *t, uint64_t first, uint64_t count,
                       osp_dtype dtype, char *values);
    void *context;
} export_source;

/* `file` is the name for a single file, and the stem of several. */
osp_status export_write(const attempt *trial, const export_source *source, const char *file);
