#include "src/checkpoint/reader.h"

#include "src/checkpoint/staging.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* People write this file too, with echo or an editor. */
static osp_status follow_latest(checkpoint *self, const char *folder, const char *latest) {
    char *text;
    size_t length;
    osp_status status = path_read(latest, PATH_MAX, &text, &length);
    if (status == OSP_OK) {
        while (length > 0 && strchr(" \t\r\n/", text[length - 1]))
            text[--length] = '\0';
        const char *tag = text + (strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0);
        tag += strspn(tag, " \t\r\n");
        self->folder = path_join(folder, tag);
        if (tag_check(tag) != OSP_OK)
            status =
                FAIL(OSP_ERROR_CORRUPT, "%s names no checkpoint: %s", latest, osp_last_error());
        else if (!path_exists(self->folder.text))
            status = FAIL(OSP_ERROR_CORRUPT, "%s names the checkpoint %s, which does not exist",
                          latest, tag);
    }
    free(text);
    return status;
}

static osp_status explain_missing_manifest(const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing)
        return FAIL(OSP_ERROR_INPUT, "%s",
                    (path_failure(folder, "read as a checkpoint"), osp_last_error()));
    bool by_deepspeed = false;
    for (const struct dirent *entry; (entry = readdir(listing));)
        by_deepspeed |= strstr(entry->d_name, "_states.pt") != NULL;
    closedir(listing);
    if (by_deepspeed)
        return FAIL(
            OSP_ERROR_UNSUPPORTED,
            "%.600s was written by DeepSpeed, as pickles, which Overspill does not load. To bring "
            "its "
            "weights over, run the zero_to_fp32.py that DeepSpeed saved beside it, and load the "
            "result into the model before overspill.initialize",
            folder);
    return FAIL(OSP_ERROR_CORRUPT,
                "%.800s has no " MANIFEST_NAME ", so it is incomplete or is not a checkpoint",
                folder);
}

osp_status checkpoint_open(checkpoint *self, const char *folder, const char *tag) {
    *self = (checkpoint){0};
    path latest = path_join(folder, LATEST_NAME);
    if (tag) {
        TRY(tag_check(tag));
        self->folder = path_join(folder, tag);
    } else if (path_exists(latest.text)) {
        TRY(follow_latest(self, folder, latest.text));
    } else {
        snprintf(self->folder.text, sizeof self->folder.text, "%s", folder);
    }
    path file = path_join(self->folder.text, MANIFEST_NAME);
    if (!path_exists(file.text))
        return explain_missing_manifest(self->folder.text);
    TRY(manifest_read(file.text, &self->contents));
    self->shards = calloc(self->contents.shard_count, sizeof *self->shards);
    return self->shards ? OSP_OK : FAIL_NO_MEMORY();
}

void checkpoint_close(checkpoint *self) {
    for (size_t i = 0; self->shards && i < self->contents.shard_count; i++)
        shard_close(&self->shards[i]);
    free(self->shards);
    manifest_free(&self->contents);
}

osp_status checkpoint_shard(checkpoint *self, size_t index, const shard **opened) {
    shard *wanted = &self->shards[index];
    *opened = wanted;
    if (wanted->file)
        return OSP_OK;
    path file = path_join(self->folder.text, shard_name_of(self->contents.id, index).text);
    osp_status status = shard_open(wanted, file.text, &self->contents.shards[index]);
    if (status != OSP_OK)
        shard_close(wanted);
    return status;
}

osp_status checkpoint_prepare(checkpoint *self, const saved_tensor *t, uint64_t first,
                              uint64_t count) {
    uint64_t stride = t->shard_stride;
    for (uint64_t at = first; at < first + count; at += stride - at % stride) {
        const shard *holder;
        TRY(checkpoint_shard(self, at / stride, &holder));
        TRY(shard_expect(holder, t, size_min(stride, t->extents.elements - at / stride * stride)));
    }
    return OSP_OK;
}

osp_status checkpoint_read(const checkpoint *self, read_batch *batch, array_kind kind,
                           const saved_tensor *t, uint64_t first, uint64_t count, osp_dtype dtype,
                           char *values) {
    uint64_t stride = t->shard_stride;
    for (uint64_t at = first, length; at < first + count; at += length) {
        length = size_min(first + count - at, stride - at % stride);
        TRY(shard_read(&self->shards[at / stride], batch, kind, t->name, at % stride, length, dtype,
                       values ? values + (at - first) * dtype_bytes(dtype) : NULL));
    }
    return OSP_OK;
}
