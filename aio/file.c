#include "aio/file.h"

#include "base/error.h"
#include "base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

bool make_folders(const char *folder) {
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

bool file_enable_direct_io(int fd) {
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

osp_status file_grow(int fd, const char *subject, uint64_t from_bytes, uint64_t to_bytes) {
    uint64_t more = to_bytes - from_bytes;
    /* Ask first: a failing fallocate fills the disk for a moment, and hurts other jobs on it. */
    struct statvfs space;
    if (fstatvfs(fd, &space) == 0 && space.f_blocks > 0 && space.f_bavail * space.f_frsize < more)
        return FAIL(OSP_ERROR_IO, "%s is too full: the job needs %s more, and %s is free", subject,
                    SIZE_TEXT(more), SIZE_TEXT(space.f_bavail * space.f_frsize));
    /* Past this limit the kernel answers with a signal that ends the process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && to_bytes > limit.rlim_cur)
        return FAIL(OSP_ERROR_IO, "%s needs a file of %s, but ulimit -f allows %s", subject,
                    SIZE_TEXT(to_bytes), SIZE_TEXT(limit.rlim_cur));
    int result;
    do
        result = fallocate(fd, 0, (off_t)from_bytes, (off_t)more);
    while (result != 0 && errno == EINTR);
    if (result != 0 && errno == EOPNOTSUPP)
        result = ftruncate(fd, (off_t)to_bytes);
    if (result != 0)
        return FAIL(OSP_ERROR_IO, "%s cannot take %s more: %s", subject, SIZE_TEXT(more),
                    strerror(errno));
    return OSP_OK;
}

static osp_status transfer(int fd, const char *name, bool write, char *memory, size_t bytes,
                           uint64_t offset) {
    for (size_t done = 0; done < bytes;) {
        off_t at = (off_t)(offset + done);
        ssize_t moved = write ? pwrite(fd, memory + done, bytes - done, at)
                              : pread(fd, memory + done, bytes - done, at);
        if (moved == 0 && !write)
            return FAIL(OSP_ERROR_CORRUPT, "%s is truncated", name);
        if (moved == 0 || (moved < 0 && errno != EINTR))
            return FAIL(OSP_ERROR_IO, "%s %s failed: %s", write ? "writing" : "reading", name,
                        strerror(moved ? errno : EIO));
        done += moved > 0 ? (size_t)moved : 0;
    }
    return OSP_OK;
}

osp_status file_read(int fd, const char *name, void *memory, size_t bytes, uint64_t offset) {
    return transfer(fd, name, false, memory, bytes, offset);
}

osp_status file_write(int fd, const char *name, const void *memory, size_t bytes, uint64_t offset) {
    return transfer(fd, name, true, (char *)memory, bytes, offset);
}
