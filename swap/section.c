#include "swap/section.h"

static bool includes(plane_set planes, plane_kind kind) {
    return planes >> kind & 1;
}

static void hold_from(section *self, const plane *source, uint64_t first_grain, char *buffer) {
    if (!source->exists)
        return;
    self->held |= 1U << source->kind;
    self->runs[source->kind] =
        operand_of(self->worker, source, first_grain, self->part.grains, buffer);
}

void section_hold(section *self, const plane *source, char *buffer) {
    hold_from(self, source, self->part.first_grain, buffer);
}

/* A chunk lies in one of two planes, neither of which has gaps for the other's. */
static void hold_moments(section *self) {
    const tensor *t = self->owner;
    const lanes *all = self->worker->all;
    uint64_t chunk_grains = all->shape.chunk_grains, chunks = chunk_count(all, t->elements);
    uint64_t index = self->part.first_grain / chunk_grains;
    uint64_t cached_before = index * t->cached_chunks / chunks;
    bool cached = (index + 1) * t->cached_chunks / chunks > cached_before;
    uint64_t absent_before = cached ? index - cached_before : cached_before;
    hold_from(self, cached ? &t->cached_moments : &t->moments,
              self->part.first_grain - absent_before * chunk_grains, NULL);
}

section section_of(lane *worker, const tensor *t, chunk part, plane_set wanted,
                   const kept_update *missing) {
    section self = {.worker = worker, .owner = t, .part = part};
    if (wanted & THE_WEIGHTS)
        section_hold(&self, &t->weights, NULL);
    if (wanted & THE_GRADIENT)
        section_hold(&self, &t->gradient, NULL);
    if (wanted & THE_REMAINDER)
        section_hold(&self, &t->remainder, NULL);
    if (wanted & THE_MOMENTS)
        hold_moments(&self);
    if (missing && section_is_on_disk(&self, PLANE_MOMENTS)) {
        self.missing = missing;
        self.kept_gradient =
            operand_of(worker, &missing->gradient, part.first_grain, part.grains, NULL);
    }
    return self;
}

char *section_grain(const section *self, plane_kind kind, uint64_t grain) {
    return includes(self->held, kind) ? operand_grain(&self->runs[kind], grain) : NULL;
}

osp_status section_fetch(const section *self, plane_set planes) {
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        if (includes(self->held & planes, kind))
            operand_fetch(self->worker, &self->runs[kind]);
    if (self->missing && planes & THE_MOMENTS)
        operand_fetch(self->worker, &self->kept_gradient);
    TRY(lane_finish_transfers(self->worker));
    lane_claim_core(self->worker);
    return OSP_OK;
}

static osp_status replay(const section *self, uint64_t grain) {
    TRY(operand_verify(self->worker, &self->kept_gradient, grain));
    self->worker->all->kernels->moments_replay(
        self->owner->dtype, &self->missing->factors, operand_grain(&self->kept_gradient, grain),
        section_grain(self, PLANE_MOMENTS, grain), section_grain_length(self, grain));
    return OSP_OK;
}

osp_status section_verify(const section *self, plane_set planes, uint64_t grain) {
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        if (includes(self->held & planes, kind))
            TRY(operand_verify(self->worker, &self->runs[kind], grain));
    return self->missing && planes & THE_MOMENTS ? replay(self, grain) : OSP_OK;
}

void section_seal(const section *self, plane_set planes, uint64_t grain) {
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        if (includes(self->held & planes, kind))
            operand_seal(self->worker, &self->runs[kind], grain);
}

osp_status section_flush(const section *self, plane_set planes) {
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        if (includes(self->held & planes, kind))
            operand_flush(self->worker, &self->runs[kind]);
    return lane_finish_transfers(self->worker);
}
