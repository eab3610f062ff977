#include "src/checkpoint/safetensors.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    safetensors_header header;
    if (safetensors_parse("shard", (const char *)data, size, size, &header) == OSP_OK)
        for (const safetensors_array *a = header.arrays; a < header.arrays + header.count; a++)
            if (a->offset > size || a->bytes > size - a->offset ||
                safetensors_find(&header, "", a->name) != a)
                abort();
    safetensors_free(&header);
    return 0;
}
