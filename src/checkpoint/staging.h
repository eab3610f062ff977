/* Write elsewhere, sync, then switch. Files are written in FOLDER/.saving/new, under a lock that
 * ends with its process, so whoever holds it may clear what an interrupted save has left. */
#pragma once

#include "src/checkpoint/manifest.h"
#include "src/checkpoint/paths.h"
#include "swap/lanes.h"

#define LATEST_NAME "latest"

typedef struct {
    const char *folder;
    bool locked;
    int lock; /* its text is the tag whose folder may hold shards of two saves */
} staging;

/* Where every rank writes. */
path staging_path(const char *folder, const char *name);

/* Creates `folder`, and waits, interruptibly, for any other save into it. All zeros may be ended.
 */
osp_status staging_begin(staging *self, const char *folder, lanes *workers);
void staging_end(staging *self);

/* Makes the staged shards, with `contents` as their manifest, the checkpoint FOLDER/TAG. */
osp_status staging_publish(staging *self, const char *tag, const manifest *contents);
osp_status staging_set_latest(staging *self, const char *tag);

/* Moves one staged file into `folder`. */
osp_status staging_move(const staging *self, const char *name, const char *folder);

osp_status tag_check(const char *tag);
