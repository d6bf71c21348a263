/* SPDX-License-Identifier: Apache-2.0 */
/* Nodes, connections and notifications. */
#include "ext.h"

RELEASE(node, trl_node_close)
RELEASE(peer, trl_peer_release)
RELEASE(channel, trl_channel_close)

const struct kind node_kind = {release_node, NULL, TRL_ESTOPPED, NODE_CLOSED};
const struct kind peer_kind = {release_peer, NULL, TRL_EINVAL, "get a peer from Node.connect"};
const struct kind channel_kind = {release_channel, NULL, TRL_EINVAL, "the channel is closed"};

static PyObject *rail_names(trl_node *node)
{
    PyObject *names = PyList_New(0);
    for (int i = 0; names && i < trl_node_rail_count(node); i++) {
        struct trl_rail_info info = TRL_INIT(trl_rail_info);
        int status;
        ENTER(status = trl_node_rail(node, i, &info));
        append(&names, status ? fail(status) : text_of(info.name));
    }
    return names;
}

FUNCTION(node_open)
{
    struct node *node;
    PyObject *cluster, *empty;
    struct trl_node_opts opts = TRL_INIT(trl_node_opts);
    if (!PyArg_ParseTuple(args, "O!Ozzzzz:Node", node_type, &node, &cluster, &opts.listen,
                          &opts.rails, &opts.secret, &opts.settings, &opts.near) ||
        !to_empty((PyObject *)node, &empty))
        return NULL;
    trl_node *made;
    int status;
    if (cluster == Py_None) {
        PyThreadState *thread = PyEval_SaveThread();
        status = trl_node_open(&opts, &made);
        PyEval_RestoreThread(thread);
    } else {
        status = cluster_open(cluster, &opts, &made);
    }
    if (status)
        return fail(status);
    handle_open(&node->handle, &node_kind, made, NULL, NULL);
    node->handle.borrowed = cluster != Py_None;
    ENTER(status = trl_queue_create(made, &node->queue));
    if (status)
        return fail(status);
    node->rail_names = rail_names(made);
    if (!node->rail_names)
        return NULL;
    return Py_BuildValue("sk", trl_node_address(made), trl_node_incarnation(made));
}

static struct handle *only(PyObject *args, const struct kind *kind)
{
    PyObject *object;
    return PyArg_ParseTuple(args, "O", &object) ? handle_of(object, kind) : NULL;
}

static PyObject *number_or_fail(int number)
{
    return number < 0 ? fail(number) : PyLong_FromLong(number);
}

FUNCTION(check_node)
{
    return only(args, &node_kind) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *opened_peer(int status, struct handle *peer, trl_peer *made, struct handle *node)
{
    if (!status)
        handle_open(peer, &peer_kind, made, (struct node *)node, NULL);
    return none_or_fail(status);
}

FUNCTION(connect)
{
    struct handle *peer, *node;
    PyObject *address;
    const char *text;
    int64_t timeout;
    trl_peer *made = NULL;
    int status;
    if (!PyArg_ParseTuple(args, "O&OOO&", to_empty, &peer, &node, &address, to_deadline,
                          &timeout) ||
        !PyArg_Parse(address, "s:connect", &text) || !handle_of(node, &node_kind))
        return NULL;
    WITHOUT_GIL(node, status = trl_connect_start(raw, text, timeout, &made));
    return opened_peer(status, peer, made, node);
}

static int wait_for_arrival(void *node, int64_t timeout_ns, void *peer)
{
    return trl_accept(node, timeout_ns, peer);
}

FUNCTION(accept)
{
    struct handle *peer, *node;
    int64_t timeout;
    trl_peer *made = NULL;
    if (!PyArg_ParseTuple(args, "O&OO&", to_empty, &peer, &node, to_wait, &timeout) ||
        !handle_of(node, &node_kind))
        return NULL;
    int status = wait_on(node, wait_for_arrival, (void *)&made, timeout);
    if (!status)
        handle_open(peer, &peer_kind, made, (struct node *)node, NULL);
    return status && status != TRL_EAGAIN ? fail(status) : PyBool_FromLong(!status);
}

FUNCTION(accept_fd)
{
    struct handle *node = only(args, &node_kind);
    int fd = RAISED;
    if (node)
        ENTER(fd = trl_accept_fd(node->raw));
    return number_or_fail(fd);
}

FUNCTION(peer_find)
{
    struct handle *peer, *node;
    uint64_t id;
    trl_peer *made = NULL;
    if (!PyArg_ParseTuple(args, "O&OO&", to_empty, &peer, &node, to_u64, &id) ||
        !handle_of(node, &node_kind))
        return NULL;
    int status;
    ENTER(status = trl_peer_find(node->raw, id, &made));
    return opened_peer(status, peer, made, node);
}

static int wait_for_peer(void *peer, int64_t timeout_ns, void *Py_UNUSED(context))
{
    return trl_peer_wait(peer, timeout_ns);
}

FUNCTION(peer_wait)
{
    struct handle *peer;
    int64_t timeout;
    if (!PyArg_ParseTuple(args, "OO&", &peer, to_wait, &timeout) || !handle_of(peer, &peer_kind))
        return NULL;
    return none_or_fail(wait_on(peer, wait_for_peer, NULL, timeout));
}

FUNCTION(peer_identity)
{
    struct handle *peer = only(args, &peer_kind);
    if (!peer)
        return NULL;
    uint64_t id = trl_peer_id(peer->raw), incarnation;
    ENTER(incarnation = trl_peer_incarnation(peer->raw));
    return Py_BuildValue("kk", id, incarnation);
}

FUNCTION(disconnect)
{
    struct handle *peer;
    if (!PyArg_ParseTuple(args, "O!", handle_type, &peer))
        return NULL;
    if (peer->kind == &peer_kind && peer->raw)
        WITHOUT_GIL(peer, trl_peer_disconnect(raw));
    Py_RETURN_NONE;
}

FUNCTION(channel_open)
{
    struct handle *channel, *peer;
    uint64_t id;
    trl_channel *made;
    await_contended_calls(); /* one may be releasing this id */
    if (!PyArg_ParseTuple(args, "O&OO&", to_empty, &channel, &peer, to_u64, &id) ||
        !handle_of(peer, &peer_kind))
        return NULL;
    int status;
    ENTER(status = trl_channel_open(peer->raw, id, &made));
    if (!status)
        handle_open(channel, &channel_kind, made, peer->node, peer);
    return none_or_fail(status);
}

struct listening {
    uint64_t topic;
    struct trl_notification *taken;
};

static int wait_for_notification(void *node, int64_t timeout_ns, void *context)
{
    struct listening *listening = context;
    return trl_topic_next(node, listening->topic, timeout_ns, &listening->taken);
}

FUNCTION(next_notification)
{
    struct handle *node;
    int64_t timeout;
    struct listening listening;
    if (!PyArg_ParseTuple(args, "OO&O&", &node, to_wait, &timeout, to_topic, &listening.topic) ||
        !handle_of(node, &node_kind))
        return NULL;
    int status = wait_on(node, wait_for_notification, &listening, timeout);
    if (status < 0)
        return status == TRL_EAGAIN ? Py_NewRef(Py_None) : fail(status);
    struct trl_notification *taken = listening.taken;
    PyObject *found = Py_BuildValue(
        "Nk", PyBytes_FromStringAndSize(taken->payload, (Py_ssize_t)taken->size), taken->peer_id);
    trl_notification_release(taken);
    return found;
}

FUNCTION(notification_fd)
{
    struct handle *node;
    uint64_t topic;
    int fd = RAISED;
    if (PyArg_ParseTuple(args, "OO&", &node, to_topic, &topic) && handle_of(node, &node_kind))
        ENTER(fd = trl_topic_fd(node->raw, topic));
    return number_or_fail(fd);
}

PyMethodDef node_functions[] = {
    ROW(node_open),
    ROW(check_node),
    ROW(connect),
    ROW(accept),
    ROW(accept_fd),
    ROW(peer_find),
    ROW(peer_wait),
    ROW(peer_identity),
    ROW(disconnect),
    ROW(channel_open),
    ROW(next_notification),
    ROW(notification_fd),
    {0},
};

/* Returns how many ops still run that the reaper has to look after. */
static PyObject *node_reap(PyObject *self, PyObject *Py_UNUSED(args))
{
    struct node *node = (struct node *)self;
    reap(node);
    return PyLong_FromSize_t(node->pending - node->watches);
}

static PyObject *node_queue_fd(PyObject *self, PyObject *Py_UNUSED(args))
{
    int fd;
    ENTER(fd = trl_queue_fd(((struct node *)self)->queue));
    return number_or_fail(fd);
}

static PyObject *node_rails_in(PyObject *self, PyObject *given)
{
    uint64_t mask;
    return to_u64(given, &mask) ? rails_in((struct node *)self, mask) : NULL;
}

static void node_dealloc(PyObject *self)
{
    struct node *node = (struct node *)self;
    ENTER(trl_queue_release(node->queue));
    Py_XDECREF(node->rail_names);
    handle_dealloc(self);
}

static PyMethodDef methods[] = {
    {"_reap", node_reap, METH_NOARGS, NULL},
    {"_queue_fd", node_queue_fd, METH_NOARGS, NULL},
    {"_rails_in", node_rails_in, METH_O, NULL},
    {0},
};
static PyMemberDef members[] = {
    {"_has_stream_grants", T_BOOL, offsetof(struct node, has_stream_grants), 0, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, node_dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0}};
PyType_Spec node_spec = {"tensorrail._core.Node", sizeof(struct node), 0, Py_TPFLAGS_BASETYPE,
                         slots};
