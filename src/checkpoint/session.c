#include "src/checkpoint/session.h"

#include "src/checkpoint/shard.h"
#include "src/ranks/ranks.h"

#include <stdlib.h>
#include <string.h>

/* `firsts` has each tensor's first description, by id. */
static osp_status describe_tensor(session *self, const osp_entry *entry,
                                  const saved_tensor **firsts) {
    tensor *t;
    TRY(engine_find(self->engine, entry->tensor, &t));
    if (self->options.skip_frozen && t->role.frozen && t->updates == 0)
        return OSP_OK;
    const parameter *whole = &self->engine->parameters[t->id];
    saved_tensor *described = &self->own.tensors[self->own.count++];
    if (!firsts[t->id])
        firsts[t->id] = described;
    *described = (saved_tensor){
        .name = entry->name ? entry->name : t->role.name,
        .original = firsts[t->id],
        .dtype = t->dtype,
        .element_type = entry->element_type,
        .shard_stride = whole->shard_stride,
        .updates = t->updates,
        .id = t->id,
    };
    if (!shape_make(whole->shape, whole->dimensions, &described->extents))
        return FAIL(OSP_ERROR_UNSUPPORTED,
                    "%s has over %d dimensions, which is too many for a checkpoint",
                    described->name, SHAPE_MAX_DIMENSIONS);
    if (!saved_tensor_type_fits(described))
        return FAIL(OSP_ERROR_INPUT, "%s is not opaque bytes whose last dimension is one %s",
                    described->name, entry->element_type);
    return OSP_OK;
}

static osp_status describe_tensors(session *self, const saved_tensor **firsts) {
    const osp_engine *engine = self->engine;
    for (size_t i = 0; i < self->options.entry_count; i++)
        TRY(describe_tensor(self, &self->options.entries[i], firsts));
    for (osp_tensor id = 0; id < engine->pager.count && !self->options.entries; id++)
        if (engine->pager.tensors[id] && !engine->parameters[id].dropped)
            TRY(describe_tensor(self, &(osp_entry){.tensor = id}, firsts));
    const char *repeated = manifest_index(&self->own);
    if (repeated)
        return FAIL(OSP_ERROR_INPUT,
                    "two tensors are called %s, and a checkpoint needs distinct names", repeated);
    return OSP_OK;
}

static int by_kind_and_name(const void *a, const void *b) {
    const osp_extra *left = a, *right = b;
    return left->kind != right->kind ? (int)left->kind - (int)right->kind
                                     : strcmp(left->name, right->name);
}

static osp_status check_extras(const session *self) {
    const osp_extra *extras = self->options.extras;
    size_t count = self->options.extra_count;
    if (count == 0)
        return OSP_OK;
    REQUIRE(extras);
    for (size_t i = 0; i < count; i++) {
        TRY(extra_check(&extras[i], &(shape){0}));
        if (extras[i].kind == OSP_EXTRA_BUFFER && manifest_find(&self->own, extras[i].name))
            return FAIL(OSP_ERROR_INPUT, "a tensor and a buffer are both called %s",
                        extras[i].name);
    }
    osp_extra *sorted = malloc(count * sizeof *sorted);
    if (!sorted)
        return FAIL_NO_MEMORY();
    qsort(memcpy(sorted, extras, count * sizeof *sorted), count, sizeof *sorted, by_kind_and_name);
    osp_status status = OSP_OK;
    for (size_t i = 1; i < count && status == OSP_OK; i++)
        if (by_kind_and_name(&sorted[i - 1], &sorted[i]) == 0)
            status = FAIL(OSP_ERROR_INPUT, "two extras are called %s", sorted[i].name);
    free(sorted);
    return status;
}

static osp_status describe(session *self) {
    const osp_engine *engine = self->engine;
    const osp_entry *entries = self->options.entries;
    if (self->options.entry_count > 0)
        REQUIRE(entries);
    self->own = (manifest){
        .skips_frozen = self->options.skip_frozen,
        .applied_steps = engine->applied_steps,
        .skipped_steps = engine->skipped_steps,
        .has_scaler = engine->scaler.settings.dynamic,
        .loss_scale = engine->scaler.scale,
        .overflow_credit = (uint64_t)engine->scaler.credit,
        .clean_steps = (uint64_t)engine->scaler.clean_steps,
    };
    TRY(manifest_reserve(&self->own, entries ? self->options.entry_count : engine->pager.count,
                         (size_t)engine->rank_count));
    const saved_tensor **firsts = calloc(engine->pager.count + 1, sizeof(void *));
    osp_status status = firsts ? describe_tensors(self, firsts) : FAIL_NO_MEMORY();
    free(firsts);
    return status == OSP_OK ? check_extras(self) : status;
}

uint64_t session_digest(const session *self, const char *tag) {
    const osp_checkpoint_options *options = &self->options;
    uint64_t digest = tag ? checkpoint_checksum(tag, strlen(tag)) : 0;
    digest += 4 * options->skip_frozen + 2 * options->weights_only + options->partial;
    for (const saved_tensor *t = self->own.tensors;
         !self->trial.refused && t < self->own.tensors + self->own.count; t++)
        digest = digest * 31 + checkpoint_checksum(t->name, strlen(t->name)) + t->id;
    return digest;
}

static osp_status gather_and_work(session *self, notice_kind place,
                                  osp_status (*work)(session *, void *), void *context) {
    osp_engine *engine = self->engine;
    if (engine->ranks) {
        team *all = self->trial.others = &engine->ranks->team;
        self->position = (size_t)all->position;
        self->leads = all->rank == 0;
        TRY(ranks_request(engine, &(notice){.kind = place}, NULL));
        TRY(ranks_settle(engine));
    }
    ATTEMPT(&self->trial, describe(self));
    ATTEMPT(&self->trial, pager_settle_all(&engine->pager));
    ATTEMPT(&self->trial, lanes_provide_io(&engine->pager.lanes, engine->pager.settings.io));
    TRY(work(self, context));
    return self->trial.refusal.status == OSP_ERROR_DEVICE ? error_restore(&self->trial.refusal)
                                                          : OSP_OK;
}

osp_status session_run(osp_engine *engine, const osp_checkpoint_options *options, notice_kind place,
                       const char *call, osp_status (*work)(session *, void *), void *context) {
    TRY(engine_enter(engine, AFTER_COMMIT, call));
    session self = {.engine = engine,
                    .options = options ? *options : (osp_checkpoint_options){0},
                    .leads = true};
    self.trial = (attempt){.workers = &engine->pager.lanes, .options = &self.options};
    osp_status status = gather_and_work(&self, place, work, context);
    manifest_free(&self.own);
    TRY(engine_leave(engine, status));
    return error_restore(&self.trial.refusal);
}
