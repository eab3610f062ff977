/* Predicts which tensors come next, by replaying the log of earlier uses from the place that best
 * matches the present. Training, evaluation and generation need no labels: after a surprise it
 * finds the last time that the same thing happened. */
#pragma once

#include <overspill/overspill.h>

typedef struct {
    osp_tensor tensor;
    uint64_t previous_use; /* of the same tensor; 0 for none */
} trace_entry;

typedef struct {
    trace_entry *log; /* a ring; positions count from 1 */
    uint64_t capacity;
    uint64_t end;
    uint64_t cursor; /* the entry that is expected to repeat next */
    uint64_t *last_use;
} trace;

/* Starts out expecting tensors 0 to count - 1, and then the same in reverse. */
osp_status trace_open(trace *self, size_t count);
void trace_close(trace *self);

void trace_note(trace *self, osp_tensor used);

/* How many predictions there are before they repeat. */
static inline uint64_t trace_period(const trace *self) {
    return self->end - self->cursor;
}

/* `ahead` is below the period; 0 is the next use. */
static inline osp_tensor trace_predict(const trace *self, uint64_t ahead) {
    return self->log[(self->cursor + ahead) % self->capacity].tensor;
}
