#include "cli/target.h"

#include "bench/defaults.h"
#include "bench/raw_disk.h"
#include "cli/folder.h"
#include "cli/progress.h"
#include "swap/device.h"
#include "swap/host_memory.h"

#include <math.h>
#include <string.h>

/* Typical figures, for what cannot be measured in a moment. */
#define GPU_FLOPS 150e12
#define CORE_FLOPS 0.15e12
#define CORE_MEMORY_RATE 25e9
#define NODE_MEMORY_RATE 200e9
#define COPY_RATE 24e9
#define DISK_RATE 3e9

/* The swap folders that are on different file systems. One that would lie straight in the root is
 * taken for another machine's. */
static size_t find_drives(const offload_settings *offload, folder_facts *drives) {
    size_t count = 0;
    for (size_t i = 0; i < offload->folder_count; i++) {
        bool is_new = folder_examine(offload->folders[i], &drives[count]) == OSP_OK &&
                      strcmp(drives[count].nearest.text, "/") != 0;
        for (size_t other = 0; other < count; other++)
            is_new &= drives[other].device != drives[count].device;
        count += is_new;
    }
    return count;
}

static const offload_settings *busiest(const swap_settings *settings) {
    return settings->optimizer.floor == OSP_TIER_DISK ? &settings->optimizer : &settings->weights;
}

static void survey_drives(target_machine *self, const swap_settings *settings) {
    folder_facts drives[VOLUME_MAX_FOLDERS], for_weights[VOLUME_MAX_FOLDERS];
    size_t count = find_drives(busiest(settings), drives);
    for (size_t i = 0; i < count; i++) {
        folder_warn(&drives[i]);
        self->disk_bytes += drives[i].free_bytes;
    }
    for (size_t i = find_drives(&settings->weights, for_weights); i-- > 0;) {
        for (size_t other = 0; other < count; other++) {
            if (drives[other].device == for_weights[i].device) {
                self->weights_disk_bytes = 0;
                return;
            }
        }
        folder_warn(&for_weights[i]);
        self->weights_disk_bytes += for_weights[i].free_bytes;
    }
}

/* Another machine's memory implies another machine's disks. */
static bool is_here(const plan_question *asked) {
    return !asked->disk_bytes && !asked->ram_bytes && !asked->gpu_bytes;
}

static uint64_t own_gpu_bytes(void) {
    device *gpu;
    uint64_t bytes = 0;
    if (device_open_cuda(0, &gpu) == OSP_OK) {
        gpu->ops->available(gpu, &bytes);
        gpu->ops->close(gpu);
    }
    return bytes;
}

/* A core with only AVX2 has half the width, and no bf16 products. */
static double core_flops(const plan_question *asked) {
    bool is_narrow = !asked->cores && strcmp(kernels_find(NULL)->name, "avx2") == 0;
    return is_narrow ? CORE_FLOPS / 4 : CORE_FLOPS;
}

target_machine target_survey(const plan_question *asked, const swap_settings *settings,
                             uint64_t ranks_per_node) {
    uint64_t gpu_bytes = asked->gpu_bytes ? asked->gpu_bytes : own_gpu_bytes();
    uint64_t ram_bytes = asked->ram_bytes ? asked->ram_bytes : machine_available_bytes();
    uint64_t cores = asked->cores ? asked->cores : machine_choose_site(-1).cores;
    double sharers = (double)ranks_per_node;
    target_machine self = {
        .share = {.host_available_bytes = ram_bytes / ranks_per_node,
                  .device_available_bytes = gpu_bytes ? gpu_bytes : ram_bytes / ranks_per_node,
                  .page_bytes = host_page_bytes(),
                  .granule_bytes = gpu_bytes ? 2 * MIB : host_page_bytes(),
                  .device_is_host = !gpu_bytes,
                  .cores = (uint32_t)(cores / ranks_per_node)},
        .ranks_per_node = ranks_per_node,
        .disk_bytes = asked->disk_bytes,
        .flops = asked->flops > 0 ? asked->flops
                 : gpu_bytes      ? GPU_FLOPS
                                  : core_flops(asked) * (double)cores / sharers,
        .memory_rate = fmin(NODE_MEMORY_RATE, CORE_MEMORY_RATE * (double)cores) / sharers,
        .copy_rate = COPY_RATE,
    };
    if (is_here(asked))
        survey_drives(&self, settings);
    if (!self.disk_bytes)
        self.disk_bytes = UINT64_MAX;
    self.share.disk_available_bytes = self.disk_bytes / ranks_per_node;
    return self;
}

/* 0 if it cannot be timed. */
static double rate_of(const folder_facts *drive, io_choice io) {
    raw_disk disk;
    double rate = 0;
    progress_show("Timing the disk", 0);
    if (raw_disk_open(drive->nearest.text, size_min(2 * GIB, drive->free_bytes / 4) + 1, io, &disk))
        return 0;
    raw_disk_rate(&disk, DEFAULT_BLOCK_BYTES, default_lanes().lanes, 1.5, &rate);
    raw_disk_close(&disk);
    return rate;
}

void target_time_disk(target_machine *self, const plan_question *asked,
                      const swap_settings *settings) {
    folder_facts drives[VOLUME_MAX_FOLDERS];
    size_t count =
        asked->disk_rate > 0 || !is_here(asked) ? 0 : find_drives(busiest(settings), drives);
    /* Stripes are even, so the slowest drive sets the pace. */
    double rate = count ? INFINITY : asked->disk_rate;
    for (size_t i = 0; i < count; i++)
        rate = fmin(rate, (double)count * rate_of(&drives[i], settings->io));
    self->disk_rate_source = rate == 0 ? "assumed" : count ? "measured here" : "as given";
    self->disk_rate = (rate > 0 ? rate : DISK_RATE) / (double)self->ranks_per_node;
}
