#include "base/crew.h"

#include "base/arithmetic.h"
#include "base/size.h"

#include <overspill/overspill.h>
#include <pthread.h>
#include <stdatomic.h>

enum {
    MOST_HELPERS = 255,
    /* Fewer bytes than these are moved before a thread would have joined in. */
    POOL_THREAD_BYTES = 128 * KIB,
    NEW_THREAD_BYTES = 2 * MIB,
};

static _Atomic osp_thread_pool lent_pool;

void osp_set_thread_pool(osp_thread_pool pool) {
    lent_pool = pool;
}

typedef struct {
    void (*work)(void *context);
    void *context;
    size_t seats;
    atomic_size_t seated;
} crew;

static void take_seat(void *argument) {
    crew *self = argument;
    if (self->seated++ >= self->seats)
        return;
    fenv_t own = enter_default_arithmetic();
    self->work(self->context);
    fesetenv(&own);
}

static void *helper_main(void *argument) {
    take_seat(argument);
    return NULL;
}

void crew_run(void (*work)(void *context), void *context, size_t threads, size_t bytes) {
    size_t seats = size_max(1, size_min(threads, bytes / POOL_THREAD_BYTES));
    crew self = {.work = work, .context = context, .seats = seats};
    osp_thread_pool pool = lent_pool;
    if (seats > 1 && pool && pool(take_seat, &self))
        return;
    pthread_t helpers[MOST_HELPERS];
    size_t started = 0;
    while (started + 1 < size_min(seats, bytes / NEW_THREAD_BYTES) && started < MOST_HELPERS &&
           pthread_create(&helpers[started], NULL, helper_main, &self) == 0)
        started++;
    take_seat(&self);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}
