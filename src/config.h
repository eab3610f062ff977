/* A parsed and checked config. */
#pragma once

#include "src/config/phrase.h"
#include "swap/settings.h"

typedef struct {
    double initial_scale; /* 1 unless fp16 is enabled */
    bool dynamic;
    int64_t window, hysteresis;
    bool consecutive_hysteresis;
    double min_scale;
} scaler_settings;

typedef struct {
    int secondary_ranks; /* zero_hpz_partition_size; 1 is off */
    bool quantized_weights, quantized_frozen_weights, quantized_gradients;
    double timeout_s;
} rank_settings;

struct osp_config {
    osp_training training; /* with 0 for a batch size or accumulation that is not given */
    int64_t total_batch_size;
    rank_settings ranks;
    scaler_settings scaler;
    swap_settings swap; /* owns its folder names */
    char *trace_file;   /* absolute, or NULL */
    struct cJSON *tree; /* with each honoured value in its plainest spelling */
    phrase needless;    /* the keys that were accepted without use */
    phrase unfilled;    /* the keys that are "auto", for a trainer to fill in */
};

/* Refuses hyperparameters that Adam is not defined for. `owner` starts the message. */
osp_status adam_check(const osp_adam *adam, const char *owner);
osp_status adam_check_groups(const osp_adam *groups, size_t count);

/* Refuses a list of unfilled keys, unless it is empty. */
osp_status unfilled_refuse(const phrase *unfilled);

/* Whether a trainer is to fill in any key whose path holds `part`. */
bool config_awaits(const osp_config *config, const char *part);

/* The count of ranks that the batch sizes leave, or 0 if they leave it open. */
static inline int config_implied_ranks(const osp_config *config) {
    int64_t each = config->training.micro_batch_size * config->training.accumulation_steps;
    return each > 0 ? (int)(config->total_batch_size / each) : 0;
}
