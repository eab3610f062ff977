#include "tests/support/thread_ranks.h"

#include "tests/support/scratch.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef enum {
    SPLIT,
    ALL_GATHER,
    ALL_TO_ALL,
    BROADCAST,
} call_kind;

typedef struct {
    call_kind kind;
    int root;
    size_t bytes;
    const char *offered;
} call;

typedef struct {
    int size, open, arrived;
    uint64_t barriers;
    double timeout_s;
    const char *failure;
    call calls[MOST_RANKS];
    pthread_cond_t changed;
} group;

typedef struct {
    group *shared;
    int rank;
} endpoint;

/* Guards every group's counts and failure, and `open_groups`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t group_closed = PTHREAD_COND_INITIALIZER;
static int open_groups;

static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

static group *group_open(int size, double timeout_s) {
    group *g = allocate(sizeof *g);
    *g = (group){size, size, .timeout_s = timeout_s, .changed = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&lock);
    open_groups++;
    pthread_mutex_unlock(&lock);
    return g;
}

static struct timespec after(double seconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_sec += (time_t)seconds;
    return time;
}

static const char *barrier(group *g, double timeout_s) {
    struct timespec deadline = after(timeout_s);
    pthread_mutex_lock(&lock);
    uint64_t number = g->barriers;
    if (!g->failure && ++g->arrived == g->size) {
        g->arrived = 0;
        g->barriers++;
    }
    while (g->barriers == number && !g->failure)
        if (pthread_cond_timedwait(&g->changed, &lock, &deadline) == ETIMEDOUT &&
            g->barriers == number)
            g->failure = "the time is up";
    const char *failure = g->barriers == number ? g->failure : NULL;
    pthread_cond_broadcast(&g->changed);
    pthread_mutex_unlock(&lock);
    return failure;
}

/* Each rank offers its memory, and copies from the others' before any may leave. */
static const char *collective(const endpoint *self, call mine, char *receive) {
    group *g = self->shared;
    g->calls[self->rank] = mine;
    const char *failure = barrier(g, g->timeout_s);
    if (failure)
        return failure;
    for (const call *theirs = g->calls; theirs < g->calls + g->size; theirs++)
        if (theirs->kind != mine.kind || theirs->bytes != mine.bytes || theirs->root != mine.root)
            failure = "the ranks made different collective calls";
    for (int rank = 0; rank < g->size && !failure; rank++) {
        const char *from = g->calls[rank].offered;
        char *share = receive + rank * mine.bytes;
        if (mine.kind == ALL_TO_ALL)
            memcpy(share, from + self->rank * mine.bytes, mine.bytes);
        else if (rank != self->rank && mine.kind != BROADCAST)
            memcpy(share, from + rank * mine.bytes, mine.bytes);
        else if (rank != self->rank && rank == mine.root)
            memcpy(receive, from, mine.bytes);
    }
    barrier(g, INT32_MAX);
    return failure;
}

static const char *all_gather(void *self, void *buffer, size_t bytes) {
    return collective(self, (call){ALL_GATHER, 0, bytes, buffer}, buffer);
}

static const char *all_to_all(void *self, const void *send, void *receive, size_t bytes) {
    return collective(self, (call){ALL_TO_ALL, 0, bytes, send}, receive);
}

static const char *broadcast(void *self, void *buffer, size_t bytes, int root) {
    return collective(self, (call){BROADCAST, root, bytes, buffer}, buffer);
}

static void close_endpoint(void *context) {
    group *g = ((endpoint *)context)->shared;
    free(context);
    pthread_mutex_lock(&lock);
    g->failure = g->failure ? g->failure : "a rank has left";
    pthread_cond_broadcast(&g->changed);
    if (--g->open == 0) {
        free(g);
        open_groups--;
        pthread_cond_broadcast(&group_closed);
    }
    pthread_mutex_unlock(&lock);
}

static const char *split(void *context, const int *colors, double timeout_s,
                         osp_communicator *part);

static osp_communicator communicator_of(group *g, int rank) {
    endpoint *end = allocate(sizeof *end);
    *end = (endpoint){g, rank};
    return (osp_communicator){
        .rank = rank,
        .size = g->size,
        .context = end,
        .split = split,
        .all_gather = all_gather,
        .all_to_all = all_to_all,
        .broadcast = broadcast,
        .close = close_endpoint,
    };
}

/* The first rank of each colour makes its group, once it is sure that all have come. */
static const char *split(void *context, const int *colors, double timeout_s,
                         osp_communicator *part) {
    const endpoint *self = context;
    const char *failure = barrier(self->shared, timeout_s);
    if (failure)
        return failure;
    int size = 0, rank = 0, first = self->rank;
    for (int other = self->shared->size; other-- > 0;) {
        if (colors[other] == colors[self->rank]) {
            size++;
            rank += other < self->rank;
            first = other;
        }
    }
    group *made[MOST_RANKS] = {0};
    if (first == self->rank)
        made[first] = group_open(size, timeout_s);
    if (collective(self, (call){SPLIT, 0, sizeof *made, (char *)made}, (char *)made) ||
        !made[first])
        abort();
    *part = communicator_of(made[first], rank);
    return NULL;
}

/* ---- Jobs ---- */

typedef struct {
    pthread_t thread;
    osp_communicator world;
    rank_main *each;
    void *context;
    saved_error *result;
} rank_thread;

static void *run_rank(void *argument) {
    rank_thread *self = argument;
    error_save(self->result, self->each(&self->world, self->context));
    self->world.close(self->world.context);
    return NULL;
}

rank_results run_ranks(job_shape shape, rank_main *each, void *context) {
    const double patience_s = 120;
    scratch_folder(); /* it is made at the first call, which must not race */
    rank_results results = {0};
    rank_thread threads[MOST_RANKS];
    if (shape.size < 1)
        abort();
    group *world = group_open(shape.size, patience_s);
    for (int rank = 0; rank < shape.size; rank++) {
        rank_thread *t = &threads[rank];
        *t = (rank_thread){0, communicator_of(world, rank), each, context, &results.of[rank]};
        t->world.node = shape.nodes[rank];
        t->world.one_thread = shape.one_thread;
        if (pthread_create(&t->thread, NULL, run_rank, t) != 0)
            abort();
    }
    for (int rank = 0; rank < shape.size; rank++)
        pthread_join(threads[rank].thread, NULL);
    struct timespec deadline = after(patience_s);
    pthread_mutex_lock(&lock);
    while (open_groups > 0 && pthread_cond_timedwait(&group_closed, &lock, &deadline) == 0)
        continue;
    int leaked = open_groups;
    pthread_mutex_unlock(&lock);
    cr_assert_eq(leaked, 0, "a communicator was never closed");
    return results;
}

void expect_ranks_ok(job_shape shape, rank_main *each, void *context) {
    rank_results results = run_ranks(shape, each, context);
    for (int rank = 0; rank < shape.size; rank++)
        cr_assert_eq(results.of[rank].status, OSP_OK, "rank %d of %d gave status %d: %s", rank,
                     shape.size, results.of[rank].status, results.of[rank].message);
}
