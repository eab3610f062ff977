/* osp_save: each rank streams its shard into the staging folder, and rank 0 then publishes them. */
#include "src/checkpoint/session.h"
#include "src/checkpoint/shard.h"
#include "src/checkpoint/staging.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

_Static_assert((int)CHECKED_ELEMENTS == (int)GRAIN_ELEMENTS,
               "a grain is written as one checked run");

/* Where a tensor's arrays go. */
typedef struct {
    uint64_t offsets[ARRAY_KINDS]; /* in the data */
    uint64_t first_checksum;
} destination;

typedef struct {
    const char *folder, *tag;
    session *run;
    staging area;
    path file;
    int fd;
    destination *destinations; /* by index in the manifest */
    char *preamble;
    uint64_t header_bytes;
    saved_shard written;
} saver;

static uint64_t elements_to_save(void *context, size_t index) {
    const saver *self = context;
    const saved_tensor *t = &self->run->own.tensors[index];
    return t->original == t ? shard_of(self->run, t)->elements : 0;
}

static array_kind arrays_of(const tensor *t) {
    return has_state(t) ? ARRAY_KINDS : 1;
}

static osp_dtype saved_dtype(const tensor *t) {
    return has_state(t) ? OSP_FP32 : t->dtype;
}

static shape flat(uint64_t elements) {
    return (shape){{(int64_t)elements}, 1, elements};
}

static void place_tensor(saver *self, size_t index, safetensors_builder *header) {
    const saved_tensor *whole = &self->run->own.tensors[index];
    const tensor *t = shard_of(self->run, whole);
    shape extents = t->elements == whole->extents.elements ? whole->extents : flat(t->elements);
    for (array_kind kind = 0; kind < arrays_of(t); kind++) {
        self->destinations[index].offsets[kind] =
            safetensors_add(header, array_prefixes[kind], whole->name,
                            safetensors_type_of(saved_dtype(t)), &extents);
        safetensors_pad(header, IO_ALIGNMENT);
    }
}

/* The bytes of an extra, and its shape. */
static uint64_t measure(const osp_extra *extra, shape *extents) {
    shape_make(extra->shape, extra->dimensions, extents);
    return extents->elements * safetensors_type_bytes(extra->type);
}

static osp_status lay_out(saver *self) {
    const manifest *own = &self->run->own;
    const osp_extra *extras = self->run->options.extras;
    self->destinations = calloc(own->count + 1, sizeof *self->destinations);
    if (!self->destinations)
        return FAIL_NO_MEMORY();
    uint64_t checksums = 0;
    for (size_t i = 0; i < own->count; i++) {
        self->destinations[i].first_checksum = checksums;
        checksums += arrays_of(shard_of(self->run, &own->tensors[i])) *
                     grain_count(elements_to_save(self, i));
    }
    safetensors_builder header = {0};
    shape extents = flat(checksums);
    safetensors_add(&header, "", CHECKSUMS_NAME, "U64", &extents);
    for (size_t i = 0; i < self->run->options.extra_count; i++) {
        measure(&extras[i], &extents);
        safetensors_add(&header, extra_prefixes[extras[i].kind], extras[i].name, extras[i].type,
                        &extents);
        safetensors_pad(&header, sizeof(uint64_t));
    }
    safetensors_pad(&header, IO_ALIGNMENT);
    uint64_t front_bytes = header.data_bytes;
    for (size_t i = 0; i < own->count; i++)
        if (elements_to_save(self, i) > 0)
            place_tensor(self, i, &header);
    TRY(safetensors_finish(&header, front_bytes, &self->preamble, &self->header_bytes));
    self->written =
        (saved_shard){self->header_bytes + header.data_bytes, self->header_bytes + front_bytes, 0};

    char *next = self->preamble + self->header_bytes + checksums * sizeof(uint64_t);
    for (size_t i = 0; i < self->run->options.extra_count; i++) {
        uint64_t bytes = measure(&extras[i], &extents);
        if (bytes > 0)
            memcpy(next, extras[i].data, bytes);
        next += round_up(bytes, sizeof(uint64_t));
    }
    return OSP_OK;
}

static void export_grain(const section *stored, uint64_t grain, char *const *arrays, size_t at) {
    const tensor *t = stored->owner;
    const kernel_set *kernels = stored->worker->all->kernels;
    size_t length = section_grain_length(stored, grain);
    const char *weights = section_grain(stored, PLANE_WEIGHTS, grain);
    if (!has_state(t)) {
        memcpy(arrays[ARRAY_WEIGHTS] + at, weights, length * dtype_bytes(t->dtype));
        return;
    }
    kernels->master_join(layout_of(t), weights, section_grain(stored, PLANE_REMAINDER, grain),
                         (float *)(arrays[ARRAY_WEIGHTS] + at), length);
    kernels->moments_export(t->format, section_grain(stored, PLANE_MOMENTS, grain), length,
                            (float *)(arrays[ARRAY_EXP_AVG] + at),
                            (float *)(arrays[ARRAY_EXP_AVG_SQ] + at));
}

static osp_status save_part(lane *worker, void *context, size_t index, uint64_t first,
                            uint64_t count) {
    const saver *self = context;
    const kernel_set *kernels = worker->all->kernels;
    const tensor *t = shard_of(self->run, &self->run->own.tensors[index]);
    const destination *to = &self->destinations[index];
    section stored = stored_part_of(worker, t, first, count, THE_MASTERS | THE_MOMENTS);
    TRY(section_fetch(&stored, EVERY_PLANE));

    size_t width = dtype_bytes(saved_dtype(t));
    uint64_t bytes = round_up(count * width, IO_ALIGNMENT);
    char *arrays[ARRAY_KINDS] = {0};
    for (array_kind kind = 0; kind < arrays_of(t); kind++) {
        arrays[kind] = lane_take_scratch(worker, bytes);
        memset(arrays[kind] + count * width, 0, bytes - count * width);
    }
    uint64_t *checksums = (uint64_t *)(self->preamble + self->header_bytes) + to->first_checksum +
                          first / GRAIN_ELEMENTS;
    for (uint64_t grain = 0; grain < grain_count(count); grain++) {
        size_t at = grain * GRAIN_ELEMENTS * width, length = grain_length(count, grain);
        /* As anywhere, a failure of the engine's storage ends the engine. */
        error_save(&worker->failure, section_verify(&stored, EVERY_PLANE, grain));
        TRY(error_restore(&worker->failure));
        export_grain(&stored, grain, arrays, at);
        for (array_kind kind = 0; kind < arrays_of(t); kind++)
            checksums[kind * grain_count(t->elements) + grain] =
                kernels->checksum(arrays[kind] + at, round_up(length * width, IO_ALIGNMENT));
    }
    for (array_kind kind = 0; kind < arrays_of(t); kind++) {
        uint64_t offset = self->header_bytes + to->offsets[kind] + first * width;
        io_queue_add_at(worker->io, IO_WRITE,
                        (file_place){self->fd, offset, bytes, self->file.text}, arrays[kind]);
    }
    lane_yield_core(worker);
    return io_queue_drain(worker->io);
}

static osp_status create_shard(saver *self) {
    TRY(lay_out(self));
    path files = staging_path(self->folder, "");
    if (!path_exists(files.text))
        return FAIL(
            OSP_ERROR_IO,
            "%s is not the folder that rank 0 sees; all ranks must save to one shared file system",
            self->folder);
    self->file = path_join(files.text, shard_name_of(self->run->own.id, self->run->position).text);
    TRY(path_create(self->file.text, self->written.bytes, &self->fd));
    file_enable_direct_io(self->fd);
    return OSP_OK;
}

static osp_status finish_shard(saver *self) {
    self->written.preamble_checksum =
        checkpoint_checksum(self->preamble, self->written.preamble_bytes);
    TRY(file_write(self->fd, self->file.text, self->preamble, self->written.preamble_bytes, 0));
    return path_finish(self->file.text, &self->fd);
}

static osp_status begin(saver *self) {
    const char *folder = self->folder, *tag = self->tag;
    REQUIRE(folder);
    REQUIRE(tag);
    TRY(tag_check(tag));
    if (!folder[0])
        return FAIL(OSP_ERROR_INPUT, "the checkpoint's folder is empty text");
    if (!self->run->leads)
        return OSP_OK;
    if (getentropy(&self->run->own.id, sizeof self->run->own.id) != 0)
        return path_failure("a random name", "made");
    return staging_begin(&self->area, folder, self->run->trial.workers);
}

static osp_status collect_shards(saver *self) {
    team *all = self->run->trial.others;
    saved_shard *shards = self->run->own.shards;
    shards[self->run->position] = self->written;
    if (!all)
        return OSP_OK;
    notice mine = {.kind = SAYS_READY};
    memcpy(mine.words, &self->written, sizeof self->written);
    TRY(team_meet(all, &mine));
    for (int position = 0; position < all->size; position++)
        memcpy(&shards[position], all->notices[all->rank_at[position]].words, sizeof *shards);
    return OSP_OK;
}

static osp_status write_and_publish(saver *self) {
    session *run = self->run;
    attempt *trial = &run->trial;
    ATTEMPT(trial, begin(self));
    TRY(attempt_agree(trial, session_digest(run, self->tag)));
    if (trial->refused)
        return OSP_OK;
    if (trial->others)
        TRY(team_broadcast(trial->others, &run->own.id, sizeof run->own.id, 0));
    ATTEMPT(trial, create_shard(self));
    attempt_sweep(trial,
                  &(sweep){"saving", run->own.count, elements_to_save, save_part, .context = self});
    ATTEMPT(trial, finish_shard(self));
    path_close(&self->fd);
    TRY(attempt_agree(trial, 0));
    TRY(collect_shards(self));
    if (run->leads)
        ATTEMPT(trial, staging_publish(&self->area, self->tag, &run->own));
    if (run->leads && !run->options.keep_latest)
        ATTEMPT(trial, staging_set_latest(&self->area, self->tag));
    staging_end(&self->area);
    return attempt_agree(trial, 0);
}

static void warn_of_gradients(const session *run) {
    for (size_t i = 0; i < run->own.count; i++) {
        if (engine_has_gradient(run->engine, shard_of(run, &run->own.tensors[i]))) {
            log_line(OSP_LOG_WARNING,
                     "a checkpoint holds no gradients, so a run resumed from this one "
                     "starts its unfinished batch anew");
            return;
        }
    }
}

static osp_status save(session *run, void *context) {
    saver *self = context;
    self->run = run;
    osp_status status = write_and_publish(self);
    staging_end(&self->area);
    free(self->destinations);
    free(self->preamble);
    if (status == OSP_OK && !run->trial.refused)
        warn_of_gradients(run);
    return status;
}

osp_status osp_save(osp_engine *engine, const char *folder, const char *tag,
                    const osp_checkpoint_options *options) {
    return session_run(engine, options, AT_SAVE, __func__, save,
                       &(saver){.folder = folder, .tag = tag, .fd = -1});
}
