#include "cli/report.h"

#include "base/size.h"
#include "cli/progress.h"

#include <math.h>
#include <stdio.h>

#define LABEL "  %-32s "

void report_use_json(report *out) {
    if (!out->json)
        out->json = cJSON_CreateObject();
}

void report_section(report *out, const char *key, const char *label) {
    progress_clear();
    if (out->json)
        out->section = cJSON_AddObjectToObject(out->json, key);
    else
        printf("%s%s\n", out->started ? "\n" : "", label);
    out->started = true;
}

void report_word(report *out, const char *key, const char *label, const char *word) {
    if (out->json)
        cJSON_AddStringToObject(out->section, key, word);
    else
        printf(LABEL "%s\n", label, word);
}

void report_number(report *out, const char *key, const char *label, number_style style,
                   double number) {
    if (out->json)
        cJSON_AddNumberToObject(out->section, key, number);
    else if (isnan(number))
        printf(LABEL "unknown\n", label);
    else if (style == AS_COUNT)
        printf(LABEL "%.0f\n", label, number);
    else if (style == AS_SIZE)
        printf(LABEL "%s\n", label, SIZE_TEXT((uint64_t)number));
    else if (style == AS_RATE)
        printf(LABEL "%.2f GB/s\n", label, number / 1e9);
    else if (style == AS_SHARE)
        printf(LABEL "%.0f%%\n", label, 100 * number);
    else
        printf(LABEL "%.4g%s\n", label, number, style == AS_TIME ? " s" : "");
}

bool report_finish(report *out) {
    if (out->json) {
        char *text = cJSON_Print(out->json);
        puts(text);
        cJSON_free(text);
    }
    report_discard(out);
    return fflush(stdout) == 0 && !ferror(stdout);
}

void report_discard(report *out) {
    cJSON_Delete(out->json);
    *out = (report){0};
}
