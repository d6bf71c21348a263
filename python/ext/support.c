/* SPDX-License-Identifier: Apache-2.0 */
/* Errors, arguments, and calls into the package's Python files. */
#include "ext.h"

#include <stdlib.h>
#include <string.h>

#define SECONDS_MAX 9e9 /* as nanoseconds, this still fits */

static PyObject *hooks[HOOKS];

PyObject *set_hooks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args), PyObject *keywords)
{
    static const char *const names[HOOKS] = {
        [HOOK_ERROR] = "error",   [HOOK_EXPORT] = "export", [HOOK_ON_HOST] = "on_host",
        [HOOK_STREAM] = "stream", [HOOK_WRITE] = "write",   [HOOK_VIEW_GUARD] = "view_guard",
        [HOOK_DTYPE] = "dtype",   [HOOK_REPLY] = "reply",   [HOOK_FUTURE] = "future",
    };
    for (int i = 0; i < HOOKS; i++) {
        PyObject *function = keywords ? PyDict_GetItemString(keywords, names[i]) : NULL;
        if (!function)
            return PyErr_Format(PyExc_TypeError, "set_hooks() needs the argument '%s'", names[i]);
        PyObject *old = hooks[i];
        hooks[i] = Py_NewRef(function);
        Py_XDECREF(old);
    }
    Py_RETURN_NONE;
}

PyObject *call_hook(enum hook hook, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *result = args ? PyObject_CallObject(hooks[hook], args) : NULL;
    Py_XDECREF(args);
    return result;
}

PyObject *raise_object(PyObject *error)
{
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

static PyObject *raise_status(int status, PyObject *message)
{
    return message ? raise_object(call_hook(HOOK_ERROR, "(iN)", status, message)) : NULL;
}

PyObject *fail(int status)
{
    return status == RAISED ? NULL : raise_status(status, text_of(trl_last_error()));
}

PyObject *refuse(int status, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *message = PyUnicode_FromFormatV(format, values);
    va_end(values);
    return raise_status(status, message);
}

PyObject *none_or_fail(int status)
{
    return status < 0 ? fail(status) : Py_NewRef(Py_None);
}

PyObject *text_of(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

PyObject *taken_text(int status, char **text)
{
    PyObject *result = status < 0 ? fail(status) : text_of(*text);
    free(*text);
    return result;
}

void append(PyObject **list, PyObject *item)
{
    if (*list && (!item || PyList_Append(*list, item)))
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

const char **strings_of(PyObject *tuple)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    const char **strings = count < 0 ? NULL : PyMem_Calloc((size_t)count + 1, sizeof(*strings));
    if (!strings && count >= 0)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; strings && i < count; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(tuple, i), "s", &strings[i])) {
            PyMem_Free((void *)strings);
            return NULL;
        }
    }
    return strings;
}

void *object_new(PyTypeObject *type)
{
    return PyType_GenericAlloc(type, 0);
}

void object_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF((PyObject *)type);
}

int to_u64(PyObject *object, void *out)
{
    PyObject *number = PyNumber_Index(object);
    if (!number)
        return 0;
    uint64_t value = *(uint64_t *)out = PyLong_AsUnsignedLongLong(number);
    bool fits = value != UINT64_MAX || !PyErr_Occurred();
    if (!fits) {
        PyErr_Clear();
        refuse(TRL_EINVAL, "%S is negative or too large; use 0 to 2**64 - 1", number);
    }
    Py_DECREF(number);
    return fits;
}

int to_path(PyObject *object, void *out)
{
    return object == Py_None || PyArg_Parse(object, "y", out);
}

int to_wait(PyObject *object, void *out)
{
    double seconds = object && object != Py_None ? PyFloat_AsDouble(object) : SECONDS_MAX;
    if (seconds >= 0) {
        *(int64_t *)out = seconds < SECONDS_MAX ? (int64_t)(seconds * 1e9) : TRL_FOREVER;
        return 1;
    }
    if (!PyErr_Occurred())
        refuse(TRL_EINVAL, "%R is not a time; give seconds from 0 to math.inf, or None", object);
    return 0;
}

int to_deadline(PyObject *object, void *out)
{
    int64_t *timeout = out;
    *timeout = 0;
    if (!object || object == Py_None)
        return 1;
    if (!to_wait(object, timeout))
        return 0;
    *timeout += !*timeout; /* to the library, 0 is the default */
    return 1;
}

/* A name becomes its 64-bit FNV-1a hash, which is the same in every process and language. */
int to_topic(PyObject *object, void *out)
{
    uint64_t *topic = out;
    *topic = 0;
    if (!object || object == Py_None)
        return 1;
    if (!PyUnicode_Check(object))
        return to_u64(object, topic);
    Py_ssize_t size;
    const char *name = PyUnicode_AsUTF8AndSize(object, &size);
    *topic = UINT64_C(0xcbf29ce484222325);
    for (Py_ssize_t i = 0; name && i < size; i++)
        *topic = (*topic ^ (uint8_t)name[i]) * UINT64_C(0x100000001b3);
    return name != NULL;
}

static int position_of(struct signature *signature, PyObject *keyword)
{
    for (int i = 0; i < PARAMETERS_MAX; i++)
        if (signature->interned[i] == keyword)
            return i;
    for (int i = 0; i < PARAMETERS_MAX && signature->names[i]; i++) {
        if (PyUnicode_CompareWithASCIIString(keyword, signature->names[i]))
            continue;
        Py_XDECREF(signature->interned[i]);
        signature->interned[i] = Py_NewRef(keyword);
        return i;
    }
    return -1;
}

bool parse(struct signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
           PyObject **out)
{
    const char *function = signature->function;
    if (count > signature->positional)
        return PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional arguments, not %zd",
                            function, signature->positional, count);
    for (Py_ssize_t i = 0; i < count; i++)
        out[i] = args[i];
    for (Py_ssize_t i = keywords ? PyTuple_Size(keywords) : 0; i--;) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        int position = position_of(signature, keyword);
        if (position < 0 || out[position])
            return PyErr_Format(PyExc_TypeError, "%s() got %s argument %R", function,
                                position < 0 ? "an unexpected" : "two values for the", keyword);
        out[position] = args[count + i];
    }
    for (int i = 0; i < PARAMETERS_MAX && signature->names[i]; i++) {
        if (i < signature->required && !out[i])
            return PyErr_Format(PyExc_TypeError, "%s() needs the argument '%s'", function,
                                signature->names[i]);
        if (i >= signature->required && out[i] == Py_None)
            out[i] = NULL;
    }
    return true;
}
