#include "swap/lagging.h"

#include "swap/section.h"

/* By then the lost turns have cost about as much as a partner's catching up does. */
enum {
    MOST_TURNS_LOST = 4
};

/* With L2 decay the moments depend on the old weights too, and those are not kept. */
static bool could_lag(const tensor *t) {
    return t && t->partner && t->update_due && !t->replayed.gradient.exists && t->factors.l2 == 0;
}

static void begin_lag(tensor *t) {
    tensor *holder = t->spare.gradient.exists ? t : t->partner;
    plane vacant = holder->spare.gradient;
    holder->spare = (kept_update){0};
    t->spare = (kept_update){t->gradient, t->factors};
    t->gradient = vacant;
    t->moments_lag = true;
    t->turns_lost = 0;
}

osp_status lagging_choose(pager *self) {
    for (size_t i = 0; i < self->count; i++) {
        tensor *t = self->tensors[i];
        if (!could_lag(t))
            continue;
        /* A partner that gets no more gradients, as when frozen, would keep the spare for ever. */
        if (!t->partner->update_due && ++t->turns_lost > MOST_TURNS_LOST)
            TRY(lagging_end(self, t->partner));
        if (!t->partner->moments_lag)
            begin_lag(t);
    }
    return OSP_OK;
}

osp_status lagging_vacate(pager *self, tensor *t) {
    return t->partner && t->partner->replayed.gradient.exists ? update_finish(self, t->partner)
                                                              : OSP_OK;
}

static osp_status catch_up_task(lane *self, void *context, uint64_t index) {
    const tensor *t = context;
    section run = section_of(self, t, chunk_at(self->all, t->elements, index), THE_MOMENTS,
                             missing_update(t));
    TRY(section_fetch(&run, THE_MOMENTS));
    for (uint64_t grain = 0; grain < run.part.grains; grain++) {
        TRY(section_verify(&run, THE_MOMENTS, grain));
        section_seal(&run, THE_MOMENTS, grain);
    }
    return section_flush(&run, THE_MOMENTS);
}

osp_status lagging_end(pager *self, tensor *t) {
    if (t->moments_lag)
        TRY(lanes_run(&self->lanes, catch_up_task, t, 0, chunk_count(&self->lanes, t->elements)));
    t->moments_lag = false;
    return OSP_OK;
}

void lagging_leave(pager *self, tensor *t) {
    tensor *other = t->partner;
    if (other && other != t) {
        other->partner = other;
        if (t->spare.gradient.exists)
            other->spare = t->spare;
    } else {
        plane_destroy(&self->store, &t->spare.gradient);
    }
    t->partner = NULL;
    t->spare = (kept_update){0};
}
