/* Collectives over connected sockets, one to each other rank. They need no thread and no GIL. */
#include "python/bridge.h"

#include "base/clock.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
    char *next;
    size_t left_bytes;
} flow;

typedef struct {
    int socket; /* -1 for this rank */
    flow out, in;
} peer;

typedef struct {
    int rank, size;
    double timeout_s;
    struct pollfd *waits;
    peer peers[];
} mesh;

static const char *advance(flow *moving, ssize_t bytes) {
    if (bytes == 0)
        return "a connection was closed";
    if (bytes < 0)
        return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
    moving->next += bytes;
    moving->left_bytes -= (size_t)bytes;
    return NULL;
}

/* Moves what can be moved without waiting. */
static const char *serve(peer *other) {
    flow *out = &other->out, *in = &other->in;
    const char *failure = NULL;
    if (out->left_bytes > 0)
        failure = advance(
            out, send(other->socket, out->next, out->left_bytes, MSG_DONTWAIT | MSG_NOSIGNAL));
    if (in->left_bytes > 0 && !failure)
        failure = advance(in, recv(other->socket, in->next, in->left_bytes, MSG_DONTWAIT));
    return failure;
}

static const char *move_all(mesh *self) {
    for (double deadline_s = clock_seconds() + self->timeout_s;;) {
        nfds_t count = 0;
        for (int step = 1; step < self->size; step++) {
            peer *other = &self->peers[(self->rank + step) % self->size];
            const char *failure = serve(other);
            if (failure)
                return failure;
            int events =
                (other->out.left_bytes ? POLLOUT : 0) | (other->in.left_bytes ? POLLIN : 0);
            if (events)
                self->waits[count++] = (struct pollfd){other->socket, (short)events, 0};
        }
        if (count == 0)
            return NULL;
        double left_s = deadline_s - clock_seconds();
        if (left_s <= 0)
            return "timed out";
        if (poll(self->waits, count, (int)ceil(1e3 * fmin(left_s, 60))) < 0 && errno != EINTR)
            return strerror(errno);
    }
}

static const char *exchange(mesh *self) {
    const char *failure = move_all(self);
    /* The streams are out of step. Ending them fails later calls, and those of the other ranks. */
    for (int rank = 0; failure && rank < self->size; rank++)
        if (rank != self->rank)
            shutdown(self->peers[rank].socket, SHUT_RDWR);
    return failure;
}

static flow share(const void *buffer, int rank, size_t bytes) {
    return (flow){(char *)buffer + (size_t)rank * bytes, bytes};
}

static const char *all_gather(void *context, void *buffer, size_t bytes) {
    mesh *self = context;
    for (int rank = 0; rank < self->size; rank++) {
        self->peers[rank].out = share(buffer, self->rank, bytes);
        self->peers[rank].in = share(buffer, rank, bytes);
    }
    return exchange(self);
}

static const char *all_to_all(void *context, const void *outgoing, void *incoming, size_t bytes) {
    mesh *self = context;
    for (int rank = 0; rank < self->size; rank++) {
        self->peers[rank].out = share(outgoing, rank, bytes);
        self->peers[rank].in = share(incoming, rank, bytes);
    }
    const peer *own = &self->peers[self->rank];
    memcpy(own->in.next, own->out.next, bytes);
    return exchange(self);
}

static const char *broadcast(void *context, void *buffer, size_t bytes, int root) {
    mesh *self = context;
    for (int rank = 0; rank < self->size; rank++) {
        self->peers[rank].out = (flow){buffer, self->rank == root ? bytes : 0};
        self->peers[rank].in = (flow){buffer, rank == root ? bytes : 0};
    }
    return exchange(self);
}

static void close_mesh(void *context) {
    mesh *self = context;
    for (int rank = 0; rank < self->size; rank++) {
        if (self->peers[rank].socket < 0)
            continue;
        /* A forked child has the descriptor too, and would keep the other rank waiting. */
        shutdown(self->peers[rank].socket, SHUT_WR);
        close(self->peers[rank].socket);
    }
    free(self->waits);
    free(self);
}

static bool add_peer(mesh *self, PyObject *item) {
    int *own = &self->peers[self->size].socket;
    *own = -1;
    if (item == Py_None) {
        self->rank = self->size++;
        return true;
    }
    PyObject *descriptor = PyObject_CallMethod(item, "detach", NULL);
    if (descriptor)
        *own = (int)PyLong_AsLong(descriptor);
    Py_XDECREF(descriptor);
    self->size++;
    return *own >= 0;
}

bool communicator_from_sockets(PyObject *list, double timeout_s, osp_communicator *made) {
    Py_ssize_t size = PyList_Size(list);
    mesh *self = calloc(1, sizeof *self + (size_t)size * sizeof(peer));
    if (!self)
        return PyErr_NoMemory();
    self->timeout_s = timeout_s;
    self->waits = calloc((size_t)size, sizeof *self->waits);
    bool whole = self->waits || PyErr_NoMemory();
    for (Py_ssize_t rank = 0; rank < size && whole; rank++)
        whole = add_peer(self, PyList_GetItem(list, rank));
    if (!whole) {
        close_mesh(self);
        return false;
    }
    *made = (osp_communicator){
        .rank = self->rank,
        .size = self->size,
        .context = self,
        .all_gather = all_gather,
        .all_to_all = all_to_all,
        .broadcast = broadcast,
        .close = close_mesh,
    };
    return true;
}
