#include "src/collectives.h"

#include <string.h>

static osp_status all_gather(const collectives *self, const void *mine, void *all, size_t bytes) {
    (void)self;
    memcpy(all, mine, bytes);
    return OSP_OK;
}

const collectives collectives_one_rank = {.rank = 0, .size = 1, .all_gather = all_gather};
