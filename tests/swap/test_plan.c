#include "swap/plan.h"

#include "tests/support/expect.h"
#include "tests/support/random.h"

#include <inttypes.h>

enum {
    COUNT = 32,
    ELEMENTS = 32 << 20,
};

#define WEIGHT_BYTES (UINT64_C(2) * COUNT * ELEMENTS)

static plan_tensor tensors[COUNT];
static plan_machine machine;
static swap_settings settings;
static plan made;
static bool sums;

static void describe_job(void) {
    machine =
        (plan_machine){1024 * GIB, 1024 * GIB, 4 * KIB, 4 * KIB, true, 2, 0, 0, false, 1024 * GIB};
    settings = (swap_settings){.weights.floor = OSP_TIER_DISK, .optimizer.floor = OSP_TIER_DISK};
    for (size_t i = 0; i < COUNT; i++)
        tensors[i] = (plan_tensor){.elements = ELEMENTS, .dtype = OSP_BF16};
}

TestSuite(plan, .init = describe_job);

static osp_status make(void) {
    return plan_make(&settings, &machine, sums, tensors, COUNT, &made);
}

static void make_with_host(uint64_t bytes) {
    settings.host_bytes = bytes;
    EXPECT_OK(make());
}

static size_t on_host(plane_kind kind, size_t first, size_t end) {
    size_t count = 0;
    for (size_t i = first; i < end; i++)
        count += tensors[i].home[kind] == OSP_TIER_HOST;
    return count;
}

Test(plan, caches_weights_then_remainders_then_moments_then_gradients) {
    for (uint64_t budget = WEIGHT_BYTES / 4; budget < 8 * WEIGHT_BYTES; budget += GIB / 2) {
        make_with_host(budget);
        cr_assert(on_host(PLANE_REMAINDER, 0, COUNT) == 0 ||
                  on_host(PLANE_WEIGHTS, 0, COUNT) == COUNT);
        cr_assert(on_host(PLANE_MOMENTS, 0, COUNT) == 0 ||
                  on_host(PLANE_REMAINDER, 0, COUNT) == COUNT);
        cr_assert(on_host(PLANE_GRADIENT, 0, COUNT) == 0 ||
                  on_host(PLANE_MOMENTS, 0, COUNT) == COUNT);
    }
    cr_assert_eq(on_host(PLANE_GRADIENT, 0, COUNT), COUNT);
}

Test(plan, caches_summed_gradients_before_state) {
    sums = true;
    for (uint64_t budget = WEIGHT_BYTES / 4; budget < 9 * WEIGHT_BYTES; budget += GIB / 2) {
        make_with_host(budget);
        cr_assert(on_host(PLANE_GRADIENT, 0, COUNT) == 0 ||
                  on_host(PLANE_WEIGHTS, 0, COUNT) == COUNT);
        cr_assert(on_host(PLANE_MOMENTS, 0, COUNT) == 0 ||
                  on_host(PLANE_GRADIENT, 0, COUNT) == COUNT);
    }
    cr_assert_eq(on_host(PLANE_MOMENTS, 0, COUNT), COUNT);
}

Test(plan, caches_trained_weights_before_frozen_ones) {
    for (size_t i = 0; i < COUNT / 2; i++)
        tensors[i].frozen = true;
    make_with_host(WEIGHT_BYTES / 2);
    cr_assert(on_host(PLANE_WEIGHTS, 0, COUNT / 2) == 0 && on_host(PLANE_WEIGHTS, 0, COUNT) > 0);
}

Test(plan, caches_small_tensors_first) {
    tensors[COUNT - 1].elements = 1000;
    make_with_host(WEIGHT_BYTES / 4);
    for (plane_kind kind = 0; kind < PLANE_KINDS; kind++)
        cr_assert_eq(tensors[COUNT - 1].home[kind], OSP_TIER_HOST);
}

Test(plan, spreads_cached_weights_through_the_model) {
    make_with_host(WEIGHT_BYTES / 2);
    for (size_t first = 0; first < COUNT; first += 8) {
        size_t cached = on_host(PLANE_WEIGHTS, first, first + 8);
        cr_assert(cached >= 3 && cached <= 5, "%zu of the 8 from %zu", cached, first);
    }
}

Test(plan, gives_every_tensor_the_same_share_of_cached_state) {
    make_with_host(4 * WEIGHT_BYTES);
    cr_assert_gt(tensors[0].cached_chunks, 1);
    for (size_t i = 0; i < COUNT; i++)
        cr_assert_leq(labs((long)tensors[i].cached_chunks - (long)tensors[0].cached_chunks), 1);
}

static size_t spares(void) {
    size_t count = 0;
    for (size_t i = 0; i < COUNT; i++)
        count += tensors[i].has_spare;
    return count;
}

Test(plan, tensors_of_one_size_share_a_spare) {
    tensors[5].elements++;
    make_with_host(GIB);
    cr_assert_eq(spares(), COUNT / 2 + 1);
    cr_assert_eq(tensors[5].partner, 5);
    for (size_t i = 0; i < COUNT; i++) {
        const plan_tensor *other = &tensors[tensors[i].partner];
        cr_assert(tensors[i].may_lag && other->partner == i);
        cr_assert_eq(other->elements, tensors[i].elements);
    }
}

Test(plan, spares_take_a_quarter_at_most_of_what_the_disk_has_left) {
    machine.disk_available_bytes = 7 * WEIGHT_BYTES;
    make_with_host(MIB * 100);
    cr_assert_eq(spares(), 0);
    machine.disk_available_bytes = 8 * WEIGHT_BYTES;
    make_with_host(MIB * 100);
    cr_assert_eq(spares(), COUNT / 4);
}

Test(plan, summed_gradients_and_compact_state_get_no_spares) {
    for (int i = 0; i < 2; i++) {
        sums = i;
        settings.state = i ? STATE_EXACT : STATE_INT8;
        make_with_host(GIB);
        cr_assert_eq(spares(), 0);
    }
}

Test(plan, a_job_larger_than_the_machine_is_refused) {
    settings.optimizer.floor = OSP_TIER_HOST;
    machine.host_available_bytes = GIB;
    EXPECT_ERROR(make(), OSP_ERROR_BUDGET, "of host memory, but only");
}

/* ---- Seeded jobs ---- */

static uint64_t cost(osp_tier tier, uint64_t bytes) {
    return footprint(tier, bytes, machine.page_bytes, machine.granule_bytes);
}

static uint64_t planned_bytes(osp_tier tier) {
    uint64_t bytes =
        cost(tier, made.lanes.lanes * lane_scratch_bytes(made.lanes)) + made.bookkeeping_bytes;
    if (tier == OSP_TIER_DEVICE)
        bytes = cost(tier, made.window_bytes) + cost(tier, made.outbox_bytes) +
                cost(tier, made.squares_bytes);
    for (const plan_tensor *t = tensors; t < tensors + COUNT; t++) {
        state_layout layout = {settings.state, t->dtype};
        uint64_t sizes[] = {t->elements * dtype_bytes(t->dtype),
                            t->elements * (sums ? sizeof(float) : dtype_bytes(t->dtype)),
                            t->elements * remainder_bytes(layout),
                            moments_bytes(settings.state, t->elements)};
        for (plane_kind kind = 0; kind < (t->frozen ? 1 : PLANE_KINDS); kind++)
            bytes += t->home[kind] == tier ? cost(tier, sizes[kind]) : 0;
        uint64_t cached = cached_elements(t->elements, made.lanes.chunk_grains, t->cached_chunks);
        bytes += tier == OSP_TIER_HOST ? cost(tier, moments_bytes(settings.state, cached)) : 0;
    }
    return bytes;
}

static void describe_seeded_job(uint64_t seed) {
    describe_job();
    sums = random_below(&seed, 2);
    settings.state = random_below(&seed, 2);
    machine.device_is_host = random_below(&seed, 2);
    machine.page_bytes = random_below(&seed, 2) ? 4 * KIB : 64 * KIB;
    machine.granule_bytes = machine.device_is_host ? machine.page_bytes : 2 * MIB;
    settings.weights.floor = random_below(&seed, OSP_TIER_COUNT);
    settings.optimizer.floor = random_below(&seed, OSP_TIER_COUNT);
    for (plan_tensor *t = tensors; t < tensors + COUNT; t++) {
        t->elements = random_below(&seed, UINT64_C(1) << random_below(&seed, 24));
        t->dtype = random_below(&seed, OSP_BYTES);
        t->unit = random_below(&seed, 8);
        t->frozen = random_below(&seed, 4) == 0;
    }
}

static bool is_sound(void) {
    uint64_t unit_bytes[8] = {0};
    for (const plan_tensor *t = tensors; t < tensors + COUNT; t++) {
        if (t->home[PLANE_WEIGHTS] > settings.weights.floor ||
            size_max(t->home[PLANE_GRADIENT], t->home[PLANE_MOMENTS]) > settings.optimizer.floor)
            return false;
        if ((t->home[PLANE_MOMENTS] == OSP_TIER_DEVICE) !=
            (t->home[PLANE_REMAINDER] == OSP_TIER_DEVICE))
            return false;
        unit_bytes[0] = 0;
        if (!device_reaches(machine.device_is_host, t->home[PLANE_WEIGHTS]))
            unit_bytes[t->unit] += round_up(t->elements * dtype_bytes(t->dtype), IO_ALIGNMENT);
        if (unit_bytes[t->unit] > made.window_bytes)
            return false;
    }
    return planned_bytes(OSP_TIER_DEVICE) <= budget_limit(settings.device_bytes) &&
           planned_bytes(OSP_TIER_HOST) <= budget_limit(settings.host_bytes);
}

/* Raises one budget until it works, and on from there. */
static void raise_budget(uint64_t *budget, uint64_t seed) {
    uint64_t least = 0;
    for (*budget = 4 * KIB; *budget < GIB; *budget += *budget / 8 + 1) {
        bool works = make() == OSP_OK;
        if (works ? !is_sound() : least > 0)
            cr_assert_fail(
                "seed %" PRIu64 " is %s with device_memory %" PRIu64 " and host_memory %" PRIu64,
                seed, works ? "unsound" : "refused", settings.device_bytes, settings.host_bytes);
        least = works && !least ? *budget : least;
    }
    cr_assert_gt(least, 0);
    *budget = least;
}

Test(plan, any_budget_above_the_least_works_and_is_kept) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        describe_seeded_job(seed);
        raise_budget(&settings.device_bytes, seed);
        raise_budget(&settings.host_bytes, seed);
    }
}

static uint64_t least_host_bytes(void) {
    uint64_t refused = 0, works = 4 * GIB;
    while (works - refused > 1) {
        settings.host_bytes = (refused + works) / 2;
        *(make() == OSP_OK ? &works : &refused) = settings.host_bytes;
    }
    return works;
}

Test(plan, more_device_memory_never_needs_more_host_memory) {
    size_t reliefs = 0;
    for (uint64_t seed = 0; seed < 30; seed++) {
        describe_seeded_job(seed);
        raise_budget(&settings.device_bytes, seed);
        for (uint64_t before = least_host_bytes(); settings.device_bytes < GIB / 2;) {
            settings.device_bytes += settings.device_bytes / 16;
            settings.host_bytes = before;
            EXPECT_OK(make());
            settings.host_bytes = before - 1;
            if (make() == OSP_OK) {
                before = least_host_bytes();
                reliefs++;
            }
        }
    }
    cr_assert_gt(reliefs, 0, "the device's cache never relieves the host");
}

Test(plan, the_least_host_memory_holds_the_weights_while_they_load) {
    settings.weights.floor = OSP_TIER_HOST;
    settings.device_bytes = 4 * WEIGHT_BYTES;
    settings.host_bytes = WEIGHT_BYTES / 2;
    EXPECT_ERROR(make(), OSP_ERROR_BUDGET, "needs at least 2.0");
    make_with_host(WEIGHT_BYTES + MIB);
}
