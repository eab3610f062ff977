/* libFuzzer targets for all that reads users' files. `./dev fuzz` runs them. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The caller frees it. */
static inline char *as_text(const uint8_t *data, size_t size) {
    char *text = calloc(size + 1, 1);
    if (!text)
        abort();
    return memcpy(text, data, size);
}
