#include "aio/volume.h"

#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "base/text.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define STRIPE_BYTES MIB

typedef struct {
    int fd;
    char *setting; /* "nvme_path FOLDER", and */
    char *name;    /* "the swap file in FOLDER", for messages */
} swap_file;

struct volume {
    uint64_t file_bytes; /* of each file */
    size_t count;
    swap_file files[];
};

static int create_nameless(const char *folder) {
    int fd = open(folder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0 || (errno != EOPNOTSUPP && errno != EISDIR))
        return fd;
    /* The file system lacks O_TMPFILE, so the file has a name for an instant, while it is empty. */
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/.overspill-XXXXXX", folder);
    fd = mkostemp(path, O_CLOEXEC);
    if (fd >= 0)
        unlink(path);
    return fd;
}

static osp_status open_file(const char *folder, swap_file *file) {
    if (!make_folders(folder))
        return FAIL(OSP_ERROR_IO, "nvme_path %s cannot be created: %s", folder, strerror(errno));
    file->setting = text_format("nvme_path %s", folder);
    file->name = text_format("the swap file in %s", folder);
    if (!file->setting || !file->name)
        return FAIL_NO_MEMORY();
    file->fd = create_nameless(folder);
    if (file->fd < 0)
        return FAIL(OSP_ERROR_IO, "nvme_path %s cannot be written: %s", folder, strerror(errno));
    if (!file_enable_direct_io(file->fd))
        log_line(OSP_LOG_WARNING,
                 "nvme_path %s offers no direct I/O, so swap data goes through the page cache, "
                 "which is slower",
                 folder);
    return OSP_OK;
}

osp_status volume_open(const char *const *folders, size_t count, volume **opened) {
    assert(count > 0 && count <= VOLUME_MAX_FOLDERS);
    volume *self = calloc(1, sizeof *self + count * sizeof self->files[0]);
    if (!self)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < count; i++) {
        self->files[self->count++].fd = -1;
        osp_status status = open_file(folders[i], &self->files[i]);
        if (status != OSP_OK) {
            volume_close(self);
            return status;
        }
    }
    *opened = self;
    return OSP_OK;
}

void volume_close(volume *self) {
    if (!self)
        return;
    for (size_t i = 0; i < self->count; i++) {
        if (self->files[i].fd >= 0)
            close(self->files[i].fd);
        free(self->files[i].setting);
        free(self->files[i].name);
    }
    free(self);
}

osp_status volume_reserve(volume *self, uint64_t size_bytes) {
    uint64_t file_bytes = self->count == 1
                              ? size_bytes
                              : divide_up(size_bytes, STRIPE_BYTES * self->count) * STRIPE_BYTES;
    if (file_bytes <= self->file_bytes)
        return OSP_OK;
    osp_status status = OSP_OK;
    for (size_t i = 0; i < self->count && status == OSP_OK; i++)
        status = file_grow(self->files[i].fd, self->files[i].setting, self->file_bytes, file_bytes);
    if (status == OSP_OK) {
        self->file_bytes = file_bytes;
        return OSP_OK;
    }
    for (size_t i = 0; i < self->count; i++)
        if (ftruncate(self->files[i].fd, (off_t)self->file_bytes) != 0)
            log_line(OSP_LOG_WARNING, "%s keeps unused space until the job ends: %s",
                     self->files[i].setting, strerror(errno));
    return status;
}

uint64_t volume_free_bytes(const volume *self) {
    struct statvfs drives[VOLUME_MAX_FOLDERS];
    for (size_t i = 0; i < self->count; i++)
        if (fstatvfs(self->files[i].fd, &drives[i]) != 0)
            return 0;
    /* The files grow evenly, and some may share a file system. */
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < self->count; i++) {
        uint64_t sharers = 1;
        for (size_t other = 0; other < self->count; other++)
            sharers += other != i && drives[other].f_fsid == drives[i].f_fsid;
        least = size_min(least, drives[i].f_bavail * drives[i].f_frsize / sharers);
    }
    return least * self->count;
}

file_place volume_locate(const volume *self, uint64_t offset) {
    uint64_t stripe = offset / STRIPE_BYTES, within = offset % STRIPE_BYTES;
    const swap_file *file = &self->files[stripe % self->count];
    return (file_place){
        .fd = file->fd,
        .offset = stripe / self->count * STRIPE_BYTES + within,
        .bytes = self->count == 1 ? UINT64_MAX : STRIPE_BYTES - within,
        .name = file->name,
    };
}

bool volume_is_direct(const volume *self) {
    for (size_t i = 0; i < self->count; i++)
        if (!(fcntl(self->files[i].fd, F_GETFL) & O_DIRECT))
            return false;
    return true;
}
