#include "base/timeline.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define ENDING "]\n"

enum {
    LONGEST_EVENT_BYTES = 256
};

struct timeline {
    int fd, rank;
    double opened_s;

    /* Guards what follows. Not a FILE, whose buffer a forked child would write out again. */
    pthread_mutex_t lock;
    char buffer[64 * 1024];
    size_t buffered_bytes;
    off_t written_bytes;
    uint64_t spans;
    uint32_t named_tracks;
    int error;
    bool warned;
};

/* Each write covers the ending of the one before. */
static void write_out(timeline *self) {
    size_t bytes = self->buffered_bytes + strlen(ENDING);
    memcpy(self->buffer + self->buffered_bytes, ENDING, sizeof ENDING);
    ssize_t written = self->error ? 0 : pwrite(self->fd, self->buffer, bytes, self->written_bytes);
    if (!self->error && written != (ssize_t)bytes)
        self->error = written < 0 ? errno : ENOSPC;
    self->written_bytes += (off_t)self->buffered_bytes;
    self->buffered_bytes = 0;
}

__attribute__((format(printf, 2, 3))) static void append(timeline *self, const char *format, ...) {
    if (sizeof self->buffer - self->buffered_bytes < LONGEST_EVENT_BYTES + sizeof ENDING)
        write_out(self);
    va_list values;
    va_start(values, format);
    self->buffered_bytes +=
        (size_t)vsnprintf(self->buffer + self->buffered_bytes, LONGEST_EVENT_BYTES, format, values);
    va_end(values);
}

static osp_status claim_file(const char *path, int number, int step, int *fd) {
    for (;; number += step) {
        char name[PATH_MAX + 16];
        snprintf(name, sizeof name, number ? "%s.%d" : "%s", path, number);
        *fd = open(name, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
        if (*fd >= 0 && flock(*fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
            close(*fd);
            continue;
        }
        if (*fd >= 0 && ftruncate(*fd, 0) == 0)
            return OSP_OK;
        error_set("overspill.trace_file: cannot write %.300s: %s", name, strerror(errno));
        if (*fd >= 0)
            close(*fd);
        return OSP_ERROR_INPUT;
    }
}

osp_status timeline_open(const char *path, int rank, int ranks, timeline **opened) {
    int fd;
    TRY(claim_file(path, rank, ranks, &fd));
    timeline *self = *opened = calloc(1, sizeof *self);
    if (!self) {
        close(fd);
        return FAIL_NO_MEMORY();
    }
    self->fd = fd;
    self->rank = rank;
    self->opened_s = clock_seconds();
    self->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    append(self,
           "[{\"ph\":\"M\",\"pid\":%d,\"name\":\"process_name\",\"args\":{\"name\":\"rank\"}}\n",
           rank);
    return OSP_OK;
}

void timeline_close(timeline *self) {
    if (!self)
        return;
    timeline_flush(self);
    close(self->fd);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static void name_tracks_up_to(timeline *self, uint32_t last) {
    while (self->named_tracks < last) {
        uint32_t track = ++self->named_tracks;
        append(self,
               ",{\"ph\":\"M\",\"pid\":%d,\"tid\":%" PRIu32
               ",\"name\":\"thread_name\",\"args\":{\"name\":\"%s\"}}\n",
               self->rank, track,
               track == TIMELINE_CALLER_TRACK  ? "caller"
               : track == TIMELINE_RANKS_TRACK ? "ranks"
                                               : "lane");
    }
}

/* Whole numbers, since a fraction would follow the caller's locale. */
static int64_t microseconds(const timeline *self, double seconds) {
    return (int64_t)((seconds - self->opened_s) * 1e6);
}

void timeline_add(timeline *self, uint32_t track, const char *name, double start_s, double end_s) {
    if (!self || microseconds(self, start_s) == microseconds(self, end_s))
        return;
    int64_t start = microseconds(self, start_s);
    pthread_mutex_lock(&self->lock);
    name_tracks_up_to(self, track);
    if (self->spans++ < TIMELINE_MOST_SPANS)
        append(self,
               ",{\"ph\":\"X\",\"pid\":%d,\"tid\":%" PRIu32 ",\"name\":\"%s\",\"ts\":%" PRId64
               ",\"dur\":%" PRId64 "}\n",
               self->rank, track, name, start, microseconds(self, end_s) - start);
    pthread_mutex_unlock(&self->lock);
}

void timeline_flush(timeline *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    write_out(self);
    int error = self->error;
    bool is_news = !self->warned && (error || self->spans > TIMELINE_MOST_SPANS);
    self->warned |= is_news;
    pthread_mutex_unlock(&self->lock);
    if (is_news)
        log_line(OSP_LOG_WARNING, "overspill.trace_file ends here: %s",
                 error ? strerror(error) : "it has as many spans as it may");
}
