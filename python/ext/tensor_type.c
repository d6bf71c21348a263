/* SPDX-License-Identifier: Apache-2.0 */
/* The methods and properties of tensorrail.Tensor. */
#include "ext.h"

static const struct tensor_facts *facts_of(PyObject *self)
{
    return &((struct tensor *)self)->is;
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure))
{
    struct trl_dtype dtype = facts_of(self)->dtype;
    return call_hook(HOOK_DTYPE, "(iii)", dtype.code, dtype.bits, dtype.lanes);
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    const struct tensor_facts *is = facts_of(self);
    PyObject *shape = PyTuple_New(is->ndim);
    for (int i = 0; shape && i < is->ndim; i++) {
        PyObject *length = PyLong_FromLongLong(is->shape[i]);
        if (!length || PyTuple_SetItem(shape, i, length))
            Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *get_device(PyObject *self, void *Py_UNUSED(closure))
{
    struct dl_device device = facts_of(self)->device;
    if (device.type == DL_CUDA)
        return PyUnicode_FromFormat("cuda:%d", device.index);
    return PyUnicode_FromString(device.type == DL_CPU ? "cpu" : "emulated");
}

static PyObject *get_gpu(PyObject *self, void *Py_UNUSED(closure))
{
    const struct tensor_facts *is = facts_of(self);
    return PyLong_FromLong(is->device.type == DL_CUDA && is->size ? is->device.index : -1);
}

static PyObject *get_pinned(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(tensor_is_pinned((struct tensor *)self));
}

static PyObject *tensor_dlpack_device(PyObject *self, PyObject *Py_UNUSED(args))
{
    return Py_BuildValue("ii", facts_of(self)->device.type, facts_of(self)->device.index);
}

static PyObject *tensor_repr(PyObject *self)
{
    PyObject *dtype = get_dtype(self, NULL);
    PyObject *shape = dtype ? get_shape(self, NULL) : NULL;
    PyObject *device = shape ? get_device(self, NULL) : NULL;
    PyObject *text = NULL;
    if (device)
        text = PyUnicode_FromFormat("<tensorrail.Tensor %U %R on %U%s>", dtype, shape, device,
                                    facts_of(self)->dead ? ", dead" : "");
    Py_XDECREF(dtype);
    Py_XDECREF(shape);
    Py_XDECREF(device);
    return text;
}

static void tensor_dealloc(PyObject *self)
{
    struct tensor *tensor = (struct tensor *)self;
    Py_XDECREF((PyObject *)tensor->region);
    Py_XDECREF(tensor->stream_of);
    Py_XDECREF(tensor->versioned);
    Py_XDECREF(tensor->owner);
    object_free(self);
}

static PyMethodDef methods[] = {
    {"__dlpack__", (PyCFunction)(void (*)(void))tensor_dlpack, METH_VARARGS | METH_KEYWORDS,
     "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"
     "A DLPack capsule over the same memory."},
    {"__dlpack_device__", tensor_dlpack_device, METH_NOARGS,
     "__dlpack_device__($self, /)\n--\n\nIts device, as DLPack numbers them."},
    {0},
};
static PyGetSetDef properties[] = {
    {"dtype", get_dtype, NULL, "A name, such as \"float32\" or \"bfloat16\".", NULL},
    {"shape", get_shape, NULL, "The length of each dimension.", NULL},
    {"device", get_device, NULL, "Such as \"cpu\" or \"cuda:0\".", NULL},
    {"_gpu", get_gpu, NULL, NULL, NULL},
    {"_pinned", get_pinned, NULL, NULL, NULL},
    {0},
};
static PyMemberDef members[] = {
    {"nbytes", T_ULONG, offsetof(struct tensor, is.size), READONLY, "Its size."},
    {"address", T_ULONG, offsetof(struct tensor, is.data), READONLY, "That of its first byte."},
    {"read_only", T_BOOL, offsetof(struct tensor, is.read_only), READONLY,
     "Whether it can only be a source."},
    {"dead", T_BOOL, offsetof(struct tensor, is.dead), READONLY, "Whether its sender sent None."},
    {"_stream_of", T_OBJECT, offsetof(struct tensor, stream_of), READONLY, NULL},
    {"_versioned", T_OBJECT, offsetof(struct tensor, versioned), READONLY, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_doc, "Contiguous memory with a dtype and a shape, as a receive or Node.alloc gives.\n\n"
                "It has DLPack, and on the host the buffer protocol, so any framework takes it\n"
                "without a copy. It stays valid after its node has closed."},
    {Py_tp_dealloc, tensor_dealloc},
    {Py_tp_repr, tensor_repr},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {SLOT_GET_BUFFER, tensor_get_buffer},
    {SLOT_RELEASE_BUFFER, tensor_release_buffer},
    {0},
};
PyType_Spec tensor_spec = {"tensorrail.Tensor", sizeof(struct tensor), 0, FINAL, slots};
