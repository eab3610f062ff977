#include "aio/queue.h"

#include "base/size.h"
#include "tests/support/expect.h"
#include "tests/support/faulty_io.h"
#include "tests/support/random.h"
#include "tests/support/scratch.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define VOLUME_BYTES (6 * MIB)
#define SMALL_BLOCK (16 * KIB)

static volume *disk;
static io_queue *queue;
static faulty_io faults;

/* Only `written` is registered, so that both kinds of request are used. */
static _Alignas(IO_ALIGNMENT) unsigned char written[VOLUME_BYTES], read_back[VOLUME_BYTES];

static void close_all(void) {
    io_queue_close(queue);
    volume_close(disk);
}

TestSuite(queue, .fini = close_all);

static const io_backend *require(io_choice choice) {
    const io_backend *backend;
    if (io_choose(choice, &backend) != OSP_OK)
        cr_skip_test("%s", osp_last_error());
    return backend;
}

/* Heads a body that has `backend` in scope. */
#define TEST_EACH_BACKEND(name)                                                                    \
    static void name(const io_backend *backend);                                                   \
    Test(queue, name##_uring) {                                                                    \
        name(require(IO_URING));                                                                   \
    }                                                                                              \
    Test(queue, name##_threads) {                                                                  \
        name(require(IO_THREADS));                                                                 \
    }                                                                                              \
    static void name(const io_backend *backend)

static void open_all(const io_backend *backend, size_t files, uint64_t block_bytes) {
    const char *folder = scratch_folder();
    EXPECT_OK(volume_open((const char *[]){folder, folder, folder}, files, &disk));
    EXPECT_OK(volume_reserve(disk, VOLUME_BYTES));
    faulty_io_init(&faults, backend, 1);
    EXPECT_OK(io_queue_open(&faults.backend, block_bytes, written, sizeof written, &queue));
}

static osp_status transfer(io_queue *on, io_direction direction, uint64_t offset, size_t bytes) {
    io_queue_add(on, direction, disk, offset, (direction == IO_READ ? read_back : written) + offset,
                 bytes);
    return io_queue_drain(on);
}

/* Writes new bytes to a range, and returns whether they come back. */
static bool round_trip(io_queue *on, uint64_t offset, size_t bytes) {
    static _Atomic uint64_t trips;
    uint64_t seed = trips++;
    for (size_t i = 0; i < bytes; i += sizeof seed)
        memcpy(written + offset + i, &(uint64_t){random_next(&seed)}, sizeof seed);
    return transfer(on, IO_WRITE, offset, bytes) == OSP_OK &&
           transfer(on, IO_READ, offset, bytes) == OSP_OK &&
           memcmp(written + offset, read_back + offset, bytes) == 0;
}

static void expect_round_trip(uint64_t offset, size_t bytes) {
    cr_assert(round_trip(queue, offset, bytes), "latest error: %s", osp_last_error());
}

TEST_EACH_BACKEND(bytes_come_back) {
    open_all(backend, 1, MIB);
    expect_round_trip(IO_ALIGNMENT, 2 * MIB + IO_ALIGNMENT);
}

TEST_EACH_BACKEND(reads_reach_a_registered_buffer) {
    open_all(backend, 1, MIB);
    expect_round_trip(0, MIB);
    io_queue_add(queue, IO_READ, disk, 0, written + MIB, MIB);
    EXPECT_OK(io_queue_drain(queue));
    cr_assert_arr_eq(written, written + MIB, MIB);
}

TEST_EACH_BACKEND(transfers_cross_stripes) {
    open_all(backend, 3, 768 * KIB);
    expect_round_trip(0, VOLUME_BYTES);
    expect_round_trip(MIB - IO_ALIGNMENT, 3 * MIB);
    EXPECT_OK(transfer(queue, IO_READ, 0, VOLUME_BYTES));
    cr_assert_arr_eq(written, read_back, VOLUME_BYTES);
}

TEST_EACH_BACKEND(a_full_queue_waits) {
    open_all(backend, 1, IO_ALIGNMENT);
    expect_round_trip(0, 5 * IO_DEPTH * IO_ALIGNMENT);
    cr_assert_eq(faults.reads, 5 * IO_DEPTH);
}

TEST_EACH_BACKEND(short_late_and_interrupted_requests_are_finished) {
    open_all(backend, 3, SMALL_BLOCK);
    faults.jitter = true;
    expect_round_trip(0, VOLUME_BYTES);
    cr_assert_gt(faults.reads, VOLUME_BYTES / SMALL_BLOCK);
}

static void *round_trip_on_own_queue(void *part) {
    io_queue *own = NULL;
    bool right = io_queue_open(&faults.backend, SMALL_BLOCK, part, MIB, &own) == OSP_OK &&
                 round_trip(own, (unsigned char *)part - written, MIB);
    io_queue_close(own);
    return right ? part : NULL;
}

TEST_EACH_BACKEND(queues_share_a_volume) {
    open_all(backend, 3, MIB);
    faults.jitter = true;
    pthread_t threads[VOLUME_BYTES / MIB];
    for (size_t i = 0; i < LENGTH(threads); i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, round_trip_on_own_queue, written + i * MIB),
                     0);
    for (size_t i = 0; i < LENGTH(threads); i++) {
        void *right;
        pthread_join(threads[i], &right);
        cr_expect(right);
    }
}

TEST_EACH_BACKEND(any_failed_request_is_reported_once) {
    open_all(backend, 1, IO_ALIGNMENT);
    uint64_t requests = IO_DEPTH + 8;
    for (io_direction direction = IO_READ; direction <= IO_WRITE; direction++)
        for (uint64_t nth = 1; nth <= requests; nth++) {
            faults.jitter = nth % 2;
            faults.fail_at = faults.requests + nth;
            EXPECT_ERROR(transfer(queue, direction, 0, requests * IO_ALIGNMENT), OSP_ERROR_IO,
                         direction == IO_READ ? "reading the swap file" : "writing the swap file");
            cr_assert(strstr(osp_last_error(), scratch_folder()));
            cr_assert(strstr(osp_last_error(), strerror(EIO)));
            expect_round_trip(0, IO_ALIGNMENT);
        }
}

TEST_EACH_BACKEND(reading_past_the_end_fails) {
    open_all(backend, 1, MIB);
    io_queue_add(queue, IO_READ, disk, VOLUME_BYTES - IO_ALIGNMENT, read_back, 2 * IO_ALIGNMENT);
    EXPECT_ERROR(io_queue_drain(queue), OSP_ERROR_IO, "stopped short");
}

TEST_EACH_BACKEND(a_read_that_never_advances_fails) {
    open_all(backend, 1, MIB);
    EXPECT_OK(volume_reserve(disk, VOLUME_BYTES + 512));
    io_queue_add(queue, IO_READ, disk, VOLUME_BYTES, read_back, IO_ALIGNMENT);
    EXPECT_ERROR(io_queue_drain(queue), OSP_ERROR_IO, "stopped short");
}

Test(queue, the_faulty_back_end_flips_one_bit) {
    open_all(&io_backend_threads, 1, SMALL_BLOCK);
    faults.jitter = true;
    faults.corrupt_at = 3;
    cr_assert_not(round_trip(queue, 0, MIB));
    int flipped = 0;
    for (size_t i = 0; i < MIB; i++)
        flipped += __builtin_popcount(written[i] ^ read_back[i]);
    cr_assert_eq(flipped, 1);
}

/* Makes a system call fail for the rest of this test, as a container's seccomp profile does. */
static void refuse(unsigned call, unsigned error) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(rules), rules}) != 0)
        cr_skip_test("seccomp filters are not available");
}

Test(queue, auto_prefers_uring) {
    cr_assert_eq(require(IO_URING), require(IO_AUTO));
}

Test(queue, auto_falls_back_when_uring_is_refused) {
    refuse(SYS_io_uring_setup, EPERM);
    const io_backend *backend;
    EXPECT_OK(io_choose(IO_AUTO, &backend));
    cr_assert_eq(backend, &io_backend_threads);
}

Test(queue, auto_falls_back_when_a_ring_cannot_be_entered) {
    refuse(SYS_io_uring_enter, EPERM);
    const io_backend *backend;
    EXPECT_OK(io_choose(IO_AUTO, &backend));
    cr_assert_eq(backend, &io_backend_threads);
}

Test(queue, asking_for_a_refused_uring_names_the_fix) {
    refuse(SYS_io_uring_setup, EPERM);
    const io_backend *backend;
    EXPECT_ERROR(io_choose(IO_URING, &backend), OSP_ERROR_IO,
                 "not permitted; set overspill.io to \"auto\" or \"threads\"");
}

Test(queue, uring_works_without_registration) {
    refuse(SYS_io_uring_register, ENOMEM);
    open_all(require(IO_URING), 1, MIB);
    expect_round_trip(0, MIB);
}

Test(queue, a_ring_that_stays_busy_fails_instead_of_hanging) {
    open_all(require(IO_URING), 1, SMALL_BLOCK);
    refuse(SYS_io_uring_enter, EAGAIN);
    EXPECT_ERROR(transfer(queue, IO_WRITE, 0, MIB), OSP_ERROR_IO, strerror(EAGAIN));
}
