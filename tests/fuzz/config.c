#include "tests/fuzz/fuzz.h"

#include <overspill/overspill.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = as_text(data, size), *tidied;
    osp_config *config, *again;
    if (osp_config_parse(text, &config) == OSP_OK) {
        osp_training training;
        if (osp_config_training(config, 1 + (int)(size % 4), &training) == OSP_OK)
            osp_schedule_lr(&training.schedule, (int64_t)size);
        /* What was accepted must be accepted in its plainest spelling too. */
        if (osp_config_json(config, &tidied) != OSP_OK ||
            osp_config_parse(tidied, &again) != OSP_OK)
            abort();
        osp_config_free(again);
        osp_config_free(config);
        free(tidied);
    }
    free(text);
    return 0;
}
