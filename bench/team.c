#include "bench/team.h"

#include "base/error.h"
#include "swap/machine.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    pthread_t thread;
    team_task task;
    void *context;
    size_t index;
    const cpu_set_t *cpus;
    saved_error failure;
} team_member;

static void *member_main(void *argument) {
    team_member *self = argument;
    sched_setaffinity(0, sizeof *self->cpus, self->cpus);
    error_save(&self->failure, self->task(self->context, self->index));
    return NULL;
}

osp_status team_run(size_t members, team_task task, void *context) {
    team_member *team = calloc(members, sizeof *team);
    if (!team)
        return FAIL_NO_MEMORY();
    machine_site site = machine_choose_site(-1);
    osp_status status = OSP_OK;
    size_t started = 0;
    for (; started < members; started++) {
        team[started] =
            (team_member){.task = task, .context = context, .index = started, .cpus = &site.cpus};
        int refusal = pthread_create(&team[started].thread, NULL, member_main, &team[started]);
        if (refusal) {
            status = FAIL(OSP_ERROR_MEMORY, "the system refused a thread: %s", strerror(refusal));
            break;
        }
    }
    for (size_t i = 0; i < started; i++) {
        pthread_join(team[i].thread, NULL);
        if (status == OSP_OK)
            status = error_restore(&team[i].failure);
    }
    free(team);
    return status;
}
