#include "swap/plan.h"

#include "base/error.h"
#include "base/size.h"

#include <stdlib.h>

enum {
    /* fp16 with summed gradients is the widest: weights 2, gradient 4, remainder 4, moments 8. */
    SCRATCH_BYTES_PER_ELEMENT = 18,
    /* Gives transfers of about 3 MiB: large for a disk, and small for a cache. */
    CHUNK_GRAINS = 16,
    LEAST_LANES = 2,
    MOST_DEFAULT_THREADS = 32,
    LANES_WAITING_ON_DISK = 14,
    LANES_WAITING_OTHERWISE = 6, /* on the GPU, or on a checkpoint's files */
    LEAST_OUTBOX_BYTES = GRAIN_ELEMENTS * sizeof(float),
    LEAST_BLOB_BYTES = 128 * KIB,
    /* A checksum for each plane and a spare, a sum of squares, and its copy from the device. */
    BOOKKEEPING_BYTES_PER_GRAIN = (PLANE_KINDS + 3) * 8,
};

typedef struct {
    const swap_settings *settings;
    const plan_machine *machine;
    bool sums;
    plan_tensor *tensors;
    size_t count;
    plan *plan;
    uint64_t host_need_bytes; /* for the planes that cannot be kept out of host memory */
} planner;

uint64_t footprint(osp_tier tier, uint64_t bytes, uint64_t page_bytes, uint64_t granule_bytes) {
    if (tier == OSP_TIER_DISK)
        return round_up(bytes, IO_ALIGNMENT);
    bool large = tier == OSP_TIER_DEVICE && bytes > granule_bytes / 2;
    return round_up(bytes, large ? granule_bytes : page_bytes);
}

uint64_t cached_elements(uint64_t elements, uint64_t chunk_grains, uint64_t cached) {
    uint64_t chunk = chunk_grains * GRAIN_ELEMENTS;
    return cached ? whole_blocks(elements) - (divide_up(elements, chunk) - cached) * chunk : 0;
}

uint64_t lane_scratch_bytes(lane_shape shape) {
    return shape.chunk_grains * GRAIN_ELEMENTS * SCRATCH_BYTES_PER_ELEMENT;
}

static uint64_t staging_bytes(const plan_machine *machine, lane_shape shape) {
    return round_up(shape.lanes * lane_scratch_bytes(shape), machine->page_bytes);
}

static bool uses_disk(const swap_settings *settings) {
    return settings->weights.floor == OSP_TIER_DISK || settings->optimizer.floor == OSP_TIER_DISK;
}

lane_shape plan_lanes(const swap_settings *settings, const plan_machine *machine,
                      uint64_t spare_bytes) {
    lane_shape shape = {.chunk_grains = CHUNK_GRAINS, .threads = settings->threads};
    if (!shape.threads)
        shape.threads = (uint32_t)size_clamp(machine->cores, 1, MOST_DEFAULT_THREADS);
    uint64_t lanes = shape.threads + LANES_WAITING_OTHERWISE;
    if (uses_disk(settings))
        lanes = settings->queue_depth
                    ? size_max(shape.threads, size_min(settings->queue_depth, MAX_QUEUE_DEPTH))
                    : shape.threads + LANES_WAITING_ON_DISK;
    shape.lanes = (uint32_t)size_max(lanes, LEAST_LANES);
    /* Chunks shrink first: a disk loses less to smaller requests than to fewer. */
    while (staging_bytes(machine, shape) > spare_bytes / 2) {
        if (shape.chunk_grains > 1 && (shape.chunk_grains > 4 || shape.lanes <= 4))
            shape.chunk_grains /= 2;
        else if (shape.lanes > LEAST_LANES)
            shape.lanes--;
        else
            break;
    }
    return shape;
}

static uint64_t cost(const planner *p, osp_tier tier, uint64_t bytes) {
    return footprint(tier, bytes, p->machine->page_bytes, p->machine->granule_bytes);
}

uint64_t plan_plane_bytes(const plan_tensor *t, plane_kind kind, bool sums) {
    if (kind == PLANE_WEIGHTS)
        return t->elements * dtype_bytes(t->dtype);
    if (t->frozen)
        return 0;
    if (kind == PLANE_GRADIENT)
        return t->elements * dtype_bytes(gradient_dtype_for(t->dtype, sums));
    if (kind == PLANE_REMAINDER)
        return t->elements * remainder_bytes((state_layout){t->format, t->dtype});
    return moments_bytes(t->format, t->elements);
}

static uint64_t plane_cost(const planner *p, const plan_tensor *t, plane_kind kind, osp_tier tier) {
    return cost(p, tier, plan_plane_bytes(t, kind, p->sums));
}

uint64_t plan_cached_bytes(const plan *made, const plan_tensor *t) {
    return moments_bytes(t->format,
                         cached_elements(t->elements, made->lanes.chunk_grains, t->cached_chunks));
}

uint64_t plan_disk_bytes(const plan *made, const plan_tensor *t, plane_kind kind, bool sums) {
    uint64_t cached = kind == PLANE_MOMENTS ? plan_cached_bytes(made, t) : 0;
    uint64_t copies = kind == PLANE_GRADIENT && t->has_spare ? 2 : 1;
    return copies * round_up(plan_plane_bytes(t, kind, sums) - cached, IO_ALIGNMENT);
}

static uint64_t homed_bytes(const planner *p, osp_tier tier) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < p->count; i++)
        for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
            if (p->tensors[i].home[kind] == tier)
                bytes += plane_cost(p, &p->tensors[i], kind, tier);
    return bytes;
}

/* ---- Spare memory as a cache ---- */

typedef bool (*tensor_filter)(const plan_tensor *tensor);

static bool is_small(const plan_tensor *t) {
    return t->elements <= GRAIN_ELEMENTS;
}

static bool is_trained(const plan_tensor *t) {
    return !t->frozen;
}

static bool is_frozen(const plan_tensor *t) {
    return t->frozen;
}

/* State is updated where it lives, so on the device it needs the other planes beside it. */
static bool is_otherwise_on_device(const plan_tensor *t) {
    return t->home[PLANE_WEIGHTS] == OSP_TIER_DEVICE && t->home[PLANE_GRADIENT] == OSP_TIER_DEVICE;
}

/* On the device neither half of the state is of use without the other. */
static bool takes_remainder_along(plane_kind kind, osp_tier tier) {
    return kind == PLANE_MOMENTS && tier == OSP_TIER_DEVICE;
}

static uint64_t cost_to_raise(const planner *p, const plan_tensor *t, plane_kind kind,
                              tensor_filter wanted, osp_tier tier) {
    if (t->home[kind] <= tier || !wanted(t))
        return 0;
    return plane_cost(p, t, kind, tier) +
           (takes_remainder_along(kind, tier) ? plane_cost(p, t, PLANE_REMAINDER, tier) : 0);
}

static void raise_plane(plan_tensor *t, plane_kind kind, osp_tier tier) {
    t->home[kind] = tier;
    if (takes_remainder_along(kind, tier))
        t->home[PLANE_REMAINDER] = tier;
}

static uint64_t cost_to_raise_all(const planner *p, plane_kind kind, tensor_filter wanted,
                                  osp_tier tier) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < p->count; i++)
        bytes += cost_to_raise(p, &p->tensors[i], kind, wanted, tier);
    return bytes;
}

/* Raises whole planes into `tier`. The first pass spreads them evenly through the model, so that
 * the slower tier is never left idle for long, and the second uses up the rest. */
static void cache_planes(planner *p, plane_kind kind, tensor_filter wanted, osp_tier tier,
                         uint64_t *room) {
    double share = (double)*room / (double)size_max(1, cost_to_raise_all(p, kind, wanted, tier));
    double credit = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < p->count; i++) {
            uint64_t bytes = cost_to_raise(p, &p->tensors[i], kind, wanted, tier);
            credit += share * (double)bytes;
            if (bytes == 0 || bytes > *room || (pass == 0 && credit < (double)bytes / 2))
                continue;
            raise_plane(&p->tensors[i], kind, tier);
            *room -= bytes;
            credit -= (double)bytes;
        }
    }
}

/* Raises planes onto the device until one does not fit, and returns whether all did. Ever finer
 * strides spread them through the model. */
static bool cache_prefix(planner *p, plane_kind kind, tensor_filter wanted, uint64_t *room) {
    for (size_t stride = SIZE_MAX / 4 + 1; stride > 0; stride /= 2) {
        for (size_t i = stride - 1; i < p->count; i += 2 * stride) {
            uint64_t bytes = cost_to_raise(p, &p->tensors[i], kind, wanted, OSP_TIER_DEVICE);
            if (bytes > *room)
                return false;
            if (bytes > 0)
                raise_plane(&p->tensors[i], kind, OSP_TIER_DEVICE);
            *room -= bytes;
        }
    }
    return true;
}

/* Takes planes off the host in a fixed order, unlike cache_planes, so that more device memory never
 * leaves more there. Returns the bytes used. */
static uint64_t relieve_host(planner *p, uint64_t room) {
    uint64_t left = room;
    if (p->host_need_bytes > 0 && cache_prefix(p, PLANE_WEIGHTS, is_trained, &left) &&
        cache_prefix(p, PLANE_WEIGHTS, is_frozen, &left) &&
        cache_prefix(p, PLANE_GRADIENT, is_trained, &left))
        cache_prefix(p, PLANE_MOMENTS, is_otherwise_on_device, &left);
    p->host_need_bytes = homed_bytes(p, OSP_TIER_HOST);
    return room - left;
}

/* Planes are cached in order of traffic saved for each byte. With A micro-batches a step, trained
 * weights move 2A + 1 times, frozen weights and gradients 2A times, remainders twice, and
 * moments twice unless they lag. */
static void cache_weights(planner *p, osp_tier tier, uint64_t *room) {
    cache_planes(p, PLANE_WEIGHTS, is_trained, tier, room);
    cache_planes(p, PLANE_WEIGHTS, is_frozen, tier, room);
}

/* Gives every tensor the same share of its moments' chunks, so the disk works all the time. */
static void cache_moments(planner *p, uint64_t *room) {
    uint64_t left = cost_to_raise_all(p, PLANE_MOMENTS, is_trained, OSP_TIER_HOST);
    uint64_t chunk_grains = p->plan->lanes.chunk_grains;
    for (size_t i = 0; i < p->count; i++) {
        plan_tensor *t = &p->tensors[i];
        uint64_t whole = cost_to_raise(p, t, PLANE_MOMENTS, is_trained, OSP_TIER_HOST);
        if (whole == 0)
            continue;
        uint64_t chunks = divide_up(grain_count(t->elements), chunk_grains);
        double share = *room >= left ? 1 : (double)*room / (double)left;
        uint64_t cached = (uint64_t)(share * (double)chunks + 0.5), bytes;
        for (;; cached--) {
            uint64_t elements = cached_elements(t->elements, chunk_grains, cached);
            bytes = cost(p, OSP_TIER_HOST, moments_bytes(t->format, elements));
            if (bytes <= *room)
                break;
        }
        if (cached == chunks)
            t->home[PLANE_MOMENTS] = OSP_TIER_HOST;
        else
            t->cached_chunks = cached;
        *room -= bytes;
        left -= whole;
    }
}

static void cache_state(planner *p, uint64_t *room) {
    cache_planes(p, PLANE_REMAINDER, is_trained, OSP_TIER_HOST, room);
    cache_moments(p, room);
}

/* ---- The budgets ---- */

typedef struct {
    uint32_t unit;
    uint64_t weight_bytes, gradient_bytes;
} unit_size;

static int by_unit(const void *a, const void *b) {
    uint32_t left = ((const unit_size *)a)->unit, right = ((const unit_size *)b)->unit;
    return (left > right) - (left < right);
}

static osp_status measure_largest_unit(const planner *p, unit_size *largest) {
    unit_size *sizes = calloc(p->count + 1, sizeof *sizes);
    if (!sizes)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < p->count; i++) {
        const plan_tensor *t = &p->tensors[i];
        uint64_t bytes = round_up(t->elements * dtype_bytes(t->dtype), IO_ALIGNMENT);
        sizes[i] = (unit_size){t->unit, bytes, t->frozen ? 0 : bytes};
    }
    qsort(sizes, p->count, sizeof *sizes, by_unit);
    *largest = (unit_size){0};
    for (size_t i = 0; i < p->count; i++) {
        if (i > 0 && sizes[i].unit != 0 && sizes[i].unit == sizes[i - 1].unit) {
            sizes[i].weight_bytes += sizes[i - 1].weight_bytes;
            sizes[i].gradient_bytes += sizes[i - 1].gradient_bytes;
        }
        largest->weight_bytes = size_max(largest->weight_bytes, sizes[i].weight_bytes);
        largest->gradient_bytes = size_max(largest->gradient_bytes, sizes[i].gradient_bytes);
    }
    free(sizes);
    return OSP_OK;
}

static osp_status check_fit(osp_tier tier, uint64_t least, uint64_t setting, uint64_t available) {
    if (least > available)
        return FAIL(OSP_ERROR_BUDGET,
                    "this job needs at least %s of %s memory, but only %s is available; offload "
                    "more of it (offload_param, offload_optimizer), to nvme if need be",
                    SIZE_TEXT(least), tier == OSP_TIER_DEVICE ? "device" : "host",
                    SIZE_TEXT(available));
    if (least > budget_limit(setting))
        return FAIL(OSP_ERROR_BUDGET, "overspill.%s is %s, but this job needs at least %s",
                    budget_name(tier), SIZE_TEXT(setting), SIZE_TEXT(least));
    return OSP_OK;
}

/* Grows a device buffer towards `wish`, in whole granules, out of `room`. */
static void grow_buffer(const planner *p, uint64_t *bytes, uint64_t wish, uint64_t most,
                        uint64_t *room) {
    uint64_t grown = size_min(cost(p, OSP_TIER_DEVICE, wish), *bytes + size_min(most, *room));
    if (cost(p, OSP_TIER_DEVICE, grown) != grown)
        grown -= grown % (grown > p->machine->granule_bytes ? p->machine->granule_bytes
                                                            : p->machine->page_bytes);
    if (grown > *bytes && cost(p, OSP_TIER_DEVICE, grown) == grown) {
        *room -= grown - *bytes;
        *bytes = grown;
    }
}

static osp_status plan_device(planner *p, uint64_t grains, uint64_t *used_bytes) {
    const swap_settings *settings = p->settings;
    const plan_machine *machine = p->machine;
    plan *made = p->plan;
    unit_size unit;
    TRY(measure_largest_unit(p, &unit));
    if (!device_reaches(machine->device_is_host, settings->weights.floor))
        made->window_bytes = cost(p, OSP_TIER_DEVICE, unit.weight_bytes);
    if (!device_reaches(machine->device_is_host, settings->optimizer.floor))
        made->outbox_bytes = cost(p, OSP_TIER_DEVICE, LEAST_OUTBOX_BYTES);
    if (!machine->device_is_host)
        made->squares_bytes = cost(p, OSP_TIER_DEVICE, grains * sizeof(double));
    uint64_t least = homed_bytes(p, OSP_TIER_DEVICE) + made->window_bytes + made->outbox_bytes +
                     made->squares_bytes + machine->reserved_device_bytes;
    TRY(check_fit(OSP_TIER_DEVICE, least, settings->device_bytes, machine->device_available_bytes));

    /* By default half of what is left over stays free, for activations. */
    uint64_t spare = machine->device_available_bytes - least;
    uint64_t room = settings->device_bytes
                        ? size_min(settings->device_bytes - least, spare - spare / 16)
                        : spare / 2;
    uint64_t budget = least + room;
    /* A frozen model keeps some outbox, for tensors that are unfrozen later. */
    uint64_t outbox_wish = size_max(unit.gradient_bytes, size_min(unit.weight_bytes, 16 * MIB));
    uint64_t window_wish = 3 * unit.weight_bytes;
    /* What the buffers leave however they grow, which rises steadily with the budget. */
    uint64_t sure_room = size_minus(
        room,
        (made->outbox_bytes ? cost(p, OSP_TIER_DEVICE, outbox_wish) : 0) +
            (made->window_bytes ? cost(p, OSP_TIER_DEVICE, window_wish) - made->window_bytes : 0));
    if (made->outbox_bytes)
        grow_buffer(p, &made->outbox_bytes, outbox_wish, made->window_bytes ? room / 4 : room,
                    &room);
    /* Where the CPU is the device, host_memory is the default cache. */
    bool caches = settings->device_bytes || !machine->device_is_host;
    uint64_t all_weights = cost_to_raise_all(p, PLANE_WEIGHTS, is_trained, OSP_TIER_DEVICE) +
                           cost_to_raise_all(p, PLANE_WEIGHTS, is_frozen, OSP_TIER_DEVICE);
    if (caches && all_weights <= room + made->window_bytes) {
        room += made->window_bytes;
        made->window_bytes = 0;
    }
    if (made->window_bytes)
        grow_buffer(p, &made->window_bytes, window_wish, room, &room);
    if (caches) {
        room -= relieve_host(p, sure_room);
        cache_weights(p, OSP_TIER_DEVICE, &room);
        cache_planes(p, PLANE_GRADIENT, is_trained, OSP_TIER_DEVICE, &room);
        cache_planes(p, PLANE_MOMENTS, is_otherwise_on_device, OSP_TIER_DEVICE, &room);
    }
    *used_bytes = budget - room;
    return OSP_OK;
}

/* How much will be saved is unknown, so activations get a buffer, or all that the cache leaves. */
static void keep_room_for_blobs(planner *p, uint64_t *room) {
    uint64_t cacheable = cost_to_raise_all(p, PLANE_WEIGHTS, is_frozen, OSP_TIER_HOST);
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        cacheable += cost_to_raise_all(p, kind, is_trained, OSP_TIER_HOST);
    uint64_t kept = size_max(size_min(*room / 4, 4 * GIB), size_minus(*room, cacheable));
    p->plan->blob_bytes += kept;
    *room -= kept;
}

static osp_status plan_host(planner *p, uint64_t available) {
    const swap_settings *settings = p->settings;
    p->plan->blob_bytes = p->machine->expects_blobs ? LEAST_BLOB_BYTES : 0;
    uint64_t fixed =
        p->plan->bookkeeping_bytes + p->plan->blob_bytes + p->machine->reserved_host_bytes;
    uint64_t homed = homed_bytes(p, OSP_TIER_HOST) + fixed;
    /* Before the commit all weights lie at their floor, even those that the device will cache. */
    uint64_t loading = 0;
    for (size_t i = 0; i < p->count && settings->weights.floor == OSP_TIER_HOST; i++)
        loading += plane_cost(p, &p->tensors[i], PLANE_WEIGHTS, OSP_TIER_HOST);
    uint64_t least = size_max(loading, p->host_need_bytes + fixed) +
                     staging_bytes(p->machine, plan_lanes(settings, p->machine, 0));
    TRY(check_fit(OSP_TIER_HOST, least, settings->host_bytes, available));

    /* A budget is a cap. One above what the machine has must not summon the OOM killer. */
    uint64_t spare = available - least;
    uint64_t budget = least + spare / 2;
    if (settings->host_bytes)
        budget = size_min(settings->host_bytes, available - spare / 8);
    p->plan->host_limit_bytes = settings->host_bytes ? settings->host_bytes : available;
    p->plan->lanes = plan_lanes(settings, p->machine, budget - homed);

    uint64_t room = budget - homed - staging_bytes(p->machine, p->plan->lanes);
    if (p->machine->expects_blobs)
        keep_room_for_blobs(p, &room);
    /* Small planes first: they save the most requests for their size. */
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        cache_planes(p, kind, is_small, OSP_TIER_HOST, &room);
    cache_weights(p, OSP_TIER_HOST, &room);
    /* With one micro-batch, gradients and state move as often. But gradients are written during
     * the backward pass, when the disk has nothing else to do, so they are the last to be cached.
     */
    if (!p->sums)
        cache_state(p, &room);
    cache_planes(p, PLANE_GRADIENT, is_trained, OSP_TIER_HOST, &room);
    if (p->sums)
        cache_state(p, &room);
    return OSP_OK;
}

static bool pages_weights(const planner *p) {
    for (size_t i = 0; i < p->count; i++)
        if (p->tensors[i].elements > 0 &&
            !device_reaches(p->machine->device_is_host, p->tensors[i].home[PLANE_WEIGHTS]))
            return true;
    return false;
}

void plan_at_floors(const swap_settings *settings, plan_tensor *t) {
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        t->home[kind] = kind == PLANE_WEIGHTS ? settings->weights.floor : settings->optimizer.floor;
    t->format = settings->state;
    t->cached_chunks = 0;
    t->may_lag = t->has_spare = false;
}

osp_status plan_make(const swap_settings *settings, const plan_machine *machine, bool sums,
                     plan_tensor *tensors, size_t count, plan *made) {
    planner p = {settings, machine, sums, tensors, count, made, 0};
    uint64_t grains = 0;
    for (size_t i = 0; i < count; i++) {
        plan_at_floors(settings, &tensors[i]);
        grains += grain_count(tensors[i].elements);
    }
    *made = (plan){
        .bookkeeping_bytes = round_up(grains * BOOKKEEPING_BYTES_PER_GRAIN, machine->page_bytes),
    };
    p.host_need_bytes = homed_bytes(&p, OSP_TIER_HOST);
    uint64_t on_device;
    TRY(plan_device(&p, grains, &on_device));
    TRY(plan_host(
        &p, size_minus(machine->host_available_bytes, machine->device_is_host ? on_device : 0)));
    if (!pages_weights(&p))
        made->window_bytes = 0;
    return settings->expects_l2_decay ? OSP_OK : plan_lagging(made, machine, sums, tensors, count);
}
