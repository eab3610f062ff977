/* The disk's limit: the update's pattern of I/O, with no arithmetic. Each of `queue_depth` threads
 * reads a chunk into its own buffer and writes it back. */
#pragma once

#include "aio/queue.h"

typedef struct {
    const io_backend *backend;
    volume *file;
    uint64_t chunks, file_bytes;
} raw_disk;

/* Writes the whole file, since reads of unwritten space never reach the disk. */
osp_status raw_disk_open(const char *folder, uint64_t file_bytes, io_choice io, raw_disk *disk);
void raw_disk_close(raw_disk *disk);

/* Runs for about `seconds`, or for less on a small file. */
osp_status raw_disk_rate(const raw_disk *disk, uint64_t block_bytes, uint64_t queue_depth,
                         double seconds, double *rate);

/* Failing to make or reserve a swap file is the fault of the folder given, so it is bad input. */
static inline osp_status blame_folder(osp_status status) {
    return status == OSP_ERROR_IO ? OSP_ERROR_INPUT : status;
}
