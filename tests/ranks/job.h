/* What the tests of many ranks share: a job that every rank runs, and what each made of it. */
#pragma once

#include "tests/support/caller.h"
#include "tests/support/thread_ranks.h"

#define STAGE(number) "\"stage\": " #number
#define HPZ STAGE(3) ", \"zero_hpz_partition_size\": 2"
#define QUANTIZED ", \"zero_quantized_weights\": true, \"zero_quantized_gradients\": true"

static const char *const STAGES[] = {STAGE(0), STAGE(1), STAGE(2), STAGE(3)};

/* Ranks are dealt to nodes in turn, so that their order is not that of the shards. */
#define TWO_BY_TWO ((job_shape){4, {1, 2, 1, 2}, false})

typedef struct rank_job rank_job;

struct rank_job {
    job_shape shape;
    setup given;
    /* Optional. Changes one rank's setup. */
    void (*vary)(setup *given, int rank);
    /* Follows the commit. NULL trains for JOB_STEPS. */
    osp_status (*work)(caller *self, int rank);

    /* By rank. `digests` covers all that a rank saw, and `states` only where it ended. */
    uint64_t digests[MOST_RANKS], states[MOST_RANKS];
    osp_statistics stats[MOST_RANKS];
};

rank_results job_try(rank_job *job);

/* Every rank must succeed, and end in one state. Returns a digest of the whole job. */
uint64_t job_run(rank_job *job);

/* Every rank must fail with this text. */
void job_expect_error(rank_job job, const char *text);

/* Budgets under which these ranks keep much of the small model on disk. */
setup on_disk(setup given);
