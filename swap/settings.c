#include "swap/settings.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

bool offload_equal(const offload_settings *a, const offload_settings *b) {
    if (a->floor != b->floor || a->folder_count != b->folder_count)
        return false;
    for (size_t i = 0; i < a->folder_count; i++)
        if (strcmp(a->folders[i], b->folders[i]) != 0)
            return false;
    return true;
}

bool swap_settings_equal(const swap_settings *a, const swap_settings *b) {
    return offload_equal(&a->weights, &b->weights) && offload_equal(&a->optimizer, &b->optimizer) &&
           a->host_bytes == b->host_bytes && a->device_bytes == b->device_bytes &&
           a->threads == b->threads && a->io == b->io && a->block_bytes == b->block_bytes &&
           a->queue_depth == b->queue_depth;
}

static bool own_folders(offload_settings *offload) {
    bool complete = true;
    for (size_t i = 0; i < offload->folder_count; i++)
        complete &= (offload->folders[i] = strdup(offload->folders[i])) != NULL;
    return complete;
}

osp_status swap_settings_copy(swap_settings *copy, const swap_settings *original) {
    *copy = *original;
    bool complete = own_folders(&copy->weights);
    complete &= own_folders(&copy->optimizer);
    return complete ? OSP_OK : FAIL_NO_MEMORY();
}

void swap_settings_free(swap_settings *settings) {
    for (size_t i = 0; i < settings->weights.folder_count; i++)
        free(settings->weights.folders[i]);
    for (size_t i = 0; i < settings->optimizer.folder_count; i++)
        free(settings->optimizer.folders[i]);
}
