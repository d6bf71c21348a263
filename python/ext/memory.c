/* SPDX-License-Identifier: Apache-2.0 */
/* Regions, pools, arenas, grants and plans. */
#include "ext.h"

#include <string.h>

RELEASE(region, trl_region_release)
RELEASE(grant, trl_grant_revoke)
RELEASE(plan, trl_plan_release)

const struct kind region_kind = {release_region, NULL, TRL_EINVAL, "the region has been released"};
const struct kind plan_kind = {release_plan, NULL, TRL_EINVAL, "the plan has been released"};
static const struct kind slab_kind = {release_region, NULL, TRL_EINVAL, "the memory was freed"};
static const struct kind grant_kind = {release_grant, NULL, TRL_EREVOKED, "the grant has ended"};

/* A region holds its Tensor. */
static bool open_region(struct handle *region, struct node *node, struct tensor *tensor,
                        uint32_t flags, const char *device)
{
    const struct tensor_facts *is = &tensor->is;
    struct trl_region_opts opts =
        TRL_INIT(trl_region_opts, .flags = flags | (is->read_only ? TRL_REGION_READ_ONLY : 0),
                 .device = device);
    trl_region *made;
    int status;
    if (!handle_of(node, &node_kind))
        return false;
    WITHOUT_GIL(&node->handle, status = trl_region_register(raw, is->data, is->size, &opts, &made));
    if (status)
        return fail(status);
    handle_open(region, &region_kind, made, node, tensor);
    return true;
}

struct handle *region_for(struct node *node, PyObject *object)
{
    if (handle_is(object, &region_kind))
        return handle_of(object, &region_kind) ? (struct handle *)Py_NewRef(object) : NULL;
    struct tensor *tensor = tensor_of(object);
    PyObject *region = tensor ? object_new(handle_type) : NULL;
    if (region && !open_region((struct handle *)region, node, tensor, TRL_REGION_NO_PIN, NULL))
        Py_CLEAR(region);
    Py_XDECREF((PyObject *)tensor);
    return (struct handle *)region;
}

FUNCTION(register)
{
    struct handle *region;
    struct node *node;
    struct tensor *tensor;
    int read_only, pin;
    if (!PyArg_ParseTuple(args, "O&O!O!pp", to_empty, &region, node_type, &node, tensor_type,
                          &tensor, &read_only, &pin))
        return NULL;
    uint32_t flags = (read_only ? TRL_REGION_READ_ONLY : 0) | (pin ? 0 : TRL_REGION_NO_PIN);
    return open_region(region, node, tensor, flags, NULL) ? Py_NewRef(Py_None) : NULL;
}

/* The library finds the device from the address, and refuses another one. */
static bool locate(struct handle *region, struct tensor_facts *is)
{
    struct trl_region_info info = TRL_INIT(trl_region_info);
    int status;
    ENTER(status = trl_region_describe(region->raw, &info));
    if (status)
        return fail(status);
    is->device = device_named(info.device);
    return true;
}

FUNCTION(register_address)
{
    struct handle *region;
    struct node *node;
    uint64_t address, size;
    const char *device;
    int read_only, pin;
    PyObject *owner, *stream_of, *versioned;
    if (!PyArg_ParseTuple(args, "O&O!O&O&zppOOO", to_empty, &region, node_type, &node, to_u64,
                          &address, to_u64, &size, &device, &read_only, &pin, &owner, &stream_of,
                          &versioned))
        return NULL;
    struct tensor *tensor = tensor_at((void *)(uintptr_t)address, size, read_only, owner);
    if (!tensor)
        return NULL;
    tensor->stream_of = stream_of == Py_None ? NULL : Py_NewRef(stream_of);
    tensor->versioned = versioned == Py_None ? NULL : Py_NewRef(versioned);
    bool opened =
        open_region(region, node, tensor, pin ? 0 : TRL_REGION_NO_PIN, size ? device : NULL) &&
        locate(region, &tensor->is);
    Py_DECREF((PyObject *)tensor);
    return opened ? Py_NewRef(Py_None) : NULL;
}

static bool read_shape(PyObject *shape, struct trl_tensor *tensor)
{
    if (PyTuple_Size(shape) > TRL_DIMS_MAX)
        return refuse(TRL_ELIMIT, "a tensor has at most %d dimensions", TRL_DIMS_MAX);
    uint64_t bits = (uint64_t)tensor->dtype.bits * tensor->dtype.lanes, length;
    tensor->ndim = (uint32_t)PyTuple_Size(shape);
    for (uint32_t i = 0; i < tensor->ndim; i++) {
        if (!to_u64(PyTuple_GetItem(shape, i), &length))
            return false;
        if (length > INT64_MAX || __builtin_mul_overflow(bits, length, &bits))
            return refuse(TRL_ENOMEM, "the shape %R is larger than any memory", shape);
        tensor->shape[i] = (int64_t)length;
    }
    tensor->size = bits / 8 + (bits % 8 != 0);
    return true;
}

static struct tensor *from_pool(struct node *node, struct trl_tensor *made, const char *device)
{
    struct trl_region_opts opts = TRL_INIT(trl_region_opts, .device = device);
    int status;
    if (!handle_of(node, &node_kind))
        return NULL;
    WITHOUT_GIL(&node->handle, status = trl_region_alloc(raw, made->size, &opts, &made->region));
    if (status)
        return (struct tensor *)fail(status);
    made->data = trl_region_addr(made->region);
    struct handle *owner = handle_new(&slab_kind, made->region, NULL, NULL);
    struct tensor *tensor = owner ? tensor_over(made, device_named(device), owner) : NULL;
    Py_XDECREF((PyObject *)owner);
    return tensor;
}

FUNCTION(alloc)
{
    struct node *node;
    PyObject *shape;
    const char *device;
    struct trl_tensor made = TRL_INIT(trl_tensor);
    if (!PyArg_ParseTuple(args, "O!O!bbHs", node_type, &node, &PyTuple_Type, &shape,
                          &made.dtype.code, &made.dtype.bits, &made.dtype.lanes, &device) ||
        !read_shape(shape, &made))
        return NULL;
    return (PyObject *)from_pool(node, &made, device);
}

static struct tensor *from_heap(uint64_t size)
{
    PyObject *memory = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size);
    struct tensor *tensor = memory ? tensor_of(memory) : NULL;
    Py_XDECREF(memory);
    return tensor;
}

/* With None for the node, the memory is the heap's. */
FUNCTION(alloc_like)
{
    PyObject *node;
    struct tensor *model;
    const char *device;
    if (!PyArg_ParseTuple(args, "OO!s", &node, tensor_type, &model, &device))
        return NULL;
    struct trl_tensor made = TRL_INIT(trl_tensor, .size = model->is.size);
    struct tensor *tensor =
        node == Py_None ? from_heap(made.size) : from_pool((struct node *)node, &made, device);
    if (tensor) {
        tensor->is.dtype = model->is.dtype;
        tensor->is.ndim = model->is.ndim;
        tensor->is.permuted = model->is.permuted;
        memcpy(tensor->is.shape, model->is.shape, sizeof(model->is.shape));
    }
    return (PyObject *)tensor;
}

FUNCTION(region_describe)
{
    struct handle *region;
    struct trl_region_info info = TRL_INIT(trl_region_info);
    if (!PyArg_ParseTuple(args, "O", &region) || !handle_of(region, &region_kind))
        return NULL;
    int status;
    ENTER(status = trl_region_describe(region->raw, &info));
    return status ? fail(status) : Py_BuildValue("kN", info.direct_rails, text_of(info.reason));
}

FUNCTION(region_load)
{
    struct handle *region;
    uint64_t offset, size;
    int status;
    if (!PyArg_ParseTuple(args, "OO&O&", &region, to_u64, &offset, to_u64, &size) ||
        !handle_of(region, &region_kind))
        return NULL;
    if (size > trl_region_size(region->raw))
        return refuse(TRL_ERANGE, "the region has fewer than %lu bytes", size);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!bytes)
        return NULL;
    char *to = PyBytes_AsString(bytes);
    WITHOUT_GIL(region, status = trl_region_load(raw, offset, to, size));
    if (!status)
        return bytes;
    Py_DECREF(bytes);
    return fail(status);
}

FUNCTION(region_store)
{
    struct handle *region;
    uint64_t offset;
    Py_buffer data;
    int status = RAISED;
    if (!PyArg_ParseTuple(args, "OO&y*", &region, to_u64, &offset, &data))
        return NULL;
    if (handle_of(region, &region_kind))
        WITHOUT_GIL(region, status = trl_region_store(raw, offset, data.buf, (uint64_t)data.len));
    PyObject *result = none_or_fail(status);
    PyBuffer_Release(&data);
    return result;
}

FUNCTION(arena_add)
{
    struct handle *node;
    uint64_t address, size;
    int read_only, status;
    if (!PyArg_ParseTuple(args, "OO&O&p", &node, to_u64, &address, to_u64, &size, &read_only) ||
        !handle_of(node, &node_kind))
        return NULL;
    struct trl_region_opts opts =
        TRL_INIT(trl_region_opts, .flags = read_only ? TRL_REGION_READ_ONLY : 0);
    WITHOUT_GIL(node, status = trl_arena_add(raw, (void *)(uintptr_t)address, size, &opts));
    return none_or_fail(status);
}

FUNCTION(arena_remove)
{
    struct handle *node;
    uint64_t address;
    int status;
    if (!PyArg_ParseTuple(args, "OO&", &node, to_u64, &address) || !handle_of(node, &node_kind))
        return NULL;
    WITHOUT_GIL(node, status = trl_arena_remove(raw, (void *)(uintptr_t)address));
    return none_or_fail(status);
}

static int create_grant(trl_region *region, const struct rows *ranges,
                        const struct trl_grant_opts *opts, trl_grant **grant)
{
    if (!ranges->first)
        return trl_grant_create(region, opts, grant);
    if (ranges->count > LONG_LIST)
        let_go_of_gil();
    return trl_grant_create_ranges(region, ranges->first, ranges->count, opts, grant);
}

static PyObject *open_grant(struct handle *grant, struct handle *region, struct handle *peer,
                            const struct rows *ranges, struct trl_grant_opts *opts)
{
    if (!handle_of(region, &region_kind) ||
        ((PyObject *)peer != Py_None && !handle_of(peer, &peer_kind)))
        return NULL;
    opts->peer = (PyObject *)peer == Py_None ? NULL : peer->raw;
    trl_grant *made;
    int status;
    ENTER(status = create_grant(region->raw, ranges, opts, &made));
    if (status)
        return fail(status);
    handle_open(grant, &grant_kind, made, region->node, region);
    char ticket[TRL_TICKET_MAX];
    int size = trl_grant_ticket(made, ticket, sizeof(ticket));
    return size < 0 ? fail(size) : PyBytes_FromStringAndSize(ticket, size);
}

FUNCTION(grant)
{
    struct handle *grant, *region, *peer;
    struct trl_grant_opts opts = TRL_INIT(trl_grant_opts);
    struct rows ranges = {0};
    PyObject *list, *ticket = NULL;
    if (!PyArg_ParseTuple(args, "O&OIO&O&OO&O", to_empty, &grant, &region, &opts.access, to_u64,
                          &opts.offset, to_u64, &opts.size, &list, to_deadline, &opts.lifetime_ns,
                          &peer))
        return NULL;
    if (list == Py_None || rows_read(list, &range_rows, &ranges))
        ticket = open_grant(grant, region, peer, &ranges, &opts);
    rows_free(&ranges);
    return ticket;
}

FUNCTION(renew)
{
    struct handle *grant;
    int64_t lifetime;
    int status = RAISED;
    if (PyArg_ParseTuple(args, "OO&", &grant, to_deadline, &lifetime) &&
        handle_of(grant, &grant_kind))
        ENTER(status = trl_grant_renew(grant->raw, lifetime));
    return none_or_fail(status);
}

/* The op takes the grant over, and with it the region, which it holds until it ends. */
FUNCTION(revoke_start)
{
    struct handle *grant;
    struct trl_op_opts opts;
    if (!PyArg_ParseTuple(args, "O!", handle_type, &grant))
        return NULL;
    if (grant->kind != &grant_kind || grant->generation != generation)
        return (PyObject *)handle_of(grant, &grant_kind); /* which raises */
    struct op *op = op_new(grant->node, NULL, 0, NULL, &opts);
    if (!op)
        return NULL;
    opts.timeout_ns = TRL_FOREVER;
    trl_grant *raw = grant->raw;
    int status = TRL_ESTOPPED;
    grant->raw = NULL;
    op_hold(op, NULL, grant->held);
    if (raw)
        POST(op, status, trl_grant_revoke_start(raw, &opts, &op->raw));
    if (status)
        grant->raw = raw;
    if (status == TRL_ESTOPPED) { /* it has been revoked, by itself or with its node */
        handle_close(grant);
        Py_CLEAR(op->held[1]);
        op->ended = true;
        return (PyObject *)op;
    }
    if (!status)
        Py_CLEAR(grant->held);
    return op_posted(op, status);
}

FUNCTION(ticket_describe)
{
    Py_buffer ticket;
    struct trl_ticket_info info = TRL_INIT(trl_ticket_info);
    if (!PyArg_ParseTuple(args, "y*", &ticket))
        return NULL;
    int status = trl_ticket_describe(ticket.buf, (size_t)ticket.len, &info);
    PyObject *result = status ? fail(status) : Py_BuildValue("kI", info.size, info.access);
    PyBuffer_Release(&ticket);
    return result;
}

FUNCTION(plan)
{
    struct handle *plan;
    PyObject *given;
    struct rows blocks;
    trl_plan *made;
    if (!PyArg_ParseTuple(args, "O&O", to_empty, &plan, &given))
        return NULL;
    bool planned = rows_read(given, &block_rows, &blocks) && plan_of(&blocks, &made);
    if (planned)
        handle_open(plan, &plan_kind, made, NULL, NULL);
    rows_free(&blocks);
    return planned ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef memory_functions[] = {
    ROW(register),
    ROW(register_address),
    ROW(alloc),
    ROW(alloc_like),
    ROW(region_describe),
    ROW(region_load),
    ROW(region_store),
    ROW(arena_add),
    ROW(arena_remove),
    ROW(grant),
    ROW(renew),
    ROW(plan),
    ROW(ticket_describe),
    ROW(revoke_start),
    {0},
};
