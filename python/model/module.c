/* SPDX-License-Identifier: Apache-2.0 */
/* The module, the service's handle, and what publishing and pulling share. */
#include "binding.h"

const struct core_api *core;

RELEASE(models, trl_models_close)
const struct kind models_kind = {release_models, NULL, TRL_ESTOPPED, NODE_CLOSED};

int to_models(PyObject *object, void *out)
{
    return (*(struct handle **)out = core->handle_of(object, &models_kind)) != NULL;
}

bool borrow(PyObject *tuple, const struct kind *kind, struct borrowed *handles)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    *handles = (struct borrowed){tuple, (void **)PyMem_Calloc((size_t)count, sizeof(void *)), 0};
    if (!handles->raw)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        struct handle *handle = core->handle_of(PyTuple_GetItem(tuple, i), kind);
        if (!handle)
            return false;
        handle->users++;
        handles->raw[handles->count++] = handle->raw;
    }
    return true;
}

void give_back(struct borrowed *handles)
{
    for (size_t i = 0; i < handles->count; i++)
        ((struct handle *)PyTuple_GetItem(handles->tuple, (Py_ssize_t)i))->users--;
    PyMem_Free((void *)handles->raw);
}

PyObject *post(struct handle *handle, post_fn *function, void *arguments, PyObject *timeout,
               uint32_t flags, PyObject *held)
{
    struct trl_op_opts opts;
    struct op *op = core->op_new(handle->node, timeout, flags, NULL, &opts);
    if (!op || !core->handle_of(handle, handle->kind)) {
        Py_XDECREF((PyObject *)op);
        return NULL;
    }
    op->held[0] = Py_XNewRef(held);
    op->may_fail = true; /* the package waits for each, unless it is on its way out with an error */
    /* As in POST, the queue's share is counted first. */
    op->node->pending++;
    Py_INCREF((PyObject *)op);
    int status;
    WITHOUT_GIL(handle, status = function(raw, arguments, &opts, &op->raw));
    if (status) {
        op->node->pending--;
        Py_DECREF((PyObject *)op);
    }
    return core->op_posted(op, status);
}

FUNCTION(models_open)
{
    struct handle *node;
    trl_models *models;
    int status;
    if (!PyArg_ParseTuple(args, "O", &node) || !core->handle_of(node, core->node_kind))
        return NULL;
    WITHOUT_GIL(node, status = trl_models_open(raw, &models));
    if (status)
        return core->fail(status);
    return (PyObject *)core->handle_new(&models_kind, models, (struct node *)node, NULL);
}

PyMODINIT_FUNC PyInit__model(void);

PyMODINIT_FUNC PyInit__model(void)
{
    static PyMethodDef functions[] = {ROW(models_open), {0}};
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorrail._model",
                                            .m_size = -1, .m_methods = functions};
    core = PyCapsule_Import("tensorrail._core._api", 0);
    PyObject *module = core ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddFunctions(module, publish_functions) ||
                   PyModule_AddFunctions(module, pull_functions)))
        Py_CLEAR(module);
    return module;
}
