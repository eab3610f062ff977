/* A config in words. */
#include "base/error.h"
#include "cli/plan.h"
#include "src/config.h"
#include "src/config/values.h"

#include <inttypes.h>
#include <stdio.h>

#define TRAINERS "the trainer's choice"

static void report_setting(report *out, const osp_config *config, const char *key,
                           const char *label, double number) {
    if (config_awaits(config, key))
        report_word(out, key, label, TRAINERS);
    else
        report_number(out, key, label, number == (double)(int64_t)number ? AS_COUNT : AS_REAL,
                      number);
}

static phrase precision(const osp_config *config) {
    const scaler_settings *scaler = &config->scaler;
    if (config->training.dtype == OSP_FP16)
        return phrase_format("fp16 with fp32 master weights, and a loss scale %s %g",
                             scaler->dynamic ? "that starts at" : "fixed at",
                             scaler->initial_scale);
    if (config->training.dtype == OSP_BF16)
        return phrase_format("bf16 with fp32 master weights");
    return phrase_format(config_awaits(config, "16.enabled") ? TRAINERS : "fp32");
}

static osp_status report_batch(report *out, const osp_config *config) {
    if (config_awaits(config, "batch_size") ||
        config_awaits(config, "gradient_accumulation_steps")) {
        report_word(out, "batch", "batch", TRAINERS);
        return OSP_OK;
    }
    bool fixes_ranks = config_implied_ranks(config) > 0;
    int ranks = fixes_ranks ? config_implied_ranks(config) : 1;
    osp_training training;
    TRY(osp_config_training(config, ranks, &training));
    report_word(out, "batch", "batch",
                phrase_format("micro-batch %" PRId64 " x accumulation %" PRId64 ", %s %d rank%s",
                              training.micro_batch_size, training.accumulation_steps,
                              fixes_ranks ? "and it needs exactly" : "if run on", ranks,
                              ranks == 1 ? "" : "s")
                    .text);
    return OSP_OK;
}

static void report_optimizer(report *out, const osp_config *config) {
    const osp_training *training = &config->training;
    const char *name = training->adam.decoupled_decay ? "AdamW" : "Adam, with L2 decay";
    report_word(out, "optimizer", "optimizer",
                training->has_optimizer ? name
                                        : "the one passed in code; with none, inference only");
    if (training->has_optimizer)
        report_setting(out, config, "weight_decay", "weight decay", training->adam.weight_decay);
}

static phrase learning_rate(const osp_config *config) {
    const osp_schedule *schedule = &config->training.schedule;
    if (config_awaits(config, "scheduler.") || config_awaits(config, "params.lr"))
        return phrase_format(TRAINERS);
    bool own_peak = schedule->kind == OSP_SCHEDULE_DECAY ||
                    json_find(config->tree, "scheduler.params.warmup_max_lr");
    phrase peak = own_peak || config->training.has_optimizer ? phrase_format("%g", schedule->max_lr)
                                                             : phrase_format("the optimizer's");
    if (schedule->kind == OSP_SCHEDULE_NONE)
        return phrase_format("%s, unless a scheduler is passed in code", peak.text);
    phrase rise = phrase_format("a %s rise to %s by step %" PRId64,
                                schedule->linear_warmup ? "linear" : "logarithmic", peak.text,
                                schedule->warmup_steps);
    if (schedule->kind == OSP_SCHEDULE_WARMUP)
        return rise;
    return phrase_format("%s, then a %s fall until step %" PRId64, rise.text,
                         schedule->kind == OSP_SCHEDULE_COSINE ? "cosine" : "linear",
                         schedule->total_steps);
}

static phrase home(const offload_settings *offload, bool unfilled) {
    if (offload->floor != OSP_TIER_DISK)
        return phrase_format(unfilled                          ? TRAINERS
                             : offload->floor == OSP_TIER_HOST ? "host memory (cpu)"
                                                               : "device memory");
    phrase folders = {0};
    for (size_t i = 0; i < offload->folder_count; i++)
        phrase_list(&folders, offload->folders[i]);
    return phrase_format("disk (nvme), in %s", folders.text);
}

static void report_budget(report *out, const char *key, const char *label, uint64_t bytes) {
    if (bytes > 0)
        report_number(out, key, label, AS_SIZE, (double)bytes);
    else
        report_word(out, key, label, "chosen at start-up");
}

static void report_placement(report *out, const osp_config *config) {
    const swap_settings *swap = &config->swap;
    report_section(out, "placement", "Placement (spare memory above a tier caches it)");
    report_setting(out, config, "stage", "ZeRO stage", config->training.stage);
    report_word(out, "weights", "weights",
                home(&swap->weights, config_awaits(config, "offload_param.")).text);
    report_word(out, "state", "gradients and optimizer state",
                home(&swap->optimizer, config_awaits(config, "offload_optimizer.")).text);
    report_word(out, "activations", "saved activations",
                config->training.cpu_checkpointing ? "paged" : "device memory");
    report_budget(out, "host_memory", "host memory, per rank", swap->host_bytes);
    report_budget(out, "device_memory", "device memory, per rank", swap->device_bytes);
}

static void report_key(report *out, const char *path, const cJSON *value) {
    if (out->json) {
        cJSON_AddItemToObject(out->section, path, cJSON_Duplicate(value, true));
        return;
    }
    char *text = cJSON_PrintUnformatted(value);
    printf("  %s = %s\n", path, text);
    cJSON_free(text);
}

void plan_report_config_keys(report *out, const osp_config *config) {
    report_section(out, "keys", "Keys honoured");
    for (const config_key *key = config_keys; key->path; key++) {
        const cJSON *json = key->slot ? json_find(config->tree, key->path) : NULL;
        if (json && !cJSON_IsObject(json))
            report_key(out, key->path, json);
    }
    if (!config->unfilled.text[0] && !config->needless.text[0])
        return;
    report_section(out, "other_keys", "Other keys");
    if (config->unfilled.text[0])
        report_word(out, "unfilled", "for a trainer to fill in", config->unfilled.text);
    if (config->needless.text[0])
        report_word(out, "needless", "needless here", config->needless.text);
}

osp_status plan_report_config(report *out, const osp_config *config) {
    report_section(out, "training", "Training");
    report_word(out, "precision", "precision", precision(config).text);
    TRY(report_batch(out, config));
    report_optimizer(out, config);
    report_word(out, "learning_rate", "learning rate", learning_rate(config).text);
    report_setting(out, config, "gradient_clipping", "gradient clipping (0 is off)",
                   config->training.gradient_clipping);
    report_placement(out, config);
    return OSP_OK;
}
