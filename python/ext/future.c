/* SPDX-License-Identifier: Apache-2.0 */
/* An op as one of asyncio's futures. What needs an event loop is in _future.py. */
#include "ext.h"

static PyObject *forward(const char *name, PyObject *self, PyObject *args, PyObject *keywords)
{
    PyObject *function = call_hook(HOOK_FUTURE, "(s)", name);
    PyObject *first = function ? PyTuple_Pack(1, self) : NULL;
    PyObject *all = first && args ? PySequence_Concat(first, args) : Py_XNewRef(first);
    PyObject *result = all ? PyObject_Call(function, all, keywords) : NULL;
    Py_XDECREF(all);
    Py_XDECREF(first);
    Py_XDECREF(function);
    return result;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it takes the return type for a product */
#define FORWARD(name)                                                                              \
    PyObject *future_##name(PyObject *self, PyObject *args, PyObject *keywords)                    \
    {                                                                                              \
        return forward(#name, self, args, keywords);                                               \
    }
/* NOLINTEND(bugprone-macro-parentheses) */
FUTURE_METHODS(FORWARD)

PyObject *future_await(PyObject *self)
{
    return forward("await_op", self, NULL, NULL);
}

PyObject *future_blocking(PyObject *self, void *Py_UNUSED(closure))
{
    return forward("blocking", self, NULL, NULL);
}
