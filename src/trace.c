#include "src/trace.h"

#include "base/error.h"

#include <stdlib.h>

enum {
    /* Remembers about this many passes, so training is not forgotten over a short evaluation. */
    PASSES_KEPT = 64,
    /* An unused branch or expert skips a few expected entries. */
    MOST_SKIPPED = 16,
    MOST_USES_SEARCHED = 2 * PASSES_KEPT,
};

static const trace_entry *entry_at(const trace *self, uint64_t position) {
    return &self->log[position % self->capacity];
}

static bool remembered(const trace *self, uint64_t position) {
    return position > 0 && position + self->capacity > self->end;
}

static void append(trace *self, osp_tensor used) {
    self->log[self->end % self->capacity] = (trace_entry){used, self->last_use[used]};
    self->last_use[used] = self->end++;
}

osp_status trace_open(trace *self, size_t count) {
    *self = (trace){.capacity = PASSES_KEPT * (count + 1), .end = 1, .cursor = 1};
    self->log = calloc(self->capacity, sizeof *self->log);
    self->last_use = calloc(count + 1, sizeof *self->last_use);
    if (!self->log || !self->last_use) {
        trace_close(self);
        return FAIL_NO_MEMORY();
    }
    for (size_t i = 0; i < count; i++)
        append(self, (osp_tensor)i);
    for (size_t i = count; i > 1; i--)
        append(self, (osp_tensor)(i - 2));
    return OSP_OK;
}

void trace_close(trace *self) {
    free(self->log);
    free(self->last_use);
    *self = (trace){0};
}

/* The earlier use of `used` that is most like this one, or 0. */
static uint64_t find_precedent(const trace *self, osp_tensor before, osp_tensor used) {
    if (trace_period(self) > 0 && trace_predict(self, 0) == used)
        return self->cursor;
    uint64_t position = self->last_use[used];
    for (int i = 0; i < MOST_USES_SEARCHED && position > 1 && remembered(self, position - 1); i++) {
        if (entry_at(self, position - 1)->tensor == before)
            return position;
        position = entry_at(self, position)->previous_use;
    }
    for (uint64_t ahead = 1; ahead <= MOST_SKIPPED && ahead < trace_period(self); ahead++)
        if (trace_predict(self, ahead) == used)
            return self->cursor + ahead;
    return remembered(self, self->last_use[used]) ? self->last_use[used] : 0;
}

void trace_note(trace *self, osp_tensor used) {
    osp_tensor before = entry_at(self, self->end - 1)->tensor;
    /* A repeat tells a prefetcher nothing. The first use of all is no repeat of the guess. */
    if (used == before && self->cursor > 1)
        return;
    uint64_t precedent = find_precedent(self, before, used);
    if (precedent)
        self->cursor = precedent + 1;
    append(self, used);
    if (!remembered(self, self->cursor))
        self->cursor++;
}
