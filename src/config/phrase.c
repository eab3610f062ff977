#include "src/config/phrase.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

phrase phrase_format(const char *format, ...) {
    phrase result;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof result.text) {
        char *cut = result.text + sizeof result.text - sizeof "...";
        while (cut > result.text && (*cut & 0xC0) == 0x80)
            cut--;
        memcpy(cut, "...", sizeof "...");
    }
    return result;
}

void phrase_list(phrase *list, const char *item) {
    *list = phrase_format("%s%s%s", list->text, list->text[0] ? ", " : "", item);
}

phrase phrase_path(const char *section, const char *name) {
    return phrase_format("%s%s%s", section, section[0] ? "." : "", name);
}
