/* An engine's life: open, commit, report, close. */
#include "src/ranks/ranks.h"

#include "base/clock.h"
#include "base/log.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *osp_version(void) {
    return OSP_VERSION;
}

osp_status engine_enter(osp_engine *engine, engine_phase phase, const char *call) {
    REQUIRE(engine);
    if (engine->process != getpid())
        return FAIL(OSP_ERROR_INPUT, "a forked process cannot use its parent's engine");
    if (pthread_mutex_lock(&engine->lock) != 0)
        return FAIL(OSP_ERROR_INPUT, "%s was called from inside another call on the same engine",
                    call);
    if (engine->timeline)
        timeline_add(engine->timeline, TIMELINE_CALLER_TRACK, "compute", engine->left_at_s,
                     clock_seconds());
    osp_status status = lanes_failure(&engine->pager.lanes);
    if (status == OSP_OK && phase != ANY_PHASE &&
        engine->pager.committed != (phase == AFTER_COMMIT))
        status = FAIL(OSP_ERROR_INPUT, "%s must come %s osp_commit", call,
                      phase == AFTER_COMMIT ? "after" : "before");
    return status == OSP_OK ? OSP_OK : engine_leave(engine, status);
}

/* Whether a call that failed left the engine as it was. */
static bool is_refusal(const osp_engine *engine, osp_status status) {
    /* What the device did of the work queued on it is unknown. */
    if (!engine->ranks)
        return status != OSP_ERROR_DEVICE;
    /* Anything else may have come between meetings that the other ranks went on to. */
    return status == OSP_ERROR_INPUT || status == OSP_ERROR_DIVERGED;
}

osp_status engine_leave(osp_engine *engine, osp_status status) {
    if (status != OSP_OK && !is_refusal(engine, status)) {
        lanes_fail(&engine->pager.lanes, status);
        if (engine->ranks)
            team_announce(&engine->ranks->team);
    }
    if (engine->timeline)
        engine->left_at_s = clock_seconds();
    pthread_mutex_unlock(&engine->lock);
    return status;
}

static osp_status take_training_settings(osp_engine *engine, const osp_config *config) {
    TRY(osp_config_training(config, engine->rank_count, &engine->training));
    engine->unfilled = config->unfilled;
    engine->scaler = scaler_start(&config->scaler);
    engine->pager.settings.state = config->swap.state;
    engine->pager.settings.expects_l2_decay = config->swap.expects_l2_decay;
    engine->rank_settings = config->ranks;
    free(engine->timeline_path);
    engine->timeline_path = config->trace_file ? strdup(config->trace_file) : NULL;
    return config->trace_file && !engine->timeline_path ? FAIL_NO_MEMORY() : OSP_OK;
}

static swap_settings storage_for(const osp_engine *engine, const osp_config *config) {
    return shard_storage(&config->swap, config->training.stage, (uint64_t)engine->rank_count);
}

static osp_status open_parts(osp_engine *engine, const osp_config *config,
                             const osp_options *options, const pager_parts *parts) {
    swap_settings storage = storage_for(engine, config);
    osp_status status = pager_open(&engine->pager, &storage, parts, options);
    engine->rank_settings = config->ranks;
    if (status == OSP_OK)
        status = take_training_settings(engine, config);
    if (engine->rank_count == 1)
        return status;
    status = ranks_open(engine, options->communicator, status);
    if (status != OSP_OK && engine->ranks)
        team_announce(&engine->ranks->team);
    return status;
}

osp_status engine_open(const osp_config *config, const osp_options *options,
                       const pager_parts *parts, osp_engine **opened) {
    osp_engine *engine = calloc(1, sizeof *engine);
    if (!engine) {
        if (parts->device)
            parts->device->ops->close(parts->device);
        return FAIL_NO_MEMORY();
    }
    engine->process = getpid();
    /* A callback that calls back in gets an error, not a deadlock. */
    engine->lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    engine->rank_count = options->communicator ? options->communicator->size : 1;
    osp_status status = open_parts(engine, config, options, parts);
    if (status == OSP_OK)
        *opened = engine;
    else
        osp_close(engine);
    return status;
}

osp_status osp_open(const osp_config *config, const osp_options *options, osp_engine **engine) {
    REQUIRE(config);
    REQUIRE(engine);
    osp_options chosen = options ? *options : (osp_options){0};
    const osp_communicator *world = chosen.communicator;
    if (world && (world->rank < 0 || world->rank >= world->size || !world->split))
        return FAIL(OSP_ERROR_INPUT, "the communicator is rank %d of %d, or has no functions",
                    world->rank, world->size);
    const char *instruction_set = getenv("OVERSPILL_ISA");
    pager_parts parts = {.kernels = kernels_find(instruction_set)};
    if (!parts.kernels)
        return FAIL(
            OSP_ERROR_INPUT,
            "OVERSPILL_ISA is \"%s\", which this processor does not run; its best is \"%s\"",
            instruction_set, kernels_find(NULL)->name);
    if (chosen.device == OSP_DEVICE_CUDA)
        TRY(device_open_cuda(chosen.device_index, &parts.device));
    else if (chosen.device != OSP_DEVICE_CPU)
        return FAIL(OSP_ERROR_INPUT, "%d is not an osp_device_kind", (int)chosen.device);
    return engine_open(config, &chosen, &parts, engine);
}

void osp_close(osp_engine *engine) {
    /* A forked child has neither the threads nor the pool. */
    if (!engine || engine->process != getpid())
        return;
    ranks_close(engine);
    pager_close(&engine->pager);
    for (size_t id = 0; id < engine->parameter_capacity; id++)
        free(engine->parameters[id].shape);
    free(engine->parameters);
    trace_close(&engine->trace);
    timeline_close(engine->timeline);
    free(engine->timeline_path);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static osp_status configure(osp_engine *engine, const osp_config *config) {
    REQUIRE(config);
    swap_settings storage = storage_for(engine, config);
    if (!swap_settings_equal(&engine->pager.settings, &storage) ||
        config->ranks.secondary_ranks != engine->rank_settings.secondary_ranks ||
        config->ranks.timeout_s != engine->rank_settings.timeout_s)
        return FAIL(OSP_ERROR_INPUT, "offload devices, paths, budgets, I/O settings and the "
                                     "grouping of ranks cannot change once the engine is open");
    return take_training_settings(engine, config);
}

osp_status osp_configure(osp_engine *engine, const osp_config *config) {
    ENGINE_CALL(engine, BEFORE_COMMIT, configure(engine, config));
}

static void log_placement(const osp_engine *engine) {
    static const char *const names[OSP_TIER_COUNT] = {"device", "host", "disk"};
    for (osp_tier tier = 0; tier < OSP_TIER_COUNT; tier++) {
        const osp_tier_usage *usage = &engine->pager.store.usage[tier];
        log_line(OSP_LOG_INFO, "%s holds %s: weights %s, gradients %s, optimizer state %s",
                 names[tier], SIZE_TEXT(usage->held_bytes), SIZE_TEXT(usage->weight_bytes),
                 SIZE_TEXT(usage->gradient_bytes), SIZE_TEXT(usage->state_bytes));
    }
    const forecast *expected = &engine->pager.expected;
    if (expected->tiers[OSP_TIER_DISK].held_bytes > 0)
        log_line(OSP_LOG_INFO, "a step will move about %s on disk, of which it writes %s",
                 SIZE_TEXT(expected->disk_bytes[PHASE_UPDATE] + expected->disk_bytes[PHASE_REST]),
                 SIZE_TEXT(expected->disk_written_bytes));
}

/* The lanes must be idle, as they are before the commit. */
static osp_status start_timeline(osp_engine *engine) {
    if (!engine->timeline_path || engine->timeline)
        return OSP_OK;
    int rank = engine->ranks ? engine->ranks->team.rank : 0;
    TRY(timeline_open(engine->timeline_path, rank, engine->rank_count, &engine->timeline));
    engine->pager.lanes.timeline = engine->timeline;
    if (engine->ranks)
        engine->ranks->worker.timeline = engine->timeline;
    return OSP_OK;
}

static osp_status commit(osp_engine *engine) {
    TRY(unfilled_refuse(&engine->unfilled));
    TRY(start_timeline(engine));
    trace_close(&engine->trace);
    TRY(trace_open(&engine->trace, engine->pager.count));
    engine->pager.blobs.expected = engine->training.cpu_checkpointing;
    if (engine->ranks) {
        TRY(ranks_commit(engine));
    } else {
        plan_machine machine;
        TRY(pager_survey(&engine->pager, &machine));
        uint64_t passes = (uint64_t)engine->training.accumulation_steps;
        TRY(pager_commit(&engine->pager, &machine, passes, shard_sums(&engine->training, 1)));
    }
    log_placement(engine);
    return OSP_OK;
}

osp_status osp_commit(osp_engine *engine) {
    ENGINE_CALL(engine, BEFORE_COMMIT, commit(engine));
}

static osp_status report(osp_engine *engine, osp_statistics *statistics) {
    REQUIRE(statistics);
    const lanes *workers = &engine->pager.lanes;
    const swap_settings *swap = &engine->pager.settings;
    *statistics = (osp_statistics){
        .disk_read_bytes = workers->disk_read_bytes,
        .disk_written_bytes = workers->disk_written_bytes,
        .uploaded_bytes = workers->uploaded_bytes,
        .downloaded_bytes = workers->downloaded_bytes,
        .applied_steps = engine->applied_steps,
        .skipped_steps = engine->skipped_steps,
        .prefetched_leases = engine->prefetched_leases,
        .demand_leases = engine->demand_leases,
        .io = workers->io ? workers->io->name : "none",
        .swap_folder = swap->optimizer.floor == OSP_TIER_DISK ? swap->optimizer.folders[0]
                       : swap->weights.floor == OSP_TIER_DISK ? swap->weights.folders[0]
                                                              : NULL,
        .instruction_set = workers->kernels->name,
        .transport = "none",
    };
    const ranks *others = engine->ranks;
    if (others && others->fabric) {
        statistics->sent_in_node_bytes = others->sent_bytes[GROUP_NODE];
        statistics->sent_off_node_bytes = others->sent_bytes[GROUP_ACROSS];
        statistics->transport = others->fabric->name;
    }
    for (osp_wait_cause cause = 0; cause < OSP_WAIT_CAUSES; cause++) {
        statistics->seconds_by_cause[cause] =
            workers->wait_seconds[cause] + (others ? others->worker.wait_seconds[cause] : 0);
        statistics->wait_seconds += statistics->seconds_by_cause[cause];
    }
    for (osp_tier tier = 0; tier < OSP_TIER_COUNT; tier++)
        statistics->tiers[tier] = engine->pager.store.usage[tier];
    return OSP_OK;
}

osp_status osp_stats(osp_engine *engine, osp_statistics *statistics) {
    ENGINE_CALL(engine, ANY_PHASE, report(engine, statistics));
}
