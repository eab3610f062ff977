#include "src/ranks/team.h"

#include "base/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

osp_status transport_status(const char *failure) {
    if (!failure)
        return OSP_OK;
    return FAIL(OSP_ERROR_RANKS,
                "another rank has ended, or has not answered within overspill.timeout_s: %s",
                failure);
}

static osp_status control_status(team *self, const char *failure, double start_s) {
    if (self->worker)
        lanes_note_wait(self->worker, OSP_WAIT_RANKS, start_s);
    self->broken |= failure != NULL;
    return transport_status(failure);
}

osp_status team_broadcast(team *self, void *buffer, size_t bytes, int root) {
    double start_s = clock_seconds();
    return control_status(self, self->control.broadcast(self->control.context, buffer, bytes, root),
                          start_s);
}

osp_status team_all_gather(team *self, void *buffer, size_t bytes) {
    double start_s = clock_seconds();
    return control_status(self, self->control.all_gather(self->control.context, buffer, bytes),
                          start_s);
}

osp_status team_meet(team *self, const notice *mine) {
    char message[ERROR_MESSAGE_BYTES] = {0};
    if (mine->kind == SAYS_FAILED)
        snprintf(message, sizeof message, "%s", osp_last_error());
    self->notices[self->rank] = *mine;
    TRY(team_all_gather(self, self->notices, sizeof *mine));
    for (int rank = 0; rank < self->size; rank++) {
        if (self->notices[rank].kind == SAYS_FAILED) {
            TRY(team_broadcast(self, message, sizeof message, rank));
            return TEAM_FAIL(self, "rank %d failed: %s", rank, message);
        }
    }
    return OSP_OK;
}

osp_status team_merge(team *self, uint64_t *words, size_t count) {
    notice mine = {.kind = SAYS_READY};
    for (size_t first = 0; first < count; first += LENGTH(mine.words)) {
        size_t length = size_min(count - first, LENGTH(mine.words));
        memcpy(mine.words, words + first, length * sizeof *words);
        TRY(team_meet(self, &mine));
        for (int rank = 0; rank < self->size; rank++)
            for (size_t i = 0; i < length; i++)
                words[first + i] |= self->notices[rank].words[i];
    }
    return OSP_OK;
}

osp_status team_check(team *self) {
    return team_meet(self, &(notice){.kind = SAYS_READY});
}

osp_status team_sum(team *self, double *value) {
    notice mine = {.kind = SAYS_READY};
    memcpy(mine.words, value, sizeof *value);
    TRY(team_meet(self, &mine));
    *value = 0;
    for (int rank = 0; rank < self->size; rank++) {
        double theirs;
        memcpy(&theirs, self->notices[rank].words, sizeof theirs);
        *value += theirs;
    }
    return OSP_OK;
}

static int line_length(const char *line) {
    return (int)size_min(strcspn(line, "\n"), 300);
}

/* Writes the first line in which two texts differ, if any, into `difference`. */
static bool describe_difference(const char *first, const char *mine, int rank, char *difference) {
    size_t line = 0, i = 0;
    for (; first[i] && first[i] == mine[i]; i++)
        if (first[i] == '\n')
            line = i + 1;
    if (first[i] == mine[i])
        return false;
    first = first[line] ? first + line : "nothing more";
    mine = mine[line] ? mine + line : "nothing more";
    snprintf(difference, ERROR_MESSAGE_BYTES, "rank 0 has %.*s, but rank %d has %.*s",
             line_length(first), first, rank, line_length(mine), mine);
    return true;
}

static osp_status compare_with_first(team *self, const char *what, const char *lines, char *first,
                                     size_t first_bytes) {
    if (self->rank == 0)
        memcpy(first, lines, first_bytes);
    TRY(team_check(self));
    TRY(team_broadcast(self, first, first_bytes, 0));
    char difference[ERROR_MESSAGE_BYTES] = {0};
    bool differs = describe_difference(first, lines, self->rank, difference);
    TRY(team_meet(self, &(notice){.kind = SAYS_READY, .words = {differs}}));
    for (int rank = 0; rank < self->size; rank++) {
        if (self->notices[rank].words[0]) {
            TRY(team_broadcast(self, difference, sizeof difference, rank));
            return TEAM_FAIL(self, "the ranks disagree on %s: %s", what, difference);
        }
    }
    return OSP_OK;
}

osp_status team_compare(team *self, const char *what, const char *lines) {
    TRY(team_meet(self, &(notice){.kind = SAYS_READY, .words = {strlen(lines) + 1}}));
    size_t first_bytes = self->notices[0].words[0];
    char *first = malloc(first_bytes);
    if (!first)
        return FAIL_NO_MEMORY();
    osp_status status = compare_with_first(self, what, lines, first, first_bytes);
    free(first);
    return status;
}
