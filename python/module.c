/* overspill._core: the public C API, nearly call for call. */
#include "python/bridge.h"

static PyMethodDef *const function_lists[] = {
    adam_functions,   bridge_functions,       checkpoint_functions,
    config_functions, communicator_functions, engine_functions,
    tensor_functions, thread_pool_functions,  NULL,
};

#define CONSTANT(name)                                                                             \
    { #name, OSP_##name }

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(ERROR_INPUT),    CONSTANT(ERROR_UNSUPPORTED),
    CONSTANT(ERROR_BUDGET),   CONSTANT(ERROR_IO),
    CONSTANT(ERROR_CORRUPT),  CONSTANT(ERROR_RANKS),
    CONSTANT(LOG_WARNING),    CONSTANT(FP32),
    CONSTANT(BF16),           CONSTANT(FP16),
    CONSTANT(BYTES),          CONSTANT(DEVICE_CPU),
    CONSTANT(DEVICE_CUDA),    CONSTANT(WEIGHTS),
    CONSTANT(MASTER),         CONSTANT(EXP_AVG),
    CONSTANT(EXP_AVG_SQ),     CONSTANT(GRADIENT),
    CONSTANT(EXTRA_PRIVATE),  CONSTANT(EXTRA_BUFFER),
    CONSTANT(EXTRA_FILE),     CONSTANT(SCHEDULE_WARMUP),
    CONSTANT(SCHEDULE_DECAY), CONSTANT(SCHEDULE_COSINE),
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "overspill._core",
                                        .m_size = -1};

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    for (PyMethodDef *const *list = function_lists; module && *list; list++)
        if (PyModule_AddFunctions(module, *list) != 0)
            Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof constants / sizeof constants[0]; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) != 0)
            Py_CLEAR(module);
    return module;
}
