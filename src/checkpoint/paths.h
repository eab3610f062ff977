/* Named files and folders. Every error names its path. */
#pragma once

#include <limits.h>
#include <overspill/overspill.h>

/* One that is too long is cut to a length that the system still refuses. */
typedef struct {
    char text[PATH_MAX + 1];
} path;

path path_join(const char *folder, const char *name);

/* False only if it surely does not, so that any other trouble is met and named on opening it. */
bool path_exists(const char *name);

/* "`name` cannot be `done`: " and errno's text. */
osp_status path_failure(const char *name, const char *done);

/* Opens a regular file to read. *fd is -1 or open, even after a failure. */
osp_status path_open(const char *name, int *fd, uint64_t *bytes);
/* Creates a file, with its disk allocated. */
osp_status path_create(const char *name, uint64_t bytes, int *fd);
/* Makes a written file durable, and closes it. */
osp_status path_finish(const char *name, int *fd);
void path_close(int *fd);

/* A whole file. The caller frees *text, which ends with a zero, even after a failure. */
osp_status path_read(const char *name, uint64_t most_bytes, char **text, size_t *length);
osp_status path_write(const char *name, const void *bytes, size_t length);

osp_status path_rename(const char *from, const char *to);
osp_status path_sync_folder(const char *folder);

/* Removes the files that `doomed` picks, or all with NULL, as far as it can. */
void path_remove_files(const char *folder, bool (*doomed)(const char *name, const void *context),
                       const void *context);
