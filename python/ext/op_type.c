/* SPDX-License-Identifier: Apache-2.0 */
/* The methods and properties of tensorrail.Op. */
#include "ext.h"

static PyObject *outcome(struct op *op)
{
    unread_remove(op);
    if (op->collect)
        return op->collect(op);
    return op->result.status ? op_raise(op, op->result.status, NULL, 0, NULL)
                             : PyLong_FromUnsignedLongLong(op->result.size);
}

static PyObject *op_wait(PyObject *self, PyObject *const *args, Py_ssize_t count,
                         PyObject *keywords)
{
    static struct signature signature = {"wait", 0, 1, {"timeout"}, {0}};
    struct op *op = (struct op *)self;
    PyObject *given[1] = {0};
    int64_t timeout;
    int status;
    if (!parse(&signature, args, count, keywords, given) || !to_wait(given[0], &timeout))
        return NULL;
    return op_await_end(op, timeout, &status) ? outcome(op) : fail(status);
}

/* A wait that reads no result. With 0 it only looks. */
static PyObject *op_ends_within(PyObject *self, PyObject *given)
{
    struct op *op = (struct op *)self;
    int64_t timeout;
    int status;
    if (!to_wait(given, &timeout))
        return NULL;
    if (!timeout && op->node->handle.generation == generation && !op_has_ended(op))
        return PyBool_FromLong(false);
    bool ended = op_await_end(op, timeout, &status);
    return ended || status == TRL_EAGAIN ? PyBool_FromLong(ended) : fail(status);
}

/* Seeing that it has ended is enough for a success, unless it may be asyncio.gather that looks. A
 * failure has to be raised. */
static bool look(struct op *op)
{
    if (op_has_ended(op) && !op->result.status && !op->relayed)
        unread_remove(op);
    return op->ended;
}

static PyObject *op_done(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(look((struct op *)self));
}

static PyObject *get_error(PyObject *self, void *Py_UNUSED(closure))
{
    struct op *op = (struct op *)self;
    if (!look(op) || !op->result.status)
        Py_RETURN_NONE;
    Py_XDECREF(outcome(op));
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* Of asyncio's callers only a gather passes `msg`, even as None, when it is cancelled itself. */
static PyObject *op_cancel(PyObject *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords)
{
    static struct signature signature = {"cancel", 0, 1, {"msg"}, {0}};
    struct op *op = (struct op *)self;
    PyObject *given[1] = {0};
    if (!parse(&signature, args, count, keywords, given))
        return NULL;
    op->abandoned |= keywords != NULL;
    if (keywords && op->ended && op->receives)
        unread_add(op);
    op->may_fail = op->cancel_asked = true;
    op->may_lose = op->receives;
    bool runs = !op->ended;
    ENTER(trl_op_cancel(op->raw));
    return PyBool_FromLong(runs);
}

static PyObject *op_cancelled(PyObject *self, PyObject *Py_UNUSED(args))
{
    struct op *op = (struct op *)self;
    int status = op_has_ended(op) && op->cancel_asked ? op->result.status : TRL_OK;
    return PyBool_FromLong(op->abandoned ? status : status == TRL_ECANCELLED && !took_values(op));
}

static PyObject *op_mark_unread(PyObject *self, PyObject *Py_UNUSED(args))
{
    struct op *op = (struct op *)self;
    op->may_lose = op->receives;
    unread_add(op);
    Py_RETURN_NONE;
}

/* False if there is nothing to wait for. */
static PyObject *op_on_end(PyObject *self, PyObject *wake)
{
    struct op *op = (struct op *)self;
    PyObject *spare = PyList_New(0); /* made first, since that may run the collector */
    if (!spare)
        return NULL;
    bool runs = op->node->handle.generation == generation && !op_has_ended(op);
    if (runs && !op->wakers)
        op->wakers = Py_NewRef(spare);
    Py_DECREF(spare);
    op->may_lose = op->receives;
    return runs && PyList_Append(op->wakers, wake) ? NULL : PyBool_FromLong(runs);
}

static PyObject *op_off_end(PyObject *self, PyObject *wake)
{
    PyObject *wakers = ((struct op *)self)->wakers;
    for (Py_ssize_t i = wakers ? PyList_Size(wakers) : 0; i--;)
        if (PyList_GetItem(wakers, i) == wake)
            return PyList_SetSlice(wakers, i, i + 1, NULL) ? NULL : Py_NewRef(Py_None);
    Py_RETURN_NONE;
}

static const struct trl_result *result_of(PyObject *self)
{
    look((struct op *)self);
    return &((struct op *)self)->result;
}

static PyObject *get_rails(PyObject *self, void *Py_UNUSED(closure))
{
    return rails_in(((struct op *)self)->node, result_of(self)->rails);
}

static PyObject *get_size(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLongLong(result_of(self)->size);
}

static PyObject *get_tag(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLongLong(result_of(self)->tag);
}

static PyObject *get_staged(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(result_of(self)->flags & TRL_RESULT_STAGED);
}

static PyObject *get_failed(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(((struct op *)self)->result.status);
}

static PyObject *get_none(PyObject *Py_UNUSED(self), void *Py_UNUSED(closure))
{
    Py_RETURN_NONE;
}

static PyObject *op_repr(PyObject *self)
{
    const struct trl_result *result = result_of(self);
    const char *end = result->status ? trl_status_name(result->status) : "done";
    return PyUnicode_FromFormat("<tensorrail.Op: %s>",
                                ((struct op *)self)->ended ? end : "running");
}

#define FUTURE_ROW(name)                                                                           \
    {#name, (PyCFunction)(void (*)(void))future_##name, METH_VARARGS | METH_KEYWORDS,              \
     "As for an asyncio.Future."},

static PyMethodDef methods[] = {
    {"wait", FAST(op_wait),
     "wait($self, /, timeout=None)\n--\n\n"
     "Waits for the end, and returns the op's value or raises its error, as often as you ask.\n\n"
     "If `timeout` comes first it raises PendingError. Then, as after Ctrl-C, the op carries on."},
    {"done", op_done, METH_NOARGS, "done($self, /)\n--\n\nWhether it has ended, in any way."},
    {"cancel", FAST(op_cancel),
     "cancel($self, /, msg=None)\n--\n\n"
     "Asks it to end with CancelledError. It may succeed first, and has its memory until it "
     "ends.\n\n"
     "Returns False if it is known to have ended. `msg` is for asyncio."},
    {"cancelled", op_cancelled, METH_NOARGS,
     "cancelled($self, /)\n--\n\nWhether a cancel has ended it, with nothing received."},
    {"_on_end", op_on_end, METH_O, NULL},
    {"_off_end", op_off_end, METH_O, NULL},
    {"_ends_within", op_ends_within, METH_O, NULL},
    {"_mark_unread", op_mark_unread, METH_NOARGS, NULL},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    FUTURE_METHODS(FUTURE_ROW){0},
};
static PyGetSetDef properties[] = {
    {"rails", get_rails, NULL, "Once it has ended: the rails that carried its payload.", NULL},
    {"size", get_size, NULL, "Once it has ended: bytes moved, or those that were too many.", NULL},
    {"tag", get_tag, NULL, "Once it has ended: the tag of a channel's message.", NULL},
    {"staged", get_staged, NULL, "Once it has ended: whether it used a staging buffer.", NULL},
    {"error", get_error, NULL, "Once it has failed: what wait() raises. Else None.", NULL},
    {"_failed", get_failed, NULL, NULL, NULL},
    {"_asyncio_future_blocking", future_blocking, NULL, NULL, NULL},
    {"_cancel_message", get_none, NULL, NULL, NULL},
    {0},
};
static PyMemberDef members[] = {
    {"_node", T_OBJECT_EX, offsetof(struct op, node), READONLY, NULL},
    {"_ended", T_BOOL, offsetof(struct op, ended), READONLY, NULL},
    {"_abandoned", T_BOOL, offsetof(struct op, abandoned), 0, NULL},
    {"_relayed", T_BOOL, offsetof(struct op, relayed), 0, NULL},
    {"_gatherer", T_OBJECT, offsetof(struct op, gatherer), 0, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_doc, "An asynchronous operation, which ends exactly once, by its deadline.\n\n"
                "Wait for it, await it, or drop it: it keeps its tensors alive either way.\n"
                "Cancelling a task that awaits it cancels it too. If it succeeds first, the\n"
                "task gets its value, and the cancel at its next await."},
    {Py_tp_dealloc, op_dealloc},
    {Py_tp_repr, op_repr},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {Py_am_await, future_await},
    {0},
};
PyType_Spec op_spec = {"tensorrail.Op", sizeof(struct op), 0, FINAL, slots};
