#include "aio/volume.h"

#include "base/error.h"
#include "base/log.h"
#include "base/size.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define STRIPE_BYTES MIB

typedef struct {
    int fd;
    char *folder;
} swap_file;

struct volume {
    uint64_t file_bytes; /* of each file */
    size_t count;
    swap_file files[];
};

/* As mkdir -p. Returns false with errno set. */
static bool make_folders(const char *folder) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/", folder) >= (int)sizeof path) {
        errno = ENAMETOOLONG;
        return false;
    }
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            return false;
        *slash = '/';
    }
    return true;
}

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

static bool enable_direct_io(int fd) {
#ifdef STATX_DIOALIGN
    struct statx about;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &about) == 0 &&
        (about.stx_mask & STATX_DIOALIGN) &&
        (about.stx_dio_offset_align == 0 || about.stx_dio_offset_align > IO_ALIGNMENT ||
         about.stx_dio_mem_align > IO_ALIGNMENT))
        return false;
#endif
    return fcntl(fd, F_SETFL, O_DIRECT) == 0;
}

static osp_status open_file(const char *folder, swap_file *file) {
    if (!make_folders(folder))
        return FAIL(OSP_ERROR_IO, "nvme_path %s cannot be created: %s", folder, strerror(errno));
    file->folder = strdup(folder);
    if (!file->folder)
        return FAIL_NO_MEMORY();
    file->fd = create_nameless(folder);
    if (file->fd < 0)
        return FAIL(OSP_ERROR_IO, "nvme_path %s cannot be written: %s", folder, strerror(errno));
    if (!enable_direct_io(file->fd))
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
        free(self->files[i].folder);
    }
    free(self);
}

static osp_status grow_file(const swap_file *file, uint64_t from_bytes, uint64_t to_bytes) {
    uint64_t more = to_bytes - from_bytes;
    /* Ask first: a failing fallocate fills the disk for a moment, and hurts other jobs on it. */
    struct statvfs space;
    if (fstatvfs(file->fd, &space) == 0 && space.f_blocks > 0 &&
        space.f_bavail * space.f_frsize < more)
        return FAIL(OSP_ERROR_IO, "nvme_path %s is too full: the job needs %s more, and %s is free",
                    file->folder, SIZE_TEXT(more), SIZE_TEXT(space.f_bavail * space.f_frsize));
    /* Past this limit the kernel answers with a signal that ends the process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && to_bytes > limit.rlim_cur)
        return FAIL(OSP_ERROR_IO, "nvme_path %s needs a file of %s, but ulimit -f allows %s",
                    file->folder, SIZE_TEXT(to_bytes), SIZE_TEXT(limit.rlim_cur));
    int result;
    do
        result = fallocate(file->fd, 0, (off_t)from_bytes, (off_t)more);
    while (result != 0 && errno == EINTR);
    if (result != 0 && errno == EOPNOTSUPP)
        result = ftruncate(file->fd, (off_t)to_bytes);
    if (result != 0)
        return FAIL(OSP_ERROR_IO, "nvme_path %s cannot take %s more: %s", file->folder,
                    SIZE_TEXT(more), strerror(errno));
    return OSP_OK;
}

osp_status volume_reserve(volume *self, uint64_t size_bytes) {
    uint64_t file_bytes = self->count == 1
                              ? size_bytes
                              : divide_up(size_bytes, STRIPE_BYTES * self->count) * STRIPE_BYTES;
    if (file_bytes <= self->file_bytes)
        return OSP_OK;
    osp_status status = OSP_OK;
    for (size_t i = 0; i < self->count && status == OSP_OK; i++)
        status = grow_file(&self->files[i], self->file_bytes, file_bytes);
    if (status == OSP_OK) {
        self->file_bytes = file_bytes;
        return OSP_OK;
    }
    for (size_t i = 0; i < self->count; i++)
        if (ftruncate(self->files[i].fd, (off_t)self->file_bytes) != 0)
            log_line(OSP_LOG_WARNING, "nvme_path %s keeps unused space until the job ends: %s",
                     self->files[i].folder, strerror(errno));
    return status;
}

volume_place volume_locate(const volume *self, uint64_t offset) {
    uint64_t stripe = offset / STRIPE_BYTES, within = offset % STRIPE_BYTES;
    const swap_file *file = &self->files[stripe % self->count];
    return (volume_place){
        .fd = file->fd,
        .offset = stripe / self->count * STRIPE_BYTES + within,
        .bytes = self->count == 1 ? UINT64_MAX : STRIPE_BYTES - within,
        .folder = file->folder,
    };
}
