/* osp_load: every byte that will be used is read and checked first, so a refusal changes nothing.
 */
#include "src/checkpoint/reader.h"
#include "src/checkpoint/session.h"
#include "src/ranks/ranks.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *folder, *tag;
    session *run;
    checkpoint saved;
    const saved_tensor **sources; /* by index in the engine's manifest; NULL loads nothing */
} loader;

#define ANOTHER_MODEL(self, format, ...)                                                           \
    FAIL(OSP_ERROR_INPUT, "%.400s/" MANIFEST_NAME " is from another model: " format,               \
         (self)->saved.folder.text, ##__VA_ARGS__)

static osp_status match_tensor(loader *self, const saved_tensor *mine) {
    const manifest *theirs = &self->saved.contents;
    const saved_tensor *found = manifest_find(theirs, mine->name);
    const saved_tensor **source = &self->sources[mine->original - self->run->own.tensors];
    if (!found) {
        bool skipped = theirs->skips_frozen && shard_of(self->run, mine)->role.frozen;
        return self->run->options.partial || skipped
                   ? OSP_OK
                   : ANOTHER_MODEL(self, "it lacks %s", mine->name);
    }
    found = found->original;
    if (!shape_equal(&found->extents, &mine->extents))
        return ANOTHER_MODEL(self, "%s is %s there, and %s here", mine->name,
                             shape_format(&found->extents).text, shape_format(&mine->extents).text);
    if ((found->dtype == OSP_BYTES) != (mine->dtype == OSP_BYTES) ||
        (found->element_type && mine->element_type &&
         strcmp(found->element_type, mine->element_type) != 0))
        return ANOTHER_MODEL(self, "%s has another type there", mine->name);
    if (*source && *source != found)
        return ANOTHER_MODEL(self, "%s and %s are tied here, and not there", mine->original->name,
                             mine->name);
    *source = found;
    return OSP_OK;
}

static osp_status match(loader *self) {
    const manifest *own = &self->run->own, *theirs = &self->saved.contents;
    self->sources = calloc(own->count + 1, sizeof(void *));
    if (!self->sources)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < own->count; i++)
        TRY(match_tensor(self, &own->tensors[i]));
    bool any = theirs->count == 0;
    for (const saved_tensor *t = theirs->tensors; t < theirs->tensors + theirs->count; t++) {
        bool known = manifest_find(own, t->name);
        if (!known && !self->run->options.partial && !self->run->options.skip_frozen)
            return ANOTHER_MODEL(self, "it has %s, which this one lacks", t->name);
        any |= known;
    }
    return any ? OSP_OK
               : ANOTHER_MODEL(self, "no tensor has the same name in both; its first is %s",
                               theirs->tensors[0].name);
}

static uint64_t elements_to_load(void *context, size_t index) {
    const loader *self = context;
    return self->sources[index] ? shard_of(self->run, &self->run->own.tensors[index])->elements : 0;
}

static uint64_t shard_first(const loader *self, size_t index) {
    return self->run->engine->parameters[self->run->own.tensors[index].id].shard_first;
}

static osp_status offer_extras(loader *self) {
    const osp_checkpoint_options *options = &self->run->options;
    bool same_ranks = self->saved.contents.shard_count == self->run->own.shard_count;
    const shard *own;
    TRY(checkpoint_shard(&self->saved, same_ranks ? self->run->position : 0, &own));
    const char *objection = options->accept
                                ? options->accept(options->context, self->saved.folder.text,
                                                  own->extras, own->extra_count)
                                : NULL;
    return objection ? FAIL(OSP_ERROR_INPUT, "%.400s cannot be loaded: %s", own->file, objection)
                     : OSP_OK;
}

static osp_status prepare(loader *self) {
    const char *folder = self->folder;
    const osp_engine *engine = self->run->engine;
    REQUIRE(folder);
    for (size_t id = 0; id < engine->pager.count; id++)
        if (engine->parameters[id].leases > 0)
            return FAIL(OSP_ERROR_INPUT, "%s is still leased, so a load cannot change it",
                        engine->pager.tensors[id]->role.name);
    TRY(checkpoint_open(&self->saved, folder, self->tag));
    TRY(match(self));
    for (size_t i = 0; i < self->run->own.count; i++)
        if (self->sources[i])
            TRY(checkpoint_prepare(&self->saved, self->sources[i], shard_first(self, i),
                                   elements_to_load(self, i)));
    return offer_extras(self);
}

static osp_status read_array(const loader *self, read_batch *batch, array_kind kind, size_t index,
                             uint64_t first, uint64_t count, osp_dtype dtype, void *values) {
    return checkpoint_read(&self->saved, batch, kind, self->sources[index],
                           shard_first(self, index) + first, count, dtype, values);
}

static array_kind arrays_to_load(const loader *self) {
    return self->run->options.weights_only ? 1 : ARRAY_KINDS;
}

static osp_status check_part(lane *worker, void *context, size_t index, uint64_t first,
                             uint64_t count) {
    read_batch batch = {.worker = worker};
    for (array_kind kind = 0; kind < arrays_to_load(context); kind++)
        TRY(read_array(context, &batch, kind, index, first, count, OSP_FP32, NULL));
    return read_batch_finish(&batch);
}

/* A tensor that is frozen now keeps the state from when it was not. */
static osp_status provide_state(loader *self) {
    for (size_t i = 0; i < self->run->own.count && !self->run->options.weights_only; i++)
        if (self->sources[i] && self->sources[i]->updates > 0 &&
            self->sources[i]->dtype != OSP_BYTES)
            TRY(provide_training(&self->run->engine->pager,
                                 shard_of(self->run, &self->run->own.tensors[i])));
    return OSP_OK;
}

static void import_grain(const section *stored, uint64_t grain, float *const *arrays) {
    const tensor *t = stored->owner;
    const kernel_set *kernels = stored->worker->all->kernels;
    size_t at = grain * GRAIN_ELEMENTS, length = section_grain_length(stored, grain);
    kernels->master_split(layout_of(t), section_grain(stored, PLANE_WEIGHTS, grain),
                          section_grain(stored, PLANE_REMAINDER, grain), arrays[ARRAY_WEIGHTS] + at,
                          length);
    if (arrays[ARRAY_EXP_AVG] && arrays[ARRAY_EXP_AVG_SQ])
        kernels->moments_import(t->format, section_grain(stored, PLANE_MOMENTS, grain), length,
                                arrays[ARRAY_EXP_AVG] + at, arrays[ARRAY_EXP_AVG_SQ] + at);
}

static osp_status load_part(lane *worker, void *context, size_t index, uint64_t first,
                            uint64_t count) {
    const loader *self = context;
    const tensor *t = shard_of(self->run, &self->run->own.tensors[index]);
    plane_set planes = self->run->options.weights_only ? THE_MASTERS : THE_MASTERS | THE_MOMENTS;
    section stored = stored_part_of(worker, t, first, count, planes);
    float *arrays[ARRAY_KINDS] = {0};
    array_kind wide_arrays = has_state(t) ? arrays_to_load(self) : 0;
    read_batch batch = {.worker = worker};
    /* All are taken first, since a read may use the scratch that is left. */
    for (array_kind kind = 0; kind < wide_arrays; kind++)
        arrays[kind] = (float *)lane_take_scratch(worker, count * sizeof(float));
    for (array_kind kind = 0; kind < wide_arrays; kind++)
        TRY(read_array(self, &batch, kind, index, first, count, OSP_FP32, arrays[kind]));
    if (wide_arrays == 0)
        TRY(read_array(self, &batch, ARRAY_WEIGHTS, index, first, count, t->dtype,
                       section_grain(&stored, PLANE_WEIGHTS, 0)));
    TRY(read_batch_finish(&batch));
    for (uint64_t grain = 0; grain < stored.part.grains; grain++) {
        if (wide_arrays > 0)
            import_grain(&stored, grain, arrays);
        section_seal(&stored, planes, grain);
    }
    return section_flush(&stored, planes);
}

static osp_status take_counters(loader *self) {
    osp_engine *engine = self->run->engine;
    const manifest *theirs = &self->saved.contents;
    bool resumes = !self->run->options.weights_only;
    for (size_t i = 0; i < self->run->own.count; i++) {
        if (!self->sources[i])
            continue;
        tensor *t = shard_of(self->run, &self->run->own.tensors[i]);
        window_evict(&engine->pager.window, t);
        t->has_remainder = t->remainder.exists;
        if (!resumes)
            continue;
        t->updates = engine->parameters[t->id].gathered_updates = self->sources[i]->updates;
        t->moments_lag = false;
    }
    for (osp_tensor id = 0; id < engine->pager.count; id++)
        if (engine->pager.tensors[id] && !engine->parameters[id].dropped)
            TRY(engine_clear_gradient(engine, id));
    if (!resumes)
        return OSP_OK;
    engine->applied_steps = theirs->applied_steps;
    engine->skipped_steps = theirs->skipped_steps;
    if (theirs->has_scaler && engine->scaler.settings.dynamic) {
        engine->scaler.scale = theirs->loss_scale;
        engine->scaler.credit = (int64_t)theirs->overflow_credit;
        engine->scaler.clean_steps = (int64_t)theirs->clean_steps;
    }
    return OSP_OK;
}

static osp_status check_and_load(loader *self) {
    session *run = self->run;
    attempt *trial = &run->trial;
    ATTEMPT(trial, prepare(self));
    TRY(attempt_agree(trial, session_digest(run, NULL) + self->saved.contents.id));
    attempt_sweep(trial, &(sweep){"checking", run->own.count, elements_to_load, check_part, self,
                                  .only_checks = true});
    ATTEMPT(trial, provide_state(self));
    TRY(attempt_agree(trial, 0));
    if (trial->refused)
        return OSP_OK;

    ATTEMPT(trial, take_counters(self));
    attempt_sweep(trial, &(sweep){"loading", run->own.count, elements_to_load, load_part, self,
                                  .uninterruptible = true});
    TRY(attempt_agree(trial, 0));
    if (trial->refused) {
        osp_status status =
            FAIL(trial->refusal.status, "a load stopped halfway, so the engine cannot go on: %s",
                 trial->refusal.message);
        lanes_fail(trial->workers, status);
        if (trial->others)
            trial->others->broken = true;
        return status;
    }
    const ranks *others = run->engine->ranks;
    for (uint32_t i = 0; others && i < others->unit_count; i++)
        TRY(unit_changed(&others->units[i]));
    return others ? ranks_settle(run->engine) : OSP_OK;
}

static osp_status load(session *run, void *context) {
    loader *self = context;
    self->run = run;
    osp_status status = check_and_load(self);
    checkpoint_close(&self->saved);
    free(self->sources);
    return status;
}

osp_status osp_load(osp_engine *engine, const char *folder, const char *tag,
                    const osp_checkpoint_options *options) {
    return session_run(engine, options, AT_LOAD, __func__, load,
                       &(loader){.folder = folder, .tag = tag});
}
