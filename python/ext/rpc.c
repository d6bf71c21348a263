/* SPDX-License-Identifier: Apache-2.0 */
/* Calls. The library's handler only puts a call in an inbox, where Python's threads fetch it. */
#include "ext.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct method {
    struct method *next;
    struct service *service;
    struct dl_device device;
    char name[];
};

struct arrival {
    struct arrival *next;
    trl_call *call;
    const struct method *method;
};

struct service {
    trl_rpc *rpc;
    pthread_mutex_t mutex; /* guards the rest */
    struct method *methods;
    pthread_cond_t changed;
    struct arrival *first, **end;
    bool cancels; /* some call has been cancelled since the last look */
    bool closing;
};

/* A request or a reply, which its attachments keep alive. */
struct parcel {
    trl_parcel *raw;
    struct dl_device device;
};

static void release_parcel(void *raw)
{
    trl_parcel_release(((struct parcel *)raw)->raw);
    free(raw);
}

static void release_call(void *call)
{
    trl_call_fail(call, 0, "the server dropped the call");
}

static void interrupt_service(void *raw)
{
    struct service *service = raw;
    pthread_mutex_lock(&service->mutex);
    service->closing = true;
    pthread_cond_broadcast(&service->changed);
    pthread_mutex_unlock(&service->mutex);
}

static void release_service(void *raw)
{
    struct service *service = raw;
    trl_rpc_close(service->rpc);
    for (struct arrival *arrival; (arrival = service->first); free(arrival)) {
        service->first = arrival->next;
        release_call(arrival->call);
    }
    for (struct method *method; (method = service->methods); free(method))
        service->methods = method->next;
    pthread_cond_destroy(&service->changed);
    pthread_mutex_destroy(&service->mutex);
    free(service);
}

static const struct kind service_kind = {release_service, interrupt_service, TRL_ESTOPPED,
                                         NODE_CLOSED};
static const struct kind call_kind = {release_call, NULL, TRL_EINVAL, "the call has its answer"};
static const struct kind parcel_kind = {release_parcel, NULL, TRL_EINVAL, "it has been freed"};

FUNCTION(rpc_open)
{
    struct handle *handle, *node;
    struct trl_rpc_opts opts = TRL_INIT(trl_rpc_opts);
    uint64_t calls;
    if (!PyArg_ParseTuple(args, "O&OO&O&", to_empty, &handle, &node, to_u64, &calls, to_u64,
                          &opts.max_bytes) ||
        !handle_of(node, &node_kind))
        return NULL;
    opts.max_calls = calls < UINT32_MAX ? (uint32_t)calls : UINT32_MAX;
    struct service *service = malloc(sizeof(*service));
    if (!service)
        return PyErr_NoMemory();
    *service = (struct service){.mutex = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER,
                                .end = &service->first};
    int status;
    ENTER(status = trl_rpc_open(node->raw, &opts, &service->rpc));
    if (status)
        free(service);
    else
        handle_open(handle, &service_kind, service, (struct node *)node, NULL);
    return none_or_fail(status);
}

static trl_rpc *rpc_of(void *service)
{
    return ((struct service *)service)->rpc;
}

FUNCTION(rpc_start)
{
    struct handle *service;
    if (!PyArg_ParseTuple(args, "O", &service) || !handle_of(service, &service_kind))
        return NULL;
    int status;
    ENTER(status = trl_rpc_start(rpc_of(service->raw)));
    return none_or_fail(status);
}

static int wait_for_drain(void *service, int64_t timeout_ns, void *Py_UNUSED(context))
{
    return trl_rpc_drain(rpc_of(service), timeout_ns);
}

FUNCTION(rpc_drain)
{
    struct handle *service;
    int64_t timeout;
    if (!PyArg_ParseTuple(args, "OO&", &service, to_wait, &timeout) ||
        !handle_of(service, &service_kind))
        return NULL;
    return none_or_fail(wait_on(service, wait_for_drain, NULL, timeout));
}

/* ---- Payloads ------------------------------------------------------------------------------- */

static struct handle *parcel_new(trl_parcel *raw, struct dl_device device)
{
    struct parcel *parcel = malloc(sizeof(*parcel));
    if (!parcel) {
        ENTER(trl_parcel_release(raw));
        return (struct handle *)PyErr_NoMemory();
    }
    *parcel = (struct parcel){raw, device};
    return handle_new(&parcel_kind, parcel, NULL, NULL);
}

static PyObject *body_of(const struct parcel *parcel)
{
    size_t size;
    const char *body = trl_parcel_body(parcel->raw, &size);
    return PyBytes_FromStringAndSize(body, (Py_ssize_t)size);
}

static PyObject *attachments_of(struct handle *owner)
{
    const struct parcel *parcel = owner->raw;
    const struct trl_tensor *tensor;
    PyObject *tensors = PyList_New(0);
    for (size_t i = 0; tensors && (tensor = trl_parcel_attachment(parcel->raw, i)); i++)
        append(&tensors, (PyObject *)tensor_over(tensor, parcel->device, owner));
    return tensors;
}

/* Runs no Python code unless it fails. Free its attachments with PyMem_Free either way. */
static bool fill_payload(struct trl_payload *payload, const Py_buffer *body, PyObject *tensors,
                         struct node *node)
{
    size_t count = (size_t)PyTuple_Size(tensors);
    struct trl_tensor *attachments = count ? PyMem_Malloc(count * sizeof(*attachments)) : NULL;
    *payload = TRL_INIT(trl_payload, .body = body->buf, .body_size = (size_t)body->len,
                        .attachments = attachments, .attachment_count = count);
    if (count && !attachments)
        return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++)
        if (!tensor_describe(PyTuple_GetItem(tensors, (Py_ssize_t)i), node, false, &attachments[i]))
            return false;
    return true;
}

/* ---- Calling -------------------------------------------------------------------------------- */

static PyObject *collect(struct op *op)
{
    const struct parcel *reply = op->landing->raw;
    int status = op->result.status;
    if (status == TRL_EREMOTE && reply->raw) {
        size_t size;
        PyObject *text = text_of(trl_parcel_body(reply->raw, &size));
        return text ? op_raise(op, status, text, trl_parcel_code(reply->raw), NULL) : NULL;
    }
    if (status)
        return op_raise(op, status, NULL, 0, NULL);
    return call_hook(HOOK_REPLY, "(NN)", body_of(reply), attachments_of(op->landing));
}

FUNCTION(call)
{
    struct handle *service, *peer;
    struct trl_payload payload = {0};
    struct trl_placement placement = TRL_INIT(trl_placement);
    struct trl_request request =
        TRL_INIT(trl_request, .payload = &payload, .placement = &placement);
    struct trl_op_opts opts;
    PyObject *tensors, *timeout, *stream, *result = NULL;
    Py_buffer body;
    int checksum, status = RAISED;
    if (!PyArg_ParseTuple(args, "sy*OOO!sOpO:call", &request.method, &body, &service, &peer,
                          &PyTuple_Type, &tensors, &placement.device, &timeout, &checksum, &stream))
        return NULL;
    struct op *op = NULL;
    if (handle_of(peer, &peer_kind))
        op = op_new(peer->node, timeout, checksum ? TRL_OP_CHECKSUM : 0, stream, &opts);
    if (op) {
        op_hold(op, peer, tensors);
        op->collect = collect;
        op->landing = parcel_new(NULL, device_named(placement.device));
        if (op->landing && handle_of(service, &service_kind) &&
            fill_payload(&payload, &body, tensors, op->node)) {
            request.peer = peer->raw;
            request.reply = &((struct parcel *)op->landing->raw)->raw;
            POST(op, status, trl_rpc_call(rpc_of(service->raw), &request, &opts, &op->raw));
        }
        result = op_posted(op, status);
    }
    PyMem_Free((void *)payload.attachments);
    PyBuffer_Release(&body);
    return result;
}

/* ---- Serving -------------------------------------------------------------------------------- */

static void on_call(void *user, trl_call *call)
{
    const struct method *method = user;
    struct service *service = method->service;
    struct arrival *arrival = malloc(sizeof(*arrival));
    if (!arrival) {
        trl_call_fail(call, 0, "the server is out of memory");
        return;
    }
    *arrival = (struct arrival){NULL, call, method};
    pthread_mutex_lock(&service->mutex);
    *service->end = arrival;
    service->end = &arrival->next;
    pthread_mutex_unlock(&service->mutex);
    pthread_cond_signal(&service->changed);
}

static void on_cancel(void *user, trl_call *Py_UNUSED(call))
{
    struct service *service = ((struct method *)user)->service;
    pthread_mutex_lock(&service->mutex);
    service->cancels = true;
    pthread_mutex_unlock(&service->mutex);
    pthread_cond_signal(&service->changed);
}

/* Takes the method over. It needs no GIL. */
static int add_method(struct method *method, const struct trl_placement *placement)
{
    struct service *service = method->service;
    int status = trl_rpc_serve(service->rpc, &TRL_INIT(trl_method, .flags = TRL_METHOD_INLINE,
                                                       .name = method->name, .handler = on_call,
                                                       .cancelled = on_cancel, .user = method,
                                                       .placement = placement));
    if (status) {
        free(method);
        return status;
    }
    pthread_mutex_lock(&service->mutex);
    method->next = service->methods;
    service->methods = method;
    pthread_mutex_unlock(&service->mutex);
    return TRL_OK;
}

FUNCTION(serve)
{
    struct handle *handle;
    struct trl_placement placement = TRL_INIT(trl_placement);
    const char *name;
    if (!PyArg_ParseTuple(args, "sOs:serve", &name, &handle, &placement.device) ||
        !handle_of(handle, &service_kind))
        return NULL;
    struct method *method = malloc(sizeof(*method) + strlen(name) + 1);
    if (!method)
        return PyErr_NoMemory();
    *method = (struct method){NULL, handle->raw, device_named(placement.device)};
    memcpy(method->name, name, strlen(name) + 1);
    int status;
    ENTER(status = add_method(method, &placement));
    return none_or_fail(status);
}

/* NULL for a cancel, or when the service closes. */
static struct arrival *take_arrival(struct service *service)
{
    pthread_mutex_lock(&service->mutex);
    while (!service->first && !service->cancels && !service->closing)
        pthread_cond_wait(&service->changed, &service->mutex);
    struct arrival *arrival = service->cancels || service->closing ? NULL : service->first;
    service->cancels = false;
    if (arrival && !(service->first = arrival->next))
        service->end = &service->first;
    pthread_mutex_unlock(&service->mutex);
    return arrival;
}

/* The method may be freed as soon as the service is let go of, so this copies from it. */
static trl_call *take_call(struct service *service, char *name, struct dl_device *device)
{
    struct arrival *arrival = take_arrival(service);
    if (!arrival)
        return NULL;
    trl_call *call = arrival->call;
    memcpy(name, arrival->method->name, strlen(arrival->method->name) + 1);
    *device = arrival->method->device;
    free(arrival);
    return call;
}

FUNCTION(next_call)
{
    struct handle *handle, *service;
    char name[TRL_NAME_MAX + 1];
    struct dl_device device = {0};
    trl_call *call;
    if (!PyArg_ParseTuple(args, "O&O", to_empty, &handle, &service) ||
        !handle_of(service, &service_kind))
        return NULL;
    WITHOUT_GIL(service, call = take_call(raw, name, &device));
    if (!call)
        Py_RETURN_NONE;
    handle_open(handle, &call_kind, call, service->node, NULL);
    struct handle *request = parcel_new(trl_parcel_keep(trl_call_request(call)), device);
    if (!request)
        return NULL;
    PyObject *result = Py_BuildValue("skNN", name, trl_call_peer_id(call), body_of(request->raw),
                                     attachments_of(request));
    Py_DECREF((PyObject *)request);
    return result;
}

FUNCTION(call_time_left)
{
    struct handle *call;
    if (!PyArg_ParseTuple(args, "O!", handle_type, &call))
        return NULL;
    int64_t left = call->kind == &call_kind && call->raw ? trl_call_time_left(call->raw) : 0;
    return PyFloat_FromDouble(left == TRL_FOREVER ? INFINITY : (double)left / 1e9);
}

static int wait_for_cancel(void *call, int64_t timeout_ns, void *Py_UNUSED(context))
{
    return trl_call_wait(call, timeout_ns);
}

FUNCTION(call_wait)
{
    struct handle *call;
    int64_t timeout;
    int status = TRL_OK;
    if (!PyArg_ParseTuple(args, "O!O&", handle_type, &call, to_wait, &timeout))
        return NULL;
    if (call->kind == &call_kind && call->raw && timeout)
        status = wait_on(call, wait_for_cancel, NULL, timeout);
    else if (call->kind == &call_kind && call->raw)
        ENTER(status = trl_call_wait(call->raw, 0));
    if (status == RAISED && (call->raw || !PyErr_ExceptionMatches(PyExc_ValueError)))
        return NULL;
    PyErr_Clear(); /* it was answered meanwhile */
    return PyBool_FromLong(status != TRL_EAGAIN);
}

/* A call that has its answer already is left alone, here and in `reply`. */
FUNCTION(call_fail)
{
    struct handle *handle;
    const char *text;
    int code;
    if (!PyArg_ParseTuple(args, "O!iy", handle_type, &handle, &code, &text))
        return NULL;
    trl_call *call = handle->kind == &call_kind ? handle_detach(handle) : NULL;
    if (call)
        ENTER(trl_call_fail(call, code, text));
    Py_RETURN_NONE;
}

static int send_reply(struct handle *handle, const Py_buffer *body, PyObject *tensors,
                      struct op *op, const struct trl_op_opts *opts)
{
    struct trl_payload payload;
    trl_call *call = handle->kind == &call_kind ? handle_detach(handle) : NULL;
    if (!call)
        return TRL_ESTOPPED;
    int status = RAISED;
    if (!fill_payload(&payload, body, tensors, handle->node))
        handle->raw = call; /* to be failed with the exception */
    else if (op)
        POST(op, status, trl_call_reply(call, &payload, opts, &op->raw));
    else
        ENTER(status = trl_call_reply(call, &payload, NULL, NULL));
    PyMem_Free((void *)payload.attachments);
    return status;
}

FUNCTION(reply)
{
    struct handle *call;
    struct trl_op_opts opts;
    struct op *op = NULL;
    PyObject *tensors, *stream;
    Py_buffer body;
    int checksum, status = RAISED;
    if (!PyArg_ParseTuple(args, "O!y*O!pO", handle_type, &call, &body, &PyTuple_Type, &tensors,
                          &checksum, &stream))
        return NULL;
    /* Only a stream or attachments need an op, which keeps those until they are delivered. */
    bool needs_op = (PyTuple_Size(tensors) || stream != Py_None) && call->node;
    if (needs_op &&
        (op = op_new(call->node, NULL, checksum ? TRL_OP_CHECKSUM : 0, stream, &opts))) {
        op_hold(op, tensors, NULL);
        op->may_fail = true; /* the caller gets the error */
    }
    if (op || !needs_op)
        status = send_reply(call, &body, tensors, op, &opts);
    if (op && !status)
        op = (struct op *)op_posted(op, status);
    PyObject *result = none_or_fail(status == TRL_ESTOPPED ? TRL_OK : status);
    Py_XDECREF((PyObject *)op);
    PyBuffer_Release(&body);
    return result;
}

PyMethodDef rpc_functions[] = {
    ROW(rpc_open),       ROW(rpc_start), ROW(rpc_drain), ROW(call),  ROW(serve), ROW(next_call),
    ROW(call_time_left), ROW(call_wait), ROW(call_fail), ROW(reply), {0},
};
