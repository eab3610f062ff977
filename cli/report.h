/* A command's result, described once and printed either as text or as JSON. */
#pragma once

#include <cJSON.h>
#include <stdbool.h>

/* All zeros is a report in text, which prints as it goes. */
typedef struct {
    cJSON *json, *section;
    bool started;
} report;

/* How a number reads as text. JSON has it plain: bytes, bytes per second, seconds, a fraction. */
typedef enum {
    AS_COUNT,
    AS_REAL,
    AS_SIZE,
    AS_RATE,
    AS_TIME,
    AS_SHARE,
} number_style;

void report_use_json(report *out);

/* `key` names an entry in JSON, and `label` in text. Entries go into the latest section. */
void report_section(report *out, const char *key, const char *label);
void report_word(report *out, const char *key, const char *label, const char *word);
void report_number(report *out, const char *key, const char *label, number_style style,
                   double number);

/* One of these ends every report. The first returns false, with errno set, if stdout failed. */
bool report_finish(report *out);
void report_discard(report *out);
