#include "base/size.h"

#include <math.h>
#include <stdio.h>

size_text size_format(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    /* Whole numbers only: printf would write a fraction with the locale's decimal mark. */
    unsigned hundredths = (unsigned)ceil(value * 100);
    size_text result;
    if (hundredths % 100)
        snprintf(result.text, sizeof result.text, "%u.%02u%s", hundredths / 100, hundredths % 100,
                 units[unit]);
    else
        snprintf(result.text, sizeof result.text, "%u%s", hundredths / 100, units[unit]);
    return result;
}
