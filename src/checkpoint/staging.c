#include "src/checkpoint/staging.h"

#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define AREA ".saving"
#define FILES AREA "/new"
#define LOCK AREA "/lock"

enum {
    LOCK_POLL_US = 50 * 1000
};

osp_status tag_check(const char *tag) {
    size_t length = strlen(tag);
    /* `latest` is read back without surrounding blanks. */
    if (length == 0 || length > NAME_MAX || strchr(". \t", tag[0]) ||
        strchr(" \t", tag[length - 1]) || strpbrk(tag, "/\r\n") || strcmp(tag, LATEST_NAME) == 0)
        return FAIL(OSP_ERROR_INPUT,
                    "\"%.300s\" cannot be a tag: it must be one folder's name, not hidden, "
                    "not in blanks, and not \"" LATEST_NAME "\"",
                    tag);
    return OSP_OK;
}

path staging_path(const char *folder, const char *name) {
    return path_join(path_join(folder, FILES).text, name);
}

static bool is_of_another_save(const char *name, const void *live_id) {
    uint64_t id;
    return shard_name_parse(name, &id) && id != *(const uint64_t *)live_id;
}

/* Returns whether the tag's folder is known to hold only the shards of its manifest. */
static bool clear_replaced_shards(const staging *self) {
    char tag[NAME_MAX + 1] = "";
    if (pread(self->lock, tag, NAME_MAX, 0) < 0)
        return false;
    path folder = path_join(self->folder, tag), file = path_join(folder.text, MANIFEST_NAME);
    if (tag_check(tag) != OSP_OK || !path_exists(file.text))
        return true;
    manifest live;
    bool known = manifest_read(file.text, &live) == OSP_OK;
    if (known)
        path_remove_files(folder.text, is_of_another_save, &live.id);
    manifest_free(&live);
    return known;
}

static osp_status try_lock(staging *self, bool *busy) {
    path name = path_join(self->folder, LOCK);
    if (!make_folders(path_join(self->folder, AREA).text))
        return path_failure(self->folder, "written");
    self->lock = open(name.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (self->lock < 0)
        return errno == ENOENT ? OSP_OK : path_failure(self->folder, "written");
    /* Some cluster file systems have no locks, and the save goes on without. */
    *busy = flock(self->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    /* Its last holder may have removed it since it was opened. */
    struct stat held, named;
    bool removed = fstat(self->lock, &held) == 0 &&
                   (stat(name.text, &named) == 0 ? named.st_ino != held.st_ino : errno == ENOENT);
    self->locked = !*busy && !removed;
    if (!self->locked)
        path_close(&self->lock);
    return OSP_OK;
}

osp_status staging_begin(staging *self, const char *folder, lanes *workers) {
    *self = (staging){.folder = folder};
    for (bool busy = false, said = false;; said |= busy) {
        TRY(try_lock(self, &busy));
        if (self->locked)
            break;
        if (busy && !said)
            log_line(OSP_LOG_WARNING, "waiting for another process to finish saving into %s",
                     folder);
        TRY(lanes_poll_interrupt(workers));
        usleep(LOCK_POLL_US);
    }
    clear_replaced_shards(self);
    path files = path_join(folder, FILES);
    path_remove_files(files.text, NULL, NULL);
    return make_folders(files.text) ? OSP_OK : path_failure(files.text, "created");
}

void staging_end(staging *self) {
    if (!self->locked)
        return;
    path files = path_join(self->folder, FILES);
    path_remove_files(files.text, NULL, NULL);
    rmdir(files.text);
    if (clear_replaced_shards(self))
        unlink(path_join(self->folder, LOCK).text);
    /* A process forked meanwhile shares the descriptor, and would keep the lock. */
    flock(self->lock, LOCK_UN);
    path_close(&self->lock);
    rmdir(path_join(self->folder, AREA).text);
    self->locked = false;
}

osp_status staging_move(const staging *self, const char *name, const char *folder) {
    return path_rename(staging_path(self->folder, name).text, path_join(folder, name).text);
}

/* A folder cannot be replaced in one step everywhere, but its manifest can. */
static osp_status replace(staging *self, const char *tag, const manifest *contents) {
    path folder = path_join(self->folder, tag), lock = path_join(self->folder, LOCK);
    TRY(file_write(self->lock, lock.text, tag, strlen(tag) + 1, 0));
    for (size_t i = 0; i < contents->shard_count; i++)
        TRY(staging_move(self, shard_name_of(contents->id, i).text, folder.text));
    TRY(path_sync_folder(folder.text));
    TRY(staging_move(self, MANIFEST_NAME, folder.text));
    return path_sync_folder(folder.text);
}

osp_status staging_publish(staging *self, const char *tag, const manifest *contents) {
    char *text = NULL;
    osp_status status = manifest_print(contents, &text);
    if (status == OSP_OK)
        status = path_write(staging_path(self->folder, MANIFEST_NAME).text, text, strlen(text));
    cJSON_free(text);
    TRY(status);
    path files = path_join(self->folder, FILES), folder = path_join(self->folder, tag);
    TRY(path_sync_folder(files.text));
    if (rename(files.text, folder.text) == 0)
        return path_sync_folder(self->folder);
    bool exists = errno == ENOTEMPTY || errno == EEXIST || errno == ENOTDIR;
    return exists ? replace(self, tag, contents) : path_failure(folder.text, "created");
}

osp_status staging_set_latest(staging *self, const char *tag) {
    path files = path_join(self->folder, FILES);
    if (!make_folders(files.text))
        return path_failure(files.text, "created");
    TRY(path_write(staging_path(self->folder, LATEST_NAME).text, tag, strlen(tag)));
    TRY(staging_move(self, LATEST_NAME, self->folder));
    return path_sync_folder(self->folder);
}
