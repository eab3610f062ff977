/* Configs, for Python. */
#include "python/bridge.h"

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

PyMethodDef config_functions[] = {
    ENTRY(config_parse),
    ENTRY(config_load),
    ENTRY(config_training),
    {0},
};
