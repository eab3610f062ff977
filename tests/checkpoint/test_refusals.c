/* Whichever allocation or call on a file fails, a job ends in a clean error or the right result. */
#include "src/checkpoint/paths.h"
#include "tests/support/caller.h"
#include "tests/support/refusals.h"
#include "tests/support/scratch.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    TENSORS = 2,
    MOST = 2 * GRAIN_ELEMENTS + 1,
};

static const int64_t SIZES[TENSORS] = {MOST, 3};

typedef struct {
    float masters[TENSORS][MOST];
} outcome;

/* The job itself allocates nothing, so that every refusal falls on the library. */
static path checkpoints, exported;
static char config_text[2 * PATH_MAX];
static osp_config *config;
static osp_engine *engine;
static osp_tensor ids[TENSORS];
static outcome at_save[2], at_end, found;

static osp_status start(void) {
    TRY(osp_config_parse(config_text, &config));
    TRY(osp_open(config, NULL, &engine));
    for (size_t i = 0; i < TENSORS; i++)
        TRY(osp_tensor_add(engine, OSP_FP32, &SIZES[i], 1, &(osp_role){0}, &ids[i]));
    return osp_commit(engine);
}

static void finish(void) {
    osp_close(engine);
    osp_config_free(config);
    engine = NULL;
    config = NULL;
}

static osp_status read_masters(outcome *into) {
    for (size_t i = 0; i < TENSORS; i++)
        TRY(osp_read(engine, ids[i], OSP_MASTER, 0, SIZES[i], into->masters[i]));
    return OSP_OK;
}

static osp_status step(void) {
    static float gradient[MOST];
    for (size_t i = 0; i < TENSORS; i++) {
        const void *weights;
        osp_blob saved;
        TRY(osp_acquire(engine, &ids[i], 1, NULL, &weights));
        TRY(osp_blob_put(engine, weights, SIZES[i] * sizeof(float), NULL, &saved));
        TRY(osp_release(engine, &ids[i], 1, NULL));
        TRY(osp_blob_take(engine, saved, gradient, NULL));
        TRY(osp_blob_drop(engine, saved));
        for (int64_t j = 0; j < SIZES[i]; j++)
            gradient[j] += (float)(j % 7 - 3);
        TRY(osp_grad_add(engine, ids[i], gradient, NULL));
    }
    return osp_step(engine, NULL, 0, NULL);
}

/* A call that fails for its own files must leave an engine on which it then succeeds. */
#define TRY_TWICE(call)                                                                            \
    TRY((call) == OSP_OK ? OSP_OK : osp_wait(engine) ? osp_wait(engine) : (call))

static osp_status job(outcome *saved, int *saves) {
    TRY(start());
    for (*saves = 0; *saves < 2; ++*saves) {
        TRY(step());
        TRY(read_masters(&saved[*saves]));
        TRY_TWICE(osp_save(engine, checkpoints.text, "tag", NULL));
    }
    TRY(step());
    TRY_TWICE(osp_load(engine, checkpoints.text, NULL, NULL));
    TRY_TWICE(osp_export(engine, exported.text, NULL));
    TRY(step());
    return read_masters(&found);
}

static bool found_is(const outcome *expected) {
    return memcmp((const char *)&found, (const char *)expected, sizeof found) == 0;
}

static void expect_a_whole_checkpoint(uint64_t number) {
    EXPECT_OK(start());
    EXPECT_OK(osp_load(engine, checkpoints.text, NULL, NULL));
    EXPECT_OK(read_masters(&found));
    finish();
    cr_assert(found_is(&at_save[0]) || found_is(&at_save[1]), "call %" PRIu64, number);
}

static void refuse_each_call(refusal_kind kind) {
    checkpoints = path_join(scratch_folder(), "checkpoints");
    exported = path_join(scratch_folder(), "model/model.safetensors");
    snprintf(
        config_text, sizeof config_text,
        "{'optimizer': {'type': 'AdamW'}, 'activation_checkpointing': {'cpu_checkpointing': 1},"
        "'overspill': {'host_memory': '720KiB', 'io': 'threads'}, 'zero_optimization': {"
        "'stage': 3, 'offload_param': {'device': 'nvme', 'nvme_path': '%s'},"
        "'offload_optimizer': {'device': 'nvme', 'nvme_path': '%s'}}}",
        scratch_folder(), scratch_folder());
    int saves;
    EXPECT_OK(job(at_save, &saves));
    finish();
    at_end = found;

    int files = open_files(), errors = 0;
    uint64_t number = 0;
    for (bool came = true; came;) {
        static outcome ignored[2];
        saves = -1;
        refuse_call(kind, number += 10 / SEEDS(10));
        osp_status status = job(ignored, &saves);
        bool named = strlen(osp_last_error()) > 10;
        finish();
        came = refusals_end();
        cr_assert(status == OSP_OK ? found_is(&at_end) : came && named, "call %" PRIu64 ": %d, %s",
                  number, status, osp_last_error());
        cr_assert_eq(open_files(), files, "call %" PRIu64, number);
        errors += status != OSP_OK;
        if (status != OSP_OK && (saves == 0 || saves == 1))
            expect_a_whole_checkpoint(number);
    }
    cr_assert(errors > SEEDS(20) && number > (uint64_t)errors + 20, "%d of %" PRIu64, errors,
              number);
}

Test(refusals, of_any_allocation, .timeout = 600) {
    refuse_each_call(REFUSE_MEMORY);
}

Test(refusals, of_any_call_on_a_file, .timeout = 600) {
    refuse_each_call(REFUSE_FILES);
}
