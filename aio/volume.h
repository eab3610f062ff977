/* A volume: one range of bytes, striped over a nameless file in each of some folders. */
#pragma once

#include <overspill/overspill.h>

enum {
    /* Of every offset, length and buffer address. */
    IO_ALIGNMENT = 4096,
    VOLUME_MAX_FOLDERS = 32,
};

typedef struct volume volume;

/* Creates missing folders. The files have no name, so they end with the process. */
osp_status volume_open(const char *const *folders, size_t count, volume **opened);
void volume_close(volume *self);

/* Allocates disk for bytes [0, size_bytes). On failure the volume keeps its size. */
osp_status volume_reserve(volume *self, uint64_t size_bytes);

typedef struct {
    int fd;
    uint64_t offset;
    uint64_t bytes; /* how many lie together from there */
    const char *folder;
} volume_place;

volume_place volume_locate(const volume *self, uint64_t offset);
