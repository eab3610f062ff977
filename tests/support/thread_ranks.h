/* A job whose ranks are threads of the test, joined by a communicator in memory.
 *
 * As over a network, a collective fails once a rank has closed its end or the time is up. It also
 * fails if the ranks make different calls, which a real transport might not notice. */
#pragma once

#include "base/error.h"

enum {
    MOST_RANKS = 8
};

typedef struct {
    int size;
    int nodes[MOST_RANKS]; /* osp_communicator.node, by rank; all zeros is one node */
    bool one_thread;
} job_shape;

typedef struct {
    saved_error of[MOST_RANKS];
} rank_results;

/* It must return its failures, since only the test's own thread may fail an assertion. */
typedef osp_status rank_main(const osp_communicator *world, void *context);

/* Returns when every rank has returned and every part of the communicator is closed. */
rank_results run_ranks(job_shape shape, rank_main *each, void *context);

/* The same, and every rank must succeed. */
void expect_ranks_ok(job_shape shape, rank_main *each, void *context);
