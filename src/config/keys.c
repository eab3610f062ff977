#include "src/config/keys.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#define ZERO "zero_optimization."
#define PARAMS "optimizer.params."

/* clang-format off */
#define FLAG(into) .type = TYPE_FLAG, .slot = (into)
#define INTEGER(into, from, to) .type = TYPE_INTEGER, .slot = (into), .least = (from), .most = (to)
#define NUMBER(into, from) .type = TYPE_NUMBER, .slot = (into), .least = (from), .most = INFINITY
#define SIZE(into, from) .type = TYPE_SIZE, .slot = (into), .least = (from), .most = 0x1p62
#define CHOICE(into, ...) .type = TYPE_CHOICE, .slot = (into), .words = WORDS(__VA_ARGS__)
#define PAIR(into) .type = TYPE_PAIR, .slot = (into)
#define FOLDERS(into) .type = TYPE_FOLDERS, .slot = (into)

#define TRAINER .automatic = AUTO_TRAINER
#define ENGINE .automatic = AUTO_ENGINE
#define TUNING .use = KEY_TUNING, ENGINE
#define NEEDLESS .use = KEY_NEEDLESS
#define IGNORED .use = KEY_IGNORED
#define REFUSED .use = KEY_REFUSED
#define IF(member) .toggle = (member)
#define UNLESS(...) .words = WORDS(__VA_ARGS__)

/* Two rows, for the keys that have two spellings. */
#define BF16(name, ...) {"bf16." name, __VA_ARGS__}, {"bfloat16." name, __VA_ARGS__}
#define STAGE3(name, ...) {ZERO "stage3_" name, __VA_ARGS__}, {ZERO name, __VA_ARGS__}
#define OFFLOAD(name, ...) \
    {ZERO "offload_param." name, __VA_ARGS__}, {ZERO "offload_optimizer." name, __VA_ARGS__}

/* Keys are read in this order. Refusals lead, so that nobody mends a config that cannot run. */
const config_key config_keys[] = {
    {"optimizer.type", CHOICE(SLOT_OPTIMIZER, "Adam", "AdamW"), .advice = "use Adam or AdamW"},
    {PARAMS "amsgrad", REFUSED},
    {PARAMS "maximize", REFUSED, .advice = "negate the loss instead"},
    {PARAMS "fp32_optimizer_states", REFUSED, UNLESS("true", "1"), .advice = "set it to true"},
    {PARAMS "max_grad_norm", REFUSED, .advice = "set the top-level gradient_clipping instead"},
    {"max_grad_norm", REFUSED, .advice = "set gradient_clipping instead"},
    {"scheduler.type", REFUSED, .advice = "pass a torch scheduler to initialize instead"},
    {"managed_gradient_accumulation", REFUSED, UNLESS("true", "1"), .advice = "set it to true"},
    {"gradient_allreduce_op", REFUSED, UNLESS("mean"), .advice = "use \"mean\""},
    {"data_types.buffer_dtype", REFUSED, .advice = "cast the model's buffers yourself"},
    {"fp16.fp16_master_weights_and_grads", REFUSED},
    BF16("bf16_master_weights_and_grads", REFUSED),
    BF16("bf16_optimizer_states", REFUSED),
    {"amp", REFUSED, IF("enabled"), .advice = "enable bf16 or fp16 instead"},
    {"torch_autocast", REFUSED, IF("enabled"), .advice = "enable bf16 or fp16 instead"},
    {ZERO "zenflow", REFUSED},
    {ZERO "zeropp_loco_param", REFUSED},
    {"pipeline", REFUSED, IF("stages"), UNLESS("0", "1", "false")},
    {"tensor_parallel", REFUSED, IF("autotp_size"), UNLESS("0", "1", "false")},
    {"expert_parallel", REFUSED, IF("enabled")},
    {"sequence_parallel_size", REFUSED, UNLESS("0", "1")},
    {"hybrid_engine", REFUSED, IF("enabled")},
    {"elasticity", REFUSED, IF("enabled")},
    {"compression_training", REFUSED, IF("enabled")},
    {"quantize_training", REFUSED, IF("enabled")},
    {"weight_quantization", REFUSED},
    {"sparse_attention", REFUSED},
    {"progressive_layer_drop", REFUSED, IF("enabled")},
    {"curriculum_learning", REFUSED, IF("enabled")},
    {"data_efficiency", REFUSED, IF("enabled")},
    {"eigenvalue", REFUSED, IF("enabled")},

    {"train_batch_size", INTEGER(SLOT_TOTAL_BATCH, 1, INT32_MAX), TRAINER},
    {"train_micro_batch_size_per_gpu", INTEGER(SLOT_MICRO_BATCH, 1, INT32_MAX), TRAINER},
    {"gradient_accumulation_steps", INTEGER(SLOT_ACCUMULATION, 1, INT32_MAX), TRAINER},
    {"gradient_clipping", NUMBER(SLOT_CLIPPING, -INFINITY), TRAINER},
    {"dataloader_drop_last", FLAG(SLOT_DROP_LAST)},
    {"activation_checkpointing.cpu_checkpointing", FLAG(SLOT_CPU_CHECKPOINTING), ENGINE},
    STAGE3("gather_16bit_weights_on_model_save", FLAG(SLOT_GATHER_ON_SAVE), ENGINE),
    STAGE3("gather_fp16_weights_on_model_save", FLAG(SLOT_GATHER_ON_SAVE), ENGINE),
    {"steps_per_print", INTEGER(SLOT_STEPS_PER_PRINT, 0, INFINITY), TUNING},

    {PARAMS "lr", NUMBER(SLOT_LR, 0), TRAINER},
    {PARAMS "betas", PAIR(SLOT_BETAS), TRAINER},
    {PARAMS "eps", NUMBER(SLOT_EPS, 0), TRAINER},
    {PARAMS "weight_decay", NUMBER(SLOT_WEIGHT_DECAY, 0), TRAINER},
    {PARAMS "adam_w_mode", FLAG(SLOT_ADAM_W_MODE)},
    {PARAMS "bias_correction", FLAG(SLOT_BIAS_CORRECTION)},
    {PARAMS "torch_adam", FLAG(SLOT_TORCH_ADAM)},

    BF16("enabled", FLAG(SLOT_BF16), TRAINER),
    {"fp16.enabled", FLAG(SLOT_FP16), TRAINER},
    {"fp16.auto_cast", FLAG(SLOT_AUTO_CAST), ENGINE},
    {"fp16.loss_scale", NUMBER(SLOT_LOSS_SCALE, 0), ENGINE},
    {"fp16.initial_scale_power", INTEGER(SLOT_SCALE_POWER, 0, 126), ENGINE},
    {"fp16.loss_scale_window", INTEGER(SLOT_SCALE_WINDOW, 0, INT32_MAX), ENGINE},
    {"fp16.hysteresis", INTEGER(SLOT_HYSTERESIS, 0, INT32_MAX), ENGINE},
    {"fp16.consecutive_hysteresis", FLAG(SLOT_CONSECUTIVE_HYSTERESIS), ENGINE},
    {"fp16.min_loss_scale", NUMBER(SLOT_MIN_SCALE, 0), ENGINE},
    /* Each spelling in the order of osp_dtype. */
    {"data_types.param_dtype", ENGINE,
     CHOICE(SLOT_PARAM_DTYPE, "fp32", "bf16", "fp16", "float32", "bfloat16", "float16")},

    /* Where a flag stands in place of the section, true means stage 1. */
    {"zero_optimization", FLAG(SLOT_STAGE)},
    {ZERO "stage", INTEGER(SLOT_STAGE, 0, 3)},
    /* In the order of osp_tier. */
    {ZERO "offload_param.device", CHOICE(SLOT_WEIGHTS_DEVICE, "none", "cpu", "nvme")},
    {ZERO "offload_optimizer.device", CHOICE(SLOT_STATE_DEVICE, "none", "cpu", "nvme")},
    {ZERO "offload_param.nvme_path", FOLDERS(SLOT_WEIGHTS_FOLDERS), ENGINE},
    {ZERO "offload_optimizer.nvme_path", FOLDERS(SLOT_STATE_FOLDERS), ENGINE},
    {ZERO "cpu_offload", FLAG(SLOT_STATE_ON_CPU)},
    {ZERO "cpu_offload_param", FLAG(SLOT_WEIGHTS_ON_CPU)},
    {ZERO "cpu_offload_params", FLAG(SLOT_WEIGHTS_ON_CPU)},

    {ZERO "zero_hpz_partition_size", INTEGER(SLOT_SECONDARY_RANKS, 0, INT32_MAX), ENGINE},
    {ZERO "zero_quantized_weights", FLAG(SLOT_QUANTIZED_WEIGHTS)},
    {ZERO "zero_quantized_nontrainable_weights", FLAG(SLOT_QUANTIZED_FROZEN)},
    {ZERO "zero_quantized_gradients", FLAG(SLOT_QUANTIZED_GRADIENTS)},
    {"overspill.timeout_s", INTEGER(SLOT_TIMEOUT, 1, INT32_MAX), ENGINE},

    {"overspill.state", CHOICE(SLOT_STATE_FORMAT, "exact", "int8"), ENGINE},
    {"overspill.host_memory", SIZE(SLOT_HOST_MEMORY, 1), ENGINE},
    {"overspill.device_memory", SIZE(SLOT_DEVICE_MEMORY, 1), ENGINE},
    {"overspill.threads", INTEGER(SLOT_THREADS, 1, 1024), TUNING},
    /* In the order of io_choice. */
    {"overspill.io", CHOICE(SLOT_IO, "auto", "uring", "threads"), TUNING},
    {"aio.block_size", SIZE(SLOT_BLOCK_SIZE, 0), TUNING},
    {"aio.queue_depth", INTEGER(SLOT_QUEUE_DEPTH, 1, 65536), TUNING},
    {"aio.intra_op_parallelism", INTEGER(SLOT_PARALLELISM, 1, 1024), TUNING},
    {"aio.thread_count", INTEGER(SLOT_PARALLELISM, 1, 1024), TUNING},

    {"wall_clock_breakdown", IGNORED},
    {"memory_breakdown", IGNORED},
    {"dump_state", IGNORED},
    {"flops_profiler", IGNORED, IF("enabled")},
    {"comms_logger", IGNORED, IF("enabled")},
    {"tensorboard", IGNORED, IF("enabled")},
    {"wandb", IGNORED, IF("enabled")},
    {"comet", IGNORED, IF("enabled")},
    {"csv_monitor", IGNORED, IF("enabled")},
    {"autotuning", IGNORED, IF("enabled")},
    {"nebula", IGNORED, IF("enabled")},
    {"compile", IGNORED, IF("deepcompile")},
    {"activation_checkpointing.profile", IGNORED},
    {"aio.use_gds", IGNORED},

    {"prescale_gradients", NEEDLESS},
    {"gradient_predivide_factor", NEEDLESS},
    {"communication_data_type", NEEDLESS},
    {"data_types.grad_accum_dtype", NEEDLESS},
    {"sparse_gradients", NEEDLESS},
    {"disable_allgather", NEEDLESS},
    {"allgather_size", NEEDLESS},
    {"zero_allow_untested_optimizer", NEEDLESS},
    {"zero_force_ds_cpu_optimizer", NEEDLESS},
    {"checkpoint", NEEDLESS},
    {"scheduler.params", NEEDLESS},
    {"optimizer.legacy_fusion", NEEDLESS},
    {PARAMS "fused", NEEDLESS},
    {PARAMS "foreach", NEEDLESS},
    {PARAMS "capturable", NEEDLESS},
    {PARAMS "set_grad_none", NEEDLESS},
    BF16("immediate_grad_update", NEEDLESS),
    BF16("check_grad_overflow", NEEDLESS),
    /* Often copied from an fp16 section. */
    BF16("auto_cast", NEEDLESS),
    BF16("loss_scale", NEEDLESS),
    BF16("initial_scale_power", NEEDLESS),
    BF16("loss_scale_window", NEEDLESS),
    BF16("hysteresis", NEEDLESS),
    BF16("consecutive_hysteresis", NEEDLESS),
    BF16("min_loss_scale", NEEDLESS),
    {ZERO "contiguous_gradients", NEEDLESS},
    {ZERO "overlap_comm", NEEDLESS},
    {ZERO "reduce_scatter", NEEDLESS},
    {ZERO "reduce_bucket_size", NEEDLESS},
    {ZERO "use_multi_rank_bucket_allreduce", NEEDLESS},
    {ZERO "allgather_partitions", NEEDLESS},
    {ZERO "allgather_bucket_size", NEEDLESS},
    {ZERO "sub_group_size", NEEDLESS},
    {ZERO "round_robin_gradients", NEEDLESS},
    {ZERO "ignore_unused_parameters", NEEDLESS},
    {ZERO "load_from_fp32_weights", NEEDLESS},
    {ZERO "elastic_checkpoint", NEEDLESS},
    {ZERO "legacy_stage1", NEEDLESS},
    {ZERO "mics_shard_size", NEEDLESS},
    {ZERO "mics_hierarchical_params_gather", NEEDLESS},
    {ZERO "memory_efficient_linear", NEEDLESS},
    {ZERO "pipeline_loading_checkpoint", NEEDLESS},
    {ZERO "override_module_apply", NEEDLESS},
    {ZERO "log_trace_cache_warnings", NEEDLESS},
    {ZERO "enable_sanity_checks", NEEDLESS},
    {ZERO "save_muon_momentum_buffer_in_memory", NEEDLESS},
    {ZERO "leaf_module", NEEDLESS},
    {ZERO "cpu_offload_use_pin_memory", NEEDLESS},
    STAGE3("prefetch_bucket_size", NEEDLESS),
    STAGE3("param_persistence_threshold", NEEDLESS),
    STAGE3("model_persistence_threshold", NEEDLESS),
    STAGE3("max_live_parameters", NEEDLESS),
    STAGE3("max_reuse_distance", NEEDLESS),
    STAGE3("module_granularity_threshold", NEEDLESS),
    STAGE3("use_all_reduce_for_fetch_params", NEEDLESS),
    STAGE3("allgather_sequential", NEEDLESS),
    OFFLOAD("pin_memory", NEEDLESS),
    OFFLOAD("buffer_count", NEEDLESS),
    OFFLOAD("buffer_size", NEEDLESS),
    OFFLOAD("max_in_cpu", NEEDLESS),
    {ZERO "offload_optimizer.pipeline", NEEDLESS},
    {ZERO "offload_optimizer.pipeline_read", NEEDLESS},
    {ZERO "offload_optimizer.pipeline_write", NEEDLESS},
    {ZERO "offload_optimizer.fast_init", NEEDLESS},
    {ZERO "offload_optimizer.ratio", NEEDLESS},
    {ZERO "offload_optimizer.super_offload", NEEDLESS},
    {ZERO "offload_optimizer.cpuadam_cores_perc", NEEDLESS},
    {"aio.single_submit", NEEDLESS},
    {"aio.overlap_events", NEEDLESS},
    {"activation_checkpointing.partition_activations", NEEDLESS},
    {"activation_checkpointing.contiguous_memory_optimization", NEEDLESS},
    {"activation_checkpointing.number_checkpoints", NEEDLESS},
    {"activation_checkpointing.synchronize_checkpoint_boundary", NEEDLESS},
    {0},
};
/* clang-format on */

const config_key *key_find(const char *path) {
    for (const config_key *key = config_keys; key->path; key++) {
        if (strcmp(key->path, path) == 0)
            return key;
    }
    return NULL;
}

const char *key_within(const config_key *key, const char *section) {
    size_t length = strlen(section);
    if (length == 0)
        return key->path;
    bool within = strncmp(key->path, section, length) == 0 && key->path[length] == '.';
    return within ? key->path + length + 1 : NULL;
}

bool key_is_section(const char *path) {
    for (const config_key *key = config_keys; key->path; key++) {
        if (key_within(key, path))
            return true;
    }
    return false;
}
