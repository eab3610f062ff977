/* An attempt: work on files that may be refused without harm to the engine.
 *
 * A failed transfer normally ends the lanes for good, and a failed call ends all ranks. Here the
 * first failure is only kept, later steps are skipped, and the ranks learn of it when they agree.
 */
#pragma once

#include "src/ranks/team.h"

typedef struct {
    lanes *workers;
    team *others; /* NULL with one rank */
    const osp_checkpoint_options *options;

    atomic_bool refused;
    saved_error refusal; /* written only by whoever sets `refused` */
} attempt;

void attempt_note(attempt *self, osp_status status);

#define ATTEMPT(self, call) attempt_note(self, (self)->refused ? OSP_OK : (call))

/* Meets, and refuses the attempt on all ranks if it is refused on any, or if their digests differ.
 * It fails only where the ranks cannot go on. */
osp_status attempt_agree(attempt *self, uint64_t digest);

/* A pass over `count` arrays, shared among the lanes in parts. */
typedef struct {
    const char *stage; /* for progress; NULL for none */
    size_t count;
    uint64_t (*elements_of)(void *context, size_t array);
    /* Its failure refuses the attempt. It has twice an update's scratch for each element. */
    osp_status (*run)(lane *worker, void *context, size_t array, uint64_t first, uint64_t count);
    void *context;
    bool uninterruptible;
    bool only_checks; /* it keeps nothing, so its parts can be long enough to fill the scratch */
} sweep;

/* Parts start at a grain. Unless it only checks, they lie within one chunk. */
void attempt_sweep(attempt *self, const sweep *pass);

void attempt_report(const attempt *self, const char *stage, double fraction);
