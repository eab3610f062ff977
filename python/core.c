/* overspill._core: the public C API, nearly call for call. Every engine call releases the GIL. */
#include "python/bridge.h"

#include <dlpack/dlpack.h>

#include <stdlib.h>

typedef unsigned long long address;

static PyObject *make_error; /* (status, message) -> exception */
static PyObject *log_line;   /* (level, line) */

/* Paths in messages need not be UTF-8. */
static PyObject *call_with_text(PyObject *function, int number, const char *text) {
    return PyObject_CallFunction(function, "iN", number, PyUnicode_DecodeFSDefault(text));
}

/* Returns whether `status` is a success; if not, an exception is set. */
static bool succeeded(osp_status status) {
    if (status == OSP_OK)
        return true;
    if (PyErr_Occurred()) /* by a signal handler */
        return false;
    PyObject *error = call_with_text(make_error, (int)status, osp_last_error());
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return false;
}

static void forward_log(void *context, osp_log_level level, const char *line) {
    (void)context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback; /* a signal handler's exception may be waiting */
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = call_with_text(log_line, (int)level, line);
    if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        PyErr_SetInterrupt();
    } else if (!result) {
        PyErr_WriteUnraisable(log_line);
    }
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
}

static bool signal_raised(void *context) {
    (void)context;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(gil);
    return raised;
}

#define FUNCTION(name)                                                                             \
    static PyObject *core_##name(PyObject *module __attribute__((unused)), PyObject *args)

#define PARSE(...)                                                                                 \
    if (!PyArg_ParseTuple(args, __VA_ARGS__))                                                      \
    return NULL

FUNCTION(set_hooks) {
    PARSE("OO", &make_error, &log_line);
    Py_INCREF(make_error);
    Py_INCREF(log_line);
    osp_set_logger(forward_log, NULL);
    Py_RETURN_NONE;
}

FUNCTION(version) {
    PARSE("");
    return PyUnicode_FromString(osp_version());
}

/* ---- Configs ---- */

static void free_config(PyObject *capsule) {
    osp_config_free(PyCapsule_GetPointer(capsule, "osp_config"));
}

static int to_config(PyObject *capsule, void *config) {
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

/* ---- MPI ---- */

FUNCTION(mpi_communicator) {
    static osp_communicator world; /* lasts as long as MPI does */
    PARSE("");
    PyThreadState *thread = PyEval_SaveThread();
    osp_status status = world.context ? OSP_OK : osp_mpi_communicator(NULL, &world);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? PyCapsule_New(&world, "osp_communicator", NULL) : NULL;
}

/* Returns rank 0's bytes. All ranks must give as many. */
FUNCTION(broadcast) {
    PyObject *capsule, *given;
    PARSE("OS", &capsule, &given);
    const osp_communicator *world = PyCapsule_GetPointer(capsule, "osp_communicator");
    PyObject *copy = world ? PyByteArray_FromObject(given) : NULL;
    const char *failure = copy ? world->broadcast(world->context, PyByteArray_AsString(copy),
                                                  (size_t)PyByteArray_Size(copy), 0)
                               : NULL;
    if (!failure)
        return copy;
    Py_DECREF(copy);
    return PyErr_Format(PyExc_RuntimeError, "%s", failure);
}

/* ---- Engines ---- */

/* Guarded by the GIL. */
typedef struct {
    osp_engine *engine;
    int calls; /* running without the GIL */
} handle;

/* A worker may need the GIL to finish its transfer. */
static void close_engine(handle *self) {
    osp_engine *engine = self->engine;
    self->engine = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    osp_close(engine);
    PyEval_RestoreThread(thread);
}

static void free_handle(PyObject *capsule) {
    handle *self = PyCapsule_GetPointer(capsule, "osp_engine");
    close_engine(self);
    free(self);
}

static int to_handle(PyObject *capsule, void *result) {
    handle *self = *(handle **)result = PyCapsule_GetPointer(capsule, "osp_engine");
    if (self && !self->engine)
        PyErr_SetString(PyExc_RuntimeError, "this Overspill engine has been destroyed");
    return self && self->engine;
}

static PyThreadState *begin_call(handle *self) {
    self->calls++;
    return PyEval_SaveThread();
}

static bool end_call(handle *self, PyThreadState *thread, osp_status status) {
    PyEval_RestoreThread(thread);
    self->calls--;
    return succeeded(status);
}

/* Parses the arguments that follow the engine. */
#define PARSE_AFTER_ENGINE(format, ...)                                                            \
    handle *self;                                                                                  \
    PyThreadState *thread;                                                                         \
    PARSE("O&" format, to_handle, &self, ##__VA_ARGS__)

/* Is true if function(engine, ...) succeeded. */
#define CALL(function, ...)                                                                        \
    (thread = begin_call(self), end_call(self, thread, function(self->engine, ##__VA_ARGS__)))

static PyObject *none_if(bool success) {
    return success ? Py_BuildValue("") : NULL;
}

FUNCTION(open) {
    osp_config *config;
    osp_options options = {.interrupted = signal_raised};
    PyObject *ranks;
    PARSE("O&iiO", to_config, &config, &options.device, &options.device_index, &ranks);
    osp_communicator wrapped = {0};
    if (PyCapsule_IsValid(ranks, "osp_communicator"))
        options.communicator = PyCapsule_GetPointer(ranks, "osp_communicator");
    else if (ranks != Py_None && !communicator_from_object(ranks, &wrapped))
        return NULL;
    if (wrapped.context) {
        options.communicator = &wrapped;
        Py_DECREF(ranks); /* the arguments hold it for as long as it is used */
    }
    handle *self = calloc(1, sizeof *self);
    if (!self)
        return PyErr_NoMemory();
    PyThreadState *thread = begin_call(self);
    if (end_call(self, thread, osp_open(config, &options, &self->engine)))
        return PyCapsule_New(self, "osp_engine", free_handle);
    free(self);
    return NULL;
}

FUNCTION(close) {
    PyObject *capsule;
    PARSE("O", &capsule);
    handle *self = PyCapsule_GetPointer(capsule, "osp_engine");
    if (!self)
        return NULL;
    if (self->calls > 0)
        return PyErr_Format(PyExc_RuntimeError, "the engine is in use, so it cannot be destroyed");
    close_engine(self);
    Py_RETURN_NONE;
}

FUNCTION(configure) {
    osp_config *config;
    PARSE_AFTER_ENGINE("O&", to_config, &config);
    return none_if(CALL(osp_configure, config));
}

FUNCTION(commit) {
    PARSE_AFTER_ENGINE("");
    return none_if(CALL(osp_commit));
}

FUNCTION(sync) {
    PARSE_AFTER_ENGINE("");
    return none_if(CALL(osp_sync));
}

FUNCTION(wait) {
    PARSE_AFTER_ENGINE("");
    return none_if(CALL(osp_wait));
}

FUNCTION(loss_scale) {
    double scale;
    PARSE_AFTER_ENGINE("");
    return CALL(osp_loss_scale, &scale) ? PyFloat_FromDouble(scale) : NULL;
}

/* Converts each item of a list into a new array, which the caller frees. */
static void *to_array(PyObject *list, size_t item_bytes, int (*convert)(PyObject *, void *),
                      size_t *count) {
    *count = (size_t)PyList_Size(list);
    char *array = malloc(*count * item_bytes + 1);
    if (!array)
        return PyErr_NoMemory();
    for (size_t i = 0; i < *count; i++) {
        if (!convert(PyList_GetItem(list, (Py_ssize_t)i), array + i * item_bytes)) {
            free(array);
            return NULL;
        }
    }
    return array;
}

static int to_extent(PyObject *item, void *extent) {
    return PyArg_Parse(item, "L", extent);
}

static int to_tensor(PyObject *item, void *id) {
    return PyArg_Parse(item, "I", id);
}

static int to_adam(PyObject *item, void *result) {
    osp_adam *a = result;
    int decoupled = 0, corrected = 0;
    int parsed = PyArg_ParseTuple(item, "dddddpp", &a->lr, &a->beta1, &a->beta2, &a->eps,
                                  &a->weight_decay, &decoupled, &corrected);
    a->decoupled_decay = decoupled;
    a->bias_correction = corrected;
    return parsed;
}

FUNCTION(tensor_add) {
    osp_dtype dtype;
    PyObject *list;
    size_t dimensions;
    osp_tensor id;
    PARSE_AFTER_ENGINE("iO!", &dtype, &PyList_Type, &list);
    int64_t *shape = to_array(list, sizeof *shape, to_extent, &dimensions);
    bool added = shape && CALL(osp_tensor_add, dtype, shape, dimensions, NULL, &id);
    free(shape);
    return added ? PyLong_FromUnsignedLong(id) : NULL;
}

FUNCTION(tensor_set_role) {
    osp_tensor id;
    osp_role role;
    int frozen;
    PARSE_AFTER_ENGINE("IsIIp", &id, &role.name, &role.unit, &role.group, &frozen);
    role.frozen = frozen;
    return none_if(CALL(osp_tensor_set_role, id, &role));
}

FUNCTION(tensor_drop) {
    osp_tensor id;
    PARSE_AFTER_ENGINE("I", &id);
    return none_if(CALL(osp_tensor_drop, id));
}

FUNCTION(tensor_query) {
    osp_tensor id;
    osp_tensor_status status;
    PARSE_AFTER_ENGINE("I", &id);
    if (!CALL(osp_tensor_query, id, &status))
        return NULL;
    return Py_BuildValue("NK", PyBool_FromLong(status.has_gradient), (address)status.updates);
}

/* NOLINTBEGIN(performance-no-int-to-ptr): PyTorch gives addresses and streams as integers. */

FUNCTION(access) {
    osp_tensor id;
    osp_part part;
    address first, count, values;
    int write;
    PARSE_AFTER_ENGINE("IiKKKp", &id, &part, &first, &count, &values, &write);
    return none_if(write ? CALL(osp_write, id, part, first, count, (void *)values)
                         : CALL(osp_read, id, part, first, count, (void *)values));
}

static PyObject *call_with_addresses(PyObject *function, const void **memory, size_t count) {
    PyObject *addresses = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; addresses && i < count; i++) {
        PyObject *item = PyLong_FromVoidPtr((void *)memory[i]);
        if (!item || PyList_SetItem(addresses, (Py_ssize_t)i, item) != 0)
            Py_CLEAR(addresses);
    }
    return PyObject_CallFunction(function, "(N)", addresses);
}

/* Returns use(addresses) between osp_acquire and osp_release. In Python, a Ctrl-C could come
 * between the acquire and its `try`, and the lease would block every later step. */
FUNCTION(with_leases) {
    PyObject *list, *use, *result = NULL;
    address stream;
    size_t count;
    PARSE_AFTER_ENGINE("O!KO", &PyList_Type, &list, &stream, &use);
    osp_tensor *ids = to_array(list, sizeof *ids, to_tensor, &count);
    const void **weights = malloc((count + 1) * sizeof *weights);
    if (!weights) {
        PyErr_NoMemory();
    } else if (ids && CALL(osp_acquire, ids, count, (void *)stream, weights)) {
        self->calls++; /* so that no other thread closes the engine under the operator */
        result = call_with_addresses(use, weights, count);
        self->calls--;
        if (!CALL(osp_release, ids, count, (void *)stream))
            Py_CLEAR(result);
    }
    free(weights);
    free(ids);
    return result;
}

FUNCTION(grad_add) {
    osp_tensor id;
    address gradient, stream;
    PARSE_AFTER_ENGINE("IKK", &id, &gradient, &stream);
    return none_if(CALL(osp_grad_add, id, (void *)gradient, (void *)stream));
}

typedef struct {
    DLManagedTensor managed;
    int64_t bytes;
} borrowed;

static void free_borrowed(DLManagedTensor *managed) {
    free(managed);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
static void free_unconsumed(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        free(PyCapsule_GetPointer(capsule, "dltensor"));
}

/* A DLPack capsule of bytes that it does not own. */
FUNCTION(borrow) {
    address memory;
    long long bytes;
    int kind, index;
    PARSE("KLii", &memory, &bytes, &kind, &index);
    borrowed *self = malloc(sizeof *self);
    if (!self)
        return PyErr_NoMemory();
    self->bytes = bytes;
    self->managed = (DLManagedTensor){
        .dl_tensor = {.data = (void *)memory,
                      .device = {kind == OSP_DEVICE_CUDA ? kDLCUDA : kDLCPU, index},
                      .ndim = 1,
                      .dtype = {kDLUInt, 8, 1},
                      .shape = &self->bytes},
        .deleter = free_borrowed,
    };
    return PyCapsule_New(self, "dltensor", free_unconsumed);
}

/* NOLINTEND(performance-no-int-to-ptr) */

FUNCTION(grad_clear) {
    osp_tensor id;
    PARSE_AFTER_ENGINE("I", &id);
    return none_if(CALL(osp_grad_clear, id));
}

FUNCTION(step) {
    PyObject *list;
    size_t count;
    osp_step_result result;
    PARSE_AFTER_ENGINE("O!", &PyList_Type, &list);
    osp_adam *groups = to_array(list, sizeof *groups, to_adam, &count);
    bool stepped = groups && CALL(osp_step, groups, count, &result);
    free(groups);
    return stepped ? Py_BuildValue("Nd", PyBool_FromLong(result.applied), result.gradient_norm)
                   : NULL;
}

#define COUNTER(owner, field) #field, (address)(owner).field

static PyObject *usage_of(osp_tier_usage u) {
    return Py_BuildValue("{sKsKsKsKsK}", COUNTER(u, weight_bytes), COUNTER(u, gradient_bytes),
                         COUNTER(u, state_bytes), COUNTER(u, held_bytes), COUNTER(u, peak_bytes));
}

FUNCTION(stats) {
    osp_statistics s;
    PARSE_AFTER_ENGINE("");
    if (!CALL(osp_stats, &s))
        return NULL;
    return Py_BuildValue(
        "{sNsNsNsKsKsKsKsKsKsKsKsKsKsdssssss}", "device", usage_of(s.tiers[OSP_TIER_DEVICE]),
        "host", usage_of(s.tiers[OSP_TIER_HOST]), "disk", usage_of(s.tiers[OSP_TIER_DISK]),
        COUNTER(s, disk_read_bytes), COUNTER(s, disk_written_bytes), COUNTER(s, uploaded_bytes),
        COUNTER(s, downloaded_bytes), COUNTER(s, sent_in_node_bytes),
        COUNTER(s, sent_off_node_bytes), COUNTER(s, applied_steps), COUNTER(s, skipped_steps),
        COUNTER(s, prefetched_leases), COUNTER(s, demand_leases), "wait_seconds", s.wait_seconds,
        "io", s.io, "instruction_set", s.instruction_set, "transport", s.transport);
}

#define ENTRY(name)                                                                                \
    { #name, core_##name, METH_VARARGS, NULL }

static PyMethodDef functions[] = {
    ENTRY(set_hooks),
    ENTRY(version),
    ENTRY(config_parse),
    ENTRY(config_load),
    ENTRY(config_training),
    ENTRY(open),
    ENTRY(close),
    ENTRY(configure),
    ENTRY(commit),
    ENTRY(sync),
    ENTRY(mpi_communicator),
    ENTRY(broadcast),
    ENTRY(wait),
    ENTRY(loss_scale),
    ENTRY(tensor_add),
    ENTRY(tensor_set_role),
    ENTRY(tensor_drop),
    ENTRY(tensor_query),
    ENTRY(access),
    ENTRY(with_leases),
    ENTRY(grad_add),
    ENTRY(borrow),
    ENTRY(grad_clear),
    ENTRY(step),
    ENTRY(stats),
    {0},
};

#define CONSTANT(name)                                                                             \
    { #name, OSP_##name }

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(ERROR_INPUT),   CONSTANT(ERROR_UNSUPPORTED),
    CONSTANT(ERROR_BUDGET),  CONSTANT(ERROR_IO),
    CONSTANT(ERROR_CORRUPT), CONSTANT(ERROR_RANKS),
    CONSTANT(LOG_WARNING),   CONSTANT(FP32),
    CONSTANT(BF16),          CONSTANT(FP16),
    CONSTANT(BYTES),         CONSTANT(DEVICE_CPU),
    CONSTANT(DEVICE_CUDA),   CONSTANT(WEIGHTS),
    CONSTANT(MASTER),        CONSTANT(EXP_AVG),
    CONSTANT(EXP_AVG_SQ),    CONSTANT(GRADIENT),
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "overspill._core",
                                        .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof constants / sizeof constants[0]; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) != 0)
            Py_CLEAR(module);
    return module;
}
