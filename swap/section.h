/* A section: the same grains, within one chunk, of several of a tensor's planes. It is used as one
 * operand is (swap/operand.h), and each call names the planes that it applies to. */
#pragma once

#include "swap/tensor.h"

typedef enum {
    THE_WEIGHTS = 1 << PLANE_WEIGHTS,
    THE_GRADIENT = 1 << PLANE_GRADIENT,
    THE_REMAINDER = 1 << PLANE_REMAINDER,
    THE_MOMENTS = 1 << PLANE_MOMENTS,
    THE_MASTERS = THE_WEIGHTS | THE_REMAINDER,
    EVERY_PLANE = (1 << PLANE_KINDS) - 1,
} plane_flag;

typedef unsigned plane_set;

typedef struct {
    lane *worker;
    const tensor *owner;
    chunk part;
    plane_set held; /* other planes are ignored */
    operand runs[PLANE_KINDS];
    const kept_update *missing; /* from these moments; usually NULL */
    operand kept_gradient;
} section;

/* Of those wanted planes that the tensor has. Moments on disk lack `missing`, unless it is NULL. */
section section_of(lane *worker, const tensor *t, chunk part, plane_set wanted,
                   const kept_update *missing);

/* Adds a plane, as operand_of would. */
void section_hold(section *self, const plane *source, char *buffer);

/* `grain` counts from the start of the section. NULL for a plane that it does not hold. */
char *section_grain(const section *self, plane_kind kind, uint64_t grain);

static inline size_t section_grain_length(const section *self, uint64_t grain) {
    return grain_length(self->owner->elements, self->part.first_grain + grain);
}

static inline bool section_is_on_disk(const section *self, plane_kind kind) {
    return self->runs[kind].plane && self->runs[kind].plane->tier == OSP_TIER_DISK;
}

/* Returns once they have arrived, with a core. */
osp_status section_fetch(const section *self, plane_set planes);

/* Also brings the grain's moments up to date. */
osp_status section_verify(const section *self, plane_set planes, uint64_t grain);
void section_seal(const section *self, plane_set planes, uint64_t grain);

/* Returns once they are home. */
osp_status section_flush(const section *self, plane_set planes);
