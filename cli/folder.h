/* The file system that a folder is on, or would be on once it is made. */
#pragma once

#include "src/checkpoint/paths.h"

typedef struct {
    path nearest; /* the folder, or its closest ancestor that exists */
    uint64_t device, free_bytes;
    bool in_ram, on_network;
} folder_facts;

osp_status folder_examine(const char *folder, folder_facts *facts);

/* Warns if it would make a poor nvme_path. */
void folder_warn(const folder_facts *facts);
