/* Brings current weights within the device's reach. A due update serves as the fetch. */
#include "swap/pager.h"

osp_status fetch_copy(pager *self, tensor *t, const plane *from, const plane *to) {
    t->copy = (plane_copy){from, to};
    t->work.run = plane_copy_task;
    t->work.context = &t->copy;
    t->work.is_update = false;
    return lanes_submit(&self->lanes, &t->work, 0, plane_copy_tasks(&self->lanes, from),
                        JOB_URGENT);
}

static osp_status place(pager *self, tensor *t, eviction allowed) {
    /* An update that is under way cannot take a replica on, so it has to finish first. */
    update_withdraw(self, t);
    if (t->work.busy && allowed == EVICT_UNWANTED)
        return OSP_OK;
    TRY(lanes_wait(&self->lanes, &t->work));
    TRY(window_place(&self->window, &self->lanes, t, EVICT_UNWANTED));
    if (!t->replica.exists && allowed != EVICT_UNWANTED)
        TRY(window_place(&self->window, &self->lanes, t, allowed));
    return OSP_OK;
}

osp_status fetch_begin(pager *self, tensor *t, eviction allowed, bool *started) {
    if (needs_window(self, t) && !t->replica.exists)
        TRY(place(self, t, allowed));
    *started = !needs_window(self, t) || t->replica.exists;
    if (!*started)
        return update_offer(self, t);
    if (t->update_due)
        return update_begin(self, t, JOB_URGENT);
    if (t->replica.exists && !t->replica_filled) {
        t->replica_filled = true;
        return fetch_copy(self, t, &t->weights, &t->replica);
    }
    if (t->work.busy)
        lanes_hurry(&self->lanes, &t->work);
    return OSP_OK;
}
