#include "tests/support/caller.h"

#include "src/engine.h"
#include "tests/support/random.h"
#include "tests/support/scratch.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const tensor_spec TENSORS[] = {
    [TRAINED] = {OSP_BF16, 2 * GRAIN_ELEMENTS + 301, {"trained", .unit = 1}},
    {OSP_FP32, 1, {"scalar", .unit = 1, .group = 1}},
    {OSP_FP16, GRAIN_ELEMENTS + 1, {"half", .unit = 2}},
    [FROZEN] = {OSP_BF16, 5000, {"frozen", .unit = 2, .frozen = true}},
    [OPAQUE] = {OSP_BYTES, 20001, {"opaque", .frozen = true}},
    {OSP_BF16, 0, {"empty", .unit = 3}},
    {OSP_FP32, GRAIN_ELEMENTS + 256, {"single", .unit = 3, .group = 1}},
    {OSP_FP16, 255, {"bias", .group = 1}},
    {OSP_BF16, GRAIN_ELEMENTS, {"head", .group = 1}},
    [SMALL_COUNT] = {OSP_BF16, 33 * GRAIN_ELEMENTS + 7, {"large", .unit = 4}},
};

const model SMALL_MODEL = {TENSORS, SMALL_COUNT}, LARGE_MODEL = {TENSORS, LENGTH(TENSORS)};

const osp_adam GROUPS[2] = {
    {0.02, 0.9, 0.99, 1e-3, 0.1, .decoupled_decay = true, .bias_correction = true},
    {0.01, 0.8, 0.95, 1e-2, 0.05, .decoupled_decay = false, .bias_correction = false},
};

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes + 1);
    if (!memory)
        abort();
    return memory;
}

static const tensor_spec *spec_of(const caller *self, osp_tensor id) {
    return &self->given.net.tensors[id];
}

static size_t bytes_of(const tensor_spec *spec) {
    return (size_t)spec->elements * dtype_bytes(spec->dtype);
}

static uint64_t hash(uint64_t tag, const void *bytes, size_t size) {
    uint64_t state = random_next(&tag) ^ kernels_find(NULL)->checksum(bytes, size);
    return random_next(&state);
}

/* ---- Opening and closing ---- */

static void print_offload(FILE *json, const char *name, osp_tier floor, uint32_t folders) {
    static const char *const devices[] = {"none", "cpu", "nvme"};
    fprintf(json, "\"offload_%s\": {\"device\": \"%s\", \"nvme_path\": [", name, devices[floor]);
    for (uint32_t i = 0; i < folders; i++)
        fprintf(json, "\"%s/%" PRIu32 "\",", scratch_folder(), i);
    fprintf(json, "]},");
}

static void print_if_set(FILE *json, const char *name, uint64_t value) {
    if (value)
        fprintf(json, "\"%s\": %" PRIu64 ",", name, value);
}

osp_config *config_of(const setup *given) {
    char *text;
    size_t length;
    FILE *json = open_memstream(&text, &length);
    fprintf(json, "{\"gradient_clipping\": %d,", CLIPPING);
    print_if_set(json, "gradient_accumulation_steps", given->accumulation);
    if (given->pages_activations)
        fprintf(json, "\"activation_checkpointing\": {\"cpu_checkpointing\": true},");
    if (given->fp16)
        fprintf(json, "\"fp16\": {\"enabled\": true, %s},", given->fp16);
    fprintf(json, "\"zero_optimization\": {%s,", given->zero ? given->zero : "\"stage\": 3");
    /* With extra folders, the weights have a volume of their own. */
    print_offload(json, "param", given->weights, 1 + given->extra_folders / 2);
    print_offload(json, "optimizer", given->optimizer, 1 + given->extra_folders);
    fprintf(json, "}, \"aio\": {");
    print_if_set(json, "block_size", given->block_bytes);
    print_if_set(json, "queue_depth", given->queue_depth);
    fprintf(json, "}, \"overspill\": {");
    fprintf(json, "\"state\": \"%s\",", given->state == STATE_INT8 ? "int8" : "exact");
    print_if_set(json, "host_memory", given->host_bytes);
    print_if_set(json, "device_memory", given->device_bytes);
    print_if_set(json, "threads", given->threads);
    print_if_set(json, "timeout_s", given->timeout_s);
    fprintf(json, "}}");
    fclose(json);
    osp_config *config;
    EXPECT_OK(osp_config_parse(text, &config));
    free(text);
    return config;
}

static osp_status open_engine(caller *self) {
    const setup *given = &self->given;
    pager_parts parts = {given->kernels ? given->kernels : kernels_find(NULL), NULL, given->io};
    if (given->on_test_device) {
        async_device_options options = given->device;
        options.report = &self->report;
        options.memory_bytes = GIB;
        parts.device = async_device_open(&options);
    }
    osp_config *config = config_of(given);
    osp_status status = engine_open(config, &given->options, &parts, &self->engine);
    osp_config_free(config);
    if (status == OSP_OK)
        self->dev = parts.device;
    return status;
}

osp_status caller_open(caller *self, const setup *given) {
    *self = (caller){.given = *given};
    if (!given->net.tensors)
        self->given.net = SMALL_MODEL;
    if (given->options.communicator)
        self->tags = (uint64_t)given->options.communicator->rank << 32;
    TRY(open_engine(self));
    for (osp_tensor id = 0, added; id < self->given.net.count; id++) {
        const tensor_spec *spec = spec_of(self, id);
        TRY(osp_tensor_add(self->engine, spec->dtype, &spec->elements, 1, &spec->role, &added));
        self->gradient_bytes = size_max(self->gradient_bytes, bytes_of(spec));
    }
    for (size_t i = 0; i < STREAMS; i++) {
        if (!self->dev) {
            self->gradients[i] = allocate(self->gradient_bytes);
            continue;
        }
        self->streams[i] = i > 0 ? async_device_stream(self->dev) : NULL;
        TRY(self->dev->ops->allocate(self->dev, self->gradient_bytes, &self->gradients[i]));
    }
    return OSP_OK;
}

osp_status caller_load(caller *self) {
    for (osp_tensor id = 0; id < self->given.net.count; id++)
        TRY(caller_write(self, id, OSP_WEIGHTS, 0, spec_of(self, id)->elements, id));
    return OSP_OK;
}

osp_status caller_load_and_commit(caller *self) {
    if (!self->given.load_after_commit)
        TRY(caller_load(self));
    TRY(osp_commit(self->engine));
    return self->given.load_after_commit ? caller_load(self) : OSP_OK;
}

void caller_start(caller *self, const setup *given) {
    EXPECT_OK(caller_open(self, given));
    EXPECT_OK(caller_load_and_commit(self));
}

void caller_close(caller *self) {
    osp_statistics stats = {0};
    osp_stats(self->engine, &stats); /* a failed engine gives none */
    if (self->dev)
        async_device_finish(self->dev);
    for (size_t i = 0; i < STREAMS; i++)
        if (!self->dev)
            free(self->gradients[i]);
        else if (self->gradients[i])
            self->dev->ops->deallocate(self->dev, self->gradients[i], self->gradient_bytes);
    osp_close(self->engine);

    const setup *given = &self->given;
    uint64_t on_device =
        size_max(stats.tiers[OSP_TIER_DEVICE].peak_bytes,
                 size_minus(self->report.peak_bytes, STREAMS * self->gradient_bytes));
    cr_assert_leq(on_device, budget_limit(given->device_bytes));
    cr_assert_leq(stats.tiers[OSP_TIER_HOST].peak_bytes, budget_limit(given->host_bytes));
    if (self->report.misuses && !given->device.ignored_waits)
        cr_assert_fail("seed %" PRIu64 ": %s", given->device.seed, self->report.first_misuse);
}

/* ---- Launched work ---- */

typedef struct launch launch;

struct launch {
    void (*kernel)(const launch *self); /* sees the addresses resolved */
    caller *owner;
    osp_tensor id;
    const void *weights;
    void *gradient;
    uint64_t tag;
    float loss_scale;
};

static void run_launch(void *context) {
    launch *self = context;
    device *dev = self->owner->dev;
    if (dev && self->weights)
        self->weights = async_device_resolve(dev, self->weights);
    if (dev && self->gradient)
        self->gradient = async_device_resolve(dev, self->gradient);
    self->kernel(self);
    free(self);
}

static void launch_on(size_t stream, launch wanted) {
    caller *owner = wanted.owner;
    if (spec_of(owner, wanted.id)->elements == 0)
        return;
    launch *queued = allocate(sizeof *queued);
    *queued = wanted;
    if (owner->dev)
        async_device_launch(owner->dev, owner->streams[stream], run_launch, queued);
    else
        run_launch(queued);
}

/* A sum, since streams run in any order. */
static void look(const launch *self) {
    self->owner->seen_by_streams +=
        hash(self->tag + self->id, self->weights, bytes_of(spec_of(self->owner, self->id)));
}

static void copy_weights(const launch *self) {
    memcpy(self->gradient, self->weights, bytes_of(spec_of(self->owner, self->id)));
}

/* From that copy, after the lease, so that the release does not order the gradient too. */
static void make_gradient(const launch *self) {
    const tensor_spec *spec = spec_of(self->owner, self->id);
    void *weights = memcpy(allocate(bytes_of(spec)), self->gradient, bytes_of(spec));
    float *values = allocate(spec->elements * sizeof(float));
    uint64_t random = self->tag;
    values_to_fp32(spec->dtype, weights, 0.5F, values, spec->elements);
    for (int64_t i = 0; i < spec->elements; i++)
        values[i] += random_normalish(&random);
    values_from_fp32(spec->dtype, self->gradient, self->loss_scale, values, spec->elements);
    if (self->owner->watch)
        self->owner->watch(self->id, weights, self->gradient);
    free(values);
    free(weights);
}

static void spoil_gradient(const launch *self) {
    memset(self->gradient, 0xff, bytes_of(spec_of(self->owner, self->id)));
}

void caller_look(caller *self, osp_tensor id, const void *weights, size_t stream, uint64_t tag) {
    launch_on(stream, (launch){look, self, id, weights, .tag = tag << 8});
}

osp_status caller_backward(caller *self, osp_tensor id, size_t stream) {
    void *handle = self->streams[stream], *gradient = self->gradients[stream];
    const void *weights;
    double scale;
    TRY(osp_loss_scale(self->engine, &scale));
    TRY(osp_acquire(self->engine, &id, 1, handle, &weights));
    launch_on(stream, (launch){copy_weights, self, id, weights, .gradient = gradient});
    TRY(osp_release(self->engine, &id, 1, handle));
    launch_on(stream,
              (launch){make_gradient, self, id, NULL, gradient, ++self->tags, (float)scale});
    TRY(osp_grad_add(self->engine, id, gradient, handle));
    launch_on(stream, (launch){spoil_gradient, self, id, .gradient = gradient});
    return OSP_OK;
}

/* ---- Training ---- */

static osp_status forward(caller *self, osp_tensor id, size_t stream) {
    const void *weights;
    TRY(osp_acquire(self->engine, &id, 1, self->streams[stream], &weights));
    caller_look(self, id, weights, stream, ++self->tags);
    return osp_release(self->engine, &id, 1, self->streams[stream]);
}

static osp_status sweep(caller *self, bool backward, uint32_t unused) {
    osp_tensor count = self->given.net.count;
    uint32_t entered = 0;
    for (osp_tensor i = 0; i < count; i++) {
        osp_tensor id = backward ? count - 1 - i : i;
        const osp_role *role = &spec_of(self, id)->role;
        if (entered && entered != role->unit)
            TRY(osp_unit_leave(self->engine, entered, NULL));
        if (role->unit && entered != role->unit)
            TRY(osp_unit_enter(self->engine, role->unit, NULL));
        entered = role->unit;
        bool trains = backward && !role->frozen && !(unused >> id & 1);
        TRY((trains ? caller_backward : forward)(self, id, (id / 2 + self->steps) % STREAMS));
    }
    return entered ? osp_unit_leave(self->engine, entered, NULL) : OSP_OK;
}

osp_status caller_pass(caller *self, uint32_t unused) {
    TRY(sweep(self, false, 0));
    return sweep(self, true, unused);
}

osp_status caller_step(caller *self) {
    TRY(osp_step(self->engine, GROUPS, LENGTH(GROUPS), &self->last_step));
    self->seen_by_host += hash(++self->steps, &self->last_step.gradient_norm, sizeof(double));
    return OSP_OK;
}

osp_status caller_train(caller *self, int steps) {
    for (; steps > 0; steps--) {
        for (int pass = 0; pass == 0 || pass < self->given.accumulation; pass++)
            TRY(caller_pass(self, 0));
        TRY(caller_step(self));
    }
    return OSP_OK;
}

/* ---- Reading and writing ---- */

static osp_dtype dtype_of_part(const caller *self, osp_tensor id, osp_part part) {
    return part == OSP_WEIGHTS ? spec_of(self, id)->dtype : OSP_FP32;
}

static osp_status read_into(uint64_t *digest, const caller *self, osp_tensor id, osp_part part,
                            uint64_t first, uint64_t count) {
    size_t bytes = count * dtype_bytes(dtype_of_part(self, id, part));
    void *values = allocate(bytes);
    osp_status status = osp_read(self->engine, id, part, first, count, values);
    if (status == OSP_OK)
        *digest = hash(*digest, values, bytes);
    free(values);
    return status;
}

osp_status caller_read(caller *self, osp_tensor id, osp_part part, uint64_t first, uint64_t count) {
    return read_into(&self->seen_by_host, self, id, part, first, count);
}

osp_status caller_write(caller *self, osp_tensor id, osp_part part, uint64_t first, uint64_t count,
                        uint64_t seed) {
    float *wide = allocate(count * sizeof(float));
    void *values = allocate(count * sizeof(float));
    for (uint64_t i = 0; i < count; i++)
        wide[i] = part == OSP_EXP_AVG_SQ ? 3 + random_normalish(&seed) : random_normalish(&seed);
    osp_dtype dtype = dtype_of_part(self, id, part);
    values_from_fp32(dtype == OSP_BYTES ? OSP_FP32 : dtype, values, 1, wide, count);
    osp_status status = osp_write(self->engine, id, part, first, count, values);
    free(values);
    free(wide);
    return status;
}

osp_status caller_state(caller *self, uint64_t *digest) {
    *digest = 0;
    for (osp_tensor id = 0; id < self->given.net.count; id++) {
        if (self->dropped >> id & 1)
            continue;
        const tensor_spec *spec = spec_of(self, id);
        osp_part last = spec->dtype == OSP_BYTES ? OSP_WEIGHTS : OSP_GRADIENT;
        for (osp_part part = OSP_WEIGHTS; part <= last; part++)
            TRY(read_into(digest, self, id, part, 0, spec->elements));
        osp_tensor_status status;
        TRY(osp_tensor_query(self->engine, id, &status));
        *digest += 2 * status.updates + status.has_gradient;
    }
    return OSP_OK;
}

osp_status caller_digest(caller *self, uint64_t *digest) {
    TRY(caller_state(self, digest));
    TRY(osp_wait(self->engine));
    if (self->dev)
        async_device_finish(self->dev);
    *digest += self->seen_by_host + self->seen_by_streams;
    return OSP_OK;
}

uint64_t caller_finish(caller *self) {
    uint64_t digest;
    EXPECT_OK(caller_digest(self, &digest));
    caller_close(self);
    return digest;
}

osp_statistics caller_stats(const caller *self) {
    osp_statistics stats;
    EXPECT_OK(osp_stats(self->engine, &stats));
    return stats;
}

/* ---- Whole jobs ---- */

uint64_t digest_of_job(const setup *given) {
    caller loop;
    caller_start(&loop, given);
    EXPECT_OK(caller_train(&loop, JOB_STEPS));
    return caller_finish(&loop);
}

uint64_t least_budget(setup given, osp_tier tier) {
    static const char lead_in[] = "needs at least ", prefixes[] = "BKMG";
    given.host_bytes = 1;
    given.device_bytes = tier == OSP_TIER_DEVICE ? 1 : given.device_bytes;
    caller refused;
    EXPECT_OK(caller_open(&refused, &given));
    EXPECT_ERROR(osp_commit(refused.engine), OSP_ERROR_BUDGET, lead_in);
    bool needed = strstr(osp_last_error(), budget_name(tier));
    char *suffix;
    double size = strtod(strstr(osp_last_error(), lead_in) + strlen(lead_in), &suffix);
    size = ldexp(size, 10 * (int)(strcspn(prefixes, (char[]){*suffix, 0}) % strlen(prefixes)));
    caller_close(&refused);
    return needed ? (uint64_t)ceil(size) : 1;
}

setup with_slack(setup given, uint64_t device_bytes, uint64_t host_bytes) {
    given.device_bytes = least_budget(given, OSP_TIER_DEVICE) + device_bytes;
    given.host_bytes = least_budget(given, OSP_TIER_HOST) + host_bytes;
    return given;
}

setup paged_out(setup given) {
    given.weights = given.optimizer = OSP_TIER_DISK;
    return with_slack(given, 0, 0);
}

static uint64_t random_slack(uint64_t *random, uint64_t most) {
    uint64_t halvings = random_below(random, 7);
    return halvings == 6 ? 0 : random_below(random, most >> halvings);
}

setup seeded_placement(setup given, uint64_t seed) {
    given.device.seed = seed;
    given.device.pin_fails = random_below(&seed, 4) == 0;
    given.weights = random_below(&seed, OSP_TIER_COUNT);
    given.optimizer = random_below(&seed, OSP_TIER_COUNT);
    given.threads = 1 + random_below(&seed, 3);
    given.queue_depth = 2 + random_below(&seed, 3);
    given.load_after_commit = random_below(&seed, 4) == 0;
    uint64_t device_slack = random_slack(&seed, 2 * MIB);
    return with_slack(given, device_slack, random_slack(&seed, 6 * MIB));
}
