/* Raw I/O for each block size and queue depth. */
#include "bench/bench.h"

#include "base/error.h"
#include "bench/defaults.h"
#include "bench/raw_disk.h"

#define TRIAL_SECONDS 0.75
#define CLEARLY_FASTER 1.05

enum {
    REPEATS = 3
};

static const uint64_t block_sizes[SWEEP_BLOCK_SIZES] = {128 * KIB, 512 * KIB, MIB,
                                                        DEFAULT_BLOCK_BYTES};

/* The powers of two, with the default in its place among them. */
static size_t list_depths(uint64_t standard, uint64_t depths[SWEEP_MAX_DEPTHS]) {
    size_t count = 0;
    for (uint64_t depth = 2; depth <= MAX_QUEUE_DEPTH; depth++)
        if ((depth & (depth - 1)) == 0 || depth == standard)
            depths[count++] = depth;
    return count;
}

static osp_status sweep(const raw_disk *disk, bench_progress progress, io_figures *figures) {
    uint64_t standard = default_lanes().lanes, depths[SWEEP_MAX_DEPTHS];
    figures->depth_count = list_depths(standard, depths);
    size_t trials = figures->depth_count * SWEEP_BLOCK_SIZES;
    for (size_t i = 0; i < trials; i++) {
        progress("Trying each setting", (double)i / (double)trials);
        size_t row = i / SWEEP_BLOCK_SIZES, column = i % SWEEP_BLOCK_SIZES;
        io_trial trial = {.block_bytes = block_sizes[column], .queue_depth = depths[row]};
        TRY(raw_disk_rate(disk, trial.block_bytes, trial.queue_depth, TRIAL_SECONDS, &trial.rate));
        figures->trials[row][column] = trial;
        if (trial.block_bytes == DEFAULT_BLOCK_BYTES && trial.queue_depth == standard)
            figures->standard = trial;
        if (trial.rate > figures->best.rate)
            figures->best = trial;
    }
    return OSP_OK;
}

/* The fastest of many noisy trials is partly luck, so it has to beat the default again. */
static osp_status advise(const raw_disk *disk, bench_progress progress, io_figures *figures) {
    io_trial *rivals[] = {&figures->standard, &figures->best};
    bool same = rivals[0]->block_bytes == rivals[1]->block_bytes &&
                rivals[0]->queue_depth == rivals[1]->queue_depth;
    for (int turn = 0; turn < 2 * REPEATS && !same; turn++) {
        progress("Repeating the fastest", turn / (2.0 * REPEATS));
        io_trial *trial = rivals[turn % 2];
        double rate;
        TRY(raw_disk_rate(disk, trial->block_bytes, trial->queue_depth, TRIAL_SECONDS, &rate));
        trial->rate = (turn < 2 ? 0 : trial->rate) + rate / REPEATS;
    }
    figures->advised = *rivals[figures->best.rate > CLEARLY_FASTER * figures->standard.rate];
    return OSP_OK;
}

osp_status bench_io(const char *folder, uint64_t file_bytes, io_choice io, bench_progress progress,
                    io_figures *figures) {
    progress("Writing the file", 0);
    raw_disk disk;
    TRY(raw_disk_open(folder, file_bytes, io, &disk));
    *figures = (io_figures){.io = disk.backend->name, .file_bytes = disk.file_bytes};
    osp_status status = sweep(&disk, progress, figures);
    if (status == OSP_OK)
        status = advise(&disk, progress, figures);
    raw_disk_close(&disk);
    return status;
}
