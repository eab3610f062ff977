#include "cli/progress.h"

#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#define ERASE_LINE "\r\033[K"

static bool visible;

void progress_show(const char *stage, double fraction) {
    static const char bar[] = "##############################";
    const int width = sizeof bar - 1;
    visible = isatty(STDERR_FILENO);
    if (visible)
        fprintf(stderr, ERASE_LINE "%-20s [%-*.*s] %3.0f%%", stage, width, (int)(fraction * width),
                bar, 100 * fraction);
}

void progress_clear(void) {
    if (visible)
        fputs(ERASE_LINE, stderr);
    visible = false;
}
