/* The one error convention: return a status, and leave the cause in a thread-local message. */
#pragma once

#include <overspill/overspill.h>

enum {
    ERROR_MESSAGE_BYTES = 1024
};

/* Sets this thread's message. An argument may be osp_last_error(), to add context to it. */
__attribute__((format(printf, 1, 2))) void error_set(const char *format, ...);

/* A macro, so that the static analyser sees which status comes back. */
#define FAIL(status, ...) (error_set(__VA_ARGS__), (status))

#define FAIL_NO_MEMORY() FAIL(OSP_ERROR_MEMORY, "out of memory")

#define TRY(call)                                                                                  \
    do {                                                                                           \
        osp_status tried_ = (call);                                                                \
        if (tried_ != OSP_OK)                                                                      \
            return tried_;                                                                         \
    } while (0)

/* A failure kept for another thread or a later call. */
typedef struct {
    osp_status status;
    char message[ERROR_MESSAGE_BYTES];
} saved_error;

/* Keeps `status` and this thread's message, unless an earlier failure is kept already. */
void error_save(saved_error *saved, osp_status status);

/* Makes the kept failure, if any, this thread's, and returns its status. */
osp_status error_restore(const saved_error *saved);
