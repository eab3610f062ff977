/* A checkpoint on disk, read as whole tensors whatever ranks wrote it. */
#pragma once

#include "src/checkpoint/paths.h"
#include "src/checkpoint/shard.h"

/* All zeros is closed. */
typedef struct {
    path folder; /* the tag's */
    manifest contents;
    shard *shards; /* each is opened when it is first needed */
} checkpoint;

/* Without a tag it is the one in FOLDER/latest, or else `folder` itself. Close it either way. */
osp_status checkpoint_open(checkpoint *self, const char *folder, const char *tag);
void checkpoint_close(checkpoint *self);

osp_status checkpoint_shard(checkpoint *self, size_t index, const shard **opened);

/* Opens and checks the shards that hold a stretch of a tensor. */
osp_status checkpoint_prepare(checkpoint *self, const saved_tensor *t, uint64_t first,
                              uint64_t count);

/* As shard_read, for any lane, within a stretch that has been prepared. */
osp_status checkpoint_read(const checkpoint *self, read_batch *batch, array_kind kind,
                           const saved_tensor *t, uint64_t first, uint64_t count, osp_dtype dtype,
                           char *values);
