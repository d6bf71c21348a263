/* SPDX-License-Identifier: Apache-2.0 */
/* The frames of one exchange, and what the service knows of each peer. */
#include "services/model/models.h"

/* A peer's pulls, streams and followers. */
#define EXCHANGES_MAX 16384
#define CONTACT_ID 0

int trl_talk_begin(struct trl_talk *talk, struct trl_session *session)
{
    talk->heard = trl_now();
    return trl_exchange_add(session, TRL_OURS, &talk->exchange, ++trl_models_of(session)->last_id);
}

int trl_talk_accept(struct trl_talk *talk, struct trl_session *session, uint64_t id)
{
    if (session->service->closing)
        return trl_fail(TRL_ESTOPPED, "the model exchange has closed");
    if (session->ids[TRL_THEIRS].count >= EXCHANGES_MAX)
        return trl_fail(TRL_EOVERLOADED, "a connection has at most %d pulls and reads in progress",
                        EXCHANGES_MAX);
    talk->heard = trl_now();
    return trl_exchange_add(session, TRL_THEIRS, &talk->exchange, id);
}

void trl_talk_send(struct trl_talk *talk, uint32_t kind, const struct trl_bytes *parts,
                   size_t count)
{
    struct trl_session *session = talk->exchange.session;
    struct trl_frame *frame;
    size_t size = 0;
    if (!session)
        return;
    for (size_t i = 0; i < count; i++)
        size += parts[i].size;
    if (trl_frame_new((struct trl_frame_head){kind, TRL_OK, talk->exchange.id}, size, &frame)) {
        trl_lock(session->service->node);
        trl_conn_fail_memory(&session->peer->conn);
        trl_leave(session->service->node, TRL_OK);
        return;
    }
    for (size_t i = 0; i < count; i++)
        trl_frame_put(frame, parts[i].data, parts[i].size);
    trl_frame_send(session, frame, 0);
} /* NOLINT(clang-analyzer-unix.Malloc): the frame is freed once it has been sent */

void trl_talk_leave(struct trl_talk *talk, struct trl_error error)
{
    struct trl_exchange *exchange = &talk->exchange;
    if (exchange->session)
        trl_frame_send_control(exchange->session,
                               exchange->side == TRL_OURS ? TRL_MODEL_CLOSE : TRL_MODEL_END,
                               exchange->id, error);
    trl_exchange_remove(exchange);
}

void trl_sharer_hang_up(const struct trl_session *session, const char *why)
{
    trl_lock(session->service->node);
    if (!session->peer->conn.leaving)
        trl_conn_fail(&session->peer->conn, TRL_EPEERLOST, "%s", why);
    trl_leave(session->service->node, TRL_OK);
}

int64_t trl_talk_silence(const struct trl_talk *talk, int64_t now)
{
    struct trl_session *session = talk->exchange.session;
    trl_lock(session->service->node);
    int64_t moved = session->peer->conn.moved_at;
    trl_unlock(session->service->node);
    return now - trl_later(talk->heard, moved);
}

bool trl_talk_is_connecting(const struct trl_talk *talk)
{
    struct trl_session *session = talk->exchange.session;
    trl_lock(session->service->node);
    bool connecting = session->peer->conn.state == TRL_CONN_CONNECTING;
    trl_unlock(session->service->node);
    return connecting;
}

int trl_talk_check(const struct trl_talk *talk, int64_t now)
{
    const struct trl_session *session = talk->exchange.session;
    if (!session || now < trl_until(talk->heard, session->service->node->core.ctx.settings.timeout))
        return TRL_OK;
    return trl_fail(TRL_EDEADLINE,
                    "%s has not answered for all of `timeout`: it is stopped, cut "
                    "off or too slow",
                    session->peer->conn.name);
}

static bool contact_hears(struct trl_talk *talk, uint32_t kind, struct trl_reader *frame)
{
    (void)frame;
    trl_container(talk, struct trl_contact, talk)->serves = false;
    return kind == TRL_MODEL_BYE;
}

static void contact_ended(struct trl_talk *talk, struct trl_error error)
{
    struct trl_contact *contact = trl_container(talk, struct trl_contact, talk);
    (void)error;
    trl_list_each (worker, &contact->workers, struct trl_worker_record, entry)
        free(worker);
    free(contact);
}

struct trl_contact *trl_contact_of(struct trl_session *session, bool make)
{
    struct trl_contact *contact = trl_map_get(&session->ids[TRL_OURS], CONTACT_ID);
    if (contact || !make || session->service->closing || !(contact = malloc(sizeof(*contact))))
        return contact;
    *contact = (struct trl_contact){.talk = {.hear = contact_hears, .ended = contact_ended}};
    trl_list_init(&contact->workers);
    if (!trl_exchange_add(session, TRL_OURS, &contact->talk.exchange, CONTACT_ID))
        return contact;
    free(contact);
    return NULL;
}
