/* SPDX-License-Identifier: Apache-2.0 */
/* Listeners and comms, and the control messages that open and close them. */
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

#define SERIAL_MAX (UINT32_C(1) << 28) /* an id has to fit a channel's */

/* An id is an index into the device's table, with a serial number so that a reused index
 * differs. */
static struct comm *find(const struct device *device, uint64_t id)
{
    struct comm *comm = (uint32_t)id < device->capacity ? device->comms[(uint32_t)id] : NULL;
    return comm && comm->id == id ? comm : NULL;
}

static bool grow(struct device *device)
{
    uint32_t capacity = device->capacity ? 2 * device->capacity : 16;
    struct comm **comms = realloc(device->comms, capacity * sizeof(struct comm *));
    if (!comms)
        return false;
    memset(comms + device->capacity, 0, (capacity - device->capacity) * sizeof(struct comm *));
    device->comms = comms;
    device->capacity = capacity;
    return true;
}

static struct comm *create(struct device *device, const struct context *context, enum role role)
{
    bool room = 2 * device->comm_count < device->capacity || grow(device);
    struct comm *comm = room ? malloc(sizeof(*comm)) : NULL;
    if (!comm)
        return NULL;
    while (device->comms[device->cursor])
        device->cursor = (device->cursor + 1) % device->capacity;
    device->serial = device->serial % SERIAL_MAX + 1;
    uint64_t id = (uint64_t)device->serial << 32 | device->cursor;
    *comm = (struct comm){.device = device, .context = context, .role = role, .id = id};
    device->comm_count++;
    return device->comms[device->cursor] = comm;
}

/* If a goodbye fails, the connection has ended, and the other end learns of that instead. It ends
 * on the queue, since the library would log a failure that nobody hears of. */
static void ignore(struct completion *self, const struct trl_result *result, const char *why)
{
    (void)self, (void)result, (void)why;
}

static void say_bye(const struct connection *connection, enum ctrl_type type, uint64_t sender)
{
    static struct completion ignored = {ignore};
    struct ctrl bye = {.type = type, .traffic_class = connection->traffic_class, .sender = sender};
    struct trl_op_opts opts = device_op(connection->device, 0, 0, &ignored);
    trl_notify(connection->peer, &bye, sizeof(bye), &opts, NULL);
}

nccl_result comm_halt(struct comm *comm, nccl_result error)
{
    if (comm->error)
        return comm->error;
    trl_channel_close(comm->channel);
    trl_channel_close(comm->spool_channel);
    comm->channel = comm->spool_channel = NULL;
    if (comm->connection && comm->sender && !comm->remote_closed)
        say_bye(comm->connection, comm->role == SENDER ? CTRL_SENDER_BYE : CTRL_RECEIVER_BYE,
                comm->sender);
    return comm->error = error;
}

/* A cancelled op ends within a tenth of a second, whatever the peer does. */
void comm_drain(struct comm *comm)
{
    comm_halt(comm, NCCL_INVALID_USAGE);
    while (comm->running)
        device_poll(comm->device, TRL_SEC);
}

static void free_comm(struct comm *comm)
{
    comm_drain(comm);
    while (comm->requests)
        request_free(comm->requests);
    spool_close(comm);
    trl_op_release(comm->hello);
    if (comm->connection)
        connection_leave(comm);
    comm->device->comms[(uint32_t)comm->id] = NULL;
    comm->device->comm_count--;
    free(comm->tags);
    free(comm);
}

static void destroy(struct comm *comm)
{
    for (struct comm *waiting = comm->role == LISTENER ? comm->next : NULL, *next; waiting;
         waiting = next) {
        next = waiting->next;
        free_comm(waiting);
    }
    free_comm(comm);
}

uint32_t *comm_tag_count(struct comm *comm, int tag)
{
    for (size_t i = 0; i < comm->tag_count; i++)
        if (comm->tags[i].tag == tag)
            return &comm->tags[i].count;
    struct tag_count *tags = realloc(comm->tags, (comm->tag_count + 1) * sizeof(*tags));
    if (!tags)
        return NULL;
    comm->tags = tags;
    tags[comm->tag_count] = (struct tag_count){tag, 0};
    return &tags[comm->tag_count++].count;
}

/* ---- Control messages ----------------------------------------------------------------------- */

static void on_hello(struct device *device, struct connection *connection, const struct ctrl *hello)
{
    struct comm *listener = find(device, hello->listener), *comm = NULL;
    if (connection)
        connection->chosen = true;
    if (listener && listener->role == LISTENER) {
        comm = create(device, listener->context, RECEIVER);
        if (!comm)
            listener->error = fail_memory();
    }
    if (!comm) {
        if (connection)
            say_bye(connection, CTRL_RECEIVER_BYE, hello->sender);
        return;
    }
    struct comm **last = &listener->next;
    while (*last)
        last = &(*last)->next;
    *last = comm;
    comm->sender = hello->sender;
    comm->remote_closed = !connection;
    if (!connection)
        return;
    connection_join(connection, comm);
    int status = trl_channel_open(connection->peer, comm_channel_id(comm, false), &comm->channel);
    if (result_of(status) == NCCL_REMOTE_ERROR)
        comm->remote_closed = true;
    else if (status)
        comm_halt(comm, fail_call(status, "cannot accept"));
}

static void on_ctrl(struct device *device, const struct ctrl *ctrl, uint64_t peer_id)
{
    struct connection *connection = connection_of(device, peer_id, ctrl->traffic_class);
    if (ctrl->type == CTRL_HELLO) {
        on_hello(device, connection, ctrl);
    } else if (connection && (ctrl->type == CTRL_SENDER_BYE || ctrl->type == CTRL_RECEIVER_BYE)) {
        enum role role = ctrl->type == CTRL_SENDER_BYE ? RECEIVER : SENDER;
        for (struct comm *comm = connection->comms; comm; comm = comm->sibling)
            comm->remote_closed |= comm->role == role && comm->sender == ctrl->sender;
    }
}

static void read_ctrl(struct device *device)
{
    struct ctrl ctrl;
    for (struct trl_notification *in; !trl_topic_next(device->node, 0, 0, &in);
         trl_notification_release(in))
        if (in->size == sizeof(ctrl))
            on_ctrl(device, memcpy(&ctrl, in->payload, sizeof(ctrl)), in->peer_id);
}

/* This is on the path of every test that finds nothing, so it looks only once a clock tick. */
bool comm_is_stranded(struct comm *comm)
{
    struct device *device = comm->device;
    int64_t now = read_clock(CLOCK_MONOTONIC_COARSE);
    if (device->ctrl_read_at != now) {
        device->ctrl_read_at = now;
        read_ctrl(device);
    }
    if (comm->checked_at != now && !comm->remote_closed) {
        comm->checked_at = now;
        comm->lost |= connection_check(comm->connection, now) != TRL_OK;
    }
    if (!comm->remote_closed && !comm->lost)
        return false;
    /* The last messages came before the end did. */
    device_poll(device, 0);
    return true;
}

nccl_result comm_fail_stranded(struct comm *comm)
{
    if (comm->error)
        return comm->error;
    if (!comm->remote_closed && connection_check(comm->connection, INT64_MAX))
        warn("%s", trl_last_error());
    else
        warn("the peer has closed its end; its rank has failed or aborted, and its log says why");
    return comm_halt(comm, NCCL_REMOTE_ERROR);
}

/* ---- NCCL's calls --------------------------------------------------------------------------- */

nccl_result comm_listen(void *context, int index, void *out, void **listener)
{
    struct device *device;
    *listener = NULL;
    nccl_result result = device_enter(index, &device);
    if (result)
        return result;
    struct comm *comm = create(device, context, LISTENER);
    if (comm) {
        struct handle handle = {HANDLE_MAGIC, trl_node_incarnation(device->node), comm->id, 0, ""};
        strncpy(handle.address, trl_node_address(device->node), sizeof(handle.address) - 1);
        memcpy(out, &handle, sizeof(handle));
        *listener = comm;
    }
    device_leave(device);
    return comm ? NCCL_OK : fail_memory();
}

nccl_result comm_accept(void *handle, void **out)
{
    struct comm *listener = handle;
    device_lock(listener->device);
    read_ctrl(listener->device);
    nccl_result result = listener->error;
    struct comm *comm = result ? NULL : listener->next;
    if (comm) {
        listener->next = comm->next;
        comm->next = NULL;
        comm->given = true;
    }
    device_unlock(listener->device);
    *out = comm;
    return result;
}

/* TRL_OK once the listener's node has the hello, so that accept needs nothing more from here. */
static int greet(struct comm *comm, const struct handle *handle, int traffic_class)
{
    int status = TRL_OK;
    if (!comm->connection) {
        struct connection *connection;
        read_ctrl(comm->device);
        status = connection_get(comm->device, handle, traffic_class, &connection);
        if (status)
            return status;
        connection_join(connection, comm);
    }
    if (!comm->hello) {
        status = connection_claim(comm->connection);
        if (status)
            return status;
        read_ctrl(comm->device);
        status = connection_settle(comm->connection);
        if (status)
            return status;
        struct ctrl hello = {.type = CTRL_HELLO, .listener = handle->listener, .sender = comm->id};
        comm->connection->chosen = true;
        comm->sender = comm->id;
        status = connection_tell(comm->connection, hello, &comm->hello);
    }
    if (!status)
        status = trl_op_wait(comm->hello, 0, NULL);
    return status ? status
                  : trl_channel_open(comm->connection->peer, comm_channel_id(comm, false),
                                     &comm->channel);
}

/* The other node closes a connection that it has dialled, if it finds no use for it. */
static bool starts_over(struct comm *comm)
{
    if (!comm->connection || comm->connection->dialled || comm->redialled)
        return false;
    connection_leave(comm);
    trl_op_release(comm->hello);
    comm->hello = NULL;
    return comm->redialled = true;
}

static nccl_result advance(struct device *device, const struct context *context, int traffic_class,
                           struct handle *handle, void **out)
{
    struct comm *comm = find(device, handle->attempt);
    if (!comm || comm->role != SENDER || comm->given)
        comm = create(device, context, SENDER);
    if (!comm)
        return fail_memory();
    int status = greet(comm, handle, traffic_class);
    bool pending = status == TRL_EAGAIN || (status && starts_over(comm));
    handle->attempt = pending ? comm->id : 0;
    if (pending)
        return NCCL_OK;
    if (status) {
        nccl_result result = fail_call(status, "cannot connect");
        destroy(comm);
        return result;
    }
    comm->given = true;
    *out = comm;
    return NCCL_OK;
}

nccl_result comm_connect(const struct context *context, int traffic_class, int index, void *copy,
                         void **out)
{
    struct device *device;
    struct handle handle;
    *out = NULL;
    memcpy(&handle, copy, sizeof(handle));
    if (handle.magic != HANDLE_MAGIC || handle.address[sizeof(handle.address) - 1])
        return fail(NCCL_INVALID_USAGE, "the peer's handle is from another network plugin or "
                                        "release; give all ranks the same NCCL_NET_PLUGIN");
    if (traffic_class < NCCL_UNDEFINED || traffic_class > UINT8_MAX)
        return fail(NCCL_INVALID_ARGUMENT, "the communicator's traffic class is %d; give 0 to 255",
                    traffic_class);
    nccl_result result = device_enter(index, &device);
    if (result)
        return result;
    result = advance(device, context, traffic_class, &handle, out);
    device_leave(device);
    memcpy(copy, &handle, sizeof(handle));
    return result;
}

nccl_result comm_close(void *handle)
{
    struct comm *comm = handle;
    if (!comm)
        return NCCL_OK;
    struct device *device = comm->device;
    device_lock(device);
    destroy(comm);
    device_leave(device);
    return NCCL_OK;
}

void comms_finalize(struct device *device, const struct context *context)
{
    for (uint32_t i = 0; i < device->capacity; i++) {
        struct comm *comm = device->comms[i];
        if (comm && comm->context == context && comm->role != RECEIVER && !comm->given)
            destroy(comm);
    }
}
