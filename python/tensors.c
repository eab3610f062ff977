/* The calls on tensors, for Python. Each releases the GIL. */
#include "python/bridge.h"

#include <dlpack/dlpack.h>

#include <stdlib.h>

static int to_extent(PyObject *item, void *extent) {
    return PyArg_Parse(item, "L", extent);
}

static int to_tensor(PyObject *item, void *id) {
    return PyArg_Parse(item, "I", id);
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
    return Py_BuildValue("NKKKN", PyBool_FromLong(status.has_gradient), (address)status.updates,
                         (address)status.shard_first, (address)status.shard_count,
                         PyBool_FromLong(status.resident));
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

FUNCTION(blob_put) {
    address data, bytes, stream;
    osp_blob blob;
    PARSE_AFTER_ENGINE("KKK", &data, &bytes, &stream);
    if (!CALL(osp_blob_put, (void *)data, bytes, (void *)stream, &blob))
        return NULL;
    return PyLong_FromUnsignedLongLong(blob);
}

FUNCTION(blob_take) {
    address blob, data, stream;
    PARSE_AFTER_ENGINE("KKK", &blob, &data, &stream);
    return none_if(CALL(osp_blob_take, blob, (void *)data, (void *)stream));
}

FUNCTION(blob_drop) {
    address blob;
    PARSE_AFTER_ENGINE("K", &blob);
    return none_if(CALL(osp_blob_drop, blob));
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

PyMethodDef tensor_functions[] = {
    ENTRY(tensor_add),
    ENTRY(tensor_set_role),
    ENTRY(tensor_drop),
    ENTRY(tensor_query),
    ENTRY(access),
    ENTRY(with_leases),
    ENTRY(grad_add),
    ENTRY(borrow),
    ENTRY(grad_clear),
    ENTRY(blob_put),
    ENTRY(blob_take),
    ENTRY(blob_drop),
    {0},
};
