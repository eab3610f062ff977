/* A communicator over MPI. It is a module of its own, so that only jobs that use MPI need it. */
#include "src/ranks/mpi_module.h"

#include "base/clock.h"

#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    /* MPI counts in ints, so larger shares are moved as several, with a stride. */
    MOST_BYTES = 1 << 30,
};

#define DEFAULT_TIMEOUT_S 1800.0

typedef struct {
    MPI_Comm comm;
    double timeout_s;
    bool broken; /* a request is still out, and MPI offers no way to cancel a collective */
} channel;

static const char *explain(int code) {
    static _Thread_local char text[MPI_MAX_ERROR_STRING];
    int length;
    if (code == MPI_SUCCESS)
        return NULL;
    return MPI_Error_string(code, text, &length) == MPI_SUCCESS ? text : "MPI failed";
}

/* Polls, since MPI's own waits have no time limit, and spin on a core that others may need. */
static const char *finish(channel *self, int code, MPI_Request *request) {
    double start = clock_seconds();
    for (int done = 0; code == MPI_SUCCESS;) {
        code = MPI_Test(request, &done, MPI_STATUS_IGNORE);
        double waited = clock_seconds() - start;
        if (done || waited > self->timeout_s) {
            self->broken = !done;
            return done ? explain(code) : "MPI timed out";
        }
        if (waited < 1e-3)
            sched_yield();
        else
            usleep(50);
    }
    self->broken = true;
    return explain(code);
}

/* An all-to-all, or with no `send` an all-gather in place. */
static const char *exchange(channel *self, const char *send, char *receive, size_t bytes) {
    const char *failure = self->broken ? "an earlier MPI call failed" : NULL;
    for (size_t done = 0; done < bytes && !failure; done += MOST_BYTES) {
        MPI_Datatype run, share;
        MPI_Type_contiguous(bytes - done < MOST_BYTES ? (int)(bytes - done) : MOST_BYTES, MPI_BYTE,
                            &run);
        MPI_Type_create_resized(run, 0, (MPI_Aint)bytes, &share);
        MPI_Type_commit(&share);
        MPI_Request request;
        int code = send ? MPI_Ialltoall(send + done, 1, share, receive + done, 1, share, self->comm,
                                        &request)
                        : MPI_Iallgather(MPI_IN_PLACE, 1, share, receive + done, 1, share,
                                         self->comm, &request);
        failure = finish(self, code, &request);
        MPI_Type_free(&share);
        MPI_Type_free(&run);
    }
    return failure;
}

static const char *all_gather(void *context, void *buffer, size_t bytes) {
    return exchange(context, NULL, buffer, bytes);
}

static const char *all_to_all(void *context, const void *send, void *receive, size_t bytes) {
    return exchange(context, send, receive, bytes);
}

static const char *broadcast(void *context, void *buffer, size_t bytes, int root) {
    channel *self = context;
    if (bytes > INT_MAX)
        return "a broadcast is too large for MPI";
    MPI_Request request;
    return finish(self, MPI_Ibcast(buffer, (int)bytes, MPI_BYTE, root, self->comm, &request),
                  &request);
}

static void close_channel(void *context) {
    channel *self = context;
    int ended;
    MPI_Finalized(&ended);
    if (!ended && !self->broken)
        MPI_Comm_free(&self->comm);
    free(self);
}

static const char *split(void *context, const int *colors, double timeout_s,
                         osp_communicator *part);

/* The new communicator is private, so that errors can be returned on it. */
static const char *open_channel(MPI_Comm parent, int color, double timeout_s,
                                osp_communicator *opened) {
    channel *self = malloc(sizeof *self);
    if (!self)
        return "out of memory";
    *self = (channel){.timeout_s = timeout_s};
    int code = MPI_Comm_split(parent, color, 0, &self->comm), threads;
    if (code != MPI_SUCCESS) {
        free(self);
        return explain(code);
    }
    MPI_Comm_set_errhandler(self->comm, MPI_ERRORS_RETURN);
    MPI_Query_thread(&threads);
    *opened = (osp_communicator){
        .context = self,
        .one_thread = threads < MPI_THREAD_MULTIPLE,
        .split = split,
        .all_gather = all_gather,
        .all_to_all = all_to_all,
        .broadcast = broadcast,
        .close = close_channel,
    };
    MPI_Comm_rank(self->comm, &opened->rank);
    MPI_Comm_size(self->comm, &opened->size);
    return NULL;
}

static const char *split(void *context, const int *colors, double timeout_s,
                         osp_communicator *part) {
    channel *self = context;
    int rank;
    MPI_Comm_rank(self->comm, &rank);
    /* A split cannot time out, so first see that every rank has come. */
    MPI_Request request;
    self->timeout_s = timeout_s;
    const char *failure = finish(self, MPI_Ibarrier(self->comm, &request), &request);
    return failure ? failure : open_channel(self->comm, colors[rank], timeout_s, part);
}

/* A rank that failed must not wait here for the others: leaving makes the launcher end them. */
static void end_mpi(int status, void *process) {
    int ended;
    MPI_Finalized(&ended);
    if (status == 0 && !ended && getpid() == *(pid_t *)process)
        MPI_Finalize();
}

const char *overspill_mpi_open(const void *mpi_comm, osp_communicator *opened) {
    static pid_t process;
    int started, threads;
    MPI_Initialized(&started);
    if (!started) {
        int code = MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threads);
        if (code != MPI_SUCCESS)
            return explain(code);
        process = getpid();
        on_exit(end_mpi, &process);
    }
    return open_channel(mpi_comm ? *(const MPI_Comm *)mpi_comm : MPI_COMM_WORLD, 0,
                        DEFAULT_TIMEOUT_S, opened);
}
