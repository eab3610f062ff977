/* Lets a Python object serve as a communicator. The engine calls it from any thread. */
#include "python/bridge.h"

#include <stdio.h>

static const char *take_exception(void) {
    static _Thread_local char cause[400];
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *text = PyObject_Repr(value ? value : type);
    const char *utf8 = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    snprintf(cause, sizeof cause, "%s", utf8 ? utf8 : "an unknown exception");
    PyErr_Clear();
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return cause;
}

/* A signal handler's exception may be waiting while the engine tells the other ranks of it. */
typedef struct {
    PyGILState_STATE gil;
    PyObject *type, *value, *traceback;
} visit;

static visit enter_python(void) {
    visit state = {.gil = PyGILState_Ensure()};
    PyErr_Fetch(&state.type, &state.value, &state.traceback);
    return state;
}

static const char *leave_python(visit state, PyObject *result) {
    const char *failure = PyErr_Occurred() ? take_exception() : NULL;
    Py_XDECREF(result);
    PyErr_Restore(state.type, state.value, state.traceback);
    PyGILState_Release(state.gil);
    return failure;
}

static PyObject *view_of(const void *memory, size_t bytes) {
    return PyMemoryView_FromMemory((char *)memory, (Py_ssize_t)bytes, 0x200 /* PyBUF_WRITE */);
}

static size_t size_of(PyObject *object) {
    PyObject *size = PyObject_GetAttrString(object, "size");
    size_t ranks = size ? PyLong_AsSize_t(size) : 0;
    Py_XDECREF(size);
    return ranks;
}

static const char *all_gather(void *object, void *buffer, size_t bytes) {
    visit state = enter_python();
    return leave_python(state, PyObject_CallMethod(object, "all_gather", "N",
                                                   view_of(buffer, bytes * size_of(object))));
}

static const char *all_to_all(void *object, const void *send, void *receive, size_t bytes) {
    visit state = enter_python();
    bytes *= size_of(object);
    return leave_python(state, PyObject_CallMethod(object, "all_to_all", "NN", view_of(send, bytes),
                                                   view_of(receive, bytes)));
}

static const char *broadcast(void *object, void *buffer, size_t bytes, int root) {
    visit state = enter_python();
    return leave_python(
        state, PyObject_CallMethod(object, "broadcast", "Ni", view_of(buffer, bytes), root));
}

static const char *split(void *object, const int *colors, double timeout_s,
                         osp_communicator *part) {
    visit state = enter_python();
    PyObject *made = PyObject_CallMethod(
        object, "split", "Nd", view_of(colors, size_of(object) * sizeof *colors), timeout_s);
    if (made && PyList_Check(made))
        communicator_from_sockets(made, timeout_s, part);
    else if (made)
        communicator_from_object(made, part);
    return leave_python(state, made);
}

static void close_object(void *object) {
    leave_python(enter_python(), object);
}

bool communicator_from_object(PyObject *object, osp_communicator *made) {
    PyObject *rank = PyObject_GetAttrString(object, "rank");
    if (!rank)
        return false;
    Py_INCREF(object);
    *made = (osp_communicator){
        .rank = (int)PyLong_AsLong(rank),
        .size = (int)size_of(object),
        .context = object,
        .split = split,
        .all_gather = all_gather,
        .all_to_all = all_to_all,
        .broadcast = broadcast,
        .close = close_object,
    };
    Py_DECREF(rank);
    return true;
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

PyMethodDef communicator_functions[] = {
    ENTRY(mpi_communicator),
    ENTRY(broadcast),
    {0},
};
