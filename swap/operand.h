/* How a task reaches a run of a plane's grains, whichever tier they live in:
 *
 *     operand_of, operand_fetch ... lane_finish_transfers
 *     for each grain:  operand_verify, compute, operand_seal
 *     operand_flush ... lane_finish_transfers
 *
 * Memory that the host reaches is used where it lies, and then all but the computing is a no-op. */
#pragma once

#include "swap/lanes.h"

typedef struct {
    const plane *plane;
    uint64_t first_grain, grains;
    uint64_t bytes;
    char *memory;
    bool staged; /* `memory` is not the plane's own */
} operand;

/* A run that must be staged is staged at `buffer`, or in the lane's scratch if that is NULL. */
operand operand_of(lane *self, const plane *source, uint64_t first_grain, uint64_t grains,
                   char *buffer);

/* A grain's own memory if the host reaches it, or else NULL. */
char *plane_in_place(const lane *self, const plane *source, uint64_t grain);

/* `grain` counts from the start of the run. */
static inline char *operand_grain(const operand *run, uint64_t grain) {
    return run->memory + grain * run->plane->grain_bytes;
}

void operand_fetch(lane *self, const operand *run);
void operand_flush(lane *self, const operand *run);

/* Gives up the lane's core if there is anything to wait for. */
osp_status lane_finish_transfers(lane *self);

/* A fetched grain is not valid before this. */
osp_status operand_verify(const lane *self, const operand *run, uint64_t grain);
void operand_seal(const lane *self, const operand *run, uint64_t grain);

/* Seals a grain that will be flushed later. Any thread may call it. */
void plane_seal(const lanes *all, const plane *target, uint64_t grain, const char *contents);

/* A job's context for plane_copy_task, which has plane_copy_tasks tasks. */
typedef struct {
    const plane *from, *to;
} plane_copy;

uint64_t plane_copy_tasks(const lanes *all, const plane *from);
osp_status plane_copy_task(lane *self, void *context, uint64_t task);
