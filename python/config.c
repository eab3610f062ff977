/* Configs, for Python. */
#include "python/bridge.h"

#include <stdlib.h>

static void free_config(PyObject *capsule) {
    osp_config_free(PyCapsule_GetPointer(capsule, "osp_config"));
}

int to_config(PyObject *capsule, void *config) {
    return (*(osp_config **)config = PyCapsule_GetPointer(capsule, "osp_config")) != NULL;
}

static PyObject *read_config(PyObject *args, osp_status (*reader)(const char *, osp_config **)) {
    const char *source;
    osp_config *config;
    PARSE("y", &source);
    return succeeded(reader(source, &config)) ? PyCapsule_New(config, "osp_config", free_config)
                                              : NULL;
}

FUNCTION(config_parse) {
    return read_config(args, osp_config_parse);
}

FUNCTION(config_load) {
    return read_config(args, osp_config_load);
}

#define WHOLE(owner, field) #field, (long long)(owner).field
#define REAL(owner, field) #field, (owner).field
#define FLAG(owner, field) #field, PyBool_FromLong((owner).field)

/* The fields of osp_training, by name. */
FUNCTION(config_training) {
    osp_config *config;
    int ranks;
    osp_training t;
    PARSE("O&i", to_config, &config, &ranks);
    if (!succeeded(osp_config_training(config, ranks, &t)))
        return NULL;
    PyObject *adam = Py_BuildValue("dddddNN", t.adam.lr, t.adam.beta1, t.adam.beta2, t.adam.eps,
                                   t.adam.weight_decay, PyBool_FromLong(t.adam.decoupled_decay),
                                   PyBool_FromLong(t.adam.bias_correction));
    return Py_BuildValue("{sLsLsLsLsLsdsNsNsNsNsNsNsN}", WHOLE(t, dtype), WHOLE(t, stage),
                         WHOLE(t, micro_batch_size), WHOLE(t, accumulation_steps),
                         WHOLE(t, steps_per_print), REAL(t, gradient_clipping), FLAG(t, auto_cast),
                         FLAG(t, drop_last), FLAG(t, quantized_weights), FLAG(t, cpu_checkpointing),
                         FLAG(t, gather_16bit_weights), FLAG(t, has_optimizer), "adam", adam);
}

FUNCTION(config_check_filled) {
    osp_config *config;
    PARSE("O&", to_config, &config);
    return none_if(succeeded(osp_config_check_filled(config)));
}

FUNCTION(config_json) {
    osp_config *config;
    char *text;
    PARSE("O&", to_config, &config);
    if (!succeeded(osp_config_json(config, &text)))
        return NULL;
    PyObject *result = PyUnicode_DecodeFSDefault(text);
    free(text);
    return result;
}

FUNCTION(schedule_lr) {
    osp_schedule s;
    int linear;
    long long warmup_steps, total_steps, iteration;
    PARSE("ipLLddddL", &s.kind, &linear, &warmup_steps, &total_steps, &s.min_lr, &s.max_lr,
          &s.min_ratio, &s.final_ratio, &iteration);
    s.linear_warmup = linear;
    s.warmup_steps = warmup_steps;
    s.total_steps = total_steps;
    return PyFloat_FromDouble(osp_schedule_lr(&s, iteration));
}

PyMethodDef config_functions[] = {
    ENTRY(config_parse),
    ENTRY(config_load),
    ENTRY(config_training),
    ENTRY(config_check_filled),
    ENTRY(config_json),
    ENTRY(schedule_lr),
    {0},
};
