/* SPDX-License-Identifier: Apache-2.0 */
/* Pulls: opening one, what it offers, reading slices, and confirming them. */
#include "binding.h"

RELEASE(pull, trl_pull_close)
static const struct kind pull_kind = {release_pull, NULL, TRL_EINVAL, "the source has been closed"};

static int to_pull(PyObject *object, void *out)
{
    return (*(struct handle **)out = core->handle_of(object, &pull_kind)) != NULL;
}

struct opening {
    struct trl_pull_opts opts;
    trl_pull *pull;
};

static int post_open(void *models, void *arguments, const struct trl_op_opts *opts, trl_op **op)
{
    struct opening *opening = arguments;
    return trl_pull_open(models, &opening->opts, opts, &opening->pull, op);
}

/* Returns the pull and its op. `runs` is empty, or has 64 bits for each peer. */
FUNCTION(pull_open)
{
    struct handle *models;
    PyObject *tuple, *runs, *timeout, *op = NULL;
    struct opening opening = {.opts = TRL_INIT(trl_pull_opts)};
    struct trl_pull_opts *opts = &opening.opts;
    int exact;
    if (!PyArg_ParseTuple(args, "O&O!zkpSsO&O", to_models, &models, &PyTuple_Type, &tuple,
                          &opts->name, &opts->min_version, &exact, &runs, &opts->label,
                          core->to_wait, &opts->wait_ns, &timeout))
        return NULL;
    struct borrowed peers;
    if (borrow(tuple, core->peer_kind, &peers)) {
        opts->flags = exact ? TRL_PULL_EXACT : 0;
        opts->peers = (trl_peer *const *)peers.raw;
        opts->peer_count = peers.count;
        if ((size_t)PyBytes_Size(runs) == peers.count * sizeof(uint64_t))
            opts->runs = (const void *)PyBytes_AsString(runs);
        op = post(models, post_open, &opening, timeout, 0, NULL);
    }
    give_back(&peers);
    if (!op)
        return NULL;
    return Py_BuildValue("NN", core->handle_new(&pull_kind, opening.pull, models->node, tuple), op);
}

FUNCTION(describe)
{
    struct handle *pull;
    struct trl_pull_info info = TRL_INIT(trl_pull_info);
    int status;
    if (!PyArg_ParseTuple(args, "O&", to_pull, &pull))
        return NULL;
    WITHOUT_GIL(pull, status = trl_pull_describe(raw, &info));
    if (status)
        return core->fail(status);
    return Py_BuildValue("kkkk", info.version, info.manifest_id, info.weight_count,
                         info.bytes_from_pullers);
}

FUNCTION(run_of)
{
    struct handle *pull;
    struct trl_rank_info info = TRL_INIT(trl_rank_info);
    size_t rank;
    int status;
    if (!PyArg_ParseTuple(args, "O&k", to_pull, &pull, &rank))
        return NULL;
    WITHOUT_GIL(pull, status = trl_pull_rank(raw, rank, &info));
    return status ? core->fail(status) : PyLong_FromUnsignedLongLong(info.run);
}

static PyObject *weight_row(const struct trl_weight *weight)
{
    PyObject *shape = PyTuple_New(weight->ndim);
    for (uint32_t i = 0; shape && i < weight->ndim; i++) {
        PyObject *length = PyLong_FromUnsignedLongLong(weight->shape[i]);
        if (!length || PyTuple_SetItem(shape, i, length))
            Py_CLEAR(shape);
    }
    if (!shape)
        return NULL;
    Py_ssize_t size = (Py_ssize_t)weight->name_size;
    return Py_BuildValue(
        "INNNkk", weight->kind, PyUnicode_DecodeUTF8(weight->name, size, "surrogateescape"),
        PyUnicode_DecodeASCII(weight->dtype, (Py_ssize_t)strlen(weight->dtype), "backslashreplace"),
        shape, weight->size, weight->same_as);
}

static int describe_weights(trl_pull *pull, struct trl_weight *weights, size_t count)
{
    int status = TRL_OK;
    for (size_t i = 0; !status && i < count; i++) {
        weights[i] = TRL_INIT(trl_weight);
        status = trl_pull_weight(pull, i, &weights[i]);
    }
    return status;
}

FUNCTION(weights)
{
    struct handle *pull;
    size_t count;
    int status;
    if (!PyArg_ParseTuple(args, "O&k", to_pull, &pull, &count))
        return NULL;
    struct trl_weight *weights = PyMem_Calloc(count, sizeof(*weights));
    if (!weights)
        return PyErr_NoMemory();
    pull->users++; /* the names live in it */
    WITHOUT_GIL(pull, status = describe_weights(raw, weights, count));
    PyObject *list = status ? core->fail(status) : PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *row = weight_row(&weights[i]);
        if (!row || PyList_SetItem(list, (Py_ssize_t)i, row))
            Py_CLEAR(list);
    }
    pull->users--;
    PyMem_Free(weights);
    return list;
}

/* A table of slices is 64-bit words. Each slice has these, then a start and an extent of `NDIM`
 * words each. With none, it is the whole weight. */
enum {
    WEIGHT,
    REGION,
    OFFSET,
    NDIM,
    FIXED_WORDS
};

struct reading {
    struct trl_slice *slices;
    size_t count;
    uint32_t flags;
};

/* The slices point into the table. Free them with PyMem_Free, whatever this returns. */
static bool read_slices(const Py_buffer *table, const struct borrowed *regions, struct reading *out)
{
    const uint64_t *word = table->buf;
    size_t left = (size_t)table->len / sizeof(*word);
    out->slices = PyMem_Malloc(left / FIXED_WORDS * sizeof(*out->slices));
    if (!out->slices)
        return PyErr_NoMemory();
    while (left) {
        if (left < FIXED_WORDS || word[NDIM] > (left - FIXED_WORDS) / 2)
            return PyErr_Format(PyExc_ValueError, "the table ends inside a slice");
        size_t ndim = word[NDIM];
        out->slices[out->count++] =
            TRL_INIT(trl_slice, .weight = word[WEIGHT], .offset = word[OFFSET],
                     .region = word[REGION] < regions->count ? regions->raw[word[REGION]] : NULL,
                     .start = ndim ? word + FIXED_WORDS : NULL,
                     .extent = ndim ? word + FIXED_WORDS + ndim : NULL);
        word += FIXED_WORDS + 2 * ndim;
        left -= FIXED_WORDS + 2 * ndim;
    }
    return true;
}

FUNCTION(covers)
{
    struct handle *pull;
    Py_buffer table;
    struct reading reading = {0};
    int status = RAISED;
    if (!PyArg_ParseTuple(args, "O&y*", to_pull, &pull, &table))
        return NULL;
    if (read_slices(&table, &(struct borrowed){0}, &reading))
        WITHOUT_GIL(pull, status = trl_pull_covers(raw, reading.slices, reading.count));
    PyMem_Free(reading.slices);
    PyBuffer_Release(&table);
    return status ? core->fail(status) : Py_NewRef(Py_None);
}

static int post_read(void *pull, void *arguments, const struct trl_op_opts *opts, trl_op **op)
{
    const struct reading *reading = arguments;
    return trl_pull_read(pull, reading->slices, reading->count, reading->flags, opts, op);
}

FUNCTION(read)
{
    struct handle *pull;
    Py_buffer table;
    PyObject *tuple, *timeout, *op = NULL;
    int share, checksum;
    if (!PyArg_ParseTuple(args, "O&y*O!ppO", to_pull, &pull, &table, &PyTuple_Type, &tuple, &share,
                          &checksum, &timeout))
        return NULL;
    struct borrowed regions;
    /* The package keeps the second copy, since only it can write a strided tensor on its stream. */
    struct reading reading = {.flags = TRL_PULL_IN_PLACE | (share ? TRL_PULL_SHARE : 0)};
    if (borrow(tuple, core->region_kind, &regions) && read_slices(&table, &regions, &reading))
        op = post(pull, post_read, &reading, timeout, checksum ? TRL_OP_CHECKSUM : 0, tuple);
    give_back(&regions);
    PyMem_Free(reading.slices);
    PyBuffer_Release(&table);
    return op;
}

static int post_confirm(void *pull, void *flags, const struct trl_op_opts *opts, trl_op **op)
{
    return trl_pull_confirm(pull, *(uint32_t *)flags, opts, op);
}

FUNCTION(confirm)
{
    struct handle *pull;
    PyObject *timeout;
    int applied, keep;
    if (!PyArg_ParseTuple(args, "O&ppO", to_pull, &pull, &applied, &keep, &timeout))
        return NULL;
    uint32_t flags = (applied ? TRL_PULL_APPLIED : 0) | (keep ? TRL_PULL_KEEP : 0);
    return post(pull, post_confirm, &flags, timeout, 0, NULL);
}

PyMethodDef pull_functions[] = {
    ROW(pull_open), ROW(describe), ROW(run_of),  ROW(weights),
    ROW(covers),    ROW(read),     ROW(confirm), {0},
};
