/* The rules that span keys. */
#include "src/config/draft.h"

#include "base/error.h"
#include "base/size.h"

#include <inttypes.h>
#include <math.h>

static double number_or(const setting *given, double fallback) {
    return given->key ? given->number : fallback;
}

static bool is_set(const setting *flag) {
    return flag->number != 0;
}

static void note_idle(config_draft *draft, const char *path, int stage, int first_stage) {
    phrase_list(&draft->idle, phrase_format("%s does nothing at stage %d (it needs stage %d)", path,
                                            stage, first_stage)
                                  .text);
}

osp_status osp_config_training(const osp_config *config, int ranks, osp_training *training) {
    if (!config || !training || ranks < 1)
        return FAIL(OSP_ERROR_INPUT, "osp_config_training was given NULL, or no ranks");
    int64_t total = config->total_batch_size, each = total / ranks;
    int64_t micro = config->training.micro_batch_size, steps = config->training.accumulation_steps;
    if (!steps)
        steps = micro && each > micro ? each / micro : 1;
    if (!micro)
        micro = each > steps ? each / steps : 1;
    if (total && (total % ranks != 0 || each != micro * steps))
        return FAIL(OSP_ERROR_INPUT,
                    "train_batch_size is %" PRId64 ", but train_micro_batch_size_per_gpu (%" PRId64
                    ") x gradient_accumulation_steps (%" PRId64 ") x ranks (%d) is %.0f"
                    "; make them agree, or remove train_batch_size",
                    total, micro, steps, ranks, (double)(micro * steps) * ranks);
    *training = config->training;
    training->micro_batch_size = micro;
    training->accumulation_steps = steps;
    training->quantized_weights =
        ranks > 1 && (config->ranks.quantized_weights || config->ranks.quantized_frozen_weights);
    return OSP_OK;
}

/* The number of ranks is not known yet, so this refuses only what suits none. */
static osp_status settle_batch(const setting *given, osp_config *config) {
    int64_t total = config->total_batch_size = (int64_t)given[SLOT_TOTAL_BATCH].number;
    int64_t micro = config->training.micro_batch_size = (int64_t)given[SLOT_MICRO_BATCH].number;
    int64_t steps = config->training.accumulation_steps = (int64_t)given[SLOT_ACCUMULATION].number;
    if (total % ((micro ? micro : 1) * (steps ? steps : 1)) == 0)
        return OSP_OK;
    return osp_config_training(config, 1, &(osp_training){0});
}

static void settle_ranks(config_draft *draft, int stage, rank_settings *ranks) {
    const setting *given = draft->settings;
    *ranks = (rank_settings){.secondary_ranks = 1, .timeout_s = given[SLOT_TIMEOUT].number};
    if (stage == 3) {
        ranks->secondary_ranks = (int)fmax(1, given[SLOT_SECONDARY_RANKS].number);
        ranks->quantized_weights = is_set(&given[SLOT_QUANTIZED_WEIGHTS]);
        ranks->quantized_frozen_weights = is_set(&given[SLOT_QUANTIZED_FROZEN]);
        ranks->quantized_gradients = is_set(&given[SLOT_QUANTIZED_GRADIENTS]);
        return;
    }
    for (key_slot slot = SLOT_SECONDARY_RANKS; slot <= SLOT_QUANTIZED_GRADIENTS; slot++)
        if (given[slot].number > (slot == SLOT_SECONDARY_RANKS))
            note_idle(draft, given[slot].key->path, stage, 3);
}

osp_status adam_check(const osp_adam *adam, const char *owner) {
    const struct {
        const char *name;
        double value, limit;
    } ranges[] = {
        {"lr", adam->lr, INFINITY},
        {"betas[0]", adam->beta1, 1},
        {"betas[1]", adam->beta2, 1},
        {"eps", adam->eps, INFINITY},
        {"weight_decay", adam->weight_decay, INFINITY},
    };
    for (size_t i = 0; i < LENGTH(ranges); i++) {
        if (!(ranges[i].value >= 0 && ranges[i].value < ranges[i].limit))
            return FAIL(OSP_ERROR_INPUT, "%s: %s must be at least 0 and %s, not %g", owner,
                        ranges[i].name, isinf(ranges[i].limit) ? "finite" : "below 1",
                        ranges[i].value);
    }
    return OSP_OK;
}

osp_status adam_check_groups(const osp_adam *groups, size_t count) {
    for (size_t i = 0; i < count; i++)
        TRY(adam_check(&groups[i], phrase_format("parameter group %zu", i).text));
    return OSP_OK;
}

static osp_status settle_optimizer(const setting *given, osp_training *training) {
    training->has_optimizer = given[SLOT_OPTIMIZER].key;
    for (key_slot slot = SLOT_LR; slot <= SLOT_TORCH_ADAM; slot++) {
        if ((given[slot].key || given[slot].unfilled) && !training->has_optimizer)
            return FAIL(OSP_ERROR_INPUT, "%s is set, but optimizer.type is not; use Adam or AdamW",
                        key_for_slot(slot)->path);
    }
    bool decoupled =
        given[SLOT_OPTIMIZER].number == OPTIMIZER_ADAMW || is_set(&given[SLOT_ADAM_W_MODE]);
    bool torch_adamw = decoupled && is_set(&given[SLOT_TORCH_ADAM]);
    training->adam = (osp_adam){
        .lr = given[SLOT_LR].number,
        .beta1 = given[SLOT_BETAS].number,
        .beta2 = given[SLOT_BETAS].second,
        .eps = given[SLOT_EPS].number,
        .weight_decay = number_or(&given[SLOT_WEIGHT_DECAY], torch_adamw ? 0.01 : 0),
        .decoupled_decay = decoupled,
        .bias_correction = is_set(&given[SLOT_BIAS_CORRECTION]),
    };
    return adam_check(&training->adam, "optimizer.params");
}

static osp_status settle_dtype(const setting *given, osp_training *training) {
    bool fp16 = is_set(&given[SLOT_FP16]), bf16 = is_set(&given[SLOT_BF16]);
    if (fp16 && bf16)
        return FAIL(OSP_ERROR_INPUT, "fp16.enabled and %s are both true; enable only one",
                    given[SLOT_BF16].key->path);
    training->dtype = fp16 ? OSP_FP16 : bf16 ? OSP_BF16 : OSP_FP32;
    training->auto_cast = fp16 && is_set(&given[SLOT_AUTO_CAST]);
    const setting *stated = &given[SLOT_PARAM_DTYPE];
    bool settled = !given[SLOT_FP16].unfilled && !given[SLOT_BF16].unfilled;
    if (stated->key && settled && (unsigned)stated->number % OSP_BYTES != training->dtype)
        return FAIL(OSP_ERROR_INPUT,
                    "%s is %s, but fp16.enabled and bf16.enabled select %s; make them agree",
                    stated->key->path, value_show(stated->json).text,
                    stated->key->words[training->dtype]);
    return OSP_OK;
}

static osp_status settle_scaler(const setting *given, bool fp16, scaler_settings *scaler) {
    double fixed_scale = fp16 ? given[SLOT_LOSS_SCALE].number : 1;
    bool dynamic = fixed_scale == 0;
    *scaler = (scaler_settings){
        .initial_scale = dynamic ? exp2(given[SLOT_SCALE_POWER].number) : fixed_scale,
        .dynamic = dynamic,
        .window = (int64_t)given[SLOT_SCALE_WINDOW].number,
        .hysteresis = (int64_t)given[SLOT_HYSTERESIS].number,
        .consecutive_hysteresis = is_set(&given[SLOT_CONSECUTIVE_HYSTERESIS]),
        .min_scale = given[SLOT_MIN_SCALE].number,
    };
    static const key_slot positive[] = {SLOT_SCALE_WINDOW, SLOT_HYSTERESIS, SLOT_MIN_SCALE};
    for (size_t i = 0; dynamic && i < LENGTH(positive); i++) {
        if (given[positive[i]].key && given[positive[i]].number == 0)
            return FAIL(OSP_ERROR_INPUT, "%s is 0, but dynamic loss scaling needs it above 0",
                        given[positive[i]].key->path);
    }
    return OSP_OK;
}

typedef struct {
    const char *section;
    int first_stage;
    key_slot device, folders;
    key_slot on_cpu; /* the old spelling of device "cpu" */
} offload_keys;

static const offload_keys weight_keys = {"zero_optimization.offload_param", 3, SLOT_WEIGHTS_DEVICE,
                                         SLOT_WEIGHTS_FOLDERS, SLOT_WEIGHTS_ON_CPU};
static const offload_keys state_keys = {"zero_optimization.offload_optimizer", 1, SLOT_STATE_DEVICE,
                                        SLOT_STATE_FOLDERS, SLOT_STATE_ON_CPU};

static osp_status settle_offload(config_draft *draft, const offload_keys *keys, int stage,
                                 offload_settings *offload) {
    const setting *device = &draft->settings[keys->device], *old = &draft->settings[keys->on_cpu];
    bool on_cpu = is_set(old);
    osp_tier lowest = (osp_tier)number_or(device, on_cpu ? OSP_TIER_HOST : OSP_TIER_DEVICE);
    if (on_cpu && lowest != OSP_TIER_HOST)
        return FAIL(OSP_ERROR_INPUT, "%s is true, but %s.device is %s; remove the former",
                    old->key->path, keys->section, value_show(device->json).text);
    if (lowest != OSP_TIER_DEVICE && stage < keys->first_stage) {
        note_idle(draft, on_cpu ? old->key->path : keys->section, stage, keys->first_stage);
        return OSP_OK;
    }
    const setting *folders = &draft->settings[keys->folders];
    if (folders->key && !device->key && !device->unfilled)
        phrase_list(&draft->idle, phrase_format("%s does nothing unless %s.device is \"nvme\"",
                                                folders->key->path, keys->section)
                                      .text);
    offload->floor = lowest;
    if (lowest != OSP_TIER_DISK)
        return OSP_OK;
    return folders_read(phrase_path(keys->section, "nvme_path").text, folders->json, offload);
}

static void settle_resources(const setting *given, swap_settings *swap) {
    swap->host_bytes = (uint64_t)given[SLOT_HOST_MEMORY].number;
    swap->device_bytes = (uint64_t)given[SLOT_DEVICE_MEMORY].number;
    swap->threads = (uint32_t)given[SLOT_THREADS].number;
    swap->state = (state_format)given[SLOT_STATE_FORMAT].number;
    swap->io = (io_choice)given[SLOT_IO].number;
    if (given[SLOT_BLOCK_SIZE].key)
        swap->block_bytes =
            round_up(size_max((uint64_t)given[SLOT_BLOCK_SIZE].number, 1), IO_ALIGNMENT);
    /* DeepSpeed gives each of its I/O threads a queue of that depth. */
    swap->queue_depth = (uint32_t)(given[SLOT_QUEUE_DEPTH].number * given[SLOT_PARALLELISM].number);
}

osp_status rules_apply(config_draft *draft, osp_config *config) {
    const setting *given = draft->settings;
    osp_training *training = &config->training;
    /* A stage still to be filled in may be the one that all other keys need. */
    training->stage = given[SLOT_STAGE].unfilled ? 3 : (int)given[SLOT_STAGE].number;
    training->gradient_clipping = fmax(given[SLOT_CLIPPING].number, 0);
    training->drop_last = is_set(&given[SLOT_DROP_LAST]);
    training->cpu_checkpointing = is_set(&given[SLOT_CPU_CHECKPOINTING]);
    training->gather_16bit_weights = is_set(&given[SLOT_GATHER_ON_SAVE]);
    double print_steps = given[SLOT_STEPS_PER_PRINT].number; /* Accelerate sets infinity */
    training->steps_per_print = print_steps < 0x1p62 ? (int64_t)print_steps : 0;
    TRY(settle_batch(given, config));
    settle_ranks(draft, training->stage, &config->ranks);
    TRY(settle_optimizer(given, training));
    TRY(schedule_settle(given, training));
    TRY(settle_dtype(given, training));
    TRY(settle_scaler(given, training->dtype == OSP_FP16, &config->scaler));
    TRY(settle_offload(draft, &weight_keys, training->stage, &config->swap.weights));
    TRY(settle_offload(draft, &state_keys, training->stage, &config->swap.optimizer));
    settle_resources(given, &config->swap);
    config->swap.expects_l2_decay = training->has_optimizer && !training->adam.decoupled_decay &&
                                    training->adam.weight_decay > 0;
    const setting *trace = &given[SLOT_TRACE_FILE];
    bool traces = trace->key && trace->json->valuestring[0];
    return traces ? absolute_path_read(trace->key->path, trace->json, &config->trace_file) : OSP_OK;
}
