#include "base/crew.h"

#include <pthread.h>

enum {
    MOST_HELPERS = 255
};

void crew_run(void *(*work)(void *context), void *context, size_t threads) {
    pthread_t helpers[MOST_HELPERS];
    size_t started = 0;
    while (started + 1 < threads && started < MOST_HELPERS &&
           pthread_create(&helpers[started], NULL, work, context) == 0)
        started++;
    work(context);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}
