#include "swap/store.h"

#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "swap/host_memory.h"
#include "swap/ordering.h"

#include <stdlib.h>

static osp_status open_disk(const offload_settings *offload, disk *place, disk **opened) {
    if (offload->floor != OSP_TIER_DISK)
        return OSP_OK;
    *opened = place;
    return volume_open((const char *const *)offload->folders, offload->folder_count, &place->files);
}

osp_status store_open(store *self, const swap_settings *settings, device *dev, int numa_node) {
    *self = (store){
        .device = dev,
        .numa_node = numa_node,
        .limit_bytes = {[OSP_TIER_DEVICE] = budget_limit(settings->device_bytes),
                        [OSP_TIER_HOST] = budget_limit(settings->host_bytes),
                        [OSP_TIER_DISK] = UINT64_MAX},
    };
    TRY(order_event_create(dev, &self->event));
    TRY(open_disk(&settings->weights, &self->disks[0], &self->weights_disk));
    if (!offload_equal(&settings->weights, &settings->optimizer))
        return open_disk(&settings->optimizer, &self->disks[1], &self->optimizer_disk);
    self->optimizer_disk = self->weights_disk;
    return OSP_OK;
}

void store_close(store *self) {
    disk_close(&self->disks[0]);
    disk_close(&self->disks[1]);
    order_event_destroy(self->device, &self->event);
}

osp_status store_charge(store *self, osp_tier tier, uint64_t bytes) {
    osp_tier_usage *usage = &self->usage[tier];
    if (usage->held_bytes + bytes > self->limit_bytes[tier])
        return FAIL(OSP_ERROR_BUDGET,
                    "overspill.%s is %s, of which %s is in use, so %s more does not fit; raise it, "
                    "or offload to nvme",
                    budget_name(tier), SIZE_TEXT(self->limit_bytes[tier]),
                    SIZE_TEXT(usage->held_bytes), SIZE_TEXT(bytes));
    usage->held_bytes += bytes;
    usage->peak_bytes = size_max(usage->peak_bytes, usage->held_bytes);
    return OSP_OK;
}

void store_refund(store *self, osp_tier tier, uint64_t bytes) {
    self->usage[tier].held_bytes -= bytes;
}

uint64_t store_spare_bytes(const store *self, osp_tier tier) {
    return size_minus(self->limit_bytes[tier], self->usage[tier].held_bytes);
}

static uint64_t held_for(const store *self, osp_tier tier, uint64_t bytes) {
    return footprint(tier, bytes, host_page_bytes(), self->device->granule_bytes);
}

static osp_status allocate_on_host(store *self, block *created) {
    TRY(host_map(created->bytes, self->numa_node, (void **)&created->memory));
    created->pinned =
        self->device->ops->pin(self->device, created->memory, created->bytes) == OSP_OK;
    if (!created->pinned && !self->pin_failed)
        log_line(OSP_LOG_WARNING, "host memory could not be pinned, so copies are slower: %s",
                 osp_last_error());
    self->pin_failed |= !created->pinned;
    return OSP_OK;
}

static osp_status allocate_on_device(store *self, block *created) {
    osp_status status =
        self->device->ops->allocate(self->device, created->bytes, (void **)&created->memory);
    if (status != OSP_ERROR_MEMORY)
        return status;
    return FAIL(status, "%s; lower overspill.device_memory, or offload more", osp_last_error());
}

osp_status block_create(store *self, osp_tier tier, uint64_t bytes, block *created) {
    block made = {.tier = tier, .bytes = held_for(self, tier, bytes)};
    if (made.bytes > 0) {
        TRY(store_charge(self, tier, made.bytes));
        osp_status status =
            tier == OSP_TIER_HOST ? allocate_on_host(self, &made) : allocate_on_device(self, &made);
        if (status != OSP_OK) {
            store_refund(self, tier, made.bytes);
            return status;
        }
    }
    *created = made;
    return OSP_OK;
}

void block_destroy(store *self, block *doomed) {
    if (!doomed->memory)
        return;
    device *dev = self->device;
    if (doomed->tier == OSP_TIER_DEVICE) {
        /* If the wait fails the device is broken, and runs nothing that could use the memory. */
        order_host_after(dev, self->event, dev->compute_stream);
        dev->ops->deallocate(dev, doomed->memory, doomed->bytes);
    } else {
        if (doomed->pinned)
            dev->ops->unpin(dev, doomed->memory, doomed->bytes);
        host_unmap(doomed->memory, doomed->bytes);
    }
    store_refund(self, doomed->tier, doomed->bytes);
    *doomed = (block){0};
}

disk *store_disk_for(const store *self, plane_kind kind) {
    if (kind == PLANE_BLOB && !self->optimizer_disk)
        return self->weights_disk;
    return kind == PLANE_WEIGHTS ? self->weights_disk : self->optimizer_disk;
}

static void tally(store *self, const plane *counted, uint64_t change) {
    if (counted->kind < PLANE_KINDS)
        *usage_of_kind(&self->usage[counted->tier], counted->kind) += change;
}

static osp_status create_on_disk(store *self, plane *made) {
    uint64_t bytes = held_for(self, OSP_TIER_DISK, made->bytes);
    made->disk = store_disk_for(self, made->kind);
    made->checksums = calloc(divide_up(made->bytes, made->grain_bytes), sizeof(uint64_t));
    if (!made->checksums)
        return FAIL_NO_MEMORY();
    osp_status status = disk_take(made->disk, bytes, &made->offset);
    if (status == OSP_OK)
        return store_charge(self, OSP_TIER_DISK, bytes);
    free(made->checksums);
    return status;
}

static osp_status create_sized(store *self, plane_kind kind, osp_tier tier, uint64_t bytes,
                               uint64_t grain_bytes, plane *created) {
    plane made = {.exists = true, .kind = kind, .bytes = bytes, .grain_bytes = grain_bytes};
    made.tier = bytes > 0 ? tier : OSP_TIER_DEVICE;
    TRY(made.tier == OSP_TIER_DISK ? create_on_disk(self, &made)
                                   : block_create(self, made.tier, made.bytes, &made.ram));
    tally(self, &made, made.bytes);
    *created = made;
    return OSP_OK;
}

osp_status plane_create(store *self, plane_kind kind, osp_tier tier, uint64_t elements,
                        size_t element_bytes, plane *created) {
    return create_sized(self, kind, tier, elements * element_bytes, GRAIN_ELEMENTS * element_bytes,
                        created);
}

osp_status moments_plane_create(store *self, osp_tier tier, state_format format, uint64_t elements,
                                plane *created) {
    return create_sized(self, PLANE_MOMENTS, tier, moments_bytes(format, elements),
                        moments_bytes(format, GRAIN_ELEMENTS), created);
}

void plane_destroy(store *self, plane *doomed) {
    if (!doomed->exists)
        return;
    if (doomed->tier == OSP_TIER_DISK) {
        uint64_t bytes = held_for(self, OSP_TIER_DISK, doomed->bytes);
        disk_give_back(doomed->disk, doomed->offset, bytes);
        store_refund(self, OSP_TIER_DISK, bytes);
        free(doomed->checksums);
    }
    block_destroy(self, &doomed->ram);
    tally(self, doomed, -doomed->bytes);
    *doomed = (plane){0};
}

plane plane_over(char *memory, uint64_t elements, size_t element_bytes) {
    return (plane){
        .exists = true,
        .tier = OSP_TIER_DEVICE,
        .bytes = elements * element_bytes,
        .grain_bytes = GRAIN_ELEMENTS * element_bytes,
        .ram.memory = memory,
    };
}

plane plane_from(const plane *whole, uint64_t grain) {
    plane rest = *whole;
    uint64_t skipped_bytes = grain * whole->grain_bytes;
    rest.bytes -= skipped_bytes;
    if (whole->tier == OSP_TIER_DISK) {
        rest.offset += skipped_bytes;
        rest.checksums += grain;
    } else {
        rest.ram.memory += skipped_bytes;
    }
    return rest;
}
