#include "src/checkpoint/offline.h"

#include "src/checkpoint/export.h"

/* A pager with no tensors, for its lanes. */
typedef struct {
    checkpoint *saved;
    pager bare;
    attempt trial;
} offline;

static osp_status begin(offline *self, const osp_checkpoint_options *options) {
    self->trial = (attempt){.workers = &self->bare.lanes, .options = options};
    TRY(pager_open(&self->bare, &(swap_settings){0}, &(pager_parts){.kernels = kernels_find(NULL)},
                   &(osp_options){0}));
    plan_machine machine;
    TRY(pager_survey(&self->bare, &machine));
    swap_settings as_for_a_disk = {.weights.floor = OSP_TIER_DISK};
    TRY(lanes_start(&self->bare.lanes,
                    plan_lanes(&as_for_a_disk, &machine, machine.host_available_bytes)));
    TRY(lanes_provide_io(&self->bare.lanes, IO_AUTO));
    const manifest *contents = &self->saved->contents;
    const shard *opened;
    for (size_t i = 0; i < contents->shard_count; i++)
        TRY(checkpoint_shard(self->saved, i, &opened));
    for (const saved_tensor *t = contents->tensors; t < contents->tensors + contents->count; t++)
        TRY(checkpoint_prepare(self->saved, t, 0, t->extents.elements));
    return OSP_OK;
}

static osp_status end(offline *self) {
    pager_close(&self->bare);
    return error_restore(&self->trial.refusal);
}

static uint64_t tensor_elements(void *context, size_t index) {
    return ((checkpoint *)context)->contents.tensors[index].extents.elements;
}

static osp_status verify_part(lane *worker, void *context, size_t index, uint64_t first,
                              uint64_t count) {
    const checkpoint *saved = context;
    read_batch batch = {.worker = worker};
    for (array_kind kind = 0; kind < ARRAY_KINDS; kind++)
        TRY(checkpoint_read(saved, &batch, kind, &saved->contents.tensors[index], first, count,
                            OSP_FP32, NULL));
    return read_batch_finish(&batch);
}

osp_status checkpoint_verify(checkpoint *saved, const osp_checkpoint_options *options) {
    offline self = {.saved = saved};
    attempt_note(&self.trial, begin(&self, options));
    attempt_sweep(&self.trial, &(sweep){"verifying", saved->contents.count, tensor_elements,
                                        verify_part, saved, .only_checks = true});
    return end(&self);
}

typedef struct {
    const checkpoint *saved;
    const saved_tensor *tensor;
    uint64_t first, count;
    osp_dtype dtype;
    char *values;
} piece;

static uint64_t piece_elements(void *context, size_t index) {
    (void)index;
    return ((piece *)context)->count;
}

static osp_status read_part(lane *worker, void *context, size_t index, uint64_t first,
                            uint64_t count) {
    (void)index;
    const piece *p = context;
    read_batch batch = {.worker = worker};
    TRY(checkpoint_read(p->saved, &batch, ARRAY_WEIGHTS, p->tensor, p->first + first, count,
                        p->dtype, p->values + first * dtype_bytes(p->dtype)));
    return read_batch_finish(&batch);
}

static osp_status read_saved(void *context, const saved_tensor *t, uint64_t first, uint64_t count,
                             osp_dtype dtype, char *values) {
    offline *self = context;
    piece wanted = {self->saved, t, first, count, dtype, values};
    attempt_sweep(&self->trial, &(sweep){NULL, 1, piece_elements, read_part, .context = &wanted});
    return error_restore(&self->trial.refusal);
}

osp_status checkpoint_export(checkpoint *saved, const char *file,
                             const osp_checkpoint_options *options) {
    offline self = {.saved = saved};
    attempt_note(&self.trial, begin(&self, options));
    export_source source = {&saved->contents, saved->shards[0].extras, saved->shards[0].extra_count,
                            read_saved, &self};
    ATTEMPT(&self.trial, export_write(&self.trial, &source, file));
    return end(&self);
}
