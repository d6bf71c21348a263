/* SPDX-License-Identifier: Apache-2.0 */
/* Manifests, offers, and a model's workers. */
#include "binding.h"

#include <stdio.h>
#include <string.h>

RELEASE(manifest, trl_manifest_release)
static const struct kind manifest_kind = {release_manifest, NULL, TRL_EINVAL, "it has been freed"};

/* The shard points into the row, whose `box` is the whole's shape, a start and an extent. */
static bool read_shard(PyObject *row, struct trl_shard *shard)
{
    PyObject *name, *box;
    Py_ssize_t name_size;
    *shard = TRL_INIT(trl_shard);
    if (!PyArg_ParseTuple(row, "IUsISkkk", &shard->kind, &name, &shard->dtype, &shard->bits, &box,
                          &shard->size, &shard->region, &shard->offset) ||
        !(shard->name = PyUnicode_AsUTF8AndSize(name, &name_size)))
        return false;
    shard->name_size = (size_t)name_size;
    shard->ndim = (uint32_t)((size_t)PyBytes_Size(box) / (3 * sizeof(uint64_t)));
    if (shard->ndim) {
        shard->shape = (const void *)PyBytes_AsString(box);
        shard->start = shard->shape + shard->ndim;
        shard->extent = shard->start + shard->ndim;
    }
    return true;
}

FUNCTION(manifest)
{
    PyObject *rows;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &rows))
        return NULL;
    size_t count = (size_t)PyTuple_Size(rows);
    struct trl_shard *shards = PyMem_Calloc(count, sizeof(*shards));
    if (!shards)
        return PyErr_NoMemory();
    size_t read = 0;
    while (read < count && read_shard(PyTuple_GetItem(rows, (Py_ssize_t)read), &shards[read]))
        read++;
    trl_manifest *manifest = NULL;
    int status = RAISED;
    if (read == count) {
        PyThreadState *thread = PyEval_SaveThread();
        status = trl_manifest_create(shards, count, &manifest);
        PyEval_RestoreThread(thread);
    }
    PyMem_Free(shards);
    if (status)
        return core->fail(status);
    return (PyObject *)core->handle_new(&manifest_kind, manifest, NULL, NULL);
}

/* The function returns None, or why the bytes are no longer the version's. */
static int run_check(void *function, char *why, size_t capacity)
{
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *answer = PyObject_CallNoArgs(function);
    int status = answer == Py_None ? TRL_OK : TRL_EAGAIN;
    if (status) {
        const char *text = answer ? PyUnicode_AsUTF8AndSize(answer, NULL) : NULL;
        snprintf(why, capacity, "%s", text ? text : "it could not check its tensors");
        if (!text)
            PyErr_WriteUnraisable(function);
    }
    Py_XDECREF(answer);
    PyGILState_Release(state);
    return status;
}

/* The caller keeps the regions and `check` alive until the version has been retired. */
FUNCTION(publish)
{
    struct handle *models, *manifest;
    PyObject *tuple, *check;
    struct trl_offer offer = TRL_INIT(trl_offer);
    if (!PyArg_ParseTuple(args, "O&skOO!O|k", to_models, &models, &offer.name, &offer.version,
                          &manifest, &PyTuple_Type, &tuple, &check, &offer.job) ||
        !core->handle_of(manifest, &manifest_kind))
        return NULL;
    struct borrowed regions;
    int status = RAISED;
    if (borrow(tuple, core->region_kind, &regions)) {
        offer.manifest = manifest->raw;
        offer.regions = (trl_region *const *)regions.raw;
        offer.region_count = regions.count;
        offer.check = check == Py_None ? NULL : run_check;
        offer.user = check;
        WITHOUT_GIL(models, status = trl_model_publish(raw, &offer));
    }
    give_back(&regions);
    return status ? core->fail(status) : Py_NewRef(Py_None);
}

static PyObject *call_on_version(PyObject *args,
                                 int (*function)(trl_models *, const char *, uint64_t))
{
    struct handle *models;
    const char *name;
    uint64_t version;
    int result;
    if (!PyArg_ParseTuple(args, "O&sk", to_models, &models, &name, &version))
        return NULL;
    WITHOUT_GIL(models, result = function(raw, name, version));
    return result < 0 ? core->fail(result) : PyLong_FromLong(result);
}

FUNCTION(readers)
{
    return call_on_version(args, trl_model_readers);
}

FUNCTION(cut_off)
{
    return call_on_version(args, trl_model_cut_off);
}

struct versions {
    const char *name;
    uint64_t first, last;
    size_t workers;
};

static int post_retire(void *models, void *arguments, const struct trl_op_opts *opts, trl_op **op)
{
    const struct versions *versions = arguments;
    return trl_model_retire(models, versions->name, versions->first, versions->last, opts, op);
}

FUNCTION(retire)
{
    struct handle *models;
    struct versions versions;
    PyObject *timeout, *held;
    if (!PyArg_ParseTuple(args, "O&skkOO", to_models, &models, &versions.name, &versions.first,
                          &versions.last, &timeout, &held))
        return NULL;
    return post(models, post_retire, &versions, timeout, 0, held);
}

static int post_await(void *models, void *arguments, const struct trl_op_opts *opts, trl_op **op)
{
    const struct versions *versions = arguments;
    return trl_model_await(models, versions->name, versions->first, versions->workers, opts, op);
}

FUNCTION(await_workers)
{
    struct handle *models;
    struct versions versions;
    PyObject *timeout;
    if (!PyArg_ParseTuple(args, "O&skkO", to_models, &models, &versions.name, &versions.first,
                          &versions.workers, &timeout))
        return NULL;
    return post(models, post_await, &versions, timeout, 0, NULL);
}

static PyObject *list_workers(const struct trl_worker *workers, int count)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        const struct trl_worker *worker = &workers[i];
        Py_ssize_t length = (Py_ssize_t)strlen(worker->label);
        PyObject *row = Py_BuildValue("Nkl", PyUnicode_DecodeUTF8(worker->label, length, "replace"),
                                      worker->peer_id, worker->version);
        if (!row || PyList_SetItem(list, i, row))
            Py_CLEAR(list);
    }
    return list;
}

FUNCTION(workers)
{
    struct handle *models;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&s", to_models, &models, &name))
        return NULL;
    for (int capacity = 16, count;; capacity = 2 * count) {
        if (!core->handle_of(models, &models_kind))
            return NULL;
        struct trl_worker *workers = PyMem_Calloc((size_t)capacity, sizeof(*workers));
        if (!workers)
            return PyErr_NoMemory();
        workers[0] = TRL_INIT(trl_worker);
        WITHOUT_GIL(models, count = trl_model_workers(raw, name, workers, (size_t)capacity));
        PyObject *list = NULL;
        if (count <= capacity)
            list = count < 0 ? core->fail(count) : list_workers(workers, count);
        PyMem_Free(workers);
        if (count <= capacity)
            return list;
    }
}

PyMethodDef publish_functions[] = {
    ROW(manifest), ROW(publish),       ROW(readers), ROW(cut_off),
    ROW(retire),   ROW(await_workers), ROW(workers), {0},
};
