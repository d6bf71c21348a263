/* SPDX-License-Identifier: Apache-2.0 */
/* Reads and writes, of one region or of many. As in post.c, Python code runs first, and the handles
 * are looked at last. */
#include "ext.h"

#define OPTION_NAMES "notify", "timeout", "checksum", "stream", "topic"

/* The keywords, after the positional arguments. */
struct options {
    PyObject *notify, *timeout, *checksum, *stream, *topic, *fenced;
};

static struct options options_at(PyObject *const *given)
{
    return (struct options){given[0], given[1], given[2], given[3], given[4], given[5]};
}

static struct op *transfer_op(struct node *node, struct tensor *const *tensors, size_t count,
                              bool reads, const struct options *given, struct trl_op_opts *opts)
{
    uint32_t flags = 0;
    uint64_t topic;
    if (!add_flag(given->checksum, TRL_OP_CHECKSUM, &flags) ||
        !add_flag(given->fenced, TRL_OP_FENCED, &flags) || !to_topic(given->topic, &topic))
        return NULL;
    unsigned effects = (reads ? WRITES : 0) | (given->notify ? NOTIFIES : 0);
    struct op *op =
        op_after_stream(node, tensors, count, effects, given->stream, given->timeout, flags, opts);
    opts->topic = topic;
    return op;
}

/* To the library, NULL is no notification and not an empty one. */
static const void *payload_of(const struct options *given, const Py_buffer *notify)
{
    return given->notify && !notify->len ? "" : notify->buf;
}

static int post_one(bool reads, trl_peer *peer, const struct trl_transfer *transfer,
                    const struct trl_op_opts *opts, trl_op **op)
{
    /* Merging or sorting a long list takes a while. */
    if (transfer->block_count > LONG_LIST || transfer->notify_size > LONG_PAYLOAD ||
        (transfer->plan && opts->flags & TRL_OP_CHECKSUM))
        let_go_of_gil();
    return (reads ? trl_read : trl_write)(peer, transfer, opts, op);
}

static PyObject *post_transfer(struct handle *peer, bool reads, struct handle *region,
                               struct trl_transfer *transfer, const struct options *given)
{
    struct trl_op_opts opts;
    if (!handle_of(region, &region_kind))
        return NULL;
    struct tensor *tensor = (struct tensor *)Py_NewRef(region->held);
    struct op *op = transfer_op(peer->node, &tensor, 1, reads, given, &opts);
    Py_DECREF((PyObject *)tensor);
    if (!op)
        return NULL;
    if (!handle_of(region, &region_kind))
        return op_posted(op, RAISED);
    op_hold(op, peer, region);
    transfer->region = region->raw;
    int status;
    POST(op, status, post_one(reads, peer->raw, transfer, &opts, &op->raw));
    return op_posted(op, status);
}

static PyObject *transfer(PyObject *self, bool reads, PyObject *const *args)
{
    struct handle *peer = handle_of(self, &peer_kind);
    struct handle *region = peer ? region_for(peer->node, args[0]) : NULL;
    if (!region)
        return NULL;
    struct options given = options_at(args + 3);
    Py_buffer ticket = {0}, notify = {0};
    PyObject *list = args[2], *op = NULL;
    struct rows blocks = {0};
    trl_plan *strided = NULL;
    bool planned = list && handle_is(list, &plan_kind);
    if (view_bytes(args[1], &ticket) && view_bytes(given.notify, &notify) &&
        (!list || planned || rows_read(list, &block_rows, &blocks)) &&
        (!blocks_are_strided(&blocks) || plan_of(&blocks, &strided))) {
        struct trl_transfer what =
            TRL_INIT(trl_transfer, .flags = list ? 0 : TRL_TRANSFER_WHOLE, .ticket = ticket.buf,
                     .ticket_size = (size_t)ticket.len, .blocks = strided ? NULL : blocks.first,
                     .block_count = strided ? 0 : blocks.count,
                     .plan = planned ? ((struct handle *)list)->raw : strided,
                     .notify = payload_of(&given, &notify), .notify_size = (size_t)notify.len);
        op = post_transfer(peer, reads, region, &what, &given);
    }
    if (strided)
        trl_plan_release(strided);
    rows_free(&blocks);
    release_bytes(&notify);
    release_bytes(&ticket);
    Py_DECREF((PyObject *)region);
    return op;
}

PyObject *peer_write(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    static struct signature signature = {
        "write", 2, 3, {"region", "ticket", "blocks", OPTION_NAMES, "fenced"}, {0}};
    PyObject *given[PARAMETERS_MAX] = {0};
    return parse(&signature, args, count, keywords, given) ? transfer(self, false, given) : NULL;
}

PyObject *peer_read(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    static struct signature signature = {
        "read", 2, 3, {"region", "ticket", "blocks", OPTION_NAMES}, {0}};
    PyObject *given[PARAMETERS_MAX] = {0};
    return parse(&signature, args, count, keywords, given) ? transfer(self, true, given) : NULL;
}

/* What one transfer among many refers to, until it is posted. */
struct item {
    PyObject *row;    /* a tuple */
    PyObject *blocks; /* borrowed from the row; NULL for None */
    trl_plan *made;   /* from `blocks`, by the first item that has them */
    Py_buffer ticket;
};

struct batch {
    size_t count;
    PyObject *regions; /* a tuple, which the op holds */
    struct item *items;
    struct tensor **tensors;
    struct trl_transfer *transfers;
};

/* A request's layers mostly share one list, or two, so each list is read and merged once. */
static bool find_plan(struct batch *batch, size_t index)
{
    struct item *item = &batch->items[index];
    trl_plan **plan = &batch->transfers[index].plan;
    if (handle_is(item->blocks, &plan_kind)) {
        *plan = ((struct handle *)item->blocks)->raw;
        return true;
    }
    for (size_t i = index; i--;) {
        if (batch->items[i].blocks == item->blocks) {
            *plan = batch->transfers[i].plan;
            return true;
        }
    }
    struct rows blocks;
    bool found = rows_read(item->blocks, &block_rows, &blocks) && plan_of(&blocks, &item->made);
    rows_free(&blocks);
    *plan = item->made;
    return found;
}

static bool read_item(struct batch *batch, size_t index, struct node *node, PyObject *given)
{
    struct item *item = &batch->items[index];
    item->row = PyTuple_Check(given) || PyList_Check(given) ? PySequence_Tuple(given) : NULL;
    Py_ssize_t length = item->row ? PyTuple_Size(item->row) : 0;
    if (length != 2 && length != 3)
        return !PyErr_Occurred() &&
               PyErr_Format(PyExc_TypeError, "transfer %zu is not a (region, ticket, blocks)",
                            index);
    struct handle *region = region_for(node, PyTuple_GetItem(item->row, 0));
    if (!region || PyTuple_SetItem(batch->regions, (Py_ssize_t)index, (PyObject *)region))
        return false;
    batch->tensors[index] = (struct tensor *)Py_NewRef(region->held);
    if (!view_bytes(PyTuple_GetItem(item->row, 1), &item->ticket))
        return false;
    PyObject *blocks = length == 3 ? PyTuple_GetItem(item->row, 2) : Py_None;
    item->blocks = blocks == Py_None ? NULL : blocks;
    batch->transfers[index] =
        TRL_INIT(trl_transfer, .flags = item->blocks ? 0 : TRL_TRANSFER_WHOLE,
                 .ticket = item->ticket.buf, .ticket_size = (size_t)item->ticket.len);
    return !item->blocks || find_plan(batch, index);
}

static bool read_batch(struct batch *batch, struct node *node, PyObject *list)
{
    size_t count = (size_t)PyTuple_Size(list);
    if (count > TRL_TRANSFERS_MAX)
        return refuse(TRL_ELIMIT, "an op has at most %u transfers, not %zu; post several",
                      TRL_TRANSFERS_MAX, count);
    batch->items = PyMem_Calloc(count + 1, sizeof(*batch->items));
    batch->tensors = (struct tensor **)PyMem_Calloc(count + 1, sizeof(struct tensor *));
    batch->transfers = PyMem_Calloc(count + 1, sizeof(*batch->transfers));
    batch->regions = PyTuple_New((Py_ssize_t)count);
    if (!batch->items || !batch->tensors || !batch->transfers || !batch->regions)
        return PyErr_NoMemory();
    /* Python code runs while it is half filled, and must not find it through the collector. */
    if (count)
        PyObject_GC_UnTrack(batch->regions);
    batch->transfers[0] = TRL_INIT(trl_transfer);
    batch->count = count;
    for (size_t i = 0; i < count; i++)
        if (!read_item(batch, i, node, PyTuple_GetItem(list, (Py_ssize_t)i)))
            return false;
    return true;
}

static void free_batch(struct batch *batch)
{
    for (size_t i = 0; i < batch->count; i++) {
        struct item *item = &batch->items[i];
        if (item->made)
            trl_plan_release(item->made);
        release_bytes(&item->ticket);
        Py_XDECREF(item->row);
        Py_XDECREF((PyObject *)batch->tensors[i]);
    }
    Py_XDECREF(batch->regions);
    PyMem_Free(batch->items);
    PyMem_Free((void *)batch->tensors);
    PyMem_Free(batch->transfers);
}

static int post_many(bool reads, trl_peer *peer, const struct batch *batch, const void *notify,
                     size_t size, const struct trl_op_opts *opts, trl_op **op)
{
    if (size > LONG_PAYLOAD || opts->flags & TRL_OP_CHECKSUM)
        let_go_of_gil();
    return (reads ? trl_read_many : trl_write_many)(peer, batch->transfers, batch->count, notify,
                                                    size, opts, op);
}

static PyObject *post_batch(struct handle *peer, bool reads, struct batch *batch,
                            const struct options *given, const Py_buffer *notify)
{
    struct trl_op_opts opts;
    struct op *op = transfer_op(peer->node, batch->tensors, batch->count, reads, given, &opts);
    if (!op)
        return NULL;
    for (size_t i = 0; i < batch->count; i++) {
        struct handle *region =
            handle_of(PyTuple_GetItem(batch->regions, (Py_ssize_t)i), &region_kind);
        if (!region)
            return op_posted(op, RAISED);
        batch->transfers[i].region = region->raw;
    }
    op_hold(op, peer, batch->regions);
    int status;
    POST(op, status,
         post_many(reads, peer->raw, batch, payload_of(given, notify), (size_t)notify->len, &opts,
                   &op->raw));
    return op_posted(op, status);
}

static PyObject *transfer_many(PyObject *self, bool reads, PyObject *const *args)
{
    struct handle *peer = handle_of(self, &peer_kind);
    PyObject *list = peer ? PySequence_Tuple(args[0]) : NULL, *op = NULL;
    struct options given = options_at(args + 1);
    struct batch batch = {0};
    Py_buffer notify = {0};
    if (list && view_bytes(given.notify, &notify) && read_batch(&batch, peer->node, list))
        op = post_batch(peer, reads, &batch, &given, &notify);
    free_batch(&batch);
    release_bytes(&notify);
    Py_XDECREF(list);
    return op;
}

PyObject *peer_write_many(PyObject *self, PyObject *const *args, Py_ssize_t count,
                          PyObject *keywords)
{
    static struct signature signature = {
        "write_many", 1, 1, {"transfers", OPTION_NAMES, "fenced"}, {0}};
    PyObject *given[PARAMETERS_MAX] = {0};
    return parse(&signature, args, count, keywords, given) ? transfer_many(self, false, given)
                                                           : NULL;
}

PyObject *peer_read_many(PyObject *self, PyObject *const *args, Py_ssize_t count,
                         PyObject *keywords)
{
    static struct signature signature = {"read_many", 1, 1, {"transfers", OPTION_NAMES}, {0}};
    PyObject *given[PARAMETERS_MAX] = {0};
    return parse(&signature, args, count, keywords, given) ? transfer_many(self, true, given)
                                                           : NULL;
}
