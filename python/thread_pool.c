/* PyTorch's OpenMP threads spin for some milliseconds after each operator, and would keep threads
 * of our own off the cores. So they are lent to the library, and calmed while it works beside them.
 */
#include "python/bridge.h"

#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void (*run_parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
static int (*team_size)(void);
static bool is_usable;
static sem_t dismissals; /* one for each parked team that may go */

static bool lend_threads(void (*work)(void *argument), void *argument) {
    /* Launchers set OMP_NUM_THREADS to 1, however many cores a rank has. */
    if (team_size() < 2)
        return false;
    run_parallel(work, argument, 0, 0);
    return true;
}

/* A forked child would wait for ever for its parent's threads. */
static void withdraw_threads(void) {
    osp_set_thread_pool(NULL);
    is_usable = false;
}

static bool may_be_forked(void) {
    const unsigned forked_without_exec = 0x40; /* PF_FORKNOEXEC */
    char line[1024] = "";
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file)
        return true;
    /* The flags are the seventh field after the name, which may hold anything. */
    const char *field = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    for (int i = 0; i < 7 && field; i++)
        field = strchr(field + 1, ' ');
    return !field || strtoul(field, NULL, 10) & forked_without_exec;
}

/* Looked up, not linked: a wheel would bring a second runtime, with threads of its own. */
FUNCTION(lend_openmp_threads) {
    PARSE("");
    *(void **)&run_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&team_size = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    is_usable = run_parallel && team_size && !may_be_forked() && sem_init(&dismissals, 0, 0) == 0 &&
                pthread_atfork(NULL, NULL, withdraw_threads) == 0;
    if (is_usable)
        osp_set_thread_pool(lend_threads);
    Py_RETURN_NONE;
}

static void do_nothing(void *unused) {
    (void)unused;
}

/* A team lasts as long as the thread that made it. */
static void *park_team(void *unused) {
    run_parallel(do_nothing, NULL, 2, 0);
    while (sem_wait(&dismissals) != 0)
        continue;
    return unused;
}

static void dismiss_team(PyObject *capsule) {
    (void)capsule;
    sem_post(&dismissals);
}

/* libgomp all but stops spinning once its threads outnumber the cores, but it does not count ours.
 * An idle team stands in for them, for as long as the result lives. */
FUNCTION(calm_openmp_threads) {
    PARSE("");
    pthread_t thread;
    if (!is_usable || team_size() < 2 || pthread_create(&thread, NULL, park_team, NULL) != 0)
        Py_RETURN_NONE;
    pthread_detach(thread);
    PyObject *capsule = PyCapsule_New(&dismissals, NULL, dismiss_team);
    if (!capsule)
        dismiss_team(NULL);
    return capsule;
}

PyMethodDef thread_pool_functions[] = {
    ENTRY(lend_openmp_threads),
    ENTRY(calm_openmp_threads),
    {0},
};
