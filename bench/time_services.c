/* The C side of bench/services.py: times the public calls on a synthetic model, and prints JSON.
 *
 *     time_services FOLDER PARAMETERS OFFLOAD HOST_MEMORY
 *
 * Its ranks are those of MPI. */
#include "base/clock.h"
#include "base/error.h"
#include "bench/model.h"
#include "src/checkpoint/paths.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    ROUNDS = 3
};

static osp_status save(model *net) {
    return osp_save(net->engine, net->job->folder, "timed", NULL);
}

static osp_status load(model *net) {
    return osp_load(net->engine, net->job->folder, NULL, NULL);
}

static osp_status export(model *net) {
    return osp_export(net->engine, path_join(net->job->folder, "model.safetensors").text, NULL);
}

static osp_status generate(model *net) {
    TRY(model_forward(net));
    return osp_sync(net->engine);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static osp_status median_seconds(model *net, osp_status (*service)(model *), double *median) {
    double seconds[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        double start = clock_seconds();
        TRY(service(net));
        seconds[i] = clock_seconds() - start;
    }
    qsort(seconds, ROUNDS, sizeof *seconds, ascending);
    *median = seconds[ROUNDS / 2];
    return OSP_OK;
}

static osp_status time_all(model *net) {
    double steps, saves, loads, exports, tokens;
    TRY(model_train(net));
    TRY(model_train(net));
    TRY(median_seconds(net, model_train, &steps));
    TRY(osp_wait(net->engine));
    TRY(median_seconds(net, save, &saves));
    TRY(median_seconds(net, load, &loads));
    TRY(median_seconds(net, export, &exports));
    TRY(median_seconds(net, generate, &tokens));
    if (net->job->ranks->rank == 0)
        printf("{\"step\": %g, \"save\": %g, \"load\": %g, \"export\": %g, \"token\": %g}\n", steps,
               saves, loads, exports, tokens);
    return OSP_OK;
}

static void show_nothing(const char *stage, double fraction) {
    (void)stage, (void)fraction;
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fputs("bench/services.py runs this program\n", stderr);
        return 2;
    }
    osp_communicator ranks;
    workload job = {
        .folder = argv[1],
        .parameters = strtoull(argv[2], NULL, 10),
        .offload = strcmp(argv[3], "cpu") == 0 ? OSP_TIER_HOST : OSP_TIER_DISK,
        .host_memory = argv[4],
        .dtype = OSP_BF16,
        .accumulation_steps = 1,
        .ranks = &ranks,
    };
    model net = {0};
    osp_status status = osp_mpi_communicator(NULL, &ranks);
    if (status == OSP_OK) {
        status = model_open(&job, show_nothing, &net);
        ranks.close(ranks.context);
    }
    if (status == OSP_OK)
        status = time_all(&net);
    if (status != OSP_OK)
        fprintf(stderr, "time_services: %s\n", osp_last_error());
    model_close(&net);
    return status != OSP_OK;
}
