#include "tests/ranks/least_squares.h"

#include "base/error.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The shared library keeps its error_set to itself. */
#define WRONG(...) (fprintf(stderr, __VA_ARGS__), OSP_ERROR_CORRUPT)

enum {
    TENSORS = 3,
    TOTAL = 100001 + 1 + 700,
    STEPS = 3,
};

static const int64_t SIZES[TENSORS] = {100001, 1, 700};

/* The mean over samples [first, end) of the gradient of (weight - target)^2 / 2. */
static osp_status add_gradient(osp_engine *engine, osp_tensor id, int first, int end,
                               float *gradient) {
    const void *leased;
    TRY(osp_acquire(engine, &id, 1, NULL, &leased));
    for (int64_t i = 0; i < SIZES[id]; i++) {
        double sum = 0;
        for (int sample = first; sample < end; sample++)
            sum += ((const float *)leased)[i] - (double)((i + 3) * (sample + 5) % 17) / 9;
        gradient[i] = (float)(sum / (end - first));
    }
    TRY(osp_release(engine, &id, 1, NULL));
    return osp_grad_add(engine, id, gradient, NULL);
}

static osp_status train(osp_engine *engine, int first, int end, bool on_disk, float *values) {
    for (osp_tensor id = 0, added; id < TENSORS; id++)
        TRY(osp_tensor_add(engine, OSP_FP32, &SIZES[id], 1, NULL, &added));
    TRY(osp_commit(engine));
    for (int step = 0; step < STEPS; step++) {
        for (osp_tensor id = TENSORS; id-- > 0;)
            TRY(add_gradient(engine, id, first, end, values));
        TRY(osp_step(engine, NULL, 0, NULL));
    }
    for (osp_tensor id = 0; id < TENSORS; values += SIZES[id++])
        TRY(osp_read(engine, id, OSP_WEIGHTS, 0, (uint64_t)SIZES[id], values));
    osp_statistics stats;
    TRY(osp_stats(engine, &stats));
    if (on_disk && stats.disk_read_bytes == 0)
        return WRONG("nothing came from disk\n");
    return osp_sync(engine);
}

/* With no communicator, one rank takes all the samples. */
static osp_status run(const osp_communicator *world, int samples, int stage, const char *folder,
                      float *values) {
    char offload[4200] = "{\"device\": \"cpu\"}", text[9000];
    if (folder)
        snprintf(offload, sizeof offload, "{\"device\": \"nvme\", \"nvme_path\": \"%s\"}", folder);
    snprintf(text, sizeof text,
             "{\"optimizer\": {\"type\": \"AdamW\", \"params\": {\"lr\": 0.1, \"eps\": 0.01}},"
             "\"gradient_clipping\": 100, \"overspill\": {\"host_memory\": \"%s\"},"
             "\"zero_optimization\": {\"stage\": %d, \"offload_param\": %s,"
             "\"offload_optimizer\": %s}}",
             folder ? "640KiB" : "16MiB", stage, offload, offload);
    osp_config *config;
    TRY(osp_config_parse(text, &config));
    osp_engine *engine = NULL;
    osp_status status = osp_open(config, &(osp_options){.communicator = world}, &engine);
    osp_config_free(config);
    if (status == OSP_OK)
        status = train(engine, world ? world->rank : 0, world ? world->rank + 1 : samples,
                       folder && stage > 0, values);
    osp_close(engine);
    return status;
}

static osp_status compare_runs(const osp_communicator *world, const char *folder, float *expected,
                               float *got, uint64_t *digest) {
    TRY(run(NULL, world->size, 0, NULL, expected));
    for (int i = 0; i < 8; i++) {
        TRY(run(world, world->size, i / 2, i % 2 ? folder : NULL, got));
        for (size_t at = 0; at < TOTAL; at++)
            if (!(fabsf(got[at] - expected[at]) <= 1e-6F))
                return WRONG("stage %d: weight %zu is %.9g, not %.9g\n", i / 2, at, got[at],
                             expected[at]);
        for (size_t at = 0; at < TOTAL * sizeof *got; at++)
            *digest = *digest * 31 + ((const unsigned char *)got)[at];
    }
    return OSP_OK;
}

osp_status least_squares_check(const osp_communicator *world, const char *folder,
                               uint64_t *digest) {
    float *values = calloc(2 * TOTAL, sizeof *values);
    if (!values)
        return OSP_ERROR_MEMORY;
    *digest = 0;
    osp_status status = compare_runs(world, folder, values, values + TOTAL, digest);
    free(values);
    return status;
}
