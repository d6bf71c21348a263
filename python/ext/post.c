/* SPDX-License-Identifier: Apache-2.0 */
/* Notifications, messages, and what the hot calls share. Each first does whatever may run Python
 * code, and only then looks at its handles. */
#include "ext.h"

/* A smaller message is copied, and gains nothing from being known to lie in a pool. */
#define COPIED_MAX (32 * 1024)

bool add_flag(PyObject *wanted, uint32_t flag, uint32_t *flags)
{
    int truth = wanted ? PyObject_IsTrue(wanted) : 0;
    *flags |= truth > 0 ? flag : 0;
    return truth >= 0;
}

bool view_bytes(PyObject *object, Py_buffer *view)
{
    if (!object)
        return true;
    if (PyBytes_CheckExact(object))
        return !PyBytes_AsStringAndSize(object, (char **)&view->buf, &view->len);
    return !PyObject_GetBuffer(object, view, BUFFER_SIMPLE);
}

void release_bytes(Py_buffer *view)
{
    if (view->obj)
        PyBuffer_Release(view);
}

static bool mark_written(struct tensor *const *tensors, size_t count)
{
    while (count && !tensors[count - 1]->versioned)
        count--;
    if (!count)
        return true;
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i < count; i++)
        append(&list, Py_NewRef((PyObject *)tensors[i]));
    PyObject *none = list ? call_hook(HOOK_WRITE, "(N)", list) : NULL;
    Py_XDECREF(none);
    return none;
}

static bool has_same_stream(const struct tensor *a, const struct tensor *b)
{
    return a->is.device.type == b->is.device.type && a->is.device.index == b->is.device.index &&
           a->stream_of == b->stream_of;
}

/* The first tensor from `start` on that a stream may be using, unless it is that of `last`. */
static size_t next_on_stream(struct tensor *const *tensors, size_t start, size_t count,
                             const struct tensor *last)
{
    for (; start < count; start++) {
        const struct tensor *tensor = tensors[start];
        if (tensor->is.size && !(last && has_same_stream(tensor, last)) &&
            (tensor->is.device.type == DL_CUDA || tensor_is_pinned(tensor)))
            break;
    }
    return start;
}

struct op *op_after_stream(struct node *node, struct tensor *const *tensors, size_t count,
                           unsigned effects, PyObject *stream, PyObject *timeout, uint32_t flags,
                           struct trl_op_opts *opts)
{
    if (effects & WRITES && !mark_written(tensors, count))
        return NULL;
    bool for_grants = effects & NOTIFIES && node->has_stream_grants;
    size_t i = stream == Py_False ? count : next_on_stream(tensors, 0, count, NULL);
    if (stream == Py_False || !(stream || for_grants || i < count))
        return op_new(node, timeout, flags, NULL, opts);
    PyObject *list = PyList_New(0);
    for (; i < count; i = next_on_stream(tensors, i + 1, count, tensors[i]))
        append(&list, Py_NewRef((PyObject *)tensors[i]));
    PyObject *handle = list ? call_hook(HOOK_STREAM, "(NOO)", list, stream ? stream : Py_None,
                                        for_grants ? (PyObject *)node : Py_None)
                            : NULL;
    struct op *op = handle ? op_new(node, timeout, flags, handle, opts) : NULL;
    Py_XDECREF(handle);
    return op;
}

static int post_notification(trl_peer *peer, const Py_buffer *payload,
                             const struct trl_op_opts *opts, trl_op **op)
{
    if (payload->len > LONG_PAYLOAD)
        let_go_of_gil();
    return trl_notify(peer, payload->len ? payload->buf : "", (size_t)payload->len, opts, op);
}

static PyObject *peer_notify(PyObject *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keywords)
{
    static struct signature signature = {
        "notify", 1, 1, {"payload", "timeout", "stream", "topic"}, {0}};
    PyObject *given[PARAMETERS_MAX] = {0}, *result = NULL;
    Py_buffer payload = {0};
    struct trl_op_opts opts;
    uint64_t topic;
    struct handle *peer = handle_of(self, &peer_kind);
    if (!peer || !parse(&signature, args, count, keywords, given) || !to_topic(given[3], &topic) ||
        !view_bytes(given[0], &payload))
        return NULL;
    struct op *op = op_after_stream(peer->node, NULL, 0, NOTIFIES, given[2], given[1], 0, &opts);
    if (op) {
        opts.topic = topic;
        op_hold(op, peer, NULL);
        int status;
        POST(op, status, post_notification(peer->raw, &payload, &opts, &op->raw));
        result = op_posted(op, status);
    }
    release_bytes(&payload);
    return result;
}

static PyObject *peer_watch(PyObject *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords)
{
    static struct signature signature = {"watch", 0, 1, {"timeout"}, {0}};
    PyObject *given[1] = {0};
    struct trl_op_opts opts;
    struct handle *peer = handle_of(self, &peer_kind);
    if (!peer || !parse(&signature, args, count, keywords, given))
        return NULL;
    struct op *op = op_new(peer->node, given[0], 0, NULL, &opts);
    if (!op)
        return NULL;
    op->may_fail = true;
    op_hold(op, peer, NULL);
    int status;
    POST(op, status, trl_peer_watch(peer->raw, &opts, &op->raw));
    if (!status)
        op_make_watch(op);
    return op_posted(op, status);
}

struct message {
    PyObject *memory, *tag, *offset, *size, *timeout, *stream, *checksum, *confirm, *advertise;
};

/* `region` is NULL for plain host memory. */
static PyObject *post_message(struct handle *channel, bool sends, const struct message *given,
                              struct tensor *tensor, struct handle *region)
{
    uint64_t tag = sends ? 0 : TRL_ANY_TAG, offset = 0, whole = tensor->is.size;
    uint32_t flags = 0;
    if ((given->tag && !to_u64(given->tag, &tag)) ||
        (given->offset && !to_u64(given->offset, &offset)) ||
        !add_flag(given->checksum, TRL_OP_CHECKSUM, &flags) ||
        !add_flag(given->confirm, TRL_OP_CONFIRM, &flags) ||
        !add_flag(given->advertise, TRL_OP_ADVERTISE, &flags))
        return NULL;
    uint64_t size = offset < whole ? whole - offset : 0;
    if (given->size && !to_u64(given->size, &size))
        return NULL;
    if (offset > whole || size > whole - offset)
        return refuse(TRL_ERANGE, "%lu bytes at offset %lu lie outside the tensor, which has %lu",
                      size, offset, whole);
    if (!sends && tensor->is.read_only)
        return refuse(TRL_EACCESS, READ_ONLY);
    struct trl_op_opts opts;
    struct op *op = op_after_stream(channel->node, &tensor, 1, sends ? NOTIFIES : WRITES,
                                    given->stream, given->timeout, flags, &opts);
    if (!op)
        return NULL;
    if (!handle_of(channel, &channel_kind) || (region && !handle_of(region, &region_kind)))
        return op_posted(op, RAISED);
    op->receives = !sends;
    op_hold(op, channel, region ? (void *)region : tensor);
    trl_region *home = region ? region->raw : NULL;
    char *data = tensor->is.data + offset;
    int status;
    POST(op, status,
         sends ? trl_send(channel->raw, tag, home, data, size, &opts, &op->raw)
               : trl_recv(channel->raw, tag, home, data, size, &opts, &op->raw));
    op->send_number = sends ? ++op->node->sends : 0;
    return op_posted(op, status);
}

static PyObject *message(PyObject *self, bool sends, PyObject *const *args)
{
    struct message given = {args[0],
                            args[1],
                            args[2],
                            args[3],
                            args[4],
                            args[5],
                            .checksum = sends ? args[6] : NULL,
                            .confirm = args[7],
                            .advertise = sends ? NULL : args[6]};
    struct handle *channel = handle_of(self, &channel_kind), *region = NULL;
    if (!channel)
        return NULL;
    struct tensor *tensor;
    if (handle_is(given.memory, &region_kind)) {
        region = region_for(channel->node, given.memory);
        tensor = region ? (struct tensor *)Py_NewRef(region->held) : NULL;
    } else {
        tensor = tensor_of(given.memory);
    }
    if (!tensor)
        return NULL;
    bool plain = !region && tensor->is.device.type == DL_CPU &&
                 (!tensor->pooled || tensor->is.size <= COPIED_MAX);
    if (!plain && !region)
        region = region_for(channel->node, (PyObject *)tensor);
    PyObject *op = plain || region ? post_message(channel, sends, &given, tensor, region) : NULL;
    Py_XDECREF((PyObject *)region);
    Py_DECREF((PyObject *)tensor);
    return op;
}

static PyObject *channel_send(PyObject *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *keywords)
{
    static struct signature signature = {
        "send",
        1,
        2,
        {"tensor", "tag", "offset", "size", "timeout", "stream", "checksum", "confirm"},
        {0}};
    PyObject *given[PARAMETERS_MAX] = {0};
    return parse(&signature, args, count, keywords, given) ? message(self, true, given) : NULL;
}

static PyObject *channel_recv(PyObject *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *keywords)
{
    static struct signature signature = {
        "recv", 1, 2, {"out", "tag", "offset", "size", "timeout", "stream", "advertise"}, {0}};
    PyObject *given[PARAMETERS_MAX] = {0};
    return parse(&signature, args, count, keywords, given) ? message(self, false, given) : NULL;
}

#define OPTIONS "*, notify=None, timeout=None, checksum=False, stream=None, topic=0"

static PyMethodDef peer_methods[] = {
    {"write", FAST(peer_write),
     "write($self, /, region, ticket, blocks=None, " OPTIONS ", fenced=False)\n--\n\n"
     "Writes a region, or an unregistered tensor, into the peer's grant. The op gives the size.\n\n"
     "blocks: rows of (local offset, offset in the grant, size) in bytes, as a list, an integer\n"
     "    array or a Plan. Strided rows go on with (count, local stride, remote stride).\n"
     "    By default the whole source goes to the start of the destination.\n"
     "notify: bytes that the peer gets from next_notification, under `topic`, once all has moved.\n"
     "stream: the CUDA stream to follow; by default the current one, and none if False.\n"
     "fenced: if it fails, no byte lands after its end, even at a peer that was paused."},
    {"read", FAST(peer_read),
     "read($self, /, region, ticket, blocks=None, " OPTIONS ")\n--\n\n"
     "Reads the peer's grant into a region or tensor. See write."},
    {"write_many", FAST(peer_write_many),
     "write_many($self, /, transfers, " OPTIONS ", fenced=False)\n--\n\n"
     "Like write, for a list of (region, ticket, blocks), with one end, deadline and\n"
     "notification. The first failure stops them all. The op gives the size in all."},
    {"read_many", FAST(peer_read_many),
     "read_many($self, /, transfers, " OPTIONS ")\n--\n\n"
     "Like read, for a list of (region, ticket, blocks). See write_many."},
    {"notify", FAST(peer_notify),
     "notify($self, /, payload, *, timeout=None, stream=None, topic=0)\n--\n\n"
     "Sends a notification of up to 16 MiB, with no transfer. `topic` is a number or a name.\n\n"
     "While the node has a grant on GPU or pinned memory, it leaves after the work queued on\n"
     "`stream`: by default the current one, and none if False."},
    {"watch", FAST(peer_watch),
     "watch($self, /, timeout=None)\n--\n\n"
     "An op that fails when the connection ends, with the reason, such as PeerLostError.\n\n"
     "It has no deadline by default. Unlike other ops, it is cancelled if you drop it."},
    {0},
};
static PyType_Slot peer_slots[] = {{Py_tp_methods, peer_methods}, {0}};
PyType_Spec peer_spec = {"tensorrail._core.Peer", 0, 0, Py_TPFLAGS_BASETYPE, peer_slots};

static PyMethodDef channel_methods[] = {
    {"send", FAST(channel_send),
     "send($self, /, tensor, tag=0, *, offset=0, size=None, timeout=None, stream=None, "
     "checksum=False, confirm=False)\n--\n\n"
     "Sends the bytes of a tensor or region, or `size` of them from `offset`.\n\n"
     "A small message ends once it is copied, or with `confirm` once the peer's node has it.\n"
     "A large one ends once it has landed in the receiver's buffer."},
    {"recv", FAST(channel_recv),
     "recv($self, /, out, tag=None, *, offset=0, size=None, timeout=None, stream=None, "
     "advertise=False)\n--\n\n"
     "Receives the oldest message with this tag, or with any, into a tensor or region.\n\n"
     "The op gives its size, and has its tag. One that does not fit raises TooBigError, and "
     "stays.\n"
     "With `advertise` the sender learns of the buffer now, and writes with no round trip first."},
    {0},
};

/* Only close() drops what has arrived. Opening a channel waits for this call, so that no thread
 * finds the id still open once the object has gone. */
static void channel_dealloc(PyObject *self)
{
    trl_channel *raw = handle_detach((struct handle *)self);
    ENTER(trl_channel_release(raw));
    handle_dealloc(self);
}

static PyType_Slot channel_slots[] = {
    {Py_tp_dealloc, channel_dealloc}, {Py_tp_methods, channel_methods}, {0}};
PyType_Spec channel_spec = {"tensorrail._core.Channel", 0, 0, Py_TPFLAGS_BASETYPE, channel_slots};
