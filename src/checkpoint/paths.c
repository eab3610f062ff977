#include "src/checkpoint/paths.h"

#include "aio/file.h"
#include "base/error.h"
#include "base/size.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

path path_join(const char *folder, const char *name) {
    path joined;
    size_t length = strlen(folder);
    bool has_slash = length > 0 && folder[length - 1] == '/';
    snprintf(joined.text, sizeof joined.text, "%s%s%s", folder, has_slash ? "" : "/", name);
    return joined;
}

bool path_exists(const char *name) {
    return access(name, F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

osp_status path_failure(const char *name, const char *done) {
    return FAIL(OSP_ERROR_IO, "%.800s cannot be %s: %s", name, done, strerror(errno));
}

osp_status path_open(const char *name, int *fd, uint64_t *bytes) {
    /* Without O_NONBLOCK, opening a pipe would wait for ever. */
    *fd = open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat about;
    if (*fd < 0 || fstat(*fd, &about) != 0 || fcntl(*fd, F_SETFL, 0) != 0)
        return path_failure(name, "read");
    *bytes = (uint64_t)about.st_size;
    return S_ISREG(about.st_mode) ? OSP_OK : FAIL(OSP_ERROR_INPUT, "%s is not a file", name);
}

osp_status path_create(const char *name, uint64_t bytes, int *fd) {
    *fd = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (*fd < 0)
        return path_failure(name, "created");
    char subject[ERROR_MESSAGE_BYTES];
    snprintf(subject, sizeof subject, "the disk of %.800s", name);
    return bytes ? file_grow(*fd, subject, 0, bytes) : OSP_OK;
}

osp_status path_finish(const char *name, int *fd) {
    if (fsync(*fd) != 0)
        return path_failure(name, "synced");
    /* It will not be read soon, and the job has better uses for the memory. */
    posix_fadvise(*fd, 0, 0, POSIX_FADV_DONTNEED);
    int closed = close(*fd);
    *fd = -1;
    return closed == 0 ? OSP_OK : path_failure(name, "closed");
}

void path_close(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

osp_status path_read(const char *name, uint64_t most_bytes, char **text, size_t *length) {
    int fd;
    uint64_t bytes = 0;
    osp_status status = path_open(name, &fd, &bytes);
    if (status == OSP_OK && bytes > most_bytes)
        status = FAIL(OSP_ERROR_INPUT, "%s is over the limit of %s", name, SIZE_TEXT(most_bytes));
    *length = bytes;
    *text = status == OSP_OK ? calloc(bytes + 1, 1) : NULL;
    if (status == OSP_OK)
        status = *text ? file_read(fd, name, *text, bytes, 0) : FAIL_NO_MEMORY();
    path_close(&fd);
    return status;
}

osp_status path_write(const char *name, const void *bytes, size_t length) {
    int fd;
    osp_status status = path_create(name, length, &fd);
    if (status == OSP_OK)
        status = file_write(fd, name, bytes, length, 0);
    if (status == OSP_OK)
        status = path_finish(name, &fd);
    path_close(&fd);
    return status;
}

osp_status path_rename(const char *from, const char *to) {
    return rename(from, to) == 0 ? OSP_OK : path_failure(to, "replaced");
}

osp_status path_sync_folder(const char *folder) {
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* EINVAL is from a file system that has no such thing. */
    bool synced = fd >= 0 && (fsync(fd) == 0 || errno == EINVAL);
    osp_status status = synced ? OSP_OK : path_failure(folder, "synced");
    path_close(&fd);
    return status;
}

void path_remove_files(const char *folder, bool (*doomed)(const char *name, const void *context),
                       const void *context) {
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (!doomed || doomed(entry->d_name, context))
            unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}
