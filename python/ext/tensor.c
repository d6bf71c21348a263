/* SPDX-License-Identifier: Apache-2.0 */
/* Taking in tensors by the buffer protocol and DLPack. What is not plainly laid out is refused. */
#include "ext.h"

#include <stdlib.h>
#include <string.h>

#define BYTES ((struct trl_dtype){TRL_UINT, 8, 1})
#define NO_DTYPE ((struct trl_dtype){0})

enum outcome {
    FAILED,
    TAKEN,
    PERMUTED, /* taken, though not in row-major order */
    STRIDED,
    UNAVAILABLE /* this protocol cannot give it, and an exception says why */
};

/* Where an empty tensor lies, since to the library NULL means "anywhere". */
static _Alignas(256) char nowhere[1];

static enum outcome refused(const char *why)
{
    refuse(TRL_EINVAL, "%s", why);
    return FAILED;
}

static struct trl_dtype dtype_of_format(const char *format, Py_ssize_t item_size)
{
    static const struct {
        const char *letters;
        uint8_t code;
    } classes[] = {{"bhilqn", TRL_INT}, {"BHILQNc", TRL_UINT}, {"efd", TRL_FLOAT}, {"?", TRL_BOOL}};
    if (!format)
        return BYTES;
    format += *format && strchr(item_size == 1 ? "@=<>!" : "@=<", *format);
    if (!strcmp(format, "Zf") || !strcmp(format, "Zd"))
        return (struct trl_dtype){TRL_COMPLEX, (uint8_t)(8 * item_size), 1};
    for (size_t i = 0; *format && !format[1] && i < COUNT(classes); i++)
        if (strchr(classes[i].letters, *format))
            return (struct trl_dtype){classes[i].code, (uint8_t)(8 * item_size), 1};
    return NO_DTYPE;
}

static bool holds_objects(const char *format)
{
    for (bool in_name = false; format && *format; format++) {
        in_name ^= *format == ':';
        if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

/* Whether some order of the dimensions is row-major. The strides count in `unit`s of an element. */
static bool is_dense(const struct tensor_facts *is, const int64_t *strides, uint64_t unit)
{
    uint64_t placed = 0;
    for (int i = 0; i < is->ndim; i++) {
        if (is->shape[i] == 1)
            placed |= UINT64_C(1) << i;
        if (placed >> i & 1 || (uint64_t)strides[i] != unit)
            continue;
        placed |= UINT64_C(1) << i;
        unit *= (uint64_t)is->shape[i];
        i = -1;
    }
    return __builtin_popcountll(placed) == is->ndim;
}

static enum outcome read_buffer(const Py_buffer *view, struct tensor_facts *is)
{
    if (holds_objects(view->format))
        return refused("the array holds Python objects, which mean nothing in another process");
    if (view->ndim > TRL_DIMS_MAX)
        return refused("the tensor has over 32 dimensions");
    is->data = view->buf;
    is->size = (uint64_t)view->len;
    is->dtype = dtype_of_format(view->format, view->itemsize);
    is->read_only = view->readonly;
    is->ndim = view->ndim;
    for (int i = 0; i < view->ndim; i++)
        is->shape[i] = view->shape[i];
    if (PyBuffer_IsContiguous(view, 'C'))
        return TAKEN;
    return !view->suboffsets && is_dense(is, view->strides, (uint64_t)view->itemsize) ? PERMUTED
                                                                                      : STRIDED;
}

static enum outcome take_buffer(struct tensor *tensor, PyObject *object)
{
    Py_buffer view;
    /* While the memoryview lives, a bytearray or array cannot be resized. */
    tensor->owner = PyMemoryView_FromObject(object);
    if (!tensor->owner)
        return UNAVAILABLE;
    int flags = BUFFER_FORMAT | BUFFER_SHAPE | BUFFER_STRIDES | BUFFER_INDIRECT;
    if (PyObject_GetBuffer(tensor->owner, &view, flags))
        return FAILED;
    enum outcome outcome = read_buffer(&view, &tensor->is);
    PyBuffer_Release(&view);
    return outcome;
}

static enum outcome read_dlpack(const struct dl_tensor *from, struct tensor_facts *is)
{
    int32_t type = from->device.type;
    if (type == DL_CUDA || type == DL_CUDA_MANAGED)
        is->device = (struct dl_device){DL_CUDA, from->device.index};
    else if (type != DL_CPU && type != DL_CUDA_HOST)
        return refused("the tensor is on a device that is neither the host nor a CUDA GPU");
    if (from->ndim < 0 || from->ndim > TRL_DIMS_MAX)
        return refused("the tensor has over 32 dimensions");
    uint64_t count = 1, bits;
    bool ordered = true, absurd = false;
    for (int i = is->ndim = from->ndim; i--;) {
        int64_t length = is->shape[i] = from->shape[i];
        ordered &= !from->strides || length == 1 || (uint64_t)from->strides[i] == count;
        absurd |= length < 0 || __builtin_mul_overflow(count, (uint64_t)length, &count);
    }
    ordered |= !count;
    if (!ordered && !is_dense(is, from->strides, 1))
        return STRIDED;
    if (absurd || __builtin_mul_overflow(count, from->dtype.bits * from->dtype.lanes, &bits))
        return refused("the tensor's shape is impossible");
    if (bits && !from->data)
        return refused("the tensor has no memory, as when it is a meta tensor or was freed");
    is->data = bits ? (char *)from->data + from->offset : NULL;
    is->size = bits / 8 + (bits % 8 != 0);
    is->dtype = from->dtype;
    return ordered ? TAKEN : PERMUTED;
}

/* The capsule is kept as it is, so its own destructor gives the memory back. */
static enum outcome take_capsule(struct tensor *tensor, PyObject *capsule)
{
    tensor->owner = Py_NewRef(capsule);
    if (PyCapsule_IsValid(capsule, DL_LEGACY))
        return read_dlpack(PyCapsule_GetPointer(capsule, DL_LEGACY), &tensor->is);
    if (!PyCapsule_IsValid(capsule, DL_VERSIONED))
        return refused("__dlpack__ gave something other than a fresh DLPack capsule");
    const struct dl_versioned *from = PyCapsule_GetPointer(capsule, DL_VERSIONED);
    if (from->major != 1)
        return refused("the tensor uses a DLPack version other than 1");
    if (from->flags & DL_PADDED)
        return refused("the tensor's elements are padded to whole bytes; view it as uint8");
    tensor->is.read_only = from->flags & (DL_READ_ONLY | DL_COPIED); /* nobody sees a copy change */
    return read_dlpack(&from->tensor, &tensor->is);
}

static enum outcome take_export(struct tensor *tensor, PyObject *object)
{
    PyObject *export = call_hook(HOOK_EXPORT, "(O)", object);
    if (!export)
        return FAILED;
    PyObject *memory = PyTuple_GetItem(export, 0), *dtype = PyTuple_GetItem(export, 1);
    PyObject *stream_of = PyTuple_GetItem(export, 3), *versioned = PyTuple_GetItem(export, 4);
    struct tensor_facts *is = &tensor->is;
    enum outcome outcome =
        PyObject_CheckBuffer(memory) ? take_buffer(tensor, memory) : take_capsule(tensor, memory);
    if (outcome != FAILED && dtype != Py_None &&
        !PyArg_ParseTuple(dtype, "bb", &is->dtype.code, &is->dtype.bits))
        outcome = FAILED;
    is->read_only |= PyTuple_GetItem(export, 2) == Py_True;
    tensor->stream_of = stream_of == Py_None ? NULL : Py_NewRef(stream_of);
    tensor->versioned = versioned == Py_None ? NULL : Py_NewRef(versioned);
    Py_DECREF(export);
    return outcome;
}

void tensor_inherit(struct tensor *tensor, const struct tensor *from)
{
    tensor->stream_of = Py_XNewRef(from->stream_of);
    tensor->versioned = Py_XNewRef(from->versioned);
}

static enum outcome take_region(struct tensor *tensor, PyObject *object)
{
    struct handle *region = handle_of(object, &region_kind);
    if (!region)
        return FAILED;
    const struct tensor *inner = (struct tensor *)region->held;
    tensor->is = inner->is;
    tensor->owner = Py_NewRef(region->held);
    tensor_inherit(tensor, inner);
    tensor->region = (struct handle *)Py_NewRef(object);
    return TAKEN;
}

static enum outcome take(struct tensor *tensor, PyObject *object)
{
    if (handle_is(object, &region_kind))
        return take_region(tensor, object);
    if (PyObject_CheckBuffer(object)) {
        enum outcome outcome = take_buffer(tensor, object);
        if (outcome != UNAVAILABLE || !PyErr_ExceptionMatches(PyExc_Exception) ||
            PyMemoryView_Check(object))
            return outcome;
        PyErr_Clear();
    }
    return take_export(tensor, object);
}

static void flatten(struct tensor_facts *is)
{
    while (is->ndim > 1)
        is->shape[0] *= is->shape[--is->ndim];
    is->permuted = true;
}

/* NULL with no exception if its layout will not do. */
static struct tensor *tensor_if(PyObject *object, bool may_be_permuted)
{
    if (Py_IS_TYPE(object, tensor_type))
        return (struct tensor *)Py_NewRef(object);
    struct tensor *tensor = object_new(tensor_type);
    if (!tensor)
        return NULL;
    tensor->is.device.type = DL_CPU;
    enum outcome outcome = take(tensor, object);
    if (outcome == PERMUTED && may_be_permuted) {
        flatten(&tensor->is);
    } else if (outcome != TAKEN) {
        Py_DECREF((PyObject *)tensor);
        return NULL;
    }
    if (!tensor->is.size)
        tensor->is.data = nowhere;
    return tensor;
}

struct tensor *tensor_if_contiguous(PyObject *object)
{
    return tensor_if(object, false);
}

struct tensor *tensor_of(PyObject *object)
{
    struct tensor *tensor = tensor_if(object, false);
    if (!tensor && !PyErr_Occurred())
        refused("the tensor is not contiguous in row-major order; register the buffer that it "
                "views, and name its parts in `blocks`. A contiguous copy will do as a source, but "
                "what is written to a copy never reaches the original");
    return tensor;
}

struct tensor *tensor_at(void *data, uint64_t size, bool read_only, PyObject *owner)
{
    struct trl_tensor bytes = TRL_INIT(trl_tensor, .data = data, .size = size);
    struct tensor *tensor = tensor_over(&bytes, (struct dl_device){DL_CPU, 0}, owner);
    if (tensor) {
        tensor->pooled = false;
        tensor->is.read_only = read_only;
    }
    return tensor;
}

struct tensor *tensor_over(const struct trl_tensor *from, struct dl_device device, void *owner)
{
    struct tensor *tensor = object_new(tensor_type);
    if (!tensor)
        return NULL;
    struct tensor_facts *is = &tensor->is;
    tensor->owner = Py_NewRef((PyObject *)owner);
    tensor->pooled = true;
    is->data = from->size ? from->data : nowhere;
    is->size = from->size;
    is->device = device;
    is->dead = from->flags & TRL_TENSOR_DEAD;
    if (from->dtype.bits && !is->dead) {
        is->dtype = from->dtype;
        is->dtype.lanes += !is->dtype.lanes;
        is->ndim = (int)from->ndim;
        memcpy(is->shape, from->shape, sizeof(is->shape));
    } else {
        is->dtype = BYTES;
        is->ndim = 1;
        is->shape[0] = (int64_t)from->size;
    }
    return tensor;
}

bool tensor_describe(PyObject *object, struct node *node, bool writes, struct trl_tensor *out)
{
    if (!Py_IS_TYPE(object, tensor_type))
        return PyErr_Format(PyExc_TypeError, "expected a tensorrail.Tensor; use as_tensor");
    const struct tensor *tensor = (struct tensor *)object;
    const struct tensor_facts *is = &tensor->is;
    if (writes && is->read_only)
        return refuse(TRL_EACCESS, READ_ONLY);
    if (is->permuted)
        return refuse(TRL_EINVAL, "the region is a permuted view, so a value with a shape would be "
                                  "scrambled; move its bytes with read, write or a channel");
    if (!is->dtype.bits)
        return refuse(TRL_EINVAL, "DLPack has no dtype for this array, as when it is structured, "
                                  "big-endian or text; convert it, or pass array.view('uint8')");
    *out = TRL_INIT(trl_tensor, .flags = is->dead ? TRL_TENSOR_DEAD : 0, .dtype = is->dtype,
                    .ndim = (uint32_t)is->ndim, .data = is->data, .size = is->size);
    memcpy(out->shape, is->shape, sizeof(out->shape));
    if (tensor->region && tensor->region->node == node && is->size) {
        if (!handle_of(tensor->region, &region_kind))
            return false;
        out->region = tensor->region->raw;
    }
    return true;
}

struct dl_device device_named(const char *name)
{
    if (!strncmp(name, "cuda:", 5))
        return (struct dl_device){DL_CUDA, (int32_t)strtol(name + 5, NULL, 10)};
    return (struct dl_device){strcmp(name, "cpu") ? DL_OTHER : DL_CPU, 0};
}

static PyObject *py_as_tensor(PyObject *Py_UNUSED(module), PyObject *object)
{
    return (PyObject *)tensor_of(object);
}

static PyObject *py_as_dense(PyObject *Py_UNUSED(module), PyObject *object)
{
    struct tensor *tensor = tensor_if(object, true);
    if (!tensor && !PyErr_Occurred())
        refused("the view is not contiguous in any order of its dimensions: it skips, repeats or "
                "reverses elements. Register the buffer that it views, such as "
                "tensor.untyped_storage() or array.base, and name its parts in `blocks`");
    return (PyObject *)tensor;
}

PyMethodDef tensor_functions[] = {
    {"as_dense", py_as_dense, METH_O, NULL},
    {"as_tensor", py_as_tensor, METH_O,
     "as_tensor($module, tensor, /)\n--\n\n"
     "A Tensor over the memory of any contiguous tensor or Region, which it keeps alive."},
    {0},
};
