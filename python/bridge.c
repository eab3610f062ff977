/* Errors, log lines and lists, between C and Python. */
#include "python/bridge.h"

#include <stdlib.h>

static PyObject *make_error; /* (status, message) -> exception */
static PyObject *log_line;   /* (level, line) */

/* Paths in messages need not be UTF-8. */
static PyObject *call_with_text(PyObject *function, int number, const char *text) {
    return PyObject_CallFunction(function, "iN", number, PyUnicode_DecodeFSDefault(text));
}

bool succeeded(osp_status status) {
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

PyObject *none_if(bool success) {
    return success ? Py_BuildValue("") : NULL;
}

void *to_array(PyObject *list, size_t item_bytes, int (*convert)(PyObject *, void *),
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

PyMethodDef bridge_functions[] = {
    ENTRY(set_hooks),
    ENTRY(version),
    {0},
};
