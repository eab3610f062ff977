/* The program that test_mpi.c starts under mpirun: mpi_job MODE FOLDER.
 *
 *   world   Overspill starts MPI and ends it.
 *   own     The program does, without threads, and passes a communicator of its own.
 *   stall   Rank 1 never opens its engine.
 */
#include "tests/ranks/least_squares.h"

#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void check(osp_status status) {
    if (status == OSP_OK)
        return;
    printf("error: %s\n", osp_last_error());
    exit(1);
}

static void stall(const osp_communicator *world) {
    osp_config *config;
    osp_engine *engine;
    check(osp_config_parse("{\"overspill\": {\"timeout_s\": 1}}", &config));
    while (world->rank == 1)
        pause();
    check(osp_open(config, &(osp_options){.communicator = world}, &engine));
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    bool own = strcmp(argv[1], "own") == 0;
    MPI_Comm reversed;
    if (own) {
        int rank;
        MPI_Init(&argc, &argv);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    }
    osp_communicator world;
    check(osp_mpi_communicator(own ? &reversed : NULL, &world));
    if (strcmp(argv[1], "stall") == 0)
        stall(&world);
    uint64_t digest;
    check(least_squares_check(&world, argv[2], &digest));
    if (world.rank == 0)
        printf("%" PRIx64 "\n", digest);
    world.close(world.context);
    return own ? MPI_Finalize() : 0;
}
