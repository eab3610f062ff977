#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

static osp_logger current_logger;
static void *logger_context;

void osp_set_logger(osp_logger logger, void *context) {
    current_logger = logger;
    logger_context = context;
}

void log_line(osp_log_level level, const char *format, ...) {
    if (!current_logger)
        return;
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    current_logger(logger_context, level, line);
}
