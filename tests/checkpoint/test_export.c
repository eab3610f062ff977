/* osp_export, read back with plain file calls. */
#include "src/checkpoint/paths.h"
#include "tests/support/caller.h"
#include "tests/support/scratch.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* One of the writer's buffers is used twice, and the file ends within a block. */
    ELEMENTS = 9 * 1000 * 1000 + 1,
};

/* Whole numbers that bf16 rounds and fp16 holds. */
static int value_at(size_t i) {
    return 1024 + (int)(i % 1021);
}

static osp_engine *engine_with_masters(void) {
    osp_config *config = config_of(
        &(setup){.weights = OSP_TIER_DISK, .optimizer = OSP_TIER_DISK, .host_bytes = 16 * MIB});
    osp_engine *engine;
    osp_tensor id;
    EXPECT_OK(osp_open(config, NULL, &engine));
    osp_config_free(config);
    EXPECT_OK(
        osp_tensor_add(engine, OSP_BF16, &(int64_t){ELEMENTS}, 1, &(osp_role){.name = "w"}, &id));
    EXPECT_OK(osp_commit(engine));
    float *masters = malloc(ELEMENTS * sizeof *masters);
    cr_assert(masters);
    for (size_t i = 0; i < ELEMENTS; i++)
        masters[i] = (float)value_at(i);
    EXPECT_OK(osp_write(engine, id, OSP_MASTER, 0, ELEMENTS, masters));
    free(masters);
    return engine;
}

Test(export, a_large_tensor_is_converted_from_its_masters) {
    osp_engine *engine = engine_with_masters();
    path file = path_join(scratch_folder(), "model.safetensors");
    EXPECT_OK(osp_export(engine, file.text,
                         &(osp_checkpoint_options){.convert = true, .dtype = OSP_FP16}));
    osp_close(engine);

    char *contents;
    size_t length;
    uint64_t header_bytes;
    EXPECT_OK(path_read(file.text, GIB, &contents, &length));
    memcpy(&header_bytes, contents, sizeof header_bytes);
    cr_assert_eq(length, sizeof header_bytes + header_bytes + ELEMENTS * sizeof(uint16_t));
    const uint16_t *halves = (const uint16_t *)(contents + sizeof header_bytes + header_bytes);
    size_t wrong = 0;
    for (size_t i = 0; i < ELEMENTS; i++)
        wrong += halves[i] != 0x6400 + value_at(i) - 1024; /* 0x6400 is 1024, where a unit is 1 */
    cr_assert_eq(wrong, 0);
    free(contents);
}
