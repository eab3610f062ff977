/* Bounded text, passed by value: key paths, and the parts of messages. */
#pragma once

typedef struct {
    char text[768];
} phrase;

/* Text that does not fit is cut between characters and ends in "...". */
__attribute__((format(printf, 1, 2))) phrase phrase_format(const char *format, ...);

/* Appends to a list separated by commas. */
void phrase_list(phrase *list, const char *item);

/* "section.name", or "name" in the top section, which is "". */
phrase phrase_path(const char *section, const char *name);
