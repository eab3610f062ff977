/* Telling the other ranks of a failure. They learn of it at their next meeting, but they may be
 * waiting for this rank elsewhere, as in the script's own barrier. So a thread of its own carries
 * the news, and the caller gets its error whether they come or not. */
#include "src/ranks/team.h"

#include "base/log.h"

#include <stdlib.h>
#include <time.h>

enum {
    /* A process that fails soon ends, and then the others would learn only that it is gone. */
    PATIENCE_S = 3
};

typedef struct {
    team reached; /* only what a meeting needs */
    saved_error cause;
} herald;

static void tell(team *all, const saved_error *cause) {
    error_restore(cause);
    team_meet(all, &(notice){.kind = SAYS_FAILED});
}

static void *run_herald(void *context) {
    herald *self = context;
    tell(&self->reached, &self->cause);
    team_close(&self->reached);
    free(self);
    return NULL;
}

/* The herald takes the control communicator with it, since it may outlive the team. */
static bool send_herald(team *self, const saved_error *cause) {
    herald *sent = malloc(sizeof *sent);
    if (!sent)
        return false;
    *sent = (herald){
        {.rank = self->rank,
         .size = self->size,
         .control = self->control,
         .notices = self->notices},
        *cause,
    };
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_herald, sent) != 0) {
        free(sent);
        return false;
    }
    self->control = (osp_communicator){0};
    self->notices = NULL;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += PATIENCE_S;
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0)
        pthread_detach(thread);
    return true;
}

void team_announce(team *self) {
    if (self->broken)
        return;
    saved_error cause = {0};
    error_save(&cause, OSP_ERROR_RANKS);
    log_line(OSP_LOG_WARNING, "rank %d failed: %s", self->rank, cause.message);
    if (self->one_thread || !send_herald(self, &cause))
        tell(self, &cause);
    self->broken = true;
    error_restore(&cause);
}
