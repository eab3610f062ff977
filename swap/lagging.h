/* Lagging moments: every other update of a tensor leaves its moments on disk as they were, and
 * keeps its gradient instead. Whatever reads them next replays that gradient first, which gives the
 * same bits. So 8 bytes a parameter are not written, and 2 are read again.
 *
 * The next gradient needs another plane meanwhile. Two tensors of one size share such a spare and
 * lag in turn, which also makes all steps equally long. */
#pragma once

#include "swap/pager.h"

/* The update that the moments on disk lack, once the tensor's work is done. NULL if none. */
static inline const kept_update *missing_update(const tensor *t) {
    return t->moments_lag ? &t->spare : NULL;
}

/* After a step's update_decide calls: chooses the due updates that will not write their moments. */
osp_status lagging_choose(pager *self);

/* Waits until the tensor's gradient plane may be written: its partner may have had it last. */
osp_status lagging_vacate(pager *self, tensor *t);

/* Brings a settled tensor's moments on disk up to date. */
osp_status lagging_end(pager *self, tensor *t);

/* The tensor will lag no more. Leaves the spare to its partner, or destroys it. */
void lagging_leave(pager *self, tensor *t);
