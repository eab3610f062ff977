/* A volume: one range of bytes, striped over a nameless file in each of some folders. */
#pragma once

#include "aio/file.h"

enum {
    VOLUME_MAX_FOLDERS = 32
};

typedef struct volume volume;

/* Creates missing folders. The files have no name, so they end with the process. */
osp_status volume_open(const char *const *folders, size_t count, volume **opened);
void volume_close(volume *self);

/* Allocates disk for bytes [0, size_bytes). On failure the volume keeps its size. */
osp_status volume_reserve(volume *self, uint64_t size_bytes);

/* How much more it could grow by now, or 0 if that is unknown. */
uint64_t volume_free_bytes(const volume *self);

file_place volume_locate(const volume *self, uint64_t offset);

/* Whether all its files bypass the page cache. */
bool volume_is_direct(const volume *self);
