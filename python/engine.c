/* The calls on a whole engine, for Python. Each releases the GIL. */
#include "python/bridge.h"

#include <stdlib.h>

static bool signal_raised(void *context) {
    (void)context;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(gil);
    return raised;
}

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

int to_handle(PyObject *capsule, void *result) {
    handle *self = *(handle **)result = PyCapsule_GetPointer(capsule, "osp_engine");
    if (self && !self->engine)
        raise_error(OSP_ERROR_INPUT, "this Overspill engine has been closed");
    return self && self->engine;
}

PyThreadState *begin_call(handle *self) {
    self->calls++;
    return PyEval_SaveThread();
}

bool end_call(handle *self, PyThreadState *thread, osp_status status) {
    PyEval_RestoreThread(thread);
    self->calls--;
    return succeeded(status);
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

FUNCTION(is_in_use) {
    PyObject *capsule;
    PARSE("O", &capsule);
    const handle *self = PyCapsule_GetPointer(capsule, "osp_engine");
    return self ? PyBool_FromLong(self->calls > 0) : NULL;
}

FUNCTION(close) {
    PyObject *capsule;
    PARSE("O", &capsule);
    handle *self = PyCapsule_GetPointer(capsule, "osp_engine");
    if (!self)
        return NULL;
    if (self->calls > 0)
        return PyErr_Format(PyExc_RuntimeError, "the engine is in use, so it cannot be closed");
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

FUNCTION(grad_divide) {
    double divisor;
    PARSE_AFTER_ENGINE("d", &divisor);
    return none_if(CALL(osp_grad_divide, divisor));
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

static PyObject *waits_of(const double *seconds) {
    return Py_BuildValue("{sdsdsdsd}", "disk", seconds[OSP_WAIT_DISK], "copies",
                         seconds[OSP_WAIT_COPIES], "ranks", seconds[OSP_WAIT_RANKS], "update",
                         seconds[OSP_WAIT_UPDATE]);
}

FUNCTION(stats) {
    osp_statistics s;
    PARSE_AFTER_ENGINE("");
    if (!CALL(osp_stats, &s))
        return NULL;
    return Py_BuildValue(
        "{sNsNsNsKsKsKsKsKsKsKsKsKsKsdsNsssssssN}", "device", usage_of(s.tiers[OSP_TIER_DEVICE]),
        "host", usage_of(s.tiers[OSP_TIER_HOST]), "disk", usage_of(s.tiers[OSP_TIER_DISK]),
        COUNTER(s, disk_read_bytes), COUNTER(s, disk_written_bytes), COUNTER(s, uploaded_bytes),
        COUNTER(s, downloaded_bytes), COUNTER(s, sent_in_node_bytes),
        COUNTER(s, sent_off_node_bytes), COUNTER(s, applied_steps), COUNTER(s, skipped_steps),
        COUNTER(s, prefetched_leases), COUNTER(s, demand_leases), "wait_seconds", s.wait_seconds,
        "waits", waits_of(s.seconds_by_cause), "io", s.io, "instruction_set", s.instruction_set,
        "transport", s.transport, "swap_folder",
        s.swap_folder ? PyUnicode_DecodeFSDefault(s.swap_folder) : Py_BuildValue(""));
}

PyMethodDef engine_functions[] = {
    ENTRY(open),        ENTRY(is_in_use), ENTRY(close), ENTRY(configure),
    ENTRY(commit),      ENTRY(sync),      ENTRY(wait),  ENTRY(loss_scale),
    ENTRY(grad_divide), ENTRY(step),      ENTRY(stats), {0},
};
