#include "bench/workload.h"

#include "base/error.h"

const char *const dtype_words[] = {
    [OSP_FP32] = "fp32", [OSP_BF16] = "bf16", [OSP_FP16] = "fp16", NULL};
const char *const state_words[] = {[STATE_EXACT] = "exact", [STATE_INT8] = "int8", NULL};
const char *const io_words[] = {
    [IO_AUTO] = "auto", [IO_URING] = "uring", [IO_THREADS] = "threads", NULL};
const char *const offload_words[] = {
    [OSP_TIER_DEVICE] = "none", [OSP_TIER_HOST] = "cpu", [OSP_TIER_DISK] = "nvme", NULL};
const char *const device_words[] = {[OSP_DEVICE_CPU] = "cpu", [OSP_DEVICE_CUDA] = "cuda", NULL};

static void add_offload(cJSON *zero, const char *name, const workload *job) {
    cJSON *offload = cJSON_AddObjectToObject(zero, name);
    cJSON_AddStringToObject(offload, "device", offload_words[job->offload]);
    if (job->offload == OSP_TIER_DISK)
        cJSON_AddStringToObject(offload, "nvme_path", job->folder);
}

static cJSON *describe(const workload *job) {
    cJSON *config = cJSON_CreateObject();
    cJSON_AddNumberToObject(config, "train_micro_batch_size_per_gpu", 1);
    cJSON_AddNumberToObject(config, "gradient_accumulation_steps", (double)job->accumulation_steps);
    cJSON_AddNumberToObject(config, "gradient_clipping", 1);
    if (job->dtype != OSP_FP32) {
        cJSON *precision = cJSON_AddObjectToObject(config, dtype_words[job->dtype]);
        cJSON_AddTrueToObject(precision, "enabled");
        /* A dynamic scale grows until it skips a step, which would spoil the timing. */
        if (job->dtype == OSP_FP16)
            cJSON_AddNumberToObject(precision, "loss_scale", 1024);
    }

    cJSON *optimizer = cJSON_AddObjectToObject(config, "optimizer");
    cJSON_AddStringToObject(optimizer, "type", "AdamW");
    cJSON *adam = cJSON_AddObjectToObject(optimizer, "params");
    cJSON_AddNumberToObject(adam, "lr", 1e-3);
    cJSON_AddNumberToObject(adam, "weight_decay", 0.01);

    cJSON *zero = cJSON_AddObjectToObject(config, "zero_optimization");
    cJSON_AddNumberToObject(zero, "stage", 3);
    add_offload(zero, "offload_param", job);
    add_offload(zero, "offload_optimizer", job);

    cJSON *own = cJSON_AddObjectToObject(config, "overspill");
    cJSON_AddStringToObject(own, "state", state_words[job->state]);
    cJSON_AddStringToObject(own, "io", io_words[job->io]);
    if (job->threads)
        cJSON_AddNumberToObject(own, "threads", (double)job->threads);
    if (job->host_memory)
        cJSON_AddStringToObject(own, "host_memory", job->host_memory);
    if (job->device_memory)
        cJSON_AddStringToObject(own, "device_memory", job->device_memory);
    return config;
}

osp_status config_from_tree(cJSON *json, osp_config **config) {
    char *text = cJSON_PrintUnformatted(json);
    cJSON_Delete(json);
    if (!text)
        return FAIL_NO_MEMORY();
    osp_status status = osp_config_parse(text, config);
    cJSON_free(text);
    return status;
}

osp_status workload_open_engine(const workload *job, osp_engine **engine) {
    osp_config *config;
    TRY(config_from_tree(describe(job), &config));
    osp_status status =
        osp_open(config, &(osp_options){.device = job->device, .communicator = job->ranks}, engine);
    osp_config_free(config);
    /* Asking for a GPU that is not there is bad input. */
    return status == OSP_ERROR_DEVICE
               ? FAIL(OSP_ERROR_UNSUPPORTED, "this needs a GPU, but %s", osp_last_error())
               : status;
}
