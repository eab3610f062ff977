/* Opening, closing, and the points at which all ranks come together. */
#include "src/ranks/ranks.h"

#include "base/log.h"

#include <stdio.h>
#include <stdlib.h>

osp_status ranks_open(osp_engine *engine, const osp_communicator *world, osp_status opening) {
    saved_error own = {0};
    error_save(&own, opening);
    ranks *self = engine->ranks = calloc(1, sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    pager *local = &engine->pager;
    lanes_init(&self->worker);
    self->worker.store = &local->store;
    self->worker.site = local->lanes.site;
    self->worker.options = local->lanes.options;
    self->worker.for_ranks = true;
    TRY(team_open(&self->team, world, &engine->rank_settings, local));
    self->team.worker = &self->worker;
    TRY(error_restore(&own));
    local->sharers = self->team.sharers;
    self->requests = calloc((size_t)world->size, sizeof *self->requests);
    self->piece = malloc(PIECE_ELEMENTS * dtype_bytes(OSP_FP32));
    if (!self->requests || !self->piece)
        return FAIL_NO_MEMORY();
    const rank_settings *settings = &engine->rank_settings;
    if (self->team.groups[GROUP_ACROSS].size == 1 && self->team.rank == 0 &&
        (settings->quantized_weights || settings->quantized_gradients))
        log_line(OSP_LOG_INFO, "only transfers between nodes are quantised, and there is one node");
    return ranks_agree_on_config(engine);
}

void ranks_close(osp_engine *engine) {
    ranks *self = engine->ranks;
    if (!self)
        return;
    /* The other ranks count on this one's part in every transfer that was agreed. */
    lanes_wait(&self->worker, NULL);
    lanes_destroy(&self->worker);
    if (self->fabric)
        self->fabric->close(self->fabric);
    units_destroy(engine);
    team_close(&self->team);
    free(self->requests);
    free(self->piece);
    free(self);
}

osp_status ranks_agree_on_config(osp_engine *engine) {
    const osp_training *t = &engine->training;
    const scaler_settings *s = &engine->scaler.settings;
    const rank_settings *r = &engine->rank_settings;
    const struct {
        const char *name;
        double value;
    } settings[] = {
        {"a GPU", !engine->pager.device->is_host},
        {"zero_optimization.stage", t->stage},
        {"bf16.enabled", t->dtype == OSP_BF16},
        {"fp16.enabled", t->dtype == OSP_FP16},
        {"train_micro_batch_size_per_gpu", (double)t->micro_batch_size},
        {"gradient_accumulation_steps", (double)t->accumulation_steps},
        {"gradient_clipping", t->gradient_clipping},
        {"lr", t->adam.lr},
        {"betas[0]", t->adam.beta1},
        {"betas[1]", t->adam.beta2},
        {"eps", t->adam.eps},
        {"weight_decay", t->adam.weight_decay},
        {"adam_w_mode", t->adam.decoupled_decay},
        {"bias_correction", t->adam.bias_correction},
        {"overspill.state \"int8\"", engine->pager.settings.state == STATE_INT8},
        {"a scheduler", t->schedule.kind},
        {"a linear warm-up", t->schedule.linear_warmup},
        {"warmup_num_steps", (double)t->schedule.warmup_steps},
        {"total_num_steps", (double)t->schedule.total_steps},
        {"last_batch_iteration", (double)t->first_iteration},
        {"warmup_min_lr", t->schedule.min_lr},
        {"warmup_max_lr", t->schedule.max_lr},
        {"warmup_min_ratio", t->schedule.min_ratio},
        {"cos_min_ratio", t->schedule.final_ratio},
        {"an initial loss scale", s->initial_scale},
        {"dynamic loss scaling", s->dynamic},
        {"loss_scale_window", (double)s->window},
        {"hysteresis", (double)s->hysteresis},
        {"consecutive_hysteresis", s->consecutive_hysteresis},
        {"min_loss_scale", s->min_scale},
        {"zero_quantized_weights", r->quantized_weights},
        {"zero_quantized_nontrainable_weights", r->quantized_frozen_weights},
        {"zero_quantized_gradients", r->quantized_gradients},
    };
    char lines[LENGTH(settings) * 80];
    for (size_t i = 0, used = 0; i < LENGTH(settings); i++)
        used += (size_t)snprintf(lines + used, sizeof lines - used, "%s = %.15g\n",
                                 settings[i].name, settings[i].value);
    return team_compare(&engine->ranks->team, "the config", lines);
}

osp_status ranks_settle(osp_engine *engine) {
    TRY(retire_stashes(engine));
    return lanes_wait(&engine->ranks->worker, NULL);
}

osp_status ranks_sync(osp_engine *engine) {
    TRY(ranks_flush(engine, false));
    TRY(ranks_request(engine, &(notice){.kind = AT_SYNC}, NULL));
    return ranks_settle(engine);
}

static uint64_t digest_of(const osp_engine *engine, const osp_adam *groups, size_t count) {
    uint64_t digest = count;
    for (const osp_adam *a = groups; a < groups + count; a++) {
        double values[] = {a->lr,           a->beta1,           a->beta2,          a->eps,
                           a->weight_decay, a->decoupled_decay, a->bias_correction};
        digest = digest * 31 + engine->pager.lanes.kernels->checksum(values, sizeof values);
    }
    for (size_t i = 0; i < engine->pager.count; i++)
        if (engine->pager.tensors[i])
            digest = digest * 31 + engine->pager.tensors[i]->role.group;
    return digest;
}

osp_status ranks_begin_step(osp_engine *engine, const osp_adam *groups, size_t count) {
    TRY(ranks_flush(engine, true));
    notice mine = {.kind = AT_STEP, .words = {digest_of(engine, groups, count)}};
    TRY(ranks_request(engine, &mine, NULL));
    return ranks_settle(engine);
}

osp_status ranks_end_step(osp_engine *engine) {
    ranks *self = engine->ranks;
    trace_note(&self->trace, self->unit_count);
    for (unit *u = self->units; u < self->units + self->unit_count; u++) {
        bool changed = false;
        for (size_t i = 0; i < u->count; i++) {
            parameter *whole = &engine->parameters[u->members[i]];
            uint64_t updates = engine->pager.tensors[u->members[i]]->updates;
            changed |= whole->gathered_updates != updates;
            whole->gathered_updates = updates;
        }
        if (changed)
            TRY(unit_changed(u));
    }
    return lanes_wait(&self->worker, NULL);
}
