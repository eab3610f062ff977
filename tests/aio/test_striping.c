/* A list of folders shares a job's traffic evenly. */
#include "tests/support/caller.h"

#include <math.h>

enum {
    FOLDERS = 3,
    MOST_FILES = 1024,
};

static _Atomic uint64_t moved_bytes[2][MOST_FILES];

static void count_and_start(void *state, io_request *request) {
    moved_bytes[request->direction][request->fd % MOST_FILES] += request->bytes;
    io_backend_threads.start(state, request);
}

static void expect_even(io_direction direction, uint64_t total_bytes) {
    size_t files = 0;
    for (size_t fd = 0; fd < MOST_FILES; fd++) {
        double share = (double)moved_bytes[direction][fd] / (double)total_bytes;
        files += share > 0;
        cr_assert(share == 0 || fabs(share * FOLDERS - 1) < 0.1, "a file has %g of all", share);
    }
    cr_assert_eq(files, FOLDERS);
}

Test(striping, every_folder_reads_and_writes_its_share) {
    /* Sizes that are no multiple of a stripe, and one that is a multiple of all three. */
    static const tensor_spec tensors[] = {{OSP_BF16, 3 << 19, {.name = "round"}},
                                          {OSP_BF16, 1700001, {.name = "ragged"}},
                                          {OSP_FP32, 70001, {.name = "small"}}};
    io_backend counting = io_backend_threads;
    counting.start = count_and_start;
    setup given = {.net = {tensors, LENGTH(tensors)}, .optimizer = OSP_TIER_DISK, .io = &counting};
    given.extra_folders = FOLDERS - 1;
    given.host_bytes = 4 * MIB;
    caller loop;
    caller_start(&loop, &given);
    EXPECT_OK(caller_train(&loop, 2));
    EXPECT_OK(osp_wait(loop.engine));
    osp_statistics stats = caller_stats(&loop);
    expect_even(IO_READ, stats.disk_read_bytes);
    expect_even(IO_WRITE, stats.disk_written_bytes);
    caller_close(&loop);
}
