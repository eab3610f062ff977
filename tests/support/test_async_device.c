#include "tests/support/async_device.h"

#include "base/size.h"
#include "tests/support/expect.h"

#include <pthread.h>

enum {
    SEEDS = 200,
    MEMORY_BYTES = 4096,
};

static async_device_report report;

static device *open_with(async_device_options options) {
    options.memory_bytes = MEMORY_BYTES;
    options.report = &report;
    return async_device_open(&options);
}

static char *allocate(device *on, size_t bytes) {
    void *memory;
    EXPECT_OK(on->ops->allocate(on, bytes, &memory));
    return memory;
}

static void expect_misuse(const char *what) {
    cr_assert_gt(report.misuses, 0);
    cr_assert_str_eq(report.first_misuse, what);
}

typedef struct {
    device *on;
    void *memory, *event;
} relay;

static void double_it(void *context) {
    relay *run = context;
    *(float *)async_device_resolve(run->on, run->memory) *= 2;
}

static osp_status hand_over(relay *run, void *from, void *to) {
    osp_status status = run->on->ops->record(run->on, run->event, from);
    return status != OSP_OK ? status : run->on->ops->stream_wait(run->on, to, run->event);
}

/* Sends a value through every kind of stream, with one event, and returns whether it doubled. */
static bool relay_doubles(device *on, void *stream) {
    relay run = {.on = on, .memory = allocate(on, 8)};
    char *copy = (char *)run.memory + 4;
    float start = 21, before = 0, result = 0;
    EXPECT_OK(on->ops->event_create(on, &run.event));
    EXPECT_OK(on->ops->download(on, &before, run.memory, 4));
    EXPECT_OK(hand_over(&run, on->download_stream, on->upload_stream));
    EXPECT_OK(on->ops->upload(on, run.memory, &start, 4));
    EXPECT_OK(hand_over(&run, on->upload_stream, stream));
    async_device_launch(on, stream, double_it, &run);
    EXPECT_OK(hand_over(&run, stream, on->compute_stream));
    EXPECT_OK(on->ops->copy(on, on->compute_stream, copy, run.memory, 4));
    EXPECT_OK(hand_over(&run, on->compute_stream, on->download_stream));
    EXPECT_OK(on->ops->download(on, &result, copy, 4));
    EXPECT_OK(on->ops->record(on, run.event, on->download_stream));
    EXPECT_OK(on->ops->host_wait(on, run.event));
    bool right = before == 0 && result == 42;
    async_device_finish(on);
    on->ops->event_destroy(on, run.event);
    on->ops->deallocate(on, run.memory, 8);
    return right;
}

static unsigned wrong_seeds(unsigned ignored_waits) {
    unsigned wrong = 0;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        device *on =
            open_with((async_device_options){.seed = seed, .ignored_waits = ignored_waits});
        wrong += !relay_doubles(on, seed % 2 ? async_device_stream(on) : NULL);
        on->ops->close(on);
    }
    cr_assert_eq(report.misuses, 0, "%s", report.first_misuse);
    return wrong;
}

Test(async_device, ordered_work_is_right_for_every_seed) {
    cr_assert_eq(wrong_seeds(0), 0);
}

Test(async_device, each_missing_wait_is_wrong_for_many_seeds) {
    for (unsigned kind = IGNORE_UPLOAD_WAITS; kind <= IGNORE_HOST_WAITS; kind *= 2)
        cr_expect_geq(wrong_seeds(kind), SEEDS / 20, "wait kind %u", kind);
}

static void *relay_often(void *on) {
    void *stream = async_device_stream(on);
    for (int round = 0; round < SEEDS; round++)
        if (!relay_doubles(on, stream))
            return NULL;
    return on;
}

Test(async_device, threads_may_share_it) {
    device *on = open_with((async_device_options){0});
    pthread_t threads[4];
    for (size_t i = 0; i < LENGTH(threads); i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, relay_often, on), 0);
    for (size_t i = 0; i < LENGTH(threads); i++) {
        void *right;
        pthread_join(threads[i], &right);
        cr_expect(right);
    }
    on->ops->close(on);
}

Test(async_device, an_upload_reads_the_host_early_or_late) {
    unsigned late = 0;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        device *on = open_with((async_device_options){.seed = seed});
        char *memory = allocate(on, 1), changed = 0;
        EXPECT_OK(on->ops->upload(on, memory, &changed, 1));
        changed = 1;
        async_device_finish(on);
        late += *(char *)async_device_resolve(on, memory);
        on->ops->close(on);
    }
    cr_assert(late > SEEDS / 5 && late < SEEDS * 4 / 5, "%u", late);
}

Test(async_device, kernels_run_on_its_memory) {
    device *on = open_with((async_device_options){0});
    char *memory = allocate(on, MEMORY_BYTES);
    float *values = async_device_resolve(on, memory);
    values[1] = 3;
    osp_adam adam = {.lr = 0.5};
    EXPECT_OK(
        on->ops->adam(on, &(adam_task){OSP_FP32, OSP_FP32, memory, memory + 4, NULL, memory + 256,
                                       1, adam_factors_for(&adam, 1, 1), STATE_EXACT}));
    accumulate_task task = {.source = memory, .squares = (double *)(memory + 8), .elements = 2};
    EXPECT_OK(on->ops->accumulate(on, &task));
    async_device_finish(on);
    cr_assert_eq(*(double *)async_device_resolve(on, task.squares), 0.25 + 9);
    on->ops->close(on);
}

Test(async_device, memory_is_limited) {
    device *on = open_with((async_device_options){0});
    void *all = allocate(on, MEMORY_BYTES), *more;
    EXPECT_ERROR(on->ops->allocate(on, 1, &more), OSP_ERROR_MEMORY, "out of memory");
    on->ops->deallocate(on, all, MEMORY_BYTES);
    allocate(on, 1);
    on->ops->close(on);
    cr_assert_eq(report.peak_bytes, MEMORY_BYTES);
}

Test(async_device, only_the_chosen_operation_fails) {
    device *on = open_with((async_device_options){.fail_at = 2});
    uint64_t bytes;
    EXPECT_OK(on->ops->available(on, &bytes));
    EXPECT_ERROR(on->ops->available(on, &bytes), OSP_ERROR_DEVICE, "failed");
    EXPECT_OK(on->ops->available(on, &bytes));
    on->ops->close(on);
}

Test(async_device, an_overrun_is_misuse) {
    device *on = open_with((async_device_options){0});
    EXPECT_ERROR(on->ops->upload(on, allocate(on, 4) + 1, "abcd", 4), OSP_ERROR_DEVICE, "address");
    on->ops->close(on);
    expect_misuse("an access outside a live allocation");
}

Test(async_device, freed_memory_is_poisoned) {
    device *on = open_with((async_device_options){0});
    char *memory = allocate(on, 4);
    on->ops->deallocate(on, memory, 4);
    cr_assert_arr_eq(async_device_resolve(on, memory), "\xff\xff\xff\xff", 4);
    on->ops->close(on);
    expect_misuse("an access outside a live allocation");
}

static void release_during_upload(bool unpin_first) {
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        device *on = open_with((async_device_options){.seed = seed});
        char *memory = allocate(on, 1), host = 0;
        EXPECT_OK(on->ops->pin(on, &host, 1));
        EXPECT_OK(on->ops->upload(on, memory, &host, 1));
        if (unpin_first)
            on->ops->unpin(on, &host, 1);
        on->ops->deallocate(on, memory, 1);
        if (!unpin_first)
            on->ops->unpin(on, &host, 1);
        on->ops->close(on);
    }
}

Test(async_device, freeing_memory_in_use_is_misuse) {
    release_during_upload(false);
    expect_misuse("freeing memory in use");
}

Test(async_device, unpinning_memory_in_use_is_misuse) {
    release_during_upload(true);
    expect_misuse("unpinning memory in use");
}

Test(async_device, leftovers_at_close_are_misuse) {
    device *on = open_with((async_device_options){0});
    static void *event; /* static, so that the leak checker still finds it */
    allocate(on, 1);
    EXPECT_OK(on->ops->pin(on, &event, 1));
    EXPECT_OK(on->ops->event_create(on, &event));
    on->ops->close(on);
    cr_assert_eq(report.misuses, 3);
}
