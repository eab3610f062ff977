/* Errors, log lines and lists, between C and Python. */
#include "python/bridge.h"

#include <stdlib.h>

static PyObject *make_error; /* (status, message) -> exception */
static PyObject *log_line;   /* (level, line) */

void raise_error(osp_status status, const char *message) {
    /* Paths in messages need not be UTF-8. */
    PyObject *error =
        PyObject_CallFunction(make_error, "iN", (int)status, PyUnicode_DecodeFSDefault(message));
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
}

bool succeeded(osp_status status) {
    /* A signal handler may have raised its own. */
    if (status != OSP_OK && !PyErr_Occurred())
        raise_error(status, osp_last_error());
    return status == OSP_OK;
}

PyObject *call_back(PyObject *function, const char *format, ...) {
    PyObject *type, *value, *traceback; /* a signal handler's exception may be waiting */
    PyErr_Fetch(&type, &value, &traceback);
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *result = arguments ? PyObject_CallObject(function, arguments) : NULL;
    if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        PyErr_SetInterrupt();
    } else if (!result) {
        PyErr_WriteUnraisable(function);
    }
    Py_XDECREF(arguments);
    PyErr_Restore(type, value, traceback);
    return result;
}

static void forward_log(void *context, osp_log_level level, const char *line) {
    (void)context;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF(call_back(log_line, "(iN)", (int)level, PyUnicode_DecodeFSDefault(line)));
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
