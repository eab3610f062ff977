/* Which tensors' moments may lag, and which two share each spare. See swap/lagging.h. */
#include "swap/plan.h"

#include "base/error.h"

#include <stdlib.h>

typedef struct {
    uint64_t elements;
    size_t index;
} candidate;

static int by_size(const void *a, const void *b) {
    const candidate *left = a, *right = b;
    if (left->elements != right->elements)
        return left->elements > right->elements ? 1 : -1;
    return (left->index > right->index) - (left->index < right->index);
}

/* Reading a wider gradient again would cost most of what the skipped write saves. */
static bool gains_by_lagging(const plan_tensor *t, bool sums) {
    return !t->frozen && t->elements > 0 && t->format == STATE_EXACT &&
           dtype_bytes(gradient_dtype_for(t->dtype, sums)) == 2 &&
           t->home[PLANE_GRADIENT] == OSP_TIER_DISK && t->home[PLANE_MOMENTS] == OSP_TIER_DISK;
}

static uint64_t disk_bytes(const plan *made, bool sums, const plan_tensor *tensors, size_t count) {
    uint64_t bytes = 0;
    for (const plan_tensor *t = tensors; t < tensors + count; t++)
        for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
            bytes += t->home[kind] == OSP_TIER_DISK ? plan_disk_bytes(made, t, kind, sums) : 0;
    return bytes;
}

osp_status plan_lagging(const plan *made, const plan_machine *machine, bool sums,
                        plan_tensor *tensors, size_t count) {
    candidate *sorted = calloc(count + 1, sizeof *sorted);
    if (!sorted)
        return FAIL_NO_MEMORY();
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        if (gains_by_lagging(&tensors[i], sums))
            sorted[found++] = (candidate){tensors[i].elements, i};
    qsort(sorted, found, sizeof *sorted, by_size);

    /* Spares only add speed, so they leave most of a nearly full disk to others. */
    uint64_t room =
        size_minus(machine->disk_available_bytes, disk_bytes(made, sums, tensors, count)) / 4;
    for (size_t first = 0, last; first < found; first = last + 1) {
        last = first + (first + 1 < found && sorted[first + 1].elements == sorted[first].elements);
        plan_tensor *holder = &tensors[sorted[first].index], *other = &tensors[sorted[last].index];
        uint64_t bytes = plan_disk_bytes(made, holder, PLANE_GRADIENT, sums);
        if (bytes > room)
            break;
        room -= bytes;
        holder->has_spare = holder->may_lag = other->may_lag = true;
        holder->partner = sorted[last].index;
        other->partner = sorted[first].index;
    }
    free(sorted);
    return OSP_OK;
}
