/* Shared by the module's files. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <overspill/overspill.h>

typedef unsigned long long address;

#define FUNCTION(name)                                                                             \
    static PyObject *core_##name(PyObject *module __attribute__((unused)), PyObject *args)

#define PARSE(...)                                                                                 \
    if (!PyArg_ParseTuple(args, __VA_ARGS__))                                                      \
    return NULL

#define ENTRY(name)                                                                                \
    { #name, core_##name, METH_VARARGS, NULL }

/* Each file lists its own functions, and module.c adds the lists. */
extern PyMethodDef adam_functions[], bridge_functions[], checkpoint_functions[], config_functions[],
    communicator_functions[], engine_functions[], tensor_functions[], thread_pool_functions[];

/* ---- bridge.c ---- */

/* Returns whether `status` is a success; if not, an exception is set. */
bool succeeded(osp_status status);
void raise_error(osp_status status, const char *message);

/* Calls Python, with the GIL, from inside a call on the library, which no exception can cross.
 * `format` makes a tuple. Returns NULL after an exception; a Ctrl-C is raised again later. */
PyObject *call_back(PyObject *function, const char *format, ...);

PyObject *none_if(bool success);

/* Converts each item of a list into a new array, which the caller frees. */
void *to_array(PyObject *list, size_t item_bytes, int (*convert)(PyObject *, void *),
               size_t *count);

/* ---- adam.c ---- */

int to_adam(PyObject *item, void *result);

/* ---- config.c ---- */

int to_config(PyObject *capsule, void *config);

/* ---- communicator.c ---- */

/* A communicator that calls the methods of a Python object, and holds a reference to it. */
bool communicator_from_object(PyObject *object, osp_communicator *made);

/* ---- sockets.c ---- */

/* A communicator that takes over a list of sockets, by rank, with None for this rank. */
bool communicator_from_sockets(PyObject *list, double timeout_s, osp_communicator *made);

/* ---- engine.c ---- */

/* Guarded by the GIL. */
typedef struct {
    osp_engine *engine;
    int calls; /* running without the GIL */
} handle;

int to_handle(PyObject *capsule, void *result);
PyThreadState *begin_call(handle *self);
bool end_call(handle *self, PyThreadState *thread, osp_status status);

/* Parses the arguments that follow the engine. */
#define PARSE_AFTER_ENGINE(format, ...)                                                            \
    handle *self;                                                                                  \
    PyThreadState *thread;                                                                         \
    PARSE("O&" format, to_handle, &self, ##__VA_ARGS__)

/* Is true if function(engine, ...) succeeded. */
#define CALL(function, ...)                                                                        \
    (thread = begin_call(self), end_call(self, thread, function(self->engine, ##__VA_ARGS__)))
