#include "aio/volume.h"

#include "base/size.h"
#include "tests/support/expect.h"
#include "tests/support/scratch.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static volume *disk;

static void close_disk(void) {
    volume_close(disk);
}

TestSuite(volume, .fini = close_disk);

/* Valid until the next call. */
static const char *inside(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch_folder(), name);
    return path;
}

static osp_status open_in(const char *folder) {
    return volume_open(&folder, 1, &disk);
}

static void open_striped(void) {
    const char *folder = scratch_folder();
    EXPECT_OK(volume_open((const char *[]){folder, folder, folder}, 3, &disk));
}

static struct stat file_at(uint64_t offset) {
    struct stat about;
    cr_assert_eq(fstat(volume_locate(disk, offset).fd, &about), 0);
    return about;
}

Test(volume, a_file_has_no_name) {
    EXPECT_OK(open_in(inside("swap")));
    cr_assert_eq(file_at(0).st_nlink, 0);
    cr_assert_eq(rmdir(inside("swap")), 0, "the folder is not empty");
}

Test(volume, a_file_is_private) {
    umask(0);
    EXPECT_OK(open_in(scratch_folder()));
    cr_assert_eq(file_at(0).st_mode & 0777, 0600);
}

Test(volume, a_file_does_not_survive_exec) {
    EXPECT_OK(open_in(scratch_folder()));
    cr_assert(fcntl(volume_locate(disk, 0).fd, F_GETFD) & FD_CLOEXEC);
}

Test(volume, a_file_uses_direct_io) {
    int probe = open(inside("probe"), O_CREAT | O_RDWR | O_DIRECT, 0600);
    if (probe < 0)
        cr_skip_test("the build folder offers no direct I/O");
    close(probe);
    EXPECT_OK(open_in(scratch_folder()));
    cr_assert(fcntl(volume_locate(disk, 0).fd, F_GETFL) & O_DIRECT);
}

Test(volume, every_file_is_preallocated) {
    open_striped();
    EXPECT_OK(volume_reserve(disk, MIB));
    EXPECT_OK(volume_reserve(disk, 6 * MIB));
    for (uint64_t offset = 0; offset < 3 * MIB; offset += MIB) {
        cr_assert_eq(file_at(offset).st_size, 2 * MIB);
        cr_assert_geq((uint64_t)file_at(offset).st_blocks * 512, 2 * MIB);
    }
}

Test(volume, reserving_less_keeps_the_size) {
    EXPECT_OK(open_in(scratch_folder()));
    EXPECT_OK(volume_reserve(disk, 2 * MIB));
    EXPECT_OK(volume_reserve(disk, MIB));
    cr_assert_eq(file_at(0).st_size, 2 * MIB);
}

Test(volume, stripes_take_turns) {
    open_striped();
    file_place first = volume_locate(disk, 0), fourth = volume_locate(disk, 3 * MIB + 4096);
    cr_assert_neq(volume_locate(disk, MIB).fd, first.fd);
    cr_assert_neq(volume_locate(disk, 2 * MIB).fd, first.fd);
    cr_assert(fourth.fd == first.fd && fourth.offset == MIB + 4096 && fourth.bytes == MIB - 4096);
}

Test(volume, a_missing_folder_is_created) {
    EXPECT_OK(open_in(inside("a/b//c/")));
    cr_assert_eq(access(inside("a/b/c"), W_OK), 0);
}

Test(volume, a_folder_under_a_file_is_refused) {
    close(creat(inside("file"), 0600));
    EXPECT_ERROR(open_in(inside("file/swap")), OSP_ERROR_IO,
                 "file/swap cannot be created: Not a directory");
}

Test(volume, an_unwritable_folder_is_named) {
    const char *folders[] = {scratch_folder(), "/proc"};
    EXPECT_ERROR(volume_open(folders, 2, &disk), OSP_ERROR_IO, "nvme_path /proc cannot be written");
}

Test(volume, a_full_folder_is_refused_and_the_size_kept) {
    struct statvfs space;
    if (statvfs(scratch_folder(), &space) != 0 || space.f_blocks == 0)
        cr_skip_test("the build folder does not report its size");
    EXPECT_OK(open_in(scratch_folder()));
    EXPECT_OK(volume_reserve(disk, MIB));
    EXPECT_ERROR(volume_reserve(disk, MIB + GIB * GIB), OSP_ERROR_IO,
                 "is too full: the job needs 1EiB more");
    cr_assert_eq(file_at(0).st_size, MIB);
}

Test(volume, a_file_size_limit_is_an_error_not_a_signal) {
    EXPECT_OK(open_in(scratch_folder()));
    cr_assert_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16 * MIB, 16 * MIB}), 0);
    EXPECT_OK(volume_reserve(disk, 16 * MIB));
    EXPECT_ERROR(volume_reserve(disk, 17 * MIB), OSP_ERROR_IO, "ulimit -f allows 16MiB");
}
