#include "tests/support/faulty_io.h"

#include "aio/volume.h"
#include "base/error.h"
#include "tests/support/random.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    io_request copy;      /* what the inner back end sees; first, so that it leads back here */
    io_request *original; /* NULL while the slot is free */
    bool corrupt;
} slot;

typedef struct {
    faulty_io *shared;
    void *inner;
    uint64_t random;
    slot slots[IO_DEPTH];
    slot *held[IO_DEPTH]; /* delayed, or already answered with an error */
    size_t held_count, in_flight;
} instance;

static osp_status faulty_open(const io_backend *backend, void *buffer, size_t buffer_bytes,
                              void **state) {
    faulty_io *shared = (faulty_io *)backend;
    instance *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    self->shared = shared;
    self->random = shared->seed ^ shared->instances++ << 32;
    osp_status status = shared->inner->open(shared->inner, buffer, buffer_bytes, &self->inner);
    if (status == OSP_OK)
        *state = self;
    else
        free(self);
    return status;
}

static void faulty_close(void *state) {
    instance *self = state;
    self->shared->inner->close(self->inner);
    free(self);
}

static bool jitters(instance *self, uint64_t one_in) {
    return self->shared->jitter && random_below(&self->random, one_in) == 0;
}

static void pass_on(instance *self, slot *entry) {
    self->shared->inner->start(self->inner, &entry->copy);
    self->in_flight++;
}

static void faulty_start(void *state, io_request *request) {
    instance *self = state;
    faulty_io *shared = self->shared;
    assert(self->held_count + self->in_flight < IO_DEPTH);
    slot *entry = self->slots;
    while (entry->original)
        entry++;
    *entry = (slot){.copy = *request, .original = request};
    entry->copy.result = 0;
    entry->corrupt = request->direction == IO_READ && ++shared->reads == shared->corrupt_at;

    if (++shared->requests == shared->fail_at)
        entry->copy.result = -EIO;
    else if (!entry->corrupt && jitters(self, 8))
        entry->copy.result = jitters(self, 2) ? -EINTR : -EAGAIN;
    else if (request->bytes > IO_ALIGNMENT && jitters(self, 4))
        entry->copy.bytes -=
            random_below(&self->random, request->bytes / IO_ALIGNMENT) * IO_ALIGNMENT;

    if (entry->copy.result < 0 || shared->jitter)
        self->held[self->held_count++] = entry;
    else
        pass_on(self, entry);
}

static slot *next_finished(instance *self) {
    while (self->held_count > 0 && (self->in_flight == 0 || !jitters(self, 3))) {
        size_t pick = random_below(&self->random, self->held_count);
        slot *entry = self->held[pick];
        self->held[pick] = self->held[--self->held_count];
        if (entry->copy.result < 0)
            return entry;
        pass_on(self, entry);
    }
    self->in_flight--;
    return (slot *)self->shared->inner->collect(self->inner);
}

static io_request *faulty_collect(void *state) {
    instance *self = state;
    if (jitters(self, 32))
        usleep((useconds_t)random_below(&self->random, 300));
    slot *entry = next_finished(self);
    io_request *request = entry->original;
    entry->original = NULL;
    request->result = entry->copy.result;
    if (entry->corrupt && request->result > 0)
        *(unsigned char *)request->memory ^= 1U << random_below(&self->random, 8);
    else if (request->result >= IO_ALIGNMENT && jitters(self, 16))
        request->result -= 512; /* stop inside a block */
    return request;
}

void faulty_io_init(faulty_io *self, const io_backend *inner, uint64_t seed) {
    *self = (faulty_io){
        .backend = {"faulty", faulty_open, faulty_close, faulty_start, faulty_collect},
        .inner = inner,
        .seed = seed,
    };
}
