/* Saving, loading and exporting, for Python. */
#include "python/bridge.h"

#include <stdlib.h>

typedef struct {
    PyObject *accept, *progress;
    PyObject *objection;
} callbacks;

static void forward_progress(void *context, const char *stage, double fraction) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF(call_back(((callbacks *)context)->progress, "(sd)", stage, fraction));
    PyGILState_Release(gil);
}

/* The extras stay C's, so Python copies what it keeps. */
static PyObject *describe_extras(const osp_extra *extras, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        const osp_extra *e = &extras[i];
        PyObject *item = Py_BuildValue("issy#N", e->kind, e->name, e->type, (const char *)e->shape,
                                       (Py_ssize_t)(e->dimensions * sizeof *e->shape),
                                       PyLong_FromVoidPtr((void *)e->data));
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0)
            Py_CLEAR(list);
    }
    return list;
}

static const char *forward_accept(void *context, const char *folder, const osp_extra *extras,
                                  size_t count) {
    callbacks *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    self->objection = call_back(self->accept, "(yN)", folder, describe_extras(extras, count));
    const char *objection = !self->objection             ? "its extras could not be read"
                            : self->objection == Py_None ? NULL
                                                         : PyBytes_AsString(self->objection);
    PyGILState_Release(gil);
    return objection;
}

static int to_tag(PyObject *item, void *tag) {
    *(const char **)tag = NULL;
    return item == Py_None || PyArg_Parse(item, "y", tag);
}

static int to_entry(PyObject *item, void *result) {
    osp_entry *entry = result;
    return PyArg_ParseTuple(item, "sIz", &entry->name, &entry->tensor, &entry->element_type);
}

static int to_extra(PyObject *item, void *result) {
    osp_extra *extra = result;
    Py_ssize_t shape_bytes = 0;
    PyObject *data;
    if (!PyArg_ParseTuple(item, "issy#O!", &extra->kind, &extra->name, &extra->type, &extra->shape,
                          &shape_bytes, &PyLong_Type, &data))
        return 0;
    extra->dimensions = (size_t)shape_bytes / sizeof *extra->shape;
    extra->data = PyLong_AsVoidPtr(data);
    return 1;
}

typedef osp_status (*checkpoint_call)(osp_engine *, const char *, const char *,
                                      const osp_checkpoint_options *);

static PyObject *call_with_options(checkpoint_call call, PyObject *args) {
    const char *folder, *tag;
    PyObject *entry_list, *extra_list;
    int skip_frozen, keep_latest, weights_only, partial;
    callbacks hooks = {0};
    PARSE_AFTER_ENGINE("yO&(O!O!ppppOO)", &folder, to_tag, &tag, &PyList_Type, &entry_list,
                       &PyList_Type, &extra_list, &skip_frozen, &keep_latest, &weights_only,
                       &partial, &hooks.progress, &hooks.accept);
    osp_checkpoint_options options = {
        .skip_frozen = skip_frozen,
        .keep_latest = keep_latest,
        .weights_only = weights_only,
        .partial = partial,
        .progress = forward_progress,
        .accept = forward_accept,
        .context = &hooks,
    };
    osp_entry *entries = to_array(entry_list, sizeof *entries, to_entry, &options.entry_count);
    osp_extra *extras =
        entries ? to_array(extra_list, sizeof *extras, to_extra, &options.extra_count) : NULL;
    options.entries = entries;
    options.extras = extras;
    bool done = extras && CALL(call, folder, tag, &options);
    Py_XDECREF(hooks.objection);
    free(entries);
    free(extras);
    return none_if(done);
}

static osp_status export_untagged(osp_engine *engine, const char *file, const char *tag,
                                  const osp_checkpoint_options *options) {
    (void)tag;
    return osp_export(engine, file, options);
}

FUNCTION(save) {
    return call_with_options(osp_save, args);
}

FUNCTION(load) {
    return call_with_options(osp_load, args);
}

FUNCTION(export) {
    return call_with_options(export_untagged, args);
}

PyMethodDef checkpoint_functions[] = {
    ENTRY(save),
    ENTRY(load),
    ENTRY(export),
    {0},
};
