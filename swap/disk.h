/* Space on one volume, handed out in aligned extents. */
#pragma once

#include "aio/volume.h"

typedef struct {
    uint64_t offset, bytes;
} extent;

typedef struct {
    volume *files;
    uint64_t end;        /* nothing is handed out past here */
    uint64_t live_bytes; /* handed out and not given back */
    extent *holes;       /* in order, and never adjacent */
    size_t hole_count;
} disk;

void disk_close(disk *self);

/* Claims the space for `bytes` more at once, so that a full disk is found early. */
osp_status disk_expect(disk *self, uint64_t bytes);

osp_status disk_take(disk *self, uint64_t bytes, uint64_t *offset);
void disk_give_back(disk *self, uint64_t offset, uint64_t bytes);
