/* Blobs come back as they were put, from any tier, in any order, on any device. */
#include "src/engine.h"
#include "tests/ranks/job.h"
#include "tests/support/random.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    BLOBS = 24,
    MOST_BYTES = 200000,
    SLACK_BYTES = 512 * KIB,
};

typedef struct {
    osp_blob id;
    uint64_t seed, bytes;
    size_t stream;
} record;

static caller loop;
static record records[BLOBS];
static _Atomic uint64_t checked, wrong;

/* The caller's gradient buffers serve as its activations. */
static const tensor_spec NET[] = {{OSP_FP32, MOST_BYTES / 4, {0}}};

static unsigned char *buffer_of(const record *r) {
    void *address = loop.gradients[r->stream];
    return loop.dev ? async_device_resolve(loop.dev, address) : address;
}

static unsigned char byte_at(const record *r, uint64_t i) {
    return (unsigned char)((i + r->seed * MOST_BYTES) * 0x9e3779b97f4a7c15 >> 56);
}

static void fill(void *context) {
    const record *r = context;
    unsigned char *buffer = buffer_of(r);
    for (uint64_t i = 0; i < r->bytes; i++)
        buffer[i] = byte_at(r, i);
}

static void spoil(void *context) {
    memset(buffer_of(context), 0xee, MOST_BYTES);
}

static void compare(void *context) {
    const record *r = context;
    const unsigned char *buffer = buffer_of(r);
    bool same = r->bytes == MOST_BYTES || buffer[r->bytes] == 0xee;
    for (uint64_t i = 0; i < r->bytes; i++)
        same &= buffer[i] == byte_at(r, i);
    wrong += !same;
    checked++;
}

static void launch(void (*work)(void *), record *r) {
    if (loop.dev)
        async_device_launch(loop.dev, loop.streams[r->stream], work, r);
    else
        work(r);
}

static osp_status put(record *r) {
    launch(fill, r);
    osp_status status = osp_blob_put(loop.engine, loop.gradients[r->stream], r->bytes,
                                     loop.streams[r->stream], &r->id);
    launch(spoil, r);
    return status;
}

static osp_status take(record *r) {
    launch(spoil, r);
    TRY(osp_blob_take(loop.engine, r->id, loop.gradients[r->stream], loop.streams[r->stream]));
    launch(compare, r);
    launch(spoil, r);
    return OSP_OK;
}

static void start(setup given, osp_tier floor) {
    given.net = (model){NET, 1};
    given.weights = given.optimizer = floor;
    given.pages_activations = true;
    given = with_slack(given, 0, SLACK_BYTES);
    caller_start(&loop, &given);
    checked = wrong = 0;
    for (uint64_t i = 0; i < BLOBS; i++)
        records[i] = (record){.seed = i, .bytes = MOST_BYTES, .stream = i % STREAMS};
}

static osp_status put_all(void) {
    for (size_t i = 0; i < BLOBS; i++)
        TRY(put(&records[i]));
    return OSP_OK;
}

static osp_status rewind_all(void) {
    for (size_t i = BLOBS; i-- > 0;) {
        TRY(take(&records[i]));
        TRY(osp_blob_drop(loop.engine, records[i].id));
    }
    return OSP_OK;
}

/* Returns how many blobs came back wrong. */
static uint64_t shuffle(uint64_t seed, bool on_test_device, unsigned ignored_waits) {
    start((setup){.on_test_device = on_test_device,
                  .device = {.seed = seed, .ignored_waits = ignored_waits}},
          OSP_TIER_DISK);
    for (size_t i = 2; i < BLOBS; i++)
        records[i].bytes = random_next(&seed) % (i % 3 ? MOST_BYTES : 100);
    records[1].bytes = 0;
    EXPECT_OK(put_all());
    for (int turn = 0; turn < BLOBS; turn++) {
        record *r = &records[random_next(&seed) % BLOBS];
        if (turn % 3 == 0) {
            EXPECT_OK(osp_blob_drop(loop.engine, r->id));
            EXPECT_OK(put(r));
        } else {
            EXPECT_OK(take(r));
        }
    }
    EXPECT_OK(caller_train(&loop, 1));
    EXPECT_OK(rewind_all());
    EXPECT_OK(put_all()); /* to be abandoned in flight */
    caller_close(&loop);
    cr_assert_eq(checked, BLOBS + BLOBS / 3 * 2);
    return wrong;
}

Test(activations, return_in_any_order, .timeout = 120) {
    for (uint64_t seed = 1; seed <= SEEDS(40); seed++)
        cr_assert_eq(shuffle(seed, seed % 4 != 0, 0), 0, "seed %" PRIu64, seed);
}

Test(activations, a_missing_wait_would_show, .timeout = 120) {
    const unsigned waits[] = {IGNORE_UPLOAD_WAITS, IGNORE_DOWNLOAD_WAITS, IGNORE_CALLER_WAITS};
    for (size_t i = 0; i < LENGTH(waits); i++)
        for (uint64_t seed = 1; shuffle(seed, true, waits[i]) == 0; seed++)
            cr_assert_lt(seed, 30, "ignoring waits %u changed nothing", waits[i]);
}

Test(activations, go_to_disk_once_and_are_read_ahead, .timeout = 60) {
    start((setup){0}, OSP_TIER_DISK);
    osp_statistics before = caller_stats(&loop);
    uint64_t total = (uint64_t)BLOBS * MOST_BYTES;
    EXPECT_OK(put_all());
    EXPECT_OK(osp_wait(loop.engine));
    uint64_t written = caller_stats(&loop).disk_written_bytes - before.disk_written_bytes;
    cr_assert(written > total - SLACK_BYTES && written < total * 21 / 20);

    EXPECT_OK(take(&records[BLOBS - 1]));
    EXPECT_OK(osp_blob_drop(loop.engine, records[BLOBS - 1].id));
    EXPECT_OK(osp_wait(loop.engine));
    uint64_t pool = loop.engine->pager.blobs.planned_bytes;
    uint64_t read = caller_stats(&loop).disk_read_bytes - before.disk_read_bytes;
    cr_assert_gt(read, MOST_BYTES - pool / 4, "the freed slots were not filled");

    EXPECT_OK(put(&records[BLOBS - 1]));
    EXPECT_OK(rewind_all());
    cr_assert_eq(caller_stats(&loop).tiers[OSP_TIER_DISK].held_bytes,
                 before.tiers[OSP_TIER_DISK].held_bytes);
    caller_close(&loop);
    cr_assert_eq(wrong, 0);
}

Test(activations, with_no_disk_a_full_budget_refuses_and_loses_nothing, .timeout = 60) {
    start((setup){.on_test_device = true}, OSP_TIER_HOST);
    EXPECT_ERROR(put_all(), OSP_ERROR_BUDGET, "raise overspill.host_memory");
    EXPECT_OK(take(&records[0]));
    EXPECT_OK(osp_blob_drop(loop.engine, records[0].id));
    EXPECT_OK(put(&records[1]));
    EXPECT_OK(take(&records[1]));
    EXPECT_ERROR(take(&records[0]), OSP_ERROR_INPUT, "no blob");
    EXPECT_ERROR(osp_blob_drop(loop.engine, records[0].id), OSP_ERROR_INPUT, "no blob");
    EXPECT_ERROR(osp_blob_take(loop.engine, records[1].id, NULL, NULL), OSP_ERROR_INPUT, "NULL");
    EXPECT_ERROR(osp_blob_put(loop.engine, NULL, 1, NULL, &records[0].id), OSP_ERROR_INPUT, "NULL");
    caller_close(&loop);
    cr_assert(checked == 2 && wrong == 0);
}

Test(activations, a_corrupted_read_is_caught, .timeout = 60) {
    const io_backend *inner;
    EXPECT_OK(io_choose(IO_AUTO, &inner));
    faulty_io io;
    faulty_io_init(&io, inner, 1);
    io.corrupt_at = 20;
    start((setup){.io = &io.backend}, OSP_TIER_DISK);
    EXPECT_OK(put_all());
    EXPECT_ERROR(rewind_all(), OSP_ERROR_CORRUPT, "checksum mismatch");
    caller_close(&loop);
    cr_assert_eq(wrong, 0);
}

/* Each rank saves a different number of blobs, and holds them through a step. */
static osp_status train_around_blobs(caller *self, int rank) {
    unsigned char *data = self->gradients[0];
    osp_blob ids[BLOBS];
    size_t count = BLOBS >> rank;
    for (size_t i = 0; i < count; i++) {
        memset(data, rank * BLOBS + (int)i, self->gradient_bytes);
        TRY(osp_blob_put(self->engine, data, self->gradient_bytes, NULL, &ids[i]));
    }
    TRY(caller_train(self, JOB_STEPS));
    for (size_t i = count; i-- > 0; checked++) {
        TRY(osp_blob_take(self->engine, ids[i], data, NULL));
        wrong += data[0] != (size_t)rank * BLOBS + i ||
                 memcmp(data, data + 1, self->gradient_bytes - 1) != 0;
    }
    return OSP_OK;
}

Test(activations, are_each_rank_s_own, .timeout = 120) {
    rank_job plain = {.shape = {.size = 3}, .given = on_disk((setup){.accumulation = 0})};
    rank_job paged = plain;
    paged.given.pages_activations = true;
    paged.given.host_bytes += 128 * KIB;
    paged.work = train_around_blobs;
    cr_assert_eq(job_run(&paged), job_run(&plain));
    cr_assert(checked == BLOBS + BLOBS / 2 + BLOBS / 4 && wrong == 0);
    cr_assert_gt(paged.stats[0].disk_read_bytes, plain.stats[0].disk_read_bytes + MIB);
}
