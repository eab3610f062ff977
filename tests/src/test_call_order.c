/* Seeded sequences of calls give the same bits wherever the bytes live. */
#include "tests/support/caller.h"
#include "tests/support/random.h"

#include <inttypes.h>

enum {
    CALLS = 120,
    HOLDS = 3,
    MOST_HELD = 3,
};

/* Leases that outlast other calls. Their weights are read when they begin and when they end. */
typedef struct {
    osp_tensor ids[MOST_HELD];
    const void *weights[MOST_HELD];
    size_t count, stream;
    uint32_t unit; /* entered, if not 0 */
    uint64_t tag;
} hold;

/* No draw from `random` may depend on what the engine answers. */
typedef struct {
    caller loop;
    uint64_t random;
    hold holds[HOLDS];
    bool surprises; /* gradients that the plan has no room for, except on disk */
} script;

static uint64_t draw(script *self, uint64_t bound) {
    return random_below(&self->random, bound);
}

static osp_tensor draw_tensor(script *self) {
    osp_tensor id;
    do
        id = draw(self, SMALL_COUNT);
    while (self->loop.dropped >> id & 1);
    return id;
}

static void look_at(script *self, const hold *held) {
    for (size_t i = 0; i < held->count; i++)
        caller_look(&self->loop, held->ids[i], held->weights[i], held->stream, held->tag);
}

static void end_hold(script *self, hold *held) {
    void *stream = self->loop.streams[held->stream];
    look_at(self, held);
    EXPECT_OK(osp_release(self->loop.engine, held->ids, held->count, stream));
    if (held->unit)
        EXPECT_OK(osp_unit_leave(self->loop.engine, held->unit, stream));
    *held = (hold){0};
}

static void end_holds(script *self) {
    for (size_t i = 0; i < HOLDS; i++)
        end_hold(self, &self->holds[i]);
}

static bool fits(osp_status status) {
    if (status != OSP_ERROR_BUDGET)
        EXPECT_OK(status);
    return status == OSP_OK;
}

static bool begin_hold(script *self, hold *held) {
    void *stream = self->loop.streams[held->stream];
    if (!fits(osp_acquire(self->loop.engine, held->ids, held->count, stream, held->weights)))
        return false;
    if (held->unit && !fits(osp_unit_enter(self->loop.engine, held->unit, stream)))
        held->unit = 0;
    look_at(self, held);
    return true;
}

static void hold_several(script *self, osp_tensor id) {
    hold *slot = &self->holds[draw(self, HOLDS)];
    end_hold(self, slot);
    hold wanted = {.ids = {id}, .count = 1, .tag = ++self->loop.tags};
    wanted.stream = draw(self, STREAMS);
    wanted.unit = draw(self, 2) ? self->loop.given.net.tensors[id].role.unit : 0;
    for (uint64_t more = draw(self, MOST_HELD); more > 0; more--)
        wanted.ids[wanted.count++] = draw_tensor(self);
    if (begin_hold(self, &wanted)) {
        *slot = wanted;
        return;
    }
    /* A window that is too small for them together must still serve each alone. */
    end_holds(self);
    for (size_t i = 0; i < wanted.count; i++) {
        hold alone = {.ids = {wanted.ids[i]}, .count = 1, .tag = wanted.tag};
        cr_assert(begin_hold(self, &alone), "%s", osp_last_error());
        end_hold(self, &alone);
    }
}

static bool is_trainable(const script *self, osp_tensor id) {
    return id != OPAQUE && (id != FROZEN || self->surprises);
}

static void add_gradient(script *self, osp_tensor id) {
    size_t stream = draw(self, STREAMS);
    if (!is_trainable(self, id))
        return;
    if (!self->surprises && self->loop.given.accumulation == 1)
        EXPECT_OK(osp_grad_clear(self->loop.engine, id));
    if (fits(caller_backward(&self->loop, id, stream)))
        return;
    end_holds(self);
    EXPECT_OK(caller_backward(&self->loop, id, stream));
}

static void read_or_write(script *self, osp_tensor id, bool write) {
    uint64_t elements = self->loop.given.net.tensors[id].elements;
    osp_part part = draw(self, OSP_GRADIENT + 1);
    if (id == OPAQUE || (write && !is_trainable(self, id)))
        part = OSP_WEIGHTS;
    uint64_t first = draw(self, 2) ? 0 : draw(self, elements + 1);
    if (draw(self, 3) == 0)
        first -= first % GRAIN_ELEMENTS;
    uint64_t count = draw(self, 2) ? elements - first : draw(self, elements - first + 1);
    if (write && part <= OSP_MASTER)
        end_holds(self);
    EXPECT_OK(write ? caller_write(&self->loop, id, part, first, count, self->random)
                    : caller_read(&self->loop, id, part, first, count));
}

static void make_call(script *self) {
    osp_engine *engine = self->loop.engine;
    osp_tensor id = draw_tensor(self);
    uint64_t kind = draw(self, 100);
    if (kind < 18) {
        hold_several(self, id);
    } else if (kind < 26) {
        end_hold(self, &self->holds[draw(self, HOLDS)]);
    } else if (kind < 62) {
        add_gradient(self, id);
    } else if (kind < 66) {
        EXPECT_OK(osp_grad_clear(engine, id));
    } else if (kind < 86) {
        read_or_write(self, id, kind % 2);
    } else if (kind < 88) {
        EXPECT_OK(osp_wait(engine));
    } else if (kind < 99) {
        end_holds(self);
        EXPECT_OK(caller_step(&self->loop));
    } else if (id != TRAINED) {
        end_holds(self);
        EXPECT_OK(osp_tensor_drop(engine, id));
        self->loop.dropped |= 1U << id;
    }
}

static uint64_t digest_of_script(const setup *given, uint64_t seed, bool surprises) {
    script self = {.random = ~seed, .surprises = surprises};
    caller_start(&self.loop, given);
    for (int i = 0; i < CALLS; i++)
        make_call(&self);
    end_holds(&self);
    return caller_finish(&self.loop);
}

static void try_scripts(bool on_test_device) {
    for (uint64_t seed = 0; seed < SEEDS(200); seed++) {
        setup in_memory = {.accumulation = 1 + (int)(seed % 2), .host_bytes = 2 * MIB};
        setup placed = in_memory;
        placed.on_test_device = on_test_device;
        placed = seeded_placement(placed, seed);
        bool surprises = placed.optimizer == OSP_TIER_DISK;
        cr_assert_eq(digest_of_script(&placed, seed, surprises),
                     digest_of_script(&in_memory, seed, surprises), "seed %" PRIu64, seed);
    }
}

Test(call_order, any_order_gives_the_same_bits_on_the_host) {
    try_scripts(false);
}

Test(call_order, any_order_gives_the_same_bits_on_the_test_device) {
    try_scripts(true);
}

/* Tensors of one size pass a gradient plane between them. Group 1 has L2 decay, so never lags. */
static const tensor_spec PAIRS[SMALL_COUNT] = {
    [TRAINED] = {OSP_BF16, 2 * GRAIN_ELEMENTS + 301, {.unit = 1}},
    {OSP_FP16, 2 * GRAIN_ELEMENTS + 301, {.unit = 1}},
    {OSP_BF16, GRAIN_ELEMENTS + 1, {.unit = 2}},
    [FROZEN] = {OSP_BF16, 5000, {.unit = 2, .frozen = true}},
    [OPAQUE] = {OSP_BYTES, 20001, {.frozen = true}},
    {OSP_BF16, GRAIN_ELEMENTS + 1, {.unit = 3}},
    {OSP_BF16, GRAIN_ELEMENTS + 1, {.unit = 3}},
    {OSP_BF16, GRAIN_ELEMENTS + 256, {.group = 1}},
    {OSP_BF16, GRAIN_ELEMENTS + 256, {.unit = 4}},
};

Test(call_order, any_order_gives_the_same_bits_while_moments_lag) {
    for (uint64_t seed = 0; seed < SEEDS(100); seed++) {
        setup in_memory = {{PAIRS, SMALL_COUNT}, .host_bytes = 2 * MIB};
        setup placed = in_memory;
        placed.on_test_device = seed & 1;
        placed.weights = seed & 2 ? OSP_TIER_DISK : OSP_TIER_HOST;
        placed.optimizer = OSP_TIER_DISK;
        placed = with_slack(placed, 0, seed % 7 * 250 * KIB);
        bool surprises = seed % 3 == 0;
        cr_assert_eq(digest_of_script(&placed, seed, surprises),
                     digest_of_script(&in_memory, seed, surprises), "seed %" PRIu64, seed);
    }
}
