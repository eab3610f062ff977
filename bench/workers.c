#include "bench/workers.h"

#include "base/error.h"
#include "swap/machine.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    pthread_t thread;
    worker_task task;
    void *context;
    size_t index;
    const cpu_set_t *cpus;
    saved_error failure;
} worker;

static void *member_main(void *argument) {
    worker *self = argument;
    sched_setaffinity(0, sizeof *self->cpus, self->cpus);
    error_save(&self->failure, self->task(self->context, self->index));
    return NULL;
}

osp_status workers_run(size_t members, worker_task task, void *context) {
    worker *all = calloc(members, sizeof *all);
    if (!all)
        return FAIL_NO_MEMORY();
    machine_site site = machine_choose_site(-1);
    osp_status status = OSP_OK;
    size_t started = 0;
    for (; started < members; started++) {
        all[started] =
            (worker){.task = task, .context = context, .index = started, .cpus = &site.cpus};
        int refusal = pthread_create(&all[started].thread, NULL, member_main, &all[started]);
        if (refusal) {
            status = FAIL(OSP_ERROR_MEMORY, "the system refused a thread: %s", strerror(refusal));
            break;
        }
    }
    for (size_t i = 0; i < started; i++) {
        pthread_join(all[i].thread, NULL);
        if (status == OSP_OK)
            status = error_restore(&all[i].failure);
    }
    free(all);
    return status;
}
