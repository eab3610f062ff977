/* Compact state through the public calls. */
#include "tests/ranks/job.h"

#include <math.h>

static const setup COMPACT = {.state = STATE_INT8};

Test(compact_state, takes_a_third_of_the_bytes_of_exact_state) {
    const tensor_spec one = {OSP_BF16, 64 * GRAIN_ELEMENTS, {.name = "one"}};
    setup given = paged_out((setup){.net = {&one, 1}, .state = STATE_INT8});
    caller loop;
    caller_start(&loop, &given);
    EXPECT_OK(caller_train(&loop, 2));
    EXPECT_OK(osp_wait(loop.engine));
    osp_statistics stats = caller_stats(&loop);
    cr_assert_eq(stats.tiers[OSP_TIER_DISK].state_bytes, (uint64_t)one.elements * 13 / 4);
    cr_assert_geq(stats.disk_written_bytes, 2 * stats.tiers[OSP_TIER_DISK].state_bytes);
    caller_close(&loop);
}

Test(compact_state, chunks_devices_and_instruction_sets_give_the_same_bits) {
    setup given = {LARGE_MODEL, .state = STATE_INT8};
    uint64_t expected = digest_of_job(&given);
    cr_assert_neq(expected, digest_of_job(&(setup){.net = LARGE_MODEL}));
    given.weights = given.optimizer = OSP_TIER_DISK;
    given.threads = given.queue_depth = 2;
    for (size_t i = 0; i < 4; i++) {
        given.on_test_device = i % 2;
        given.kernels = kernels_available(i);
        setup paged = with_slack(given, 0, MIB << i);
        cr_assert_eq(digest_of_job(&paged), expected, "case %zu", i);
    }
}

/* Edits that begin and end inside blocks, and a written gradient, which needs no mean. */
static osp_status edit_and_step(caller *self, int rank) {
    (void)rank;
    for (uint64_t step = 0; step < JOB_STEPS; step++) {
        for (osp_tensor id = 0; id < SMALL_COUNT; id++) {
            uint64_t count = (uint64_t)SMALL_MODEL.tensors[id].elements;
            if (id == FROZEN || id == OPAQUE)
                continue;
            for (osp_part part = OSP_WEIGHTS; part < OSP_GRADIENT && step == 1; part++)
                TRY(caller_write(self, id, part, count / (3 + part), count / 3, part));
            TRY(caller_write(self, id, OSP_GRADIENT, 0, count, step));
        }
        TRY(caller_step(self));
    }
    return OSP_OK;
}

Test(compact_state, every_count_of_ranks_gives_the_same_bits) {
    uint64_t expected = 0;
    for (int size = 1; size <= 3; size++) {
        rank_job job = {.shape.size = size, .given = COMPACT, .work = edit_and_step};
        job_run(&job);
        expected = size == 1 ? job.states[0] : expected;
        cr_assert_eq(job.states[0], expected, "%d ranks", size);
    }
}

static void leave_rank_one_exact(setup *given, int rank) {
    given->state = rank == 1 ? STATE_EXACT : STATE_INT8;
}

Test(compact_state, ranks_must_agree_on_it) {
    job_expect_error((rank_job){.shape.size = 2, .vary = leave_rank_one_exact}, "overspill.state");
}

enum {
    COUNT = GRAIN_ELEMENTS + 700,
    FIRST = 300,
    END = COUNT - 100,
};

static void expect_edit(caller *loop, osp_part part, float tolerance) {
    static float before[3][COUNT], after[COUNT], given[COUNT];
    for (osp_part each = OSP_MASTER; each < OSP_GRADIENT; each++)
        EXPECT_OK(osp_read(loop->engine, 0, each, 0, COUNT, before[each - OSP_MASTER]));
    for (size_t i = 0; i < COUNT; i++)
        given[i] = 0.01F + 0.001F * (float)(i % 89);
    EXPECT_OK(osp_write(loop->engine, 0, part, FIRST, END - FIRST, given + FIRST));
    for (osp_part each = OSP_MASTER; each < OSP_GRADIENT; each++) {
        EXPECT_OK(osp_read(loop->engine, 0, each, 0, COUNT, after));
        for (size_t i = 0; i < COUNT; i++) {
            float wanted = each == part && i >= FIRST && i < END ? given[i] : before[each - 1][i];
            if (!(fabsf(after[i] - wanted) <= (each == part ? tolerance * fabsf(wanted) : 0)))
                cr_assert_fail("part %d, element %zu: %g, not %g", each, i, after[i], wanted);
        }
    }
}

Test(compact_state, an_edit_reads_back_and_spares_the_rest) {
    for (osp_dtype dtype = OSP_FP32; dtype < OSP_BYTES; dtype++) {
        const tensor_spec one = {dtype, COUNT, {.name = "one"}};
        setup given = paged_out((setup){.net = {&one, 1}, .state = STATE_INT8});
        caller loop;
        caller_start(&loop, &given);
        EXPECT_OK(caller_train(&loop, 2));
        expect_edit(&loop, OSP_MASTER, 0x1p-15F);
        expect_edit(&loop, OSP_EXP_AVG, 0x1p-3F);
        expect_edit(&loop, OSP_EXP_AVG_SQ, 0x1p-3F);
        caller_close(&loop);
    }
}

Test(compact_state, a_changed_weight_alone_loses_its_remainder) {
    caller loop;
    caller_start(&loop, &COMPACT);
    const float masters[] = {1 + 0x1p-12F, 2 + 0x1p-12F};
    const uint16_t weights[] = {0x3f80, 0x4040};
    float got[2];
    EXPECT_OK(osp_write(loop.engine, TRAINED, OSP_MASTER, 255, 2, masters));
    EXPECT_OK(osp_write(loop.engine, TRAINED, OSP_WEIGHTS, 255, 2, weights));
    EXPECT_OK(osp_read(loop.engine, TRAINED, OSP_MASTER, 255, 2, got));
    cr_assert(got[0] == masters[0] && got[1] == 3);
    caller_close(&loop);
}
