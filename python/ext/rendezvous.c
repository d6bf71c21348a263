/* SPDX-License-Identifier: Apache-2.0 */
/* Tensors by key and step. */
#include "ext.h"

#include <stdlib.h>

#include <tensorrail/rendezvous.h>

/* What a receive fills in. Its handle holds the tuple of destinations. */
struct landing {
    struct dl_device device;
    bool single;
    size_t count;
    struct trl_tensor tensors[];
};

static void release_landing(void *raw)
{
    struct landing *landing = raw;
    for (size_t i = 0; i < landing->count; i++)
        if (landing->tensors[i].flags & TRL_TENSOR_OWNED)
            trl_region_release(landing->tensors[i].region);
    free(landing);
}

RELEASE(service, trl_rendezvous_close)
static const struct kind service_kind = {release_service, NULL, TRL_ESTOPPED, NODE_CLOSED};
static const struct kind landing_kind = {release_landing, NULL, TRL_EINVAL, "it has been freed"};

FUNCTION(rendezvous_open)
{
    struct handle *service, *node;
    struct trl_rendezvous_opts opts = TRL_INIT(trl_rendezvous_opts);
    trl_rendezvous *made;
    if (!PyArg_ParseTuple(args, "O&OO&", to_empty, &service, &node, to_u64, &opts.max_requests) ||
        !handle_of(node, &node_kind))
        return NULL;
    int status;
    ENTER(status = trl_rendezvous_open(node->raw, &opts, &made));
    if (!status)
        handle_open(service, &service_kind, made, (struct node *)node, NULL);
    return none_or_fail(status);
}

FUNCTION(rendezvous_send)
{
    struct handle *service;
    PyObject *name, *source, *timeout, *stream;
    const char *key;
    uint64_t step;
    int checksum;
    if (!PyArg_ParseTuple(args, "OO&OOOpO", &service, to_u64, &step, &name, &source, &timeout,
                          &checksum, &stream) ||
        !PyArg_Parse(name, "s:send", &key) || !handle_of(service, &service_kind))
        return NULL;
    struct trl_op_opts opts;
    struct trl_tensor tensor = TRL_INIT(trl_tensor, .flags = TRL_TENSOR_DEAD);
    struct op *op = op_new(service->node, timeout, checksum ? TRL_OP_CHECKSUM : 0, stream, &opts);
    if (!op)
        return NULL;
    if (!handle_of(service, &service_kind) ||
        (source != Py_None && !tensor_describe(source, service->node, false, &tensor)))
        return op_posted(op, RAISED);
    op_hold(op, source, NULL);
    int status;
    POST(op, status, trl_rendezvous_send(service->raw, step, key, &tensor, &opts, &op->raw));
    return op_posted(op, status);
}

static PyObject *arrival(struct handle *owner, size_t index)
{
    const struct landing *landing = owner->raw;
    const struct trl_tensor *got = &landing->tensors[index];
    PyObject *given = PyTuple_GetItem(owner->held, (Py_ssize_t)index);
    if (!(got->flags & TRL_TENSOR_RECEIVED))
        Py_RETURN_NONE;
    if (given == Py_None)
        return (PyObject *)tensor_over(got, landing->device, owner);
    const struct tensor *out = (struct tensor *)given;
    struct tensor *tensor = tensor_over(got, out->is.device, given);
    if (!tensor)
        return NULL;
    tensor->pooled = out->pooled;
    tensor_inherit(tensor, out);
    return (PyObject *)tensor;
}

static PyObject *collect(struct op *op)
{
    const struct landing *landing = op->landing->raw;
    PyObject *tensors = PyList_New(0);
    for (size_t i = 0; tensors && i < landing->count; i++)
        append(&tensors, arrival(op->landing, i));
    if (!tensors)
        return NULL;
    if (op->result.status)
        return op_raise(op, op->result.status, NULL, 0, tensors);
    if (landing->single) {
        PyObject *first = Py_NewRef(PyList_GetItem(tensors, 0));
        Py_DECREF(tensors);
        return first;
    }
    return tensors;
}

bool took_values(const struct op *op)
{
    const struct landing *landing = op->collect == collect && op->landing ? op->landing->raw : NULL;
    for (size_t i = 0; landing && i < landing->count; i++)
        if (landing->tensors[i].flags & TRL_TENSOR_RECEIVED)
            return true;
    return false;
}

static int post_receive(struct op *op, struct handle *service, struct trl_receive *receive,
                        PyObject *outs, bool single, const struct trl_op_opts *opts)
{
    size_t count = receive->count;
    struct landing *landing = calloc(1, sizeof(*landing) + count * sizeof(landing->tensors[0]));
    if (!landing) {
        PyErr_NoMemory();
        return RAISED;
    }
    *landing = (struct landing){device_named(receive->placement->device), single, count};
    op->landing = handle_new(&landing_kind, landing, NULL, outs);
    op->collect = collect;
    op->receives = true;
    if (!op->landing || !handle_of(service, &service_kind))
        return RAISED;
    for (size_t i = 0; i < count; i++) {
        PyObject *out = PyTuple_GetItem(outs, (Py_ssize_t)i);
        landing->tensors[i] = TRL_INIT(trl_tensor);
        op->may_lose |= out == Py_None;
        if (!out || (out != Py_None && !tensor_describe(out, op->node, true, &landing->tensors[i])))
            return RAISED;
    }
    receive->tensors = landing->tensors;
    int status;
    POST(op, status, trl_rendezvous_recv(service->raw, receive, opts, &op->raw));
    return status;
}

FUNCTION(rendezvous_recv)
{
    struct handle *service;
    struct trl_placement placement = TRL_INIT(trl_placement);
    struct trl_receive receive =
        TRL_INIT(trl_receive, .flags = TRL_RECEIVE_TYPED, .placement = &placement);
    PyObject *peer, *keys, *outs, *timeout, *stream, *result = NULL;
    int single, checksum;
    if (!PyArg_ParseTuple(args, "OOO&O!O!psOpO", &service, &peer, to_u64, &receive.step,
                          &PyTuple_Type, &keys, &PyTuple_Type, &outs, &single, &placement.device,
                          &timeout, &checksum, &stream) ||
        !handle_of(service, &service_kind) || (peer != Py_None && !handle_of(peer, &peer_kind)))
        return NULL;
    const char **names = strings_of(keys);
    if (!names)
        return NULL;
    receive.peer = peer == Py_None ? NULL : ((struct handle *)peer)->raw;
    receive.keys = names;
    receive.count = (size_t)PyTuple_Size(keys);
    struct trl_op_opts opts;
    struct op *op = op_new(service->node, timeout, checksum ? TRL_OP_CHECKSUM : 0, stream, &opts);
    if (op) {
        op_hold(op, peer, NULL);
        result = op_posted(op, post_receive(op, service, &receive, outs, single, &opts));
    }
    PyMem_Free((void *)names);
    return result;
}

FUNCTION(rendezvous_abort)
{
    struct handle *service;
    uint64_t step;
    const char *reason;
    if (!PyArg_ParseTuple(args, "OO&s:abort_step", &service, to_u64, &step, &reason) ||
        !handle_of(service, &service_kind))
        return NULL;
    int status;
    ENTER(status = trl_rendezvous_abort(service->raw, step, reason));
    return none_or_fail(status);
}

FUNCTION(rendezvous_end)
{
    struct handle *service;
    uint64_t step;
    if (!PyArg_ParseTuple(args, "OO&", &service, to_u64, &step) ||
        !handle_of(service, &service_kind))
        return NULL;
    int status;
    ENTER(status = trl_rendezvous_end(service->raw, step));
    return none_or_fail(status);
}

PyMethodDef rendezvous_functions[] = {
    ROW(rendezvous_open),  ROW(rendezvous_send), ROW(rendezvous_recv),
    ROW(rendezvous_abort), ROW(rendezvous_end),  {0},
};
