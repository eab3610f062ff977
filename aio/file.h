/* What swap files and checkpoint files have in common. */
#pragma once

#include <overspill/overspill.h>

enum {
    /* Of every offset, length and buffer address. */
    IO_ALIGNMENT = 4096
};

/* Where a transfer goes. */
typedef struct {
    int fd;
    uint64_t offset;
    uint64_t bytes;   /* how many lie together from there */
    const char *name; /* for messages */
} file_place;

/* As mkdir -p. Returns false with errno set. */
bool make_folders(const char *folder);

/* Returns false where the file system has none, and the file then goes through the page cache. */
bool file_enable_direct_io(int fd);

/* Allocates disk for bytes [from_bytes, to_bytes). `subject` starts the message. */
osp_status file_grow(int fd, const char *subject, uint64_t from_bytes, uint64_t to_bytes);

/* Through the page cache, at any alignment. A file that ends early is OSP_ERROR_CORRUPT. */
osp_status file_read(int fd, const char *name, void *memory, size_t bytes, uint64_t offset);
osp_status file_write(int fd, const char *name, const void *memory, size_t bytes, uint64_t offset);
