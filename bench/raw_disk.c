#include "bench/raw_disk.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "bench/defaults.h"
#include "bench/loops.h"
#include "bench/workers.h"
#include "swap/host_memory.h"

#include <assert.h>
#include <math.h>
#include <stdatomic.h>

#define CHUNK_BYTES (4 * MIB)

enum {
    MAX_PASSES = 4
};

typedef struct {
    const raw_disk *disk;
    uint64_t block_bytes, turns;
    bool reads;
    double seconds;

    char *buffers;
    double start;
    atomic_uint_fast64_t next_turn, moved_bytes;
    double lane_seconds[MAX_QUEUE_DEPTH]; /* from `start` to the end of each lane's last write */
} traffic;

static osp_status transfer(traffic *run, io_queue *queue, io_direction direction, uint64_t turn,
                           char *buffer) {
    uint64_t offset = turn % run->disk->chunks * CHUNK_BYTES;
    io_queue_add(queue, direction, run->disk->file, offset, buffer, CHUNK_BYTES);
    run->moved_bytes += CHUNK_BYTES;
    return io_queue_drain(queue);
}

static osp_status run_lane(void *context, size_t lane) {
    traffic *run = context;
    char *buffer = run->buffers + lane * CHUNK_BYTES;
    io_queue *queue;
    TRY(io_queue_open(run->disk->backend, run->block_bytes, buffer, CHUNK_BYTES, &queue));
    osp_status status = OSP_OK;
    while (status == OSP_OK && run->lane_seconds[lane] < run->seconds) {
        uint64_t turn = run->next_turn++;
        if (turn >= run->turns)
            break;
        if (run->reads)
            status = transfer(run, queue, IO_READ, turn, buffer);
        if (status == OSP_OK)
            status = transfer(run, queue, IO_WRITE, turn, buffer);
        run->lane_seconds[lane] = clock_seconds() - run->start;
    }
    io_queue_close(queue);
    return status;
}

static osp_status run_traffic(traffic *run, uint64_t lanes) {
    assert(lanes <= MAX_QUEUE_DEPTH);
    void *memory;
    size_t bytes = lanes * CHUNK_BYTES;
    TRY(host_map(bytes, -1, &memory));
    /* Some disks store zeros faster than data. */
    for (uint32_t i = 0; !run->reads && i < bytes / sizeof i; i++)
        ((uint32_t *)memory)[i] = scramble(i);
    run->buffers = memory;
    run->start = clock_seconds();
    osp_status status = workers_run(lanes, run_lane, run);
    host_unmap(memory, bytes);
    return status;
}

osp_status raw_disk_open(const char *folder, uint64_t file_bytes, io_choice io, raw_disk *disk) {
    *disk = (raw_disk){.chunks = divide_up(file_bytes, CHUNK_BYTES)};
    disk->file_bytes = disk->chunks * CHUNK_BYTES;
    TRY(io_choose(io, &disk->backend));
    TRY(blame_folder(volume_open(&folder, 1, &disk->file)));
    traffic fill = {
        .disk = disk, .block_bytes = CHUNK_BYTES, .turns = disk->chunks, .seconds = INFINITY};
    osp_status status = blame_folder(volume_reserve(disk->file, disk->file_bytes));
    if (status == OSP_OK)
        status = run_traffic(&fill, size_min(default_lanes().lanes, disk->chunks));
    if (status != OSP_OK)
        raw_disk_close(disk);
    return status;
}

void raw_disk_close(raw_disk *disk) {
    volume_close(disk->file);
}

osp_status raw_disk_rate(const raw_disk *disk, uint64_t block_bytes, uint64_t queue_depth,
                         double seconds, double *rate) {
    traffic run = {
        .disk = disk,
        .block_bytes = block_bytes,
        .turns = MAX_PASSES * disk->chunks,
        .reads = true,
        .seconds = seconds,
    };
    TRY(run_traffic(&run, queue_depth));
    double elapsed = 0;
    for (size_t lane = 0; lane < queue_depth; lane++)
        elapsed = fmax(elapsed, run.lane_seconds[lane]);
    *rate = (double)run.moved_bytes / elapsed;
    return OSP_OK;
}
