/* SPDX-License-Identifier: Apache-2.0 */
/* Lists of blocks and of ranges, from rows of Python integers or from an integer array. */
#include "ext.h"

#include <string.h>

#define WIDTH(type) (sizeof(struct type) / sizeof(uint64_t))

const struct row_kind block_rows = {"block",
                                    WIDTH(trl_block),
                                    WIDTH(trl_strided_block),
                                    TRL_BLOCKS_MAX,
                                    "(local offset, offset in the grant, size), or of those and "
                                    "(count, local stride, remote stride)",
                                    "(n, 3) or (n, 6)"};
const struct row_kind range_rows = {"range",        WIDTH(trl_range), WIDTH(trl_range),
                                    TRL_RANGES_MAX, "(offset, size)", "(n, 2)"};

static bool make_room(const struct row_kind *kind, struct rows *rows)
{
    if (rows->count > kind->most)
        return refuse(TRL_ELIMIT, "a list has at most %zu %ss, not %zu", kind->most, kind->name,
                      rows->count);
    rows->first = rows->copy = PyMem_Malloc(rows->count * rows->width * sizeof(uint64_t) + 1);
    return rows->copy || PyErr_NoMemory();
}

static bool read_row(PyObject *given, size_t index, const struct row_kind *kind, struct rows *rows)
{
    PyObject *row = PySequence_Check(given) ? PySequence_Tuple(given) : NULL;
    size_t width = row ? (size_t)PyTuple_Size(row) : 0;
    bool read = width == kind->narrow || width == kind->wide;
    if (!read && !PyErr_Occurred())
        refuse(TRL_EINVAL, "%s %zu is not a row of %s", kind->name, index, kind->row);
    else if (read && index && width != rows->width)
        read = refuse(TRL_EINVAL,
                      "block %zu has %zu numbers, and those before it %zu; among strided "
                      "blocks, give a plain one a count of 1",
                      index, width, rows->width);
    if (read && !index) {
        rows->width = width;
        read = make_room(kind, rows);
    }
    for (size_t i = 0; read && i < width; i++)
        read = to_u64(PyTuple_GetItem(row, (Py_ssize_t)i), &rows->copy[index * width + i]);
    Py_XDECREF(row);
    return read;
}

static bool read_list(PyObject *given, const struct row_kind *kind, struct rows *rows)
{
    PyObject *list = PySequence_Tuple(given);
    bool read = list;
    rows->count = list ? (size_t)PyTuple_Size(list) : 0;
    for (size_t i = 0; read && i < rows->count; i++)
        read = read_row(PyTuple_GetItem(list, (Py_ssize_t)i), i, kind, rows);
    Py_XDECREF(list);
    return read;
}

/* Returns all the numbers or-ed together. */
static inline __attribute__((always_inline)) uint64_t widen(const char *from, size_t width,
                                                            size_t count, uint64_t *to)
{
    uint64_t all = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t number = 0;
        memcpy(&number, from + i * width, width);
        all |= number;
        if (to)
            to[i] = number;
    }
    return all;
}

static bool read_array(const struct tensor_facts *is, const struct row_kind *kind,
                       struct rows *rows)
{
    size_t bytes = is->dtype.bits / 8, width = is->ndim == 2 ? (size_t)is->shape[1] : 0;
    /* An array that was made from an empty list has floats, and one dimension. */
    if (is->ndim == 1 && !is->size)
        return true;
    if (is->dtype.code > TRL_UINT || is->dtype.lanes != 1 || !bytes || bytes & (bytes - 1) ||
        bytes > sizeof(uint64_t))
        return refuse(TRL_EINVAL, "the array of %ss must hold native integers, such as int64",
                      kind->name);
    if (width != kind->narrow && width != kind->wide)
        return refuse(TRL_EINVAL, "the array of %ss needs the shape %s: rows of %s", kind->name,
                      kind->shape, kind->row);
    rows->count = (size_t)is->shape[0];
    rows->width = width;
    if (bytes == sizeof(uint64_t) && (uintptr_t)is->data % bytes == 0)
        rows->first = is->data;
    else if (!make_room(kind, rows))
        return false;
    uint64_t all;
    PyThreadState *thread = rows->count > LONG_LIST ? PyEval_SaveThread() : NULL;
    if (!rows->copy)
        all = widen(is->data, sizeof(uint64_t), width * rows->count, NULL);
    else if (bytes == sizeof(uint32_t))
        all = widen(is->data, sizeof(uint32_t), width * rows->count, rows->copy);
    else
        all = widen(is->data, bytes, width * rows->count, rows->copy);
    if (thread)
        PyEval_RestoreThread(thread);
    if (is->dtype.code == TRL_INT && all >> (is->dtype.bits - 1))
        return refuse(TRL_EINVAL, "the array of %ss holds a negative number, as after overflow",
                      kind->name);
    return true;
}

bool rows_read(PyObject *object, const struct row_kind *kind, struct rows *rows)
{
    static const uint64_t no_rows;
    *rows = (struct rows){.first = &no_rows, .width = kind->narrow};
    if (PyList_Check(object) || PyTuple_Check(object) ||
        (!PyObject_CheckBuffer(object) && !PyObject_HasAttrString(object, "__dlpack__")))
        return read_list(object, kind, rows);
    struct tensor *array = tensor_if_contiguous(object);
    if (array ? array->is.device.type != DL_CPU : !PyErr_Occurred()) {
        PyObject *copy = call_hook(HOOK_ON_HOST, "(O)", object);
        Py_XDECREF((PyObject *)array);
        array = copy ? tensor_of(copy) : NULL;
        Py_XDECREF(copy);
    }
    rows->array = array;
    if (array && array->is.device.type != DL_CPU)
        return refuse(TRL_EINVAL, "the array of %ss must be in host memory", kind->name);
    return array && read_array(&array->is, kind, rows);
}

void rows_free(struct rows *rows)
{
    Py_XDECREF((PyObject *)rows->array);
    if (rows->copy)
        PyMem_Free(rows->copy);
}

bool blocks_are_strided(const struct rows *blocks)
{
    return blocks->width == block_rows.wide;
}

static bool is_long(const struct rows *blocks)
{
    const struct trl_strided_block *strided = blocks->first;
    uint64_t count = blocks->count;
    for (size_t i = 0; blocks_are_strided(blocks) && i < blocks->count && count <= LONG_LIST; i++)
        count += strided[i].count;
    return count > LONG_LIST;
}

bool plan_of(const struct rows *blocks, trl_plan **plan)
{
    PyThreadState *thread = is_long(blocks) ? PyEval_SaveThread() : NULL;
    int status = blocks_are_strided(blocks)
                     ? trl_plan_create_strided(blocks->first, blocks->count, plan)
                     : trl_plan_create(blocks->first, blocks->count, plan);
    if (thread)
        PyEval_RestoreThread(thread);
    return !status || fail(status);
}
