/* Every key that Overspill knows, and what it does with each. The reader, `overspill plan` and the
 * manual's reference all come from this table. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum {
    KEY_HONOURED,
    KEY_TUNING,   /* honoured, and affects only speed or reports */
    KEY_NEEDLESS, /* the engine has no use for it */
    KEY_IGNORED,  /* not built, and cannot change the result */
    KEY_REFUSED,  /* not built, and would change the result */
} key_use;

typedef enum {
    TYPE_FLAG,
    TYPE_INTEGER,
    TYPE_NUMBER,
    TYPE_SIZE,
    TYPE_CHOICE, /* its number is an index into `words` */
    TYPE_PAIR,
    TYPE_RATES, /* a learning rate, or a list with one for each parameter group */
    TYPE_FOLDERS,
    TYPE_TEXT,
} key_type;

/* Who decides what "auto" stands for. */
typedef enum {
    AUTO_USER,
    AUTO_TRAINER,
    AUTO_ENGINE,
} key_auto;

/* Where the value of an honoured key is kept. Spellings of one key share a slot. */
typedef enum {
    SLOT_NONE,
    SLOT_TOTAL_BATCH,
    SLOT_MICRO_BATCH,
    SLOT_ACCUMULATION,
    SLOT_CLIPPING,
    SLOT_DROP_LAST,
    SLOT_CPU_CHECKPOINTING,
    SLOT_GATHER_ON_SAVE,
    SLOT_STEPS_PER_PRINT,

    SLOT_OPTIMIZER,
    SLOT_LR,
    SLOT_BETAS,
    SLOT_EPS,
    SLOT_WEIGHT_DECAY,
    SLOT_ADAM_W_MODE,
    SLOT_BIAS_CORRECTION,
    SLOT_TORCH_ADAM,

    SLOT_SCHEDULE,
    SLOT_WARMUP_STEPS,
    SLOT_WARMUP_TYPE,
    SLOT_LAST_ITERATION,
    SLOT_TOTAL_STEPS,
    SLOT_MIN_LR,
    SLOT_MAX_LR,
    SLOT_MIN_RATIO,
    SLOT_FINAL_RATIO,

    SLOT_BF16,
    SLOT_FP16,
    SLOT_PARAM_DTYPE,
    SLOT_AUTO_CAST,
    SLOT_LOSS_SCALE,
    SLOT_SCALE_POWER,
    SLOT_SCALE_WINDOW,
    SLOT_HYSTERESIS,
    SLOT_CONSECUTIVE_HYSTERESIS,
    SLOT_MIN_SCALE,

    SLOT_STAGE,
    SLOT_WEIGHTS_DEVICE,
    SLOT_WEIGHTS_FOLDERS,
    SLOT_WEIGHTS_ON_CPU,
    SLOT_STATE_DEVICE,
    SLOT_STATE_FOLDERS,
    SLOT_STATE_ON_CPU,

    SLOT_SECONDARY_RANKS,
    SLOT_QUANTIZED_WEIGHTS,
    SLOT_QUANTIZED_FROZEN,
    SLOT_QUANTIZED_GRADIENTS,
    SLOT_TIMEOUT,

    SLOT_BLOCK_SIZE,
    SLOT_QUEUE_DEPTH,
    SLOT_PARALLELISM,
    SLOT_HOST_MEMORY,
    SLOT_DEVICE_MEMORY,
    SLOT_THREADS,
    SLOT_IO,
    SLOT_STATE_FORMAT,

    /* All but the first are for the Python package, which reads them from the tidied JSON. */
    SLOT_TRACE_FILE,
    SLOT_BREAKDOWN,
    SLOT_PROFILER,
    SLOT_PROFILE_STEP,
    SLOT_PROFILE_DETAILED,
    SLOT_PROFILE_DEPTH,
    SLOT_PROFILE_FILE,
    SLOT_BOARD,
    SLOT_BOARD_FOLDER,
    SLOT_BOARD_JOB,
    SLOT_COUNT,
} key_slot;

/* The choices of optimizer.type. */
enum {
    OPTIMIZER_ADAM,
    OPTIMIZER_ADAMW,
};

typedef struct {
    const char *path;
    key_use use;
    key_type type;
    key_slot slot;
    key_auto automatic;
    double least, most;
    /* The choices; or, for what is not built, the values that leave it off. Ends in NULL. */
    const char *const *words;
    const char *toggle; /* the member that switches on a section that is not built */
    const char *advice; /* what to do in place of a refused value */
    /* On the first spelling of an honoured key. */
    const char *fallback; /* the default, as a config would write it; NULL if a rule finds it */
    const char *about;    /* for the manual */
} config_key;

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Ends in a row with no path. */
extern const config_key config_keys[];

const config_key *key_find(const char *path);
const config_key *key_for_slot(key_slot slot); /* its first spelling */
bool key_is_section(const char *path);

/* The rest of the key's path if it lies in `section`, at any depth; otherwise NULL. */
const char *key_within(const config_key *key, const char *section);
