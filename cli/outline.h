/* A transformer's tensors, worked out from its sizes alone. */
#pragma once

#include "swap/plan.h"

#define OUTLINE_MOST_PARAMETERS UINT64_C(10000000000000)

typedef struct {
    uint64_t width, layers, vocabulary, positions; /* positions that are learnt */
    uint64_t query_width, key_width;
    uint64_t inner_width, inner_matrices; /* of one expert, or of the only MLP */
    uint64_t experts, active_experts;
    bool tied;
} outline;

/* From a Hugging Face config.json, or the folder that holds one. */
osp_status outline_read(const char *file_or_folder, outline *self);

/* A Llama of about that size. */
outline outline_of_size(uint64_t parameters);

/* Whole tensors in the order of the forward pass, which the caller frees. A `lora_rank` freezes
 * them, and adds adapters where peft does by default: on the queries and the values. */
osp_status outline_tensors(const outline *self, osp_dtype dtype, uint64_t lora_rank,
                           plan_tensor **tensors, size_t *count);

/* The weights that one token is multiplied by. */
double outline_active_parameters(const outline *self);

/* What a backward pass holds for each token, with or without checkpoints at every layer. */
double outline_activation_bytes(const outline *self, osp_dtype dtype, bool checkpointed);
