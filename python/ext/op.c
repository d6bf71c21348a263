/* SPDX-License-Identifier: Apache-2.0 */
/* Ops. Each is posted to its node's queue, which holds a reference until the result is reaped. So
 * an op keeps its tensors alive for as long as it runs, whether or not the user keeps the op. */
#include "ext.h"

#include <stdlib.h>
#include <string.h>

#define BATCH 64

struct op *op_new(struct node *node, PyObject *timeout, uint32_t flags, PyObject *stream,
                  struct trl_op_opts *opts)
{
    uint64_t handle = 0;
    bool follows_stream = stream && stream != Py_None;
    *opts = TRL_INIT(trl_op_opts, .flags = flags | (follows_stream ? TRL_OP_AFTER_STREAM : 0),
                     .queue = node->queue);
    if (!to_deadline(timeout, &opts->timeout_ns) || (follows_stream && !to_u64(stream, &handle)))
        return NULL;
    struct op *op = object_new(op_type);
    if (op)
        op->node = (struct node *)Py_NewRef((PyObject *)node);
    opts->stream = (void *)(uintptr_t)handle;
    opts->user = op;
    return op;
}

void op_hold(struct op *op, void *first, void *second)
{
    op->held[0] = Py_XNewRef((PyObject *)first);
    op->held[1] = Py_XNewRef((PyObject *)second);
}

/* A peer's abort may come just before a post or just after, and both must look the same. */
static PyObject *end_unposted(struct op *op, int status)
{
    op->result.status = status;
    op->message = strdup(trl_last_error());
    op->ended = true;
    unread_add(op);
    Py_CLEAR(op->held[0]);
    return (PyObject *)op;
}

PyObject *op_posted(struct op *op, int status)
{
    if (status == TRL_EABORTED)
        return end_unposted(op, status);
    if (status) {
        fail(status);
        Py_DECREF((PyObject *)op);
        return NULL;
    }
    wake_reaper();
    return (PyObject *)op;
}

void op_make_watch(struct op *op)
{
    if (op->ended)
        return;
    op->watches = true;
    op->node->watches++;
    Py_DECREF((PyObject *)op);
}

/* Gives the queue its reference back. */
static void end_watch(struct op *op)
{
    op->watches = false;
    op->node->watches--;
    Py_INCREF((PyObject *)op);
}

static void release_unshared(PyObject *tuple)
{
    Py_INCREF(tuple);
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        PyObject *memory = PyTuple_GetItem(tuple, i);
        if (Py_REFCNT(memory) == 1 && handle_is(memory, &region_kind))
            handle_close((struct handle *)memory);
    }
    Py_DECREF(tuple);
}

/* Any thread that sees the end calls this, so that none reports it while another is still letting
 * go: a bytearray or mmap cannot be resized or closed until then. */
static void drop_memory(struct op *op)
{
    PyObject *memory = op->held[1];
    if (memory && (op->releases || (Py_REFCNT(memory) == 1 && handle_is(memory, &region_kind)))) {
        op->releases = true;
        Py_INCREF(memory);
        handle_close((struct handle *)memory);
        Py_DECREF(memory);
    } else if (memory && PyTuple_CheckExact(memory)) {
        release_unshared(memory);
    }
    Py_CLEAR(op->held[1]);
    Py_CLEAR(op->held[0]);
}

static void complete(struct op *op)
{
    PyObject *wakers = op->wakers;
    op->wakers = NULL;
    drop_memory(op);
    for (Py_ssize_t i = 0; wakers && i < PyList_Size(wakers); i++) {
        PyObject *result = PyObject_CallNoArgs(PyList_GetItem(wakers, i));
        if (!result)
            PyErr_WriteUnraisable((PyObject *)op);
        Py_XDECREF(result);
    }
    Py_XDECREF(wakers);
    Py_DECREF((PyObject *)op);
}

static bool poll_batch(struct node *node)
{
    struct trl_result results[BATCH];
    results[0].struct_size = sizeof(results[0]);
    int count;
    node->polls++;
    ENTER(count = trl_queue_poll(node->queue, results, BATCH, 0));
    node->polls--;
    /* Completing an op lets other threads run, and they must find every taken op ended. */
    for (int i = 0; i < count; i++) {
        struct op *op = results[i].user;
        if (op->watches)
            end_watch(op);
        op->result = results[i];
        op->message = results[i].status ? strdup(trl_last_error()) : NULL;
        op->ended = true;
        node->pending--;
        if (op->result.status || op->receives)
            unread_add(op);
    }
    for (int i = 0; i < count; i++)
        complete(results[i].user);
    return count > 0;
}

static bool reap_batch(struct node *node)
{
    return node->pending && poll_batch(node);
}

/* The library holds a burst of small messages back for a moment, to pack them, unless a poll finds
 * nothing to do. One that was waited for must have left, since Pool.terminate may come next. */
static void flush(struct node *node)
{
    uint64_t sends = node->sends;
    while (poll_batch(node))
        continue;
    if (sends > node->flushed)
        node->flushed = sends;
}

void reap(struct node *node)
{
    while (reap_batch(node))
        continue;
}

static int wait_for_op(void *Py_UNUSED(raw), int64_t timeout_ns, void *op)
{
    return trl_op_wait(op, timeout_ns, NULL);
}

/* Whether it has ended while another thread polls. That one may have taken its result and be
 * waiting for the GIL, so this lets go of it. */
static bool is_being_reaped(struct op *op)
{
    return op->node->polls && op->node->handle.generation == generation && !finalizing &&
           wait_on(NULL, wait_for_op, op->raw, 0) != TRL_EAGAIN;
}

bool op_has_ended(struct op *op)
{
    while (!op->ended && (reap_batch(op->node) || is_being_reaped(op)))
        continue;
    if (op->ended)
        drop_memory(op);
    return op->ended;
}

PyObject *op_raise(struct op *op, int status, PyObject *message, int code, PyObject *partial)
{
    if (!message)
        message = text_of(op->message ? op->message : trl_status_name(status));
    PyObject *touched = op->result.flags & TRL_RESULT_REMOTE_TOUCHED ? Py_True : Py_False;
    return raise_object(call_hook(HOOK_ERROR, "(iNOiN)", status, message, touched, code,
                                  partial ? partial : PyTuple_New(0)));
}

bool op_await_end(struct op *op, int64_t timeout, int *status)
{
    *status = op->ended ? TRL_OK : wait_on(NULL, wait_for_op, op->raw, timeout);
    if (*status == RAISED || *status == TRL_EAGAIN || !op_has_ended(op)) {
        op->may_lose = op->receives;
        return false;
    }
    if (op->send_number > op->node->flushed)
        flush(op->node);
    return true;
}

PyObject *rails_in(struct node *node, uint64_t mask)
{
    PyObject *names = PyList_New(0);
    for (Py_ssize_t i = 0; names && i < PyList_Size(node->rail_names); i++)
        if (mask >> i & 1)
            append(&names, Py_NewRef(PyList_GetItem(node->rail_names, i)));
    return names;
}

void op_dealloc(PyObject *self)
{
    struct op *op = (struct op *)self;
    if (op->watches) { /* it lives on until its result is reaped */
        end_watch(op);
        Py_INCREF(self);
        ENTER(trl_op_cancel(op->raw));
        wake_reaper();
        Py_DECREF(self);
        return;
    }
    unread_report(op);
    ENTER(trl_op_release(op->raw));
    free(op->message);
    Py_XDECREF(op->held[0]);
    Py_XDECREF(op->held[1]);
    Py_XDECREF(op->gatherer);
    Py_XDECREF((PyObject *)op->landing);
    Py_DECREF((PyObject *)op->node);
    object_free(self);
}
