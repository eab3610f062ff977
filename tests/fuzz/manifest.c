#include "src/checkpoint/manifest.h"
#include "tests/fuzz/fuzz.h"

#include <inttypes.h>
#include <stdio.h>

/* Or no input would get past the checksum. */
static void seal(char *text, size_t size) {
    static const char key[] = "\"checksum\":\t\"";
    char *digits = strstr(text, key), sum[17];
    if (!digits || strlen(digits += strlen(key)) < 16)
        return;
    memset(digits, '0', 16);
    snprintf(sum, sizeof sum, "%016" PRIx64, checkpoint_checksum(text, size));
    memmove(digits, sum, 16);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = as_text(data, size);
    seal(text, size);
    manifest parsed;
    if (manifest_parse("manifest", text, size, &parsed) == OSP_OK)
        for (size_t i = 0; i < parsed.count; i++)
            if (manifest_find(&parsed, parsed.tensors[i].name) != &parsed.tensors[i])
                abort();
    manifest_free(&parsed);
    free(text);
    return 0;
}
