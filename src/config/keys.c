#include "src/config/keys.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#define ZERO "zero_optimization."
#define PARAMS "optimizer.params."
#define SCHEDULE "scheduler.params."

/* clang-format off */
#define FLAG(into) .type = TYPE_FLAG, .slot = (into)
#define INTEGER(into, from, to) .type = TYPE_INTEGER, .slot = (into), .least = (from), .most = (to)
#define NUMBER(into, from) .type = TYPE_NUMBER, .slot = (into), .least = (from), .most = INFINITY
#define SIZE(into, from) .type = TYPE_SIZE, .slot = (into), .least = (from), .most = 0x1p62
#define CHOICE(into, ...) .type = TYPE_CHOICE, .slot = (into), .words = WORDS(__VA_ARGS__)
#define PAIR(into) .type = TYPE_PAIR, .slot = (into)
#define RATES(into) .type = TYPE_RATES, .slot = (into)
#define FOLDERS(into) .type = TYPE_FOLDERS, .slot = (into)
#define TEXT(into) .type = TYPE_TEXT, .slot = (into)

#define TRAINER .automatic = AUTO_TRAINER
#define ENGINE .automatic = AUTO_ENGINE
#define TUNING .use = KEY_TUNING, ENGINE
#define NEEDLESS .use = KEY_NEEDLESS
#define IGNORED .use = KEY_IGNORED
#define REFUSED .use = KEY_REFUSED
#define OR(text) .fallback = (text)
#define ABOUT(text) .about = (text)
#define IF(member) .toggle = (member)
#define UNLESS(...) .words = WORDS(__VA_ARGS__)

/* Two rows, for the keys that have two spellings. */
#define BF16(name, ...) {"bf16." name, __VA_ARGS__}, {"bfloat16." name, __VA_ARGS__}
#define STAGE3(name, ...) {ZERO "stage3_" name, __VA_ARGS__}, {ZERO name, __VA_ARGS__}
#define OFFLOAD(name, ...) \
    {ZERO "offload_param." name, __VA_ARGS__}, {ZERO "offload_optimizer." name, __VA_ARGS__}

/* Keys are read in this order. Refusals lead, so that nobody mends a config that cannot run. */
const config_key config_keys[] = {
    {"optimizer.type", CHOICE(SLOT_OPTIMIZER, "Adam", "AdamW"), .advice = "use Adam or AdamW",
     ABOUT("An optimizer passed in code wins. With neither, the engine only does inference.")},
    /* In the order of osp_schedule_kind. */
    {"scheduler.type", CHOICE(SLOT_SCHEDULE, "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"),
     .advice = "use WarmupLR, WarmupDecayLR or WarmupCosineLR, or pass a scheduler to initialize",
     ABOUT("A scheduler passed in code wins.")},
    {PARAMS "amsgrad", REFUSED},
    {PARAMS "maximize", REFUSED, .advice = "negate the loss instead"},
    {PARAMS "fp32_optimizer_states", REFUSED, UNLESS("true", "1"), .advice = "set it to true"},
    {PARAMS "max_grad_norm", REFUSED, .advice = "set the top-level gradient_clipping instead"},
    {"max_grad_norm", REFUSED, .advice = "set gradient_clipping instead"},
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

    {"train_batch_size", INTEGER(SLOT_TOTAL_BATCH, 1, INT32_MAX), TRAINER,
     ABOUT("Must equal the micro-batch times the accumulation steps times the ranks.")},
    {"train_micro_batch_size_per_gpu", INTEGER(SLOT_MICRO_BATCH, 1, INT32_MAX), TRAINER,
     ABOUT("By default, what `train_batch_size` leaves, or 1.")},
    {"gradient_accumulation_steps", INTEGER(SLOT_ACCUMULATION, 1, INT32_MAX), TRAINER,
     ABOUT("By default, what the other two leave, or 1. Gradients are summed in fp32.")},
    {"gradient_clipping", NUMBER(SLOT_CLIPPING, -INFINITY), TRAINER, OR("1.0"),
     ABOUT("The limit of the global norm; 0 or less is off.")},
    {"dataloader_drop_last", FLAG(SLOT_DROP_LAST), OR("false"),
     ABOUT("The loader of `training_data` leaves out a short last batch.")},
    {"steps_per_print", INTEGER(SLOT_STEPS_PER_PRINT, 0, INFINITY), TUNING, OR("0"),
     ABOUT("Steps between progress lines in the log; 0 and `Infinity` are never.")},
    {"activation_checkpointing.cpu_checkpointing", FLAG(SLOT_CPU_CHECKPOINTING), ENGINE,
     OR("false"), ABOUT("Pages saved activations to host memory, and on to NVMe.")},

    {PARAMS "lr", NUMBER(SLOT_LR, 0), TRAINER, OR("1e-3"), ABOUT("The learning rate.")},
    {PARAMS "betas", PAIR(SLOT_BETAS), TRAINER, OR("[0.9, 0.999]"),
     ABOUT("Each is at least 0 and below 1.")},
    {PARAMS "eps", NUMBER(SLOT_EPS, 0), TRAINER, OR("1e-8"),
     ABOUT("Added to the root of the second moment.")},
    {PARAMS "weight_decay", NUMBER(SLOT_WEIGHT_DECAY, 0), TRAINER, OR("0"),
     ABOUT("See `adam_w_mode`.")},
    {PARAMS "adam_w_mode", FLAG(SLOT_ADAM_W_MODE), OR("true"),
     ABOUT("As in DeepSpeed, `Adam` decouples the decay, like AdamW, unless this is false.")},
    {PARAMS "bias_correction", FLAG(SLOT_BIAS_CORRECTION), OR("true"),
     ABOUT("Corrects the moments for their start at zero.")},
    {PARAMS "torch_adam", FLAG(SLOT_TORCH_ADAM), OR("false"),
     ABOUT("Makes a decoupled `weight_decay` default to PyTorch's 0.01.")},

    {SCHEDULE "warmup_num_steps", INTEGER(SLOT_WARMUP_STEPS, 0, 0x1p53), TRAINER, OR("1000"),
     ABOUT("Fewer than 2 count as 2.")},
    {SCHEDULE "warmup_type", CHOICE(SLOT_WARMUP_TYPE, "log", "linear"), OR("log"),
     ABOUT("The shape of the warm-up.")},
    {SCHEDULE "last_batch_iteration", INTEGER(SLOT_LAST_ITERATION, -1, 0x1p53), OR("-1"),
     ABOUT("Where the schedule starts.")},
    {SCHEDULE "total_num_steps", INTEGER(SLOT_TOTAL_STEPS, 0, 0x1p53), TRAINER,
     ABOUT("Required by WarmupDecayLR and WarmupCosineLR.")},
    {SCHEDULE "warmup_min_lr", RATES(SLOT_MIN_LR), TRAINER, OR("0"),
     ABOUT("Where WarmupLR starts, and WarmupDecayLR starts and ends.")},
    {SCHEDULE "warmup_max_lr", RATES(SLOT_MAX_LR), TRAINER,
     ABOUT("By default, the optimizer's `lr` for WarmupLR, but 1e-3 for WarmupDecayLR.")},
    {SCHEDULE "warmup_min_ratio", NUMBER(SLOT_MIN_RATIO, 0), OR("0"),
     ABOUT("Where WarmupCosineLR starts, as a share of the optimizer's `lr`.")},
    {SCHEDULE "cos_min_ratio", NUMBER(SLOT_FINAL_RATIO, 0), OR("1e-4"),
     ABOUT("Where WarmupCosineLR ends, likewise.")},

    BF16("enabled", FLAG(SLOT_BF16), TRAINER, OR("false"),
         ABOUT("Weights and gradients in bf16, with fp32 master weights.")),
    {"fp16.enabled", FLAG(SLOT_FP16), TRAINER, OR("false"),
     ABOUT("The same in fp16, with loss scaling. Not together with bf16.")},
    {"fp16.auto_cast", FLAG(SLOT_AUTO_CAST), ENGINE, OR("false"),
     ABOUT("Casts the model's inputs to fp16.")},
    {"fp16.loss_scale", NUMBER(SLOT_LOSS_SCALE, 0), ENGINE, OR("0"),
     ABOUT("A fixed scale; 0 is dynamic scaling, which the next five keys govern.")},
    {"fp16.initial_scale_power", INTEGER(SLOT_SCALE_POWER, 0, 126), ENGINE, OR("16"),
     ABOUT("The first scale is 2 to this power.")},
    {"fp16.loss_scale_window", INTEGER(SLOT_SCALE_WINDOW, 0, INT32_MAX), ENGINE, OR("1000"),
     ABOUT("Steps without overflow before the scale doubles. Above 0.")},
    {"fp16.hysteresis", INTEGER(SLOT_HYSTERESIS, 0, INT32_MAX), ENGINE, OR("2"),
     ABOUT("Overflows before the scale starts to halve. Above 0.")},
    {"fp16.consecutive_hysteresis", FLAG(SLOT_CONSECUTIVE_HYSTERESIS), ENGINE, OR("false"),
     ABOUT("Counts only overflows in a row.")},
    {"fp16.min_loss_scale", NUMBER(SLOT_MIN_SCALE, 0), ENGINE, OR("1"),
     ABOUT("Above 0. Overflows that go on at this scale end the run.")},
    /* Each spelling in the order of osp_dtype. */
    {"data_types.param_dtype", ENGINE,
     CHOICE(SLOT_PARAM_DTYPE, "fp32", "bf16", "fp16", "float32", "bfloat16", "float16"),
     ABOUT("Must agree with `bf16` and `fp16`.")},

    {ZERO "stage", INTEGER(SLOT_STAGE, 0, 3), TRAINER, OR("0"),
     ABOUT("1 shards optimizer state among the ranks, 2 also gradients, 3 also weights.")},
    /* Where a flag stands in place of the section, true means stage 1. */
    {"zero_optimization", FLAG(SLOT_STAGE)},
    /* In the order of osp_tier. */
    {ZERO "offload_param.device", CHOICE(SLOT_WEIGHTS_DEVICE, "none", "cpu", "nvme"), TRAINER,
     OR("none"), ABOUT("The lowest tier for weights. Needs stage 3.")},
    {ZERO "offload_param.nvme_path", FOLDERS(SLOT_WEIGHTS_FOLDERS), ENGINE,
     ABOUT("Required with `nvme`. Up to 32 folders are striped.")},
    {ZERO "offload_optimizer.device", CHOICE(SLOT_STATE_DEVICE, "none", "cpu", "nvme"), TRAINER,
     OR("none"), ABOUT("The lowest tier for gradients and optimizer state. Needs stage 1 or above.")},
    {ZERO "offload_optimizer.nvme_path", FOLDERS(SLOT_STATE_FOLDERS), ENGINE,
     ABOUT("As for weights.")},
    {ZERO "cpu_offload", FLAG(SLOT_STATE_ON_CPU), OR("false"),
     ABOUT("The old way to set `offload_optimizer.device` to `cpu`.")},
    {ZERO "cpu_offload_param", FLAG(SLOT_WEIGHTS_ON_CPU), OR("false"),
     ABOUT("The old way to set `offload_param.device` to `cpu`.")},
    {ZERO "cpu_offload_params", FLAG(SLOT_WEIGHTS_ON_CPU)},
    STAGE3("gather_16bit_weights_on_model_save", FLAG(SLOT_GATHER_ON_SAVE), ENGINE, OR("false"),
           ABOUT("At stage 3, has trainers save the whole model's weights.")),
    STAGE3("gather_fp16_weights_on_model_save", FLAG(SLOT_GATHER_ON_SAVE), ENGINE),

    {ZERO "zero_hpz_partition_size", INTEGER(SLOT_SECONDARY_RANKS, 0, INT32_MAX), ENGINE, OR("1"),
     ABOUT("Ranks that share a second copy of the weights, to gather within a node. Stage 3.")},
    {ZERO "zero_quantized_weights", FLAG(SLOT_QUANTIZED_WEIGHTS), OR("false"),
     ABOUT("Weights go between ranks in 8 bits. Stage 3.")},
    {ZERO "zero_quantized_nontrainable_weights", FLAG(SLOT_QUANTIZED_FROZEN), OR("false"),
     ABOUT("The same for frozen weights.")},
    {ZERO "zero_quantized_gradients", FLAG(SLOT_QUANTIZED_GRADIENTS), OR("false"),
     ABOUT("Gradients go between ranks quantised. Stage 3.")},

    {"overspill.host_memory", SIZE(SLOT_HOST_MEMORY, 1), ENGINE,
     ABOUT("Per rank. By default, with NVMe, half of the available RAM, shared among a node's "
           "ranks; without, what the job needs.")},
    {"overspill.device_memory", SIZE(SLOT_DEVICE_MEMORY, 1), ENGINE,
     ABOUT("On the CPU, the default is twice the largest unit's weights and gradients, plus what "
           "is not offloaded.")},
    {"overspill.state", CHOICE(SLOT_STATE_FORMAT, "exact", "int8"), ENGINE, OR("exact"),
     ABOUT("`int8` is [compact state](compact-state.md), which changes results slightly.")},
    {"overspill.timeout_s", INTEGER(SLOT_TIMEOUT, 1, INT32_MAX), ENGINE, OR("1800"),
     ABOUT("How long to wait for another rank.")},
    {"overspill.threads", INTEGER(SLOT_THREADS, 1, 1024), TUNING,
     ABOUT("By default, the cores of one NUMA node in the process's CPU mask.")},
    /* In the order of io_choice. */
    {"overspill.io", CHOICE(SLOT_IO, "auto", "uring", "threads"), TUNING, OR("auto"),
     ABOUT("`auto` is io_uring unless the kernel refuses it.")},
    {"aio.block_size", SIZE(SLOT_BLOCK_SIZE, 0), TUNING,
     ABOUT("The largest I/O request, rounded up to a multiple of 4096.")},
    {"aio.queue_depth", INTEGER(SLOT_QUEUE_DEPTH, 1, 65536), TUNING,
     ABOUT("Times the next key, the number of chunks in flight, kept within 2 to 64.")},
    {"aio.intra_op_parallelism", INTEGER(SLOT_PARALLELISM, 1, 1024), TUNING, OR("1"),
     ABOUT("See `aio.queue_depth`.")},
    {"aio.thread_count", INTEGER(SLOT_PARALLELISM, 1, 1024), TUNING},

    {"overspill.trace_file", TEXT(SLOT_TRACE_FILE), TUNING,
     ABOUT("Where to write a timeline for Perfetto: see [watching a run](watching.md).")},
    {"wall_clock_breakdown", FLAG(SLOT_BREAKDOWN), TUNING, OR("false"),
     ABOUT("Logs what each step's time went on. This and the rest need the Python package.")},
    {"flops_profiler.enabled", FLAG(SLOT_PROFILER), TUNING, OR("false"),
     ABOUT("Counts the floating-point operations of one step.")},
    {"flops_profiler.profile_step", INTEGER(SLOT_PROFILE_STEP, 0, INT32_MAX), TUNING, OR("1"),
     ABOUT("Which step, from 1.")},
    {"flops_profiler.detailed", FLAG(SLOT_PROFILE_DETAILED), TUNING, OR("true"),
     ABOUT("Lists the modules too.")},
    {"flops_profiler.module_depth", INTEGER(SLOT_PROFILE_DEPTH, -1, INT32_MAX), TUNING, OR("-1"),
     ABOUT("How deep to list them; -1 is all the way.")},
    {"flops_profiler.output_file", TEXT(SLOT_PROFILE_FILE), TUNING,
     ABOUT("By default, the log.")},
    {"tensorboard.enabled", FLAG(SLOT_BOARD), TUNING, OR("false"),
     ABOUT("Writes the loss, learning rate, gradient norm and times of each step.")},
    {"tensorboard.output_path", TEXT(SLOT_BOARD_FOLDER), TUNING,
     ABOUT("By default, the working folder.")},
    {"tensorboard.job_name", TEXT(SLOT_BOARD_JOB), TUNING, OR("DeepSpeedJobName"),
     ABOUT("The folder within that.")},

    {"memory_breakdown", IGNORED},
    {"dump_state", IGNORED},
    {"comms_logger", IGNORED, IF("enabled")},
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
    {"seq_parallel_communication_data_type", NEEDLESS},
    {"use_data_before_expert_parallelism", NEEDLESS},
    {"graph_harvesting", NEEDLESS},
    {"timers", NEEDLESS},
    {"flops_profiler.top_modules", NEEDLESS},
    {"flops_profiler.recompute_fwd_factor", NEEDLESS},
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

const config_key *key_for_slot(key_slot slot) {
    const config_key *key = config_keys;
    while (key->path && key->slot != slot)
        key++;
    return key;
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
