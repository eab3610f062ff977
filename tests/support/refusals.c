#include "tests/support/refusals.h"

#include <cJSON.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

static _Atomic refusal_kind refused_kind;
static _Atomic uint64_t calls, refused_number;

void refuse_call(refusal_kind kind, uint64_t number) {
    /* cJSON is a shared library, out of the linker's reach. */
    cJSON_InitHooks(&(cJSON_Hooks){malloc, free});
    calls = 0;
    refused_kind = kind;
    refused_number = number;
}

bool refusals_end(void) {
    bool came = calls >= refused_number;
    refused_number = 0;
    return came;
}

static bool refuses(refusal_kind kind) {
    if (!refused_number || kind != refused_kind || ++calls != refused_number)
        return false;
    errno = kind == REFUSE_MEMORY ? ENOMEM : EIO;
    return true;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists */
#define WRAP(kind, type, name, failure, parameters, arguments)                                     \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters {                                                                \
        return refuses(kind) ? (failure) : __real_##name arguments;                                \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
WRAP(REFUSE_MEMORY, void *, malloc, NULL, (size_t n), (n))
WRAP(REFUSE_MEMORY, void *, calloc, NULL, (size_t n, size_t each), (n, each))
WRAP(REFUSE_MEMORY, void *, realloc, NULL, (void *old, size_t n), (old, n))
WRAP(REFUSE_MEMORY, void *, aligned_alloc, NULL, (size_t step, size_t n), (step, n))
WRAP(REFUSE_MEMORY, char *, strdup, NULL, (const char *text), (text))
WRAP(REFUSE_MEMORY, int, vasprintf, -1, (char **text, const char *format, va_list values),
     (text, format, values))
WRAP(REFUSE_MEMORY, void *, mmap64, MAP_FAILED,
     (void *at, size_t n, int use, int flags, int fd, off_t offset), (at, n, use, flags, fd, offset))
WRAP(REFUSE_MEMORY, int, pthread_create, EAGAIN,
     (pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *context),
     (thread, how, run, context))

/* The mode of open is passed as any other integer is. */
WRAP(REFUSE_FILES, int, open64, -1, (const char *name, int flags, mode_t mode), (name, flags, mode))
WRAP(REFUSE_FILES, ssize_t, pread64, -1, (int fd, void *to, size_t n, off_t at), (fd, to, n, at))
WRAP(REFUSE_FILES, ssize_t, pwrite64, -1, (int fd, const void *from, size_t n, off_t at),
     (fd, from, n, at))
WRAP(REFUSE_FILES, int, fallocate64, -1, (int fd, int mode, off_t at, off_t n), (fd, mode, at, n))
WRAP(REFUSE_FILES, int, ftruncate64, -1, (int fd, off_t n), (fd, n))
WRAP(REFUSE_FILES, int, fsync, -1, (int fd), (fd))
WRAP(REFUSE_FILES, int, mkdir, -1, (const char *name, mode_t mode), (name, mode))
WRAP(REFUSE_FILES, int, rename, -1, (const char *from, const char *to), (from, to))
/* clang-format on */
