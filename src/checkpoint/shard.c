#include "src/checkpoint/shard.h"

#include "src/checkpoint/paths.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

const char *const array_prefixes[ARRAY_KINDS] = {"weights/", "exp_avg/", "exp_avg_sq/"};
const char *const extra_prefixes[OSP_EXTRA_KINDS] = {
    [OSP_EXTRA_PRIVATE] = "private/",
    [OSP_EXTRA_BUFFER] = "buffers/",
    [OSP_EXTRA_FILE] = "files/",
};

/* The index of the prefix that `name` has, or `count`. */
static size_t prefix_of(const char *name, const char *const *prefixes, size_t count) {
    size_t i = 0;
    while (i < count && strncmp(name, prefixes[i], strlen(prefixes[i])) != 0)
        i++;
    return i;
}

osp_status extra_check(const osp_extra *extra, shape *extents) {
    const char *name = extra->name;
    if (!name || (unsigned)extra->kind >= OSP_EXTRA_KINDS)
        return FAIL(OSP_ERROR_INPUT, "an extra has no name, or no osp_extra_kind");
    if (!safetensors_type_bytes(extra->type))
        return FAIL(OSP_ERROR_INPUT, "%.200s has a type that safetensors cannot hold", name);
    if ((extra->dimensions > 0 && !extra->shape) ||
        !shape_make(extra->shape, extra->dimensions, extents) ||
        (extents->elements > 0 && !extra->data))
        return FAIL(OSP_ERROR_INPUT, "%.200s has no data, a bad shape or over %d dimensions", name,
                    SHAPE_MAX_DIMENSIONS);
    if (extra->kind == OSP_EXTRA_FILE && (!name[0] || name[0] == '.' || strchr(name, '/')))
        return FAIL(OSP_ERROR_INPUT, "\"%.200s\" is not a plain name for a file", name);
    return OSP_OK;
}

static bool take_extra(shard *self, const safetensors_array *array, osp_extra_kind kind) {
    osp_extra *extra = &self->extras[self->extra_count++];
    *extra = (osp_extra){
        .kind = kind,
        .name = array->name + strlen(extra_prefixes[kind]),
        .type = array->type,
        .shape = array->extents.extents,
        .dimensions = array->extents.dimensions,
        .data = self->preamble + array->offset,
    };
    return extra_check(extra, &(shape){0}) == OSP_OK;
}

osp_status shard_parse(shard *self, uint64_t preamble_bytes, uint64_t file_bytes) {
    const safetensors_header *header = &self->header;
    TRY(safetensors_parse(self->file, self->preamble, preamble_bytes, file_bytes, &self->header));
    self->checksums = calloc(header->count + 1, sizeof(void *));
    self->extras = calloc(header->count + 1, sizeof *self->extras);
    if (!self->checksums || !self->extras)
        return FAIL_NO_MEMORY();
    const safetensors_array *table = safetensors_find(header, "", CHECKSUMS_NAME);
    bool sound =
        table && table->offset + table->bytes <= preamble_bytes && file_bytes % IO_ALIGNMENT == 0;
    uint64_t used = 0;
    for (size_t i = 0; i < header->count && sound; i++) {
        const safetensors_array *array = &header->arrays[i];
        size_t kind = prefix_of(array->name, extra_prefixes, OSP_EXTRA_KINDS);
        if (kind < OSP_EXTRA_KINDS) {
            sound = array->offset + array->bytes <= preamble_bytes &&
                    take_extra(self, array, (osp_extra_kind)kind);
        } else if (prefix_of(array->name, array_prefixes, ARRAY_KINDS) < ARRAY_KINDS) {
            self->checksums[i] = self->preamble + table->offset + used;
            used += divide_up(array->extents.elements, CHECKED_ELEMENTS) * sizeof(uint64_t);
            sound = array->offset % IO_ALIGNMENT == 0 && used <= table->bytes;
        }
    }
    return sound
               ? OSP_OK
               : FAIL(OSP_ERROR_CORRUPT, "%s is not laid out as a checkpoint's shard", self->file);
}

osp_status shard_open(shard *self, const char *file, const saved_shard *expected) {
    *self = (shard){.file = strdup(file), .fd = -1};
    if (!self->file)
        return FAIL_NO_MEMORY();
    if (!path_exists(file))
        return FAIL(OSP_ERROR_CORRUPT, "%s is missing, so the checkpoint is incomplete", file);
    uint64_t bytes;
    TRY(path_open(file, &self->fd, &bytes));
    if (bytes != expected->bytes)
        return FAIL(OSP_ERROR_CORRUPT,
                    "%s is %s: it has %" PRIu64 " bytes, and was saved with %" PRIu64, file,
                    bytes < expected->bytes ? "truncated" : "altered", bytes, expected->bytes);
    self->preamble = malloc(expected->preamble_bytes + 1);
    if (!self->preamble)
        return FAIL_NO_MEMORY();
    TRY(file_read(self->fd, file, self->preamble, expected->preamble_bytes, 0));
    if (checkpoint_checksum(self->preamble, expected->preamble_bytes) !=
        expected->preamble_checksum)
        return FAIL(OSP_ERROR_CORRUPT,
                    "%s is altered: the checksum of its header and extras does not match", file);
    file_enable_direct_io(self->fd);
    return shard_parse(self, expected->preamble_bytes, bytes);
}

void shard_close(shard *self) {
    if (!self->file)
        return;
    path_close(&self->fd);
    safetensors_free(&self->header);
    free(self->file);
    free(self->preamble);
    free(self->checksums);
    free(self->extras);
    *self = (shard){0};
}

osp_status shard_expect(const shard *self, const saved_tensor *t, uint64_t elements) {
    for (array_kind kind = 0; kind < ARRAY_KINDS; kind++) {
        const safetensors_array *array =
            safetensors_find(&self->header, array_prefixes[kind], t->name);
        osp_dtype stored;
        if (array ? !safetensors_dtype_of(array->type, &stored) ||
                        array->extents.elements != elements ||
                        (stored == OSP_BYTES) != (t->dtype == OSP_BYTES) ||
                        (kind != ARRAY_WEIGHTS && stored != OSP_FP32)
                  : kind == ARRAY_WEIGHTS)
            return FAIL(OSP_ERROR_CORRUPT,
                        "%s lacks its part of %.200s, or has it in another size or type",
                        self->file, t->name);
    }
    return OSP_OK;
}

static void convert(osp_dtype from, const char *source, osp_dtype to, char *target, size_t count) {
    if (from == to) {
        memcpy(target, source, count * dtype_bytes(to));
        return;
    }
    float wide[1024];
    for (size_t done = 0; done < count; done += LENGTH(wide)) {
        size_t length = size_min(count - done, LENGTH(wide));
        values_to_fp32(from, source + done * dtype_bytes(from), 1, wide, length);
        values_from_fp32(to, target + done * dtype_bytes(to), 1, wide, length);
    }
}

static uint64_t run_bytes_of(const safetensors_array *array) {
    return CHECKED_ELEMENTS * safetensors_type_bytes(array->type);
}

static uint64_t offset_of(const shard_run *read) {
    return read->array->offset + read->first_run * run_bytes_of(read->array);
}

static void begin_read(read_batch *batch, shard_run read) {
    batch->reads[batch->count++] = read;
    file_place place = {read.holder->fd, offset_of(&read), read.bytes, read.holder->file};
    io_queue_add_at(batch->worker->io, IO_READ, place, read.memory);
}

static osp_status check_read(const lane *worker, const shard_run *read) {
    const shard *self = read->holder;
    uint64_t run_bytes = run_bytes_of(read->array);
    const char *expected =
        self->checksums[read->array - self->header.arrays] + read->first_run * sizeof(uint64_t);
    for (uint64_t done = 0; done < read->bytes; done += run_bytes, expected += sizeof(uint64_t)) {
        uint64_t found = worker->all->kernels->checksum(read->memory + done,
                                                        size_min(run_bytes, read->bytes - done));
        if (memcmp(&found, expected, sizeof found) != 0)
            return FAIL(OSP_ERROR_CORRUPT,
                        "%s is altered: the checksum of %.200s does not match, near byte %" PRIu64,
                        self->file, read->array->name, offset_of(read) + done);
    }
    return OSP_OK;
}

osp_status read_batch_finish(read_batch *batch) {
    size_t count = batch->count;
    if (count == 0)
        return OSP_OK;
    batch->count = 0;
    lane_yield_core(batch->worker);
    TRY(io_queue_drain(batch->worker->io));
    lane_claim_core(batch->worker);
    for (size_t i = 0; i < count; i++)
        TRY(check_read(batch->worker, &batch->reads[i]));
    return OSP_OK;
}

osp_status shard_read(const shard *self, read_batch *batch, array_kind kind, const char *name,
                      uint64_t first, uint64_t count, osp_dtype dtype, char *values) {
    const safetensors_array *array = safetensors_find(&self->header, array_prefixes[kind], name);
    osp_dtype stored;
    if (!array || !safetensors_dtype_of(array->type, &stored)) {
        if (values)
            memset(values, 0, count * dtype_bytes(dtype));
        return OSP_OK;
    }
    size_t width = dtype_bytes(stored);
    char *buffer = batch->worker->scratch;
    uint64_t room = batch->worker->scratch_bytes / width / CHECKED_ELEMENTS;
    for (uint64_t at = first, end; at < first + count; at = end) {
        uint64_t run = at / CHECKED_ELEMENTS, start = run * CHECKED_ELEMENTS;
        end = size_min(first + count, start + room * CHECKED_ELEMENTS);
        uint64_t end_byte =
            size_min(round_up(end, CHECKED_ELEMENTS) * width, round_up(array->bytes, IO_ALIGNMENT));
        uint64_t bytes = end_byte - start * width;
        char *target = values ? values + (at - first) * dtype_bytes(dtype) : NULL;
        bool in_place = target && stored == dtype && bytes == (end - at) * width &&
                        (uintptr_t)target % IO_ALIGNMENT == 0;
        begin_read(batch, (shard_run){self, array, run, bytes, in_place ? target : buffer});
        if (!in_place || batch->count == LENGTH(batch->reads))
            TRY(read_batch_finish(batch));
        if (target && !in_place)
            convert(stored, buffer + (at - start) * width, dtype, target, end - at);
    }
    return OSP_OK;
}
