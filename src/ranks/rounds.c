/* Rounds: how ranks that want different things still make the same transfers in the same order.
 * Each rank posts what it wants, all apply one rule to the same notices, and so all serve it. */
#include "src/ranks/ranks.h"

#include "base/clock.h"
#include "swap/ordering.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static bool same_notice(const notice *a, const notice *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* Serves each distinct gather and read once. A gather's words[0] says that it is no prefetch. */
static osp_status serve_fetches(osp_engine *engine, void *values, bool *any) {
    ranks *self = engine->ranks;
    const notice *all = self->requests, *end = all + self->team.size;
    for (const notice *asked = all; asked < end; asked++) {
        bool first = asked->kind == WANTS_GATHER || asked->kind == WANTS_READ, needed = false;
        for (const notice *other = all; other < end && first; other++) {
            bool alike = asked->kind == WANTS_GATHER
                             ? other->kind == WANTS_GATHER && other->subject == asked->subject
                             : same_notice(other, asked);
            first = !(alike && other < asked);
            needed |= alike && other->words[0];
        }
        if (!first)
            continue;
        *any = true;
        if (asked->kind == WANTS_GATHER)
            TRY(serve_gather(&self->units[asked->subject], needed));
        else
            TRY(serve_read(engine, asked,
                           same_notice(asked, &all[self->team.rank]) ? values : NULL));
    }
    return OSP_OK;
}

/* The last unit that is asked for: a rank that skipped it in the backward pass waits there for the
 * others, so that each unit is summed once. */
static const notice *choose_reduce(const ranks *self) {
    const notice *chosen = NULL;
    for (const notice *n = self->requests; n < self->requests + self->team.size; n++)
        if (n->kind == WANTS_REDUCE && (!chosen || n->subject > chosen->subject))
            chosen = n;
    return chosen;
}

typedef struct {
    char text[300];
} description;

static const char *const place_names[] = {
    [AT_COMMIT] = "commits its model",   [AT_STEP] = "takes a step",
    [AT_SAVE] = "saves a checkpoint",    [AT_LOAD] = "loads a checkpoint",
    [AT_EXPORT] = "exports its weights",
};

static description describe(const osp_engine *engine, const notice *n) {
    description words;
    const tensor *t = n->subject < engine->pager.count ? engine->pager.tensors[n->subject] : NULL;
    if (n->kind == AT_WRITE)
        snprintf(words.text, sizeof words.text,
                 "writes %" PRIu64 " elements from %" PRIu64 " of %.200s (%" PRIu64 " in all)",
                 n->words[2], n->words[1], t ? t->role.name : "an unknown tensor", n->words[3]);
    else
        snprintf(words.text, sizeof words.text, "%s", place_names[n->kind]);
    return words;
}

static osp_status check_same_place(osp_engine *engine) {
    ranks *self = engine->ranks;
    const notice *first = &self->requests[0];
    for (int rank = 1; rank < self->team.size; rank++) {
        const notice *other = &self->requests[rank];
        if (same_notice(first, other))
            continue;
        if (first->kind == AT_STEP && other->kind == AT_STEP)
            return TEAM_FAIL(&self->team,
                             "ranks 0 and %d take a step with different parameter groups or "
                             "hyperparameters, such as the learning rate",
                             rank);
        return TEAM_FAIL(&self->team,
                         "the ranks disagree on their tensors or on the order of their calls: "
                         "rank 0 %s, but rank %d %s",
                         describe(engine, first).text, rank, describe(engine, other).text);
    }
    return OSP_OK;
}

static osp_status run_round(osp_engine *engine, const notice *mine, void *values, bool *granted) {
    ranks *self = engine->ranks;
    TRY(team_meet(&self->team, mine));
    memcpy(self->requests, self->team.notices, (size_t)self->team.size * sizeof *mine);
    bool fetched = false;
    TRY(serve_fetches(engine, values, &fetched));
    if (fetched) {
        *granted = mine->kind == WANTS_GATHER || mine->kind == WANTS_READ;
        return OSP_OK;
    }
    const notice *reduce = choose_reduce(self);
    if (reduce) {
        *granted = same_notice(mine, reduce);
        return serve_reduce(&self->units[reduce->subject]);
    }
    /* All are waiting. Those at a sync go on, and the rest wait for them to come again. */
    *granted = mine->kind == AT_SYNC;
    for (int rank = 0; rank < self->team.size; rank++)
        if (self->requests[rank].kind == AT_SYNC)
            return OSP_OK;
    *granted = true;
    return check_same_place(engine);
}

osp_status ranks_request(osp_engine *engine, const notice *mine, void *values) {
    for (bool granted = false; !granted;)
        TRY(run_round(engine, mine, values, &granted));
    return OSP_OK;
}

/* ---- The agreed transfers ---- */

osp_status transfer_submit(osp_engine *engine, job *work,
                           osp_status (*run)(lane *, void *, uint64_t), void *context) {
    ranks *self = engine->ranks;
    work->run = run;
    work->context = context;
    if (!self->team.one_thread)
        return lanes_submit(&self->worker, work, 0, 1, JOB_URGENT);
    TRY(order_set_gate(engine->pager.device, &work->gate));
    double start_s = clock_seconds();
    osp_status status = run(&(lane){.gate = work->gate}, context, 0);
    lanes_note_wait(&self->worker, OSP_WAIT_RANKS, start_s);
    return status;
}

static bool count_sent(ranks *self, group_kind group, size_t bytes) {
    uint64_t total = (uint64_t)(self->team.groups[group].size - 1) * bytes;
    self->sent_bytes[group] += total;
    return total > 0;
}

osp_status transfer_all_gather(ranks *self, group_kind group, char *buffer, size_t bytes) {
    return count_sent(self, group, bytes)
               ? self->fabric->all_gather(self->fabric, group, buffer, bytes)
               : OSP_OK;
}

osp_status transfer_all_to_all(ranks *self, group_kind group, const char *send, char *receive,
                               size_t bytes) {
    return count_sent(self, group, bytes)
               ? self->fabric->all_to_all(self->fabric, group, send, receive, bytes)
               : OSP_OK;
}
