/* Shared by the module's files. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <overspill/overspill.h>

/* A communicator that calls the methods of a Python object, and holds a reference to it. */
bool communicator_from_object(PyObject *object, osp_communicator *made);
