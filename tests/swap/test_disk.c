#include "swap/disk.h"

#include "base/size.h"
#include "tests/support/expect.h"
#include "tests/support/random.h"
#include "tests/support/scratch.h"

static disk space;

static void open_space(void) {
    EXPECT_OK(volume_open((const char *[]){scratch_folder()}, 1, &space.files));
}

static void close_space(void) {
    disk_close(&space);
}

TestSuite(disk, .init = open_space, .fini = close_space);

/* These count in blocks. */
static uint64_t take(uint64_t blocks) {
    uint64_t offset;
    EXPECT_OK(disk_take(&space, blocks * IO_ALIGNMENT, &offset));
    return offset / IO_ALIGNMENT;
}

static void give_back(uint64_t first, uint64_t blocks) {
    disk_give_back(&space, first * IO_ALIGNMENT, blocks * IO_ALIGNMENT);
}

Test(disk, the_first_hole_that_fits_is_used) {
    take(10);
    give_back(1, 1);
    give_back(4, 3);
    cr_assert_eq(take(2), 4);
    cr_assert_eq(take(2), 10);
    cr_assert_eq(take(1), 1);
    cr_assert_eq(take(1), 6);
}

Test(disk, adjacent_holes_merge) {
    take(4);
    give_back(0, 1);
    give_back(2, 1);
    give_back(1, 1);
    cr_assert_eq(take(3), 0);
}

Test(disk, a_refusal_changes_nothing) {
    take(1);
    uint64_t offset;
    EXPECT_ERROR(disk_take(&space, GIB * GIB, &offset), OSP_ERROR_IO, "nvme_path");
    EXPECT_ERROR(disk_expect(&space, GIB * GIB), OSP_ERROR_IO, "nvme_path");
    cr_assert_eq(space.live_bytes, IO_ALIGNMENT);
    cr_assert_eq(take(1), 1);
}

Test(disk, extents_never_overlap_and_all_come_back) {
    struct {
        uint64_t first, blocks;
    } held[32] = {0};
    uint64_t random = 1;
    for (size_t turn = 2000; turn-- > 0;) {
        size_t i = turn < LENGTH(held) ? turn : random_below(&random, LENGTH(held));
        if (held[i].blocks)
            give_back(held[i].first, held[i].blocks);
        held[i].blocks = turn < LENGTH(held) ? 0 : random_below(&random, 9);
        if (held[i].blocks == 0)
            continue;
        held[i].first = take(held[i].blocks);
        for (size_t j = 0; j < LENGTH(held); j++)
            if (j != i && held[j].blocks && held[i].first < held[j].first + held[j].blocks &&
                held[j].first < held[i].first + held[i].blocks)
                cr_assert_fail("an overlap with %zu turns left", turn);
    }
    cr_assert(space.end == 0 && space.live_bytes == 0 && space.hole_count == 0);
}
