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

FUNCTION(config_training) {
    osp_config *config;
    int ranks;
    osp_training training, *t = &training;
    PARSE("O&i", to_config, &config, &ranks);
    if (!succeeded(osp_config_training(config, ranks, t)))
        return NULL;
    const osp_adam *a = &t->adam;
    return Py_BuildValue("iiLLdNNNN(dddddNN)", t->dtype, t->stage, (long long)t->micro_batch_size,
                         (long long)t->accumulation_steps, t->gradient_clipping,
                         PyBool_FromLong(t->auto_cast), PyBool_FromLong(t->drop_last),
                         PyBool_FromLong(t->quantized_weights), PyBool_FromLong(t->has_optimizer),
                         a->lr, a->beta1, a->beta2, a->eps, a->weight_decay,
                         PyBool_FromLong(a->decoupled_decay), PyBool_FromLong(a->bias_correction));
}

PyMethodDef config_functions[] = {
    ENTRY(config_parse),
    ENTRY(config_load),
    ENTRY(config_training),
    {0},
};
