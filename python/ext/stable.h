/* SPDX-License-Identifier: Apache-2.0 */
/* CPython's stable ABI, as of 3.10, and the buffer protocol. */
#ifndef TRL_PYTHON_STABLE_H
#define TRL_PYTHON_STABLE_H

/* Use no format with a "#": built with the headers of 3.13 or later, it fails on earlier ones. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <structmember.h>

/* From 3.12 the headers take these for immortal, whichever ABI is asked for. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* 3.11 added the buffer protocol to the stable ABI just as 3.10 exports it, and 3.10 will not
 * change any more. Only its declarations are hidden at this level. */
typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    Py_ssize_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;

PyAPI_FUNC(int) PyObject_CheckBuffer(PyObject *object);
PyAPI_FUNC(int) PyObject_GetBuffer(PyObject *object, Py_buffer *view, int flags);
PyAPI_FUNC(int) PyBuffer_IsContiguous(const Py_buffer *view, char order);
PyAPI_FUNC(void) PyBuffer_Release(Py_buffer *view);

enum {
    BUFFER_SIMPLE = 0,
    BUFFER_WRITABLE = 0x1,
    BUFFER_FORMAT = 0x4,
    BUFFER_SHAPE = 0x8,
    BUFFER_STRIDES = 0x10,
    BUFFER_FORTRAN = 0x40,
    BUFFER_INDIRECT = 0x100,
    SLOT_GET_BUFFER = 1,
    SLOT_RELEASE_BUFFER = 2,
};

#endif
