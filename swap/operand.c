#include "swap/operand.h"

#include "base/size.h"
#include "swap/ordering.h"

#include <inttypes.h>
#include <string.h>

char *plane_in_place(const lane *self, const plane *source, uint64_t grain) {
    return host_reaches(self->all->store->device, source->tier) ? plane_grain(source, grain) : NULL;
}

operand operand_of(lane *self, const plane *source, uint64_t first_grain, uint64_t grains,
                   char *buffer) {
    operand run = {
        .plane = source,
        .first_grain = first_grain,
        .grains = grains,
        .bytes = size_min(grains * source->grain_bytes,
                          source->bytes - first_grain * source->grain_bytes),
        .memory = plane_in_place(self, source, first_grain),
    };
    run.staged = !run.memory;
    if (run.staged)
        run.memory = buffer;
    if (!run.memory)
        run.memory = lane_take_scratch(self, run.bytes);
    return run;
}

static bool on_disk(const operand *run) {
    return run->plane->tier == OSP_TIER_DISK;
}

static uint64_t start_of(const operand *run) {
    return run->first_grain * run->plane->grain_bytes;
}

static const char *transfer_under_way(const lane *self) {
    return self->reading       ? "read"
           : self->writing     ? "write"
           : self->downloading ? "download"
           : self->uploading   ? "upload"
                               : NULL;
}

static void transfer_on_disk(lane *self, const operand *run, io_direction direction) {
    uint64_t bytes = round_up(run->bytes, IO_ALIGNMENT);
    *(direction == IO_READ ? &self->reading : &self->writing) = true;
    self->used_disk = true;
    *(direction == IO_READ ? &self->all->disk_read_bytes : &self->all->disk_written_bytes) += bytes;
    io_queue_add(self->io, direction, run->plane->disk->files, run->plane->offset + start_of(run),
                 run->memory, bytes);
}

static bool ever_written(const operand *run) {
    for (uint64_t grain = 0; grain < run->grains; grain++)
        if (run->plane->checksums[run->first_grain + grain])
            return true;
    return false;
}

void operand_fetch(lane *self, const operand *run) {
    if (on_disk(run)) {
        if (ever_written(run))
            transfer_on_disk(self, run, IO_READ);
    } else if (run->staged) {
        self->downloading = true;
        self->all->downloaded_bytes += run->bytes;
        error_save(&self->failure,
                   order_download(self->all->store->device, self->gate, run->memory,
                                  run->plane->ram.memory + start_of(run), run->bytes));
    }
}

void operand_flush(lane *self, const operand *run) {
    if (on_disk(run)) {
        transfer_on_disk(self, run, IO_WRITE);
    } else if (run->staged) {
        self->uploading = true;
        self->all->uploaded_bytes += run->bytes;
        error_save(&self->failure,
                   order_upload(self->all->store->device, self->gate,
                                run->plane->ram.memory + start_of(run), run->memory, run->bytes));
    }
}

osp_status lane_finish_transfers(lane *self) {
    device *dev = self->all->store->device;
    const char *transfer = transfer_under_way(self);
    if (!transfer)
        return error_restore(&self->failure);
    lane_yield_core(self);
    double start_s = lane_clock(self);
    if (self->reading || self->writing)
        error_save(&self->failure, io_queue_drain(self->io));
    if (self->downloading)
        error_save(&self->failure, order_host_after(dev, self->event, dev->download_stream));
    if (self->uploading)
        error_save(&self->failure, order_host_after(dev, self->event, dev->upload_stream));
    lane_note_span(self, transfer, start_s);
    self->reading = self->writing = self->downloading = self->uploading = false;
    return error_restore(&self->failure);
}

static uint64_t grain_size(const plane *source, uint64_t grain) {
    return size_min(source->grain_bytes, source->bytes - grain * source->grain_bytes);
}

/* Never 0, which marks a grain that has not been written. */
static uint64_t checksum_of(const lanes *all, const plane *source, uint64_t grain,
                            const char *contents) {
    return size_max(1, all->kernels->checksum(contents, grain_size(source, grain)));
}

void plane_seal(const lanes *all, const plane *target, uint64_t grain, const char *contents) {
    if (target->tier == OSP_TIER_DISK)
        target->checksums[grain] = checksum_of(all, target, grain, contents);
}

osp_status operand_verify(const lane *self, const operand *run, uint64_t grain) {
    if (!on_disk(run))
        return OSP_OK;
    const plane *source = run->plane;
    char *contents = operand_grain(run, grain);
    uint64_t index = run->first_grain + grain, expected = source->checksums[index];
    if (expected == 0) {
        memset(contents, 0, grain_size(source, index));
    } else if (checksum_of(self->all, source, index, contents) != expected) {
        file_place place =
            volume_locate(source->disk->files, source->offset + index * source->grain_bytes);
        return FAIL(OSP_ERROR_CORRUPT,
                    "checksum mismatch near byte %" PRIu64 " of %s: the drive or "
                    "the memory returned other data than was written",
                    place.offset, place.name);
    }
    return OSP_OK;
}

void operand_seal(const lane *self, const operand *run, uint64_t grain) {
    plane_seal(self->all, run->plane, run->first_grain + grain, operand_grain(run, grain));
}

static uint64_t grains_per_copy(const lanes *all, const plane *from) {
    return lane_scratch_bytes(all->shape) / from->grain_bytes;
}

uint64_t plane_copy_tasks(const lanes *all, const plane *from) {
    return divide_up(from->bytes, grains_per_copy(all, from) * from->grain_bytes);
}

osp_status plane_copy_task(lane *self, void *context, uint64_t task) {
    const plane_copy *copy = context;
    uint64_t step = grains_per_copy(self->all, copy->from), first = task * step;
    uint64_t grains = size_min(step, divide_up(copy->from->bytes, copy->from->grain_bytes) - first);
    operand from =
        operand_of(self, copy->from, first, grains, plane_in_place(self, copy->to, first));
    operand to = operand_of(self, copy->to, first, grains, from.memory);
    operand_fetch(self, &from);
    TRY(lane_finish_transfers(self));
    lane_claim_core(self);
    if (to.memory != from.memory)
        memcpy(to.memory, from.memory, from.bytes);
    for (uint64_t grain = 0; grain < grains; grain++) {
        TRY(operand_verify(self, &from, grain));
        operand_seal(self, &to, grain);
    }
    operand_flush(self, &to);
    return lane_finish_transfers(self);
}
