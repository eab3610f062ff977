#include "swap/forecast.h"

static void count_plane(forecast *self, const plan_machine *machine, plane_kind kind, osp_tier tier,
                        uint64_t bytes) {
    osp_tier_usage *usage = &self->tiers[tier];
    *usage_of_kind(usage, kind) += bytes;
    usage->held_bytes += footprint(tier, bytes, machine->page_bytes, machine->granule_bytes);
}

static void count_tensor(forecast *self, const plan *made, const plan_machine *machine,
                         const plan_tensor *t, bool sums) {
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++) {
        uint64_t bytes = plan_plane_bytes(t, kind, sums);
        uint64_t cached = kind == PLANE_MOMENTS ? plan_cached_bytes(made, t) : 0;
        count_plane(self, machine, kind, t->home[kind], bytes - cached);
        count_plane(self, machine, kind, OSP_TIER_HOST, cached);
    }
    if (t->has_spare)
        count_plane(self, machine, PLANE_GRADIENT, OSP_TIER_DISK,
                    plan_plane_bytes(t, PLANE_GRADIENT, sums));
    if (t->frozen)
        return;
    uint64_t weights = plan_plane_bytes(t, PLANE_WEIGHTS, sums);
    if (machine->device_is_host || t->home[PLANE_MOMENTS] != OSP_TIER_DEVICE)
        self->host_update_bytes += 2 * (weights + plan_plane_bytes(t, PLANE_REMAINDER, sums) +
                                        plan_plane_bytes(t, PLANE_MOMENTS, sums)) +
                                   plan_plane_bytes(t, PLANE_GRADIENT, sums);
}

/* What a trained tensor's gradients and update move, but for the reading of its weights. */
static void count_traffic(forecast *self, const plan *made, const plan_tensor *t, uint64_t passes,
                          bool sums) {
    uint64_t on_disk[PLANE_KINDS];
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++) {
        uint64_t cached = kind == PLANE_MOMENTS ? plan_cached_bytes(made, t) : 0;
        on_disk[kind] =
            t->home[kind] == OSP_TIER_DISK ? plan_plane_bytes(t, kind, sums) - cached : 0;
    }
    uint64_t read = on_disk[PLANE_GRADIENT] + on_disk[PLANE_REMAINDER] + on_disk[PLANE_MOMENTS];
    uint64_t written = on_disk[PLANE_WEIGHTS] + on_disk[PLANE_REMAINDER] + on_disk[PLANE_MOMENTS];
    if (t->may_lag) {
        uint64_t unwritten = on_disk[PLANE_MOMENTS] / 2;
        written -= unwritten;
        read += unwritten / 4; /* the kept gradient */
    }
    uint64_t deliveries = sums ? passes : 1;
    self->disk_bytes[PHASE_UPDATE] += read + written;
    self->disk_bytes[PHASE_REST] += (2 * deliveries - 1) * on_disk[PLANE_GRADIENT];
    self->disk_written_bytes += written + deliveries * on_disk[PLANE_GRADIENT];
}

forecast forecast_make(const plan *made, const plan_machine *machine, const plan_tensor *tensors,
                       size_t count, uint64_t passes, bool sums) {
    forecast self = {0};
    /* Bytes of weights, by home, that a backward pass reads; and of gradients that leave a GPU. */
    uint64_t needed_again[OSP_TIER_COUNT] = {0}, gradients_down = 0;
    for (const plan_tensor *t = tensors; t < tensors + count; t++) {
        count_tensor(&self, made, machine, t, sums);
        if (!t->frozen)
            count_traffic(&self, made, t, passes, sums);
        uint64_t bytes = plan_plane_bytes(t, PLANE_WEIGHTS, sums);
        needed_again[t->home[PLANE_WEIGHTS]] += t->forward_only ? 0 : bytes;
        gradients_down += t->frozen || t->home[PLANE_GRADIENT] == OSP_TIER_DEVICE ? 0 : bytes;
    }
    osp_tier_usage *gpu = &self.tiers[OSP_TIER_DEVICE], *host = &self.tiers[OSP_TIER_HOST];
    const osp_tier_usage *disk = &self.tiers[OSP_TIER_DISK];
    gpu->held_bytes += made->window_bytes + made->outbox_bytes + made->squares_bytes +
                       machine->reserved_device_bytes;
    host->held_bytes += made->lanes.lanes * lane_scratch_bytes(made->lanes) +
                        made->bookkeeping_bytes + made->blob_bytes + machine->reserved_host_bytes;

    /* Where a pass turns round, the last weights that it used are still in the window. */
    uint64_t kept = made->window_bytes / 2;
    uint64_t forward = size_minus(disk->weight_bytes, kept);
    uint64_t backward = size_minus(needed_again[OSP_TIER_DISK], kept);
    self.disk_bytes[PHASE_UPDATE] += forward;
    self.disk_bytes[PHASE_REST] += (passes - 1) * forward + passes * backward;

    if (!machine->device_is_host) {
        uint64_t up = host->weight_bytes + disk->weight_bytes;
        uint64_t up_again = needed_again[OSP_TIER_HOST] + needed_again[OSP_TIER_DISK];
        self.copied_bytes[PHASE_UPDATE] = up;
        self.copied_bytes[PHASE_REST] =
            (passes - 1) * up + passes * up_again + (sums ? passes : 1) * gradients_down;
    }
    return self;
}
