/* A file of what each thread did when, in the Trace Event format that Perfetto opens. */
#pragma once

#include <overspill/overspill.h>

enum {
    TIMELINE_MOST_SPANS = 2000000,
    TIMELINE_CALLER_TRACK = 1,
    TIMELINE_RANKS_TRACK,
    TIMELINE_FIRST_LANE_TRACK,
};

typedef struct timeline timeline;

/* The file is PATH for rank 0 and PATH.N for rank N. While another engine writes to that, N rises
 * by `ranks`. */
osp_status timeline_open(const char *path, int rank, int ranks, timeline **opened);

/* The rest do nothing on NULL. */
void timeline_close(timeline *self);

/* From any thread. Times are clock_seconds, and `name` needs no escaping. */
void timeline_add(timeline *self, uint32_t track, const char *name, double start_s, double end_s);

/* Leaves the file whole and current. A failure ends the file with a warning, never the job, so this
 * is for the caller's thread. */
void timeline_flush(timeline *self);
