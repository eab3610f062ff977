/* Adam's hyperparameters and the stand-alone update, for Python. */
#include "python/bridge.h"

#include <stdlib.h>

int to_adam(PyObject *item, void *result) {
    osp_adam *a = result;
    int decoupled = 0, corrected = 0;
    int parsed = PyArg_ParseTuple(item, "dddddpp", &a->lr, &a->beta1, &a->beta2, &a->eps,
                                  &a->weight_decay, &decoupled, &corrected);
    a->decoupled_decay = decoupled;
    a->bias_correction = corrected;
    return parsed;
}

static int to_adam_tensor(PyObject *item, void *result) {
    osp_adam_tensor *t = result;
    address weights = 0, gradient = 0, exp_avg = 0, exp_avg_sq = 0, elements = 0, update = 0;
    int parsed = PyArg_ParseTuple(item, "iIKKKKKK", &t->dtype, &t->group, &elements, &update,
                                  &weights, &gradient, &exp_avg, &exp_avg_sq);
    t->elements = elements;
    t->update = update;
    /* NOLINTBEGIN(performance-no-int-to-ptr): PyTorch gives addresses as integers. */
    t->weights = (void *)weights;
    t->gradient = (void *)gradient;
    t->exp_avg = (float *)exp_avg;
    t->exp_avg_sq = (float *)exp_avg_sq;
    /* NOLINTEND(performance-no-int-to-ptr) */
    return parsed;
}

FUNCTION(adam_update) {
    PyObject *tensor_list, *group_list;
    unsigned threads;
    size_t count, group_count;
    PARSE("O!O!I", &PyList_Type, &tensor_list, &PyList_Type, &group_list, &threads);
    osp_adam *groups = to_array(group_list, sizeof *groups, to_adam, &group_count);
    osp_adam_tensor *tensors =
        groups ? to_array(tensor_list, sizeof *tensors, to_adam_tensor, &count) : NULL;
    bool updated = false;
    if (tensors) {
        PyThreadState *thread = PyEval_SaveThread();
        osp_status status = osp_adam_update(tensors, count, groups, group_count, threads);
        PyEval_RestoreThread(thread);
        updated = succeeded(status);
    }
    free(tensors);
    free(groups);
    return none_if(updated);
}

PyMethodDef adam_functions[] = {
    ENTRY(adam_update),
    {0},
};
