/* The ranks of a job: who they are, and how they agree.
 *
 * Every agreement is one all-gather of fixed-size notices, a meeting. A rank that fails answers its
 * next meeting with that news, so nothing may fail between a meeting and the transfers it agrees.
 */
#pragma once

#include "base/error.h"
#include "src/config.h"
#include "swap/pager.h"

typedef enum {
    /* Requests, which the other ranks serve. */
    WANTS_GATHER,
    WANTS_READ,
    WANTS_REDUCE,
    /* Places at which a rank waits for the others. */
    AT_SYNC,
    AT_WRITE,
    AT_COMMIT,
    AT_STEP,
    AT_SAVE,
    AT_LOAD,
    AT_EXPORT,
    /* Answers. */
    SAYS_READY,
    SAYS_FAILED,
} notice_kind;

typedef struct {
    uint32_t kind;
    uint32_t subject; /* a unit or a tensor */
    uint64_t words[7];
} notice;

typedef enum {
    GROUP_NODE,   /* the ranks of this node */
    GROUP_ACROSS, /* the ranks that have this rank's place in their nodes */
    GROUP_COUNT,
} group_kind;

typedef struct {
    int rank, size;
    osp_communicator control, groups[GROUP_COUNT];
    bool one_thread;
    /* Shards lie in order of (place in node, node), so that both gathers are in place. The shards
     * of one GROUP_ACROSS are thus together: a segment. */
    int position;
    int *rank_at; /* by position */
    sharers sharers;
    bool devices_shared; /* on any rank */
    notice *notices;     /* of the latest meeting, by rank */
    lanes *worker;       /* which counts the waits; NULL while the team opens */
    bool broken;         /* no more meetings: all ranks know of a failure, or cannot be reached */
} team;

/* Call team_close even if this fails. */
osp_status team_open(team *self, const osp_communicator *world, const rank_settings *settings,
                     const pager *local);
void team_close(team *self);

/* The status for what a communicator's function returned. */
osp_status transport_status(const char *failure);

osp_status team_meet(team *self, const notice *mine);

/* Meets, and ORs all ranks' words into `words`. */
osp_status team_merge(team *self, uint64_t *words, size_t count);

/* Meets, to learn that no rank has failed. */
osp_status team_check(team *self);

/* Sums in rank order. */
osp_status team_sum(team *self, double *value);

/* These two must follow a meeting, with nothing between that can fail. */
osp_status team_broadcast(team *self, void *buffer, size_t bytes, int root);
osp_status team_all_gather(team *self, void *buffer, size_t bytes);

/* Fails on every rank, naming the first difference, unless all ranks give the same lines. */
osp_status team_compare(team *self, const char *what, const char *lines);

/* Tells the other ranks of this thread's latest error, unless they know. */
void team_announce(team *self);

/* For an error that every rank finds in the same meeting. */
#define TEAM_FAIL(self, ...) ((self)->broken = true, FAIL(OSP_ERROR_RANKS, __VA_ARGS__))
