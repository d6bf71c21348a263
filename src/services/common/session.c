/* SPDX-License-Identifier: Apache-2.0 */
/* A service's frames to and from one peer. One receive is posted at a time, which keeps their
 * order whatever their sizes. */
#include "services/common/service.h"

#define FRAME_MAX (64 * TRL_MIB)
#define BUFFER_MIN (8 * TRL_KIB)
#define BUFFER_KEEP (64 * TRL_KIB)
/* Users' posts are refused above the soft limit, which leaves room for replies and cancels. */
#define BACKLOG_SOFT (128 * TRL_MIB)
#define BACKLOG_MAX TRL_GIB
#define FRAME_OVERHEAD 512

static struct trl_op_opts op_options(struct trl_session *session, struct trl_event *event,
                                     uint32_t flags)
{
    return TRL_INIT(trl_op_opts, .flags = flags, .timeout_ns = TRL_FOREVER,
                    .queue = session->service->dispatcher->queue, .user = event);
}

static int post_recv(struct trl_session *session, uint64_t capacity)
{
    if (capacity > session->capacity || session->capacity > trl_max(capacity, BUFFER_KEEP)) {
        free(session->buffer);
        session->buffer = malloc(capacity);
        session->capacity = capacity;
    }
    struct trl_op_opts opts = op_options(session, &session->event, 0);
    int status = session->buffer ? trl_recv(session->channel, 0, NULL, session->buffer,
                                            session->capacity, &opts, NULL)
                                 : trl_fail_memory();
    session->refs += !status;
    return status;
}

static void fail_peer(struct trl_session *session, struct trl_error error)
{
    trl_lock(session->service->node);
    if (!session->peer->conn.leaving)
        trl_conn_fail(&session->peer->conn, error.status, "%s", error.message);
    trl_leave(session->service->node, error.status);
}

/* Handles the frame that has arrived, if one has, and posts the next receive. */
static int receive(struct trl_session *session, const struct trl_result *result,
                   struct trl_error error)
{
    /* A frame is cancelled when its sender closes the service, which loses nothing that matters. */
    if (error.status == TRL_ECANCELLED)
        return post_recv(session, BUFFER_MIN);
    if (error.status == TRL_ETOOBIG && result->size <= FRAME_MAX)
        return post_recv(session, result->size);
    if (error.status && error.status != TRL_ETOOBIG)
        return trl_error_raise(error);
    session->rails = result->rails;
    if (error.status ||
        !session->service->class->frame(
            session, &(struct trl_reader){session->buffer, session->buffer + result->size}))
        return trl_fail(TRL_EPROTO, "%s sent a malformed or repeated request to a service",
                        session->peer->conn.name);
    return session->closed ? TRL_OK : post_recv(session, BUFFER_MIN);
}

static void on_received(struct trl_event *event, const struct trl_result *result,
                        struct trl_error error)
{
    struct trl_session *session = trl_container(event, struct trl_session, event);
    int status = session->closed ? TRL_OK : receive(session, result, error);
    if (status && !session->closed) {
        struct trl_error failure = TRL_ERROR_OF(status);
        fail_peer(session, failure);
        trl_session_end(session, failure);
    }
    trl_session_unref(session);
}

/* The channel keeps the peer, so the session needs no handle to it. */
static int open_channel(struct trl_session *session)
{
    struct trl_node *node = session->service->node;
    const struct trl_dispatcher *dispatcher = session->service->dispatcher;
    trl_lock(node);
    bool is_sender = dispatcher->sender && dispatcher->sender->conn.id == session->peer_id;
    session->peer =
        is_sender ? dispatcher->sender : trl_map_get(&node->core.peer_ids, session->peer_id);
    int status = session->peer ? trl_peer_open_channel(session->peer, dispatcher->channel_id,
                                                       &session->channel)
                               : trl_fail(TRL_EPEERLOST, "the peer has left");
    return trl_leave_with_handle(node, status);
}

int trl_session_get(struct trl_service *service, uint64_t peer_id, struct trl_session **out)
{
    *out = trl_map_get(&service->session_ids, peer_id);
    if (trl_likely(*out))
        return TRL_OK;
    if (service->closing)
        return trl_fail(TRL_ESTOPPED, "the service has closed");
    struct trl_session *session = malloc(sizeof(*session));
    if (!session)
        return trl_fail_memory();
    *session = (struct trl_session){
        .service = service, .peer_id = peer_id, .refs = 1, .event = {on_received}};
    trl_list_init(&session->exchanges[TRL_OURS]);
    trl_list_init(&session->exchanges[TRL_THEIRS]);
    int status = trl_map_put(&service->session_ids, peer_id, session);
    if (status) {
        free(session);
        return status;
    }
    trl_list_append(&service->sessions, &session->entry);
    service->session_count++;
    status = open_channel(session);
    if (!status)
        status = post_recv(session, BUFFER_MIN);
    if (status) {
        struct trl_error error = TRL_ERROR_OF(status);
        /* Closing the channel drops the frames in it, and the peer must not wait for answers. */
        if (session->channel)
            fail_peer(session, error);
        trl_session_end(session, error);
        return trl_error_raise(error);
    }
    if (service->class->opened)
        service->class->opened(session);
    *out = session;
    return TRL_OK;
}

int trl_session_admit(struct trl_service *service, trl_peer *peer)
{
    struct trl_session *session;
    /* A handler may still be running, and calling, after the service has closed. */
    if (service->closing)
        return trl_fail(TRL_ESTOPPED, "the service has closed");
    if (peer->core != &service->node->core)
        return trl_fail(TRL_EINVAL, "the peer belongs to another node than the service");
    trl_lock(service->node);
    int status = trl_conn_check(&peer->conn);
    if (status)
        trl_leave(service->node, status); /* which closes the links of a peer that is lost */
    else
        trl_unlock(service->node);
    if (!status)
        status = trl_session_get(service, trl_peer_id(peer), &session);
    if (!status && session->backlog > BACKLOG_SOFT)
        return trl_fail(TRL_EOVERLOADED,
                        "overloaded: 128 MiB of requests wait to be sent to %s; try again later",
                        peer->conn.name);
    return status;
}

/* The ids are copied first, since opening a session takes the node's lock. */
void trl_sessions_open_all(struct trl_service *service)
{
    struct trl_core *core = &service->node->core;
    struct trl_session *session;
    size_t count = 0;
    trl_lock(service->node);
    uint64_t *ids = malloc((core->peer_ids.count + 1) * sizeof(*ids));
    trl_list_each (peer, &core->peers, struct trl_peer, entry)
        if (ids)
            ids[count++] = peer->conn.id;
    trl_leave(service->node, TRL_OK);
    for (size_t i = 0; i < count; i++)
        trl_session_get(service, ids[i], &session);
    free(ids);
}

void trl_session_unref(struct trl_session *session)
{
    if (--session->refs) /* NOLINT(clang-analyzer-unix.Malloc): it cannot follow the count */
        return;
    session->service->session_count--;
    pthread_cond_broadcast(&session->service->changed);
    trl_map_free(&session->ids[TRL_OURS]);
    trl_map_free(&session->ids[TRL_THEIRS]);
    free(session->buffer);
    free(session);
}

void trl_session_abort(struct trl_session *session, struct trl_error error)
{
    for (enum trl_side side = TRL_OURS; side <= TRL_THEIRS; side++)
        while (!trl_list_empty(&session->exchanges[side]))
            session->service->class->abort_exchange(
                trl_container(session->exchanges[side].next, struct trl_exchange, entry), error);
}

void trl_session_end(struct trl_session *session, struct trl_error error)
{
    struct trl_service *service = session->service;
    trl_session_abort(session, error);
    session->closed = true;
    trl_map_remove(&service->session_ids, session->peer_id);
    trl_list_remove(&session->entry);
    if (session->channel)
        trl_channel_close(session->channel);
    pthread_cond_broadcast(&service->changed);
    trl_session_unref(session);
}

int trl_exchange_add(struct trl_session *session, enum trl_side side, struct trl_exchange *exchange,
                     uint64_t id)
{
    int status = trl_map_put(&session->ids[side], id, exchange);
    if (status)
        return status;
    exchange->session = session;
    exchange->side = side;
    exchange->id = id;
    trl_list_append(&session->exchanges[side], &exchange->entry);
    return TRL_OK;
}

void trl_exchange_remove(struct trl_exchange *exchange)
{
    if (!exchange->session)
        return;
    trl_map_remove(&exchange->session->ids[exchange->side], exchange->id);
    trl_list_remove(&exchange->entry);
    exchange->session = NULL;
}

static void on_sent(struct trl_event *event, const struct trl_result *result,
                    struct trl_error error)
{
    struct trl_frame *frame = trl_container(event, struct trl_frame, event);
    struct trl_session *session = frame->session;
    if (result->status && result->status != TRL_ECANCELLED && !session->closed)
        fail_peer(session, error);
    session->backlog -= frame->size + FRAME_OVERHEAD;
    free(frame);
    pthread_cond_broadcast(&session->service->changed);
    trl_session_unref(session);
}

int trl_frame_new(struct trl_frame_head head, size_t room, struct trl_frame **out)
{
    if (room > FRAME_MAX - sizeof(head))
        return trl_fail(TRL_ELIMIT, "a request has at most 64 MiB, without its large tensors");
    struct trl_frame *frame = malloc(sizeof(*frame) + sizeof(head) + room);
    if (!frame)
        return trl_fail_memory();
    *frame = (struct trl_frame){.event = {on_sent}};
    trl_frame_put(frame, &head, sizeof(head));
    *out = frame;
    return TRL_OK;
}

void trl_frame_send(struct trl_session *session, struct trl_frame *frame, uint32_t op_flags)
{
    if (session->closed) {
        free(frame);
        return;
    }
    struct trl_op_opts opts = op_options(session, &frame->event, op_flags & TRL_OP_CHECKSUM);
    int status = session->backlog > BACKLOG_MAX
                     ? trl_fail(TRL_ELIMIT, "the peer has left 1 GiB of a service's frames unread")
                     : trl_send(session->channel, 0, NULL, frame->bytes, frame->size, &opts, NULL);
    if (status) {
        free(frame);
        fail_peer(session, TRL_ERROR_OF(status));
        return;
    }
    frame->session = session;
    session->backlog += frame->size + FRAME_OVERHEAD;
    session->refs++;
}

void trl_frame_send_control(struct trl_session *session, uint32_t kind, uint64_t id,
                            struct trl_error error)
{
    size_t length = strlen(error.message);
    struct trl_frame *frame;
    if (session->closed)
        return;
    int status = trl_frame_new((struct trl_frame_head){kind, error.status, id}, length, &frame);
    if (status) {
        fail_peer(session, TRL_ERROR_OF(status));
        return;
    }
    trl_frame_put(frame, error.message, length);
    trl_frame_send(session, frame, 0);
} /* NOLINT(clang-analyzer-unix.Malloc): on_sent frees the frame */

int trl_frame_failure(const struct trl_session *session, int status, const struct trl_reader *frame)
{
    char text[TRL_ERROR_MAX];
    trl_text_copy(text, sizeof(text), frame->at, (size_t)(frame->end - frame->at));
    return trl_fail(status ? trl_wire_status(status) : TRL_EPROTO, "%s says: %s",
                    session->peer->conn.name, text);
}
