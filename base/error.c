#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[ERROR_MESSAGE_BYTES];

const char *osp_last_error(void) {
    return message;
}

void error_set(const char *format, ...) {
    char text[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
}

void error_save(saved_error *saved, osp_status status) {
    if (saved->status != OSP_OK || status == OSP_OK)
        return;
    saved->status = status;
    memcpy(saved->message, message, sizeof message);
}

osp_status error_restore(const saved_error *saved) {
    if (saved->status != OSP_OK)
        memcpy(message, saved->message, sizeof message);
    return saved->status;
}
