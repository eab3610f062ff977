#include "cli/outline.h"

#include "base/error.h"
#include "base/log.h"
#include "src/checkpoint/json.h"
#include "src/checkpoint/paths.h"
#include "src/config/values.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_LAYERS = 10000,
    MOST_SIZE = 1 << 24,
    MOST_TENSORS_A_LAYER = 16,
};

/* The first of a size's spellings that is set. A size that makes no sense comes out too large. */
static uint64_t size_in(const cJSON *json, const char *const *names, uint64_t otherwise) {
    for (uint64_t size; *names; names++) {
        const cJSON *item = json_find(json, *names);
        if (item && !cJSON_IsNull(item))
            return json_is_count(item, &size) ? size_min(size, MOST_SIZE) : MOST_SIZE;
    }
    return otherwise;
}

static bool is_gated(const cJSON *json) {
    const char *activation = json_text(json, "hidden_act"), *kind = json_text(json, "model_type");
    return (activation && (strstr(activation, "silu") || strstr(activation, "glu"))) ||
           (kind && strstr(kind, "gemma"));
}

static osp_status read_sizes(const char *file, const cJSON *top, outline *self) {
    const cJSON *json = json_find(top, "text_config") ? json_find(top, "text_config") : top;
    uint64_t width = size_in(json, WORDS("hidden_size", "n_embd"), 0);
    uint64_t heads = size_max(1, size_in(json, WORDS("num_attention_heads", "n_head"), 1));
    uint64_t head_width = size_in(json, WORDS("head_dim"), width / heads);
    bool has_heads = json_find(json, "num_attention_heads") || json_find(json, "n_head");
    bool one_key = cJSON_IsTrue(json_find(json, "multi_query"));
    const cJSON *tied = json_find(top, "tie_word_embeddings");
    *self = (outline){
        .width = width,
        .layers = size_in(json, WORDS("num_hidden_layers", "n_layer"), 0),
        .vocabulary = size_in(json, WORDS("vocab_size"), 0),
        .positions = size_in(json, WORDS("n_positions"), 0),
        .query_width = heads * head_width,
        .key_width = size_in(json, WORDS("num_key_value_heads"), one_key ? 1 : heads) * head_width,
        .inner_width = size_in(json, WORDS("moe_intermediate_size", "intermediate_size", "n_inner"),
                               4 * width),
        .inner_matrices = is_gated(json) ? 3 : 2,
        .experts = size_in(json, WORDS("num_local_experts", "num_experts", "n_routed_experts"), 1),
        .active_experts = size_in(json, WORDS("num_experts_per_tok"), 1),
        .tied = !tied || cJSON_IsTrue(tied),
    };
    if (!self->width || !self->layers || !has_heads ||
        cJSON_IsTrue(json_find(top, "is_encoder_decoder")))
        return FAIL(OSP_ERROR_INPUT,
                    "%s does not describe one stack of transformer layers by hidden_size, "
                    "num_hidden_layers and num_attention_heads; give its size with --params",
                    file);
    uint64_t all = width | self->vocabulary | self->positions | self->query_width |
                   self->key_width | self->inner_width | self->experts | self->active_experts;
    double experts = (double)self->experts * (double)self->inner_width * (double)width;
    if (all >= MOST_SIZE || self->layers > MOST_LAYERS || self->experts == 0 ||
        outline_active_parameters(self) + experts * (double)self->layers > OUTLINE_MOST_PARAMETERS)
        return FAIL(OSP_ERROR_INPUT,
                    "%s has a size that is not a whole number, or is past the limits of %d layers, "
                    "%d for any width, and 1e13 parameters",
                    file, MOST_LAYERS, MOST_SIZE - 1);
    const cJSON *kind = json_find(json, "model_type");
    if (!kind || !value_is_one_of(
                     kind, WORDS("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gpt2")))
        log_line(
            OSP_LOG_WARNING,
            "%s is sized as a plain transformer, which its kind may not be: check the count of "
            "parameters, and give --params if it is off",
            file);
    return OSP_OK;
}

osp_status outline_read(const char *file_or_folder, outline *self) {
    path inside = path_join(file_or_folder, "config.json");
    const char *file = path_exists(inside.text) ? inside.text : file_or_folder;
    char *text = NULL;
    size_t length;
    cJSON *tree = NULL;
    osp_status status = path_read(file, JSON_MAX_BYTES, &text, &length);
    if (status != OSP_OK)
        status = FAIL(OSP_ERROR_INPUT, "--model takes a config.json or its folder: %s",
                      osp_last_error());
    else if ((status = json_parse(text, length, &tree)) != OSP_OK)
        status = FAIL(status, "%s: %s", file, osp_last_error());
    else
        status = read_sizes(file, tree, self);
    cJSON_Delete(tree);
    free(text);
    return status;
}

outline outline_of_size(uint64_t parameters) {
    /* Llamas are about 110 times as wide as they are deep, with 12 squares of the width a layer. */
    uint64_t width = round_up((uint64_t)cbrt((double)parameters * 110 / 12) + 1, 64);
    uint64_t vocabulary = size_min(32000, parameters / 8 / width);
    double in_layers = (double)(parameters - 2 * vocabulary * width) / (double)width;
    uint64_t layers = size_max(1, (uint64_t)round(in_layers / (12.0 * (double)width)));
    uint64_t inner = size_minus((uint64_t)(in_layers / (double)layers), 4 * width) / 3;
    return (outline){width, layers, vocabulary, 0, width, width, inner, 3, 1, 1, false};
}

osp_status outline_tensors(const outline *self, osp_dtype dtype, uint64_t lora_rank,
                           plan_tensor **tensors, size_t *count) {
    plan_tensor *next = *tensors = calloc((self->layers + 1) * MOST_TENSORS_A_LAYER, sizeof *next);
    if (!next)
        return FAIL_NO_MEMORY();
    uint64_t width = self->width, embedding = self->vocabulary * width;
    bool frozen = lora_rank > 0;
    /* A lookup's backward pass does not need the table. */
    *next++ = (plan_tensor){embedding, dtype, .frozen = frozen, .forward_only = !self->tied};
    *next++ = (plan_tensor){self->positions * width, dtype, .frozen = frozen, .forward_only = true};
    for (uint32_t unit = 1; unit <= self->layers; unit++) {
        /* Transformers keeps each matrix of all the experts in one tensor. */
        uint64_t inner = self->experts * self->inner_width;
        uint64_t gate = self->inner_matrices == 3 ? inner : 0;
        const uint64_t rows[] = {1,
                                 self->query_width,
                                 self->key_width,
                                 self->key_width,
                                 self->query_width,
                                 1,
                                 gate,
                                 inner,
                                 inner};
        for (size_t i = 0; i < LENGTH(rows); i++)
            *next++ = (plan_tensor){rows[i] * width, dtype, unit, .frozen = frozen};
        const uint64_t adapters[] = {width, self->query_width, width, self->key_width};
        for (size_t i = 0; i < LENGTH(adapters) && lora_rank; i++)
            *next++ = (plan_tensor){adapters[i] * lora_rank, OSP_FP32, .unit = unit};
    }
    *next++ = (plan_tensor){width, dtype, .frozen = frozen};
    *next++ = (plan_tensor){self->tied ? 0 : embedding, dtype, .frozen = frozen};
    *count = (size_t)(next - *tensors);
    return OSP_OK;
}

static double rows_in_use(const outline *self) {
    return 2.0 * (double)(self->query_width + self->key_width) +
           (double)(self->active_experts * self->inner_matrices * self->inner_width);
}

double outline_active_parameters(const outline *self) {
    return (double)self->width *
           ((double)self->layers * rows_in_use(self) + (double)self->vocabulary);
}

double outline_activation_bytes(const outline *self, osp_dtype dtype, bool checkpointed) {
    /* About one array for each matrix, and as much again of norms and sums. Attention is fused. */
    double width = (double)self->width, layer = rows_in_use(self) + 8 * width;
    double kept =
        checkpointed ? (double)self->layers * width + layer : (double)self->layers * layer;
    /* The logits, their softmax and its gradient are fp32. */
    return kept * (double)dtype_bytes(dtype) + 12.0 * (double)self->vocabulary;
}
