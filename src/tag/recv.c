/* SPDX-License-Identifier: Apache-2.0 */
/* The receiving side of a channel. */
#include "tag/recv.h"

#include <inttypes.h>

/* Puts the receive into a list that is in the order of posting. */
static void insert(struct trl_list *list, struct trl_recv *recv)
{
    trl_list_remove(&recv->op.entry);
    struct trl_list *before = list->prev;
    while (before != list &&
           trl_container(before, struct trl_recv, op.entry)->serial > recv->serial)
        before = before->prev;
    trl_list_prepend(before, &recv->op.entry);
}

/* The receives that wait will start again, oldest first, and find what has come meanwhile. */
static TRL_COLD void rematch_later(struct trl_channel *channel)
{
    struct trl_list *at = channel->unstarted.next;
    trl_list_each (recv, &channel->recvs, struct trl_recv, op.entry) {
        if (recv->message)
            continue;
        while (at != &channel->unstarted &&
               trl_container(at, struct trl_recv, op.entry)->serial < recv->serial)
            at = at->next;
        trl_list_remove(&recv->tag_entry);
        trl_list_move(at, &recv->op.entry);
    }
    trl_channel_pump_later(channel);
}

static TRL_COLD void restart_later(struct trl_recv *recv)
{
    insert(&recv->channel->unstarted, recv);
    rematch_later(recv->channel);
}

/* ---- Messages that are too large ------------------------------------------------------------ */

static void park(struct trl_recv *recv)
{
    recv->was_parked = true;
    trl_list_remove(&recv->tag_entry);
    insert(&recv->channel->parked, recv);
}

/* They start again when the channel is next pumped, ahead of any that are posted meanwhile. */
static TRL_COLD void unpark(struct trl_channel *channel)
{
    if (trl_list_empty(&channel->parked))
        return;
    trl_list_each (recv, &channel->parked, struct trl_recv, op.entry)
        insert(&channel->unstarted, recv);
    trl_channel_pump_later(channel);
}

/* One receive fails, which tells the user the size. Those that were posted before the user could
 * know wait until the message has gone, since they would otherwise get later messages first. */
static TRL_COLD void pass_over(struct trl_recv *recv, struct trl_message *message)
{
    struct trl_op *op = &recv->op, *told = message->refused;
    bool unread = told && !told->reported && (told->holds > 1 || told->queue);
    if (told && !op->peer->conn.status &&
        (unread || recv->was_parked || recv->serial <= message->refused_before)) {
        park(recv);
        return;
    }
    if (told)
        trl_op_drop(told);
    message->refused = op;
    message->refused_before = recv->channel->last_recv;
    op->holds++;
    op->tag = message->tag;
    op->size = message->size;
    trl_op_failf(op, TRL_ETOOBIG,
                 "the message has %" PRIu64 " bytes and the buffer %" PRIu64
                 "; it stays for a larger receive",
                 message->size, op->view.size);
}

/* Whether an older receive, which is parked, has the first claim to the message. */
static TRL_COLD bool is_claimed(const struct trl_recv *recv, const struct trl_message *message)
{
    trl_list_each (other, &recv->channel->parked, struct trl_recv, op.entry)
        if (other->serial < recv->serial &&
            (other->op.tag == message->tag || other->op.tag == TRL_ANY_TAG))
            return !message->refused;
    return false;
}

/* ---- Messages ------------------------------------------------------------------------------- */

static char *bytes_of(struct trl_message *message)
{
    return (char *)message + offsetof(struct trl_message, grant);
}

static TRL_HOT struct trl_message *keep(struct trl_channel *channel, uint64_t tag, uint64_t size,
                                        uint64_t room)
{
    struct trl_peer *peer = channel->peer;
    if (trl_unlikely(!trl_list_empty(&channel->lazy)))
        trl_recvs_enrol(channel);
    struct trl_message *message =
        trl_freelist_get(&peer->core->freelist,
                         trl_max(sizeof(*message), offsetof(struct trl_message, grant) + room));
    if (!message) {
        trl_conn_fail_memory(&peer->conn);
        return NULL;
    }
    message->channel = channel;
    message->tag = tag;
    message->size = size;
    message->slot = peer->conn.rx.path->slot;
    message->refused = NULL;
    message->send = 0;
    trl_list_append(&channel->messages, &message->entry);
    trl_list_init(&message->tag_entry);
    if (trl_unlikely(channel->message_index.buckets))
        trl_tag_index_add(&channel->message_index, &message->tag_entry, tag);
    if (trl_unlikely(channel->id >= TRL_CHANNEL_RESERVED && !channel->open))
        peer->tag->unopened(channel);
    return message;
}

/* The message leaves its channel, and its credit goes back. */
static TRL_HOT void dequeue(struct trl_message *message)
{
    trl_list_remove(&message->entry);
    trl_list_remove(&message->tag_entry);
    trl_credit_return(message->channel, message->send ? 0 : message->size);
    if (trl_unlikely(message->refused)) {
        trl_op_drop(message->refused);
        unpark(message->channel);
    }
}

static TRL_HOT void free_message(struct trl_peer *peer, struct trl_message *message)
{
    if (message->send)
        trl_map_remove(&peer->tag->messages, message->send);
    trl_freelist_put(&peer->core->freelist, message);
}

static TRL_HOT void consume(struct trl_message *message)
{
    dequeue(message);
    free_message(message->channel->peer, message);
}

static void send_cts(struct trl_peer *peer, uint64_t send, uint32_t grant, unsigned kind)
{
    struct trl_wire_cts *cts = trl_stream_put(&peer->conn, TRL_RECORD_CTS, 0, sizeof(*cts));
    if (cts) {
        cts->send = send;
        cts->grant = grant;
        cts->kind = kind;
    }
}

void trl_message_drop(struct trl_message *message)
{
    if (message->send)
        send_cts(message->channel->peer, message->send, 0, 0);
    consume(message);
}

static TRL_HOT void delivered(struct trl_recv *recv, uint64_t tag, uint64_t size,
                              const struct trl_slot *slot)
{
    struct trl_op *op = &recv->op;
    recv->channel->last_served = trl_max(recv->channel->last_served, recv->serial);
    op->staged = size && !trl_view_is_host(&op->view);
    op->tag = tag;
    op->size = size;
    op->rails = trl_bit(slot->index);
    trl_peer_count(op->peer, slot, false, size, op->staged ? TRL_STAGED_EAGER : NULL);
    trl_op_end(op);
}

/* False if the bytes could not be stored, and so the message stays. */
static TRL_HOT bool deliver(struct trl_recv *recv, uint64_t tag, const char *data, uint64_t size,
                            const struct trl_slot *slot)
{
    int status = trl_view_store(&recv->op.view, 0, data, size);
    if (trl_unlikely(status))
        trl_op_fail(&recv->op, status, trl_last_error());
    else
        delivered(recv, tag, size, slot);
    return !status;
}

/* ---- Small messages for a device ------------------------------------------------------------ */

/* Once the bytes are in its buffer the receive has succeeded, even if it was cancelled. */
static void on_stored(struct trl_op *op, int status, const void *bytes)
{
    struct trl_recv *recv = trl_recv_of(op);
    struct trl_channel *channel = recv->channel;
    struct trl_message *message = channel->storing;
    (void)bytes;
    channel->storing = NULL;
    if (!status) {
        trl_op_clear_status(op);
        delivered(recv, message->tag, message->size, message->slot);
        consume(message);
        trl_channel_pump_later(channel);
    } else if (status == TRL_ECANCELLED && !op->status) {
        restart_later(recv);
    } else {
        rematch_later(channel);
        trl_op_fail(op, status, trl_last_error());
    }
}

/* False if the receive has failed. */
static TRL_COLD bool store_on_device(struct trl_recv *recv, struct trl_message *message)
{
    struct trl_channel *channel = recv->channel;
    struct trl_op *op = &recv->op;
    /* No op may outlast its peer. */
    if (op->peer->conn.status) {
        bool stored;
        TRL_SLOW_UNDER_LOCK(
            stored = deliver(recv, message->tag, bytes_of(message), message->size, message->slot));
        if (stored)
            consume(message);
        return stored;
    }
    int status =
        trl_small_copy_post(op, bytes_of(message), message->size, on_stored, &channel->store);
    if (status) {
        trl_op_fail(op, status, trl_last_error());
        return false;
    }
    channel->storing = message;
    channel->last_served = trl_max(channel->last_served, recv->serial);
    trl_list_remove(&op->entry);
    trl_list_remove(&recv->tag_entry);
    return true;
}

void trl_recv_end_store(struct trl_channel *channel)
{
    if (channel->storing)
        trl_small_copy_withdraw(channel->store, true);
}

/* ---- Large messages ------------------------------------------------------------------------- */

static void count(struct trl_op *op, const struct trl_path *path, uint64_t bytes,
                  const char *staging)
{
    struct trl_message *message = trl_recv_of(op)->message;
    bytes = trl_min(bytes, message->size - message->landed);
    message->landed += bytes;
    op->staged |= staging != NULL;
    op->rails |= trl_bit(path->slot->index);
    trl_peer_count(op->peer, path->slot, false, bytes, staging);
}

static void landed(struct trl_op *op, struct trl_path *path, uint64_t bytes, const char *staging,
                   bool whole)
{
    struct trl_recv *recv = trl_recv_of(op);
    struct trl_message *message = recv->message;
    count(op, path, bytes, staging);
    /* The sender's NIC flushes behind the immediate, so only the sender can tell when it has. */
    if (!staging && trl_grant_needs_flush(message->grant, path))
        message->counting = false;
    uint64_t send = TRL_SEND_READY | message->grant->id;
    if (whole && !message->send && message->counting &&
        !trl_map_put(&op->peer->tag->messages, send, message)) {
        message->send = send;
        message->tag = op->tag;
        message->size = message->landed;
        trl_channel_pump_later(recv->channel);
    }
    if (message->send && message->counting && message->landed == message->size)
        trl_op_end(op);
}

void trl_recvs_stop_counting(struct trl_peer *peer)
{
    trl_list_each (message, &peer->tag->landing, struct trl_message, entry)
        message->counting = false;
}

bool trl_recv_grant_buffer(struct trl_recv *recv, struct trl_message *message)
{
    struct trl_op *op = &recv->op;
    int status = trl_grant_for_receive(op, message->size, &message->grant);
    if (status) {
        trl_op_fail(op, status, trl_last_error());
        return false;
    }
    message->grant->landed = landed;
    recv->channel->last_served = trl_max(recv->channel->last_served, recv->serial);
    recv->message = message;
    message->landed = 0;
    return true;
}

static bool clear_to_send(struct trl_recv *recv, struct trl_message *message)
{
    struct trl_op *op = &recv->op;
    if (!trl_recv_grant_buffer(recv, message))
        return false;
    trl_list_remove(&op->entry);
    trl_list_remove(&recv->tag_entry);
    dequeue(message);
    trl_list_append(&op->peer->tag->landing, &message->entry);
    send_cts(op->peer, message->send, (uint32_t)message->grant->id, message->grant->kind);
    trl_grant_push_keys(message->grant);
    return true;
}

void trl_recv_unmatch(struct trl_recv *recv, bool idle)
{
    struct trl_message *message = recv->message;
    recv->message = NULL;
    trl_grant_free(message->grant, idle);
    trl_list_remove(&message->entry);
    free_message(recv->op.peer, message);
}

void trl_recv_put_verdict(struct trl_peer *peer, uint64_t send, int status)
{
    struct trl_wire_end *end = trl_stream_put(&peer->conn, TRL_RECORD_RECV_END, 0, sizeof(*end));
    if (end) {
        end->send = send;
        end->paths = 0;
        end->status = status;
    }
    /* A ready send needs it only after a reset, so as not to write again. */
    if (end && !status && send & TRL_SEND_READY)
        trl_stream_delay(&peer->conn);
}

static void fail_with_its_send(struct trl_op *op, int64_t status)
{
    const char *name = op->peer->conn.name;
    if (status == TRL_ECHECKSUM)
        trl_op_failf(op, TRL_ECHECKSUM,
                     "the message from %s failed its checksum; the network or a device damaged it",
                     name);
    else if (status == TRL_EFAULT)
        trl_op_failf(
            op, TRL_EFAULT,
            "the message's memory is no longer mapped, here or at %s; was its file truncated?",
            name);
    else
        trl_op_failf(op, TRL_ECANCELLED,
                     "the receive was cancelled, since the send at %s ended midway: %s", name,
                     trl_status_name(trl_wire_status(status)));
}

static void end_matched(struct trl_recv *recv, const struct trl_wire_end *end)
{
    struct trl_op *op = &recv->op;
    if (!end->status) {
        op->staged |= (end->head.flags & TRL_WIRE_STAGED) != 0;
        trl_each_path (path, &op->peer->conn)
            if (end->paths & trl_bit(path->index) && path->slot)
                count(op, path, UINT64_MAX, NULL);
        trl_op_end(op);
    } else if (!(end->head.flags & TRL_WIRE_TOUCHED) &&
               recv->serial == recv->channel->last_served) {
        /* Had a later receive got a message or said RTR, this one would be served out of order. */
        trl_recv_unmatch(recv, true);
        restart_later(recv);
    } else {
        fail_with_its_send(op, end->status);
    }
}

void trl_on_send_end(struct trl_peer *peer, const struct trl_wire_end *end)
{
    struct trl_message *message = trl_map_get(&peer->tag->messages, end->send);
    if (message && !message->grant) {
        struct trl_channel *channel = message->channel;
        consume(message);
        trl_channel_review(channel);
    } else if (message && !message->grant->op->status) {
        end_matched(trl_recv_of(message->grant->op), end);
    }
}

/* ---- Matching ------------------------------------------------------------------------------- */

/* False if the message stays. Either way the receive has left its list. */
static bool take(struct trl_recv *recv, struct trl_message *message)
{
    if (trl_unlikely(!trl_list_empty(&recv->channel->parked)) && is_claimed(recv, message)) {
        park(recv);
        return false;
    }
    if (trl_unlikely(message->size > recv->op.view.size)) {
        pass_over(recv, message);
        return false;
    }
    if (message->send && message->size)
        return clear_to_send(recv, message);
    if (trl_unlikely(!trl_view_is_host(&recv->op.view)) && message->size)
        return store_on_device(recv, message);
    if (!deliver(recv, message->tag, bytes_of(message), message->size, message->slot))
        return false;
    /* An empty message has nothing to write, so any CTS but a refusal ends its send. */
    if (message->send)
        send_cts(message->channel->peer, message->send, 1, 0);
    consume(message);
    return true;
}

/* Gives a message that has just come to the oldest receive that takes it. */
static void offer(struct trl_message *message)
{
    for (struct trl_recv *recv; (recv = trl_match_recv(message->channel, message->tag));)
        if (take(recv, message))
            return;
}

void trl_recv_start(struct trl_recv *recv)
{
    struct trl_channel *channel = recv->channel;
    struct trl_message *message = trl_match_message(channel, recv->op.tag);
    if (message) {
        take(recv, message);
        return;
    }
    /* A receive that has waited, or whose message was withdrawn, goes back to its old place. */
    insert(&channel->recvs, recv);
    if (channel->advertises)
        trl_channel_pump_later(channel);
    if (trl_unlikely(recv->op.entry.next != &channel->recvs))
        trl_tag_index_drop(&channel->recv_index);
    else if (trl_unlikely(channel->recv_index.buckets))
        trl_tag_index_add(&channel->recv_index, &recv->tag_entry, recv->op.tag);
}

static TRL_HOT struct trl_channel *admit(struct trl_peer *peer, uint64_t id, uint64_t size)
{
    struct trl_channel *channel = NULL;
    if (trl_unlikely(size > TRL_EAGER_MAX))
        trl_conn_violation(&peer->conn, "sent a malformed message");
    else if (trl_credit_hold(peer, size) && !(channel = trl_map_get(&peer->tag->channel_ids, id)) &&
             trl_channel_get(peer, id, &channel))
        trl_conn_fail_memory(&peer->conn);
    if (trl_unlikely(channel && channel->advertises))
        trl_recvs_cancel_rtrs(channel);
    if (trl_unlikely(channel && channel->storing))
        rematch_later(channel);
    return channel;
}

TRL_HOT void trl_on_eager(struct trl_peer *peer, const struct trl_wire_eager *eager)
{
    uint64_t size = trl_wire_tail_size(eager);
    struct trl_channel *channel = admit(peer, eager->channel, size);
    if (trl_unlikely(!channel))
        return;
    /* Traffic that is in order goes to the oldest receive. */
    struct trl_recv *recv = trl_list_first(&channel->recvs, struct trl_recv, op.entry);
    if (!recv || (recv->op.tag != eager->tag && recv->op.tag != TRL_ANY_TAG)) {
        trl_recvs_enrol(channel);
        recv = trl_match_recv(channel, eager->tag);
    }
    if (recv && size <= recv->op.view.size && trl_list_empty(&channel->parked) &&
        trl_view_is_host(&recv->op.view) &&
        deliver(recv, eager->tag, trl_wire_tail(eager), size, peer->conn.rx.path->slot)) {
        trl_credit_return(channel, size);
        return;
    }
    struct trl_message *message = keep(channel, eager->tag, size, size);
    if (message)
        trl_copy_small(bytes_of(message), trl_wire_tail(eager), size);
    if (message && recv)
        offer(message);
}

void trl_on_rts(struct trl_peer *peer, const struct trl_wire_rts *rts)
{
    if (!rts->send || trl_map_get(&peer->tag->messages, rts->send) ||
        (rts->send & TRL_SEND_READY &&
         (!rts->grant || rts->send != (TRL_SEND_READY | rts->grant)))) {
        trl_conn_violation(&peer->conn, "sent a malformed RTS");
        return;
    }
    if (rts->grant) {
        trl_on_matched_rts(peer, rts);
        return;
    }
    struct trl_channel *channel = admit(peer, rts->channel, 0);
    struct trl_message *message = channel ? keep(channel, rts->tag, rts->size, 0) : NULL;
    if (!message)
        return;
    if (trl_map_put(&peer->tag->messages, rts->send, message)) {
        message->size = 0;
        consume(message);
        trl_conn_fail_memory(&peer->conn);
        return;
    }
    message->send = rts->send;
    message->grant = NULL;
    message->counting = trl_rts_is_counted(peer, rts);
    offer(message);
}

/* ---- The class ------------------------------------------------------------------------------ */

static const char *obstacle(const struct trl_op *op)
{
    const struct trl_recv *recv = trl_recv_of(op);
    if (recv->message && recv->message->send)
        return NULL;
    if (recv->was_parked && !trl_list_empty(&recv->channel->parked))
        return "a message that is too large comes first; receive that into a larger buffer";
    return "no message matched it";
}

static bool progress(const struct trl_op *op, uint64_t *moved, uint64_t *total)
{
    const struct trl_message *message = trl_recv_of(op)->message;
    *moved = message ? message->landed : 0;
    *total = message ? message->size : 0;
    return message && message->send;
}

static void resume(struct trl_op *op)
{
    trl_conn_mark_dirty(&op->peer->conn);
}

static bool withdraw(struct trl_op *op, bool force)
{
    struct trl_recv *recv = trl_recv_of(op);
    if (recv->channel && recv->channel->storing && recv->channel->store->op == op) {
        trl_small_copy_withdraw(recv->channel->store, force);
        return true;
    }
    /* Receives that were parked behind this one may have their turn now. */
    if (trl_unlikely(recv->was_parked) && recv->channel)
        unpark(recv->channel);
    if (recv->channel && recv->channel->advertises)
        trl_channel_pump_later(recv->channel);
    if (recv->channel && recv->message && recv->message->send)
        trl_recv_put_verdict(op->peer, recv->message->send, op->status);
    else if (recv->channel && recv->message)
        trl_recv_retract_rtr(recv);
    recv->channel = NULL; /* it may outlive its channel while it drains */
    trl_list_remove(&recv->tag_entry);
    return recv->message && trl_grant_drain(recv->message->grant) && (!force || op->overdue);
}

static void release(struct trl_op *op)
{
    struct trl_recv *recv = trl_recv_of(op);
    trl_list_unlink(&recv->tag_entry);
    if (trl_likely(!recv->message))
        return;
    if (recv->message->send) {
        op->tag = recv->message->tag;
        op->size = recv->message->size;
    }
    if (!op->status)
        trl_recv_put_verdict(op->peer, recv->message->send, TRL_OK);
    trl_recv_unmatch(recv, !op->status);
}

const struct trl_op_class trl_recv_class = {
    TRL_OP_RECV, sizeof(struct trl_recv), obstacle, progress, resume, withdraw, release};

/* ---- Posting -------------------------------------------------------------------------------- */

static inline void init(struct trl_recv *recv, struct trl_channel *channel)
{
    recv->channel = channel;
    recv->message = NULL;
    recv->serial = ++channel->last_recv;
    recv->was_parked = false;
    trl_list_init(&recv->tag_entry);
}

static inline void join(struct trl_recv *recv)
{
    struct trl_channel *channel = recv->channel;
    if (trl_unlikely(recv->op.mark || channel->storing || !trl_list_empty(&channel->unstarted))) {
        trl_list_append(&channel->unstarted, &recv->op.entry);
        trl_channel_stall(channel);
    } else if (trl_list_empty(&channel->messages) && !channel->recv_index.buckets &&
               !channel->advertises) {
        trl_list_append(&channel->recvs, &recv->op.entry);
    } else {
        trl_recv_start(recv);
    }
}

void trl_recvs_enrol(struct trl_channel *channel)
{
    trl_list_each (op, &channel->lazy, struct trl_op, entry) {
        trl_list_unlink(&op->entry);
        trl_op_enrol(op, &trl_recv_class);
        init(trl_recv_of(op), channel);
        join(trl_recv_of(op));
        trl_op_watch(op);
    }
    trl_list_remove(&channel->lazy_entry);
}

void trl_recvs_enrol_all(struct trl_core *core)
{
    trl_list_each (channel, &core->lazy_channels, struct trl_channel, lazy_entry)
        trl_recvs_enrol(channel);
}

/* Takes the oldest message, if it is a small one that needs no more than a copy. */
static inline bool receive_at_once(struct trl_channel *channel, uint64_t tag,
                                   struct trl_region *region, void *data, uint64_t capacity,
                                   const struct trl_op_opts *opts, struct trl_op **handle)
{
    struct trl_peer *peer = channel->peer;
    struct trl_message *message = trl_list_first(&channel->messages, struct trl_message, entry);
    struct trl_op *op;
    if (!message || (tag != message->tag && tag != TRL_ANY_TAG) || message->send ||
        message->size > capacity || !trl_recv_is_plain(peer->core, region, data, capacity, opts) ||
        channel->storing || !trl_list_empty(&channel->unstarted) ||
        !trl_list_empty(&channel->parked) || !(op = trl_op_alloc_result(peer->core)))
        return false;
    channel->last_served = ++channel->last_recv;
    trl_copy_small(data, bytes_of(message), message->size);
    trl_peer_count(peer, message->slot, false, message->size, NULL);
    trl_op_at_once(op, peer, TRL_OP_RECV, opts, message->slot, message->tag, message->size, handle);
    consume(message);
    return true;
}

int trl_recv_post(struct trl_channel *channel, uint64_t tag, struct trl_region *region, void *data,
                  uint64_t capacity, const struct trl_op_opts *opts, struct trl_op **handle)
{
    const struct trl_conn *conn = &channel->peer->conn;
    struct trl_op *op;
    if (receive_at_once(channel, tag, region, data, capacity, opts, handle))
        return TRL_OK;
    if (!trl_list_empty(&channel->lazy))
        trl_recvs_enrol(channel);
    int status = trl_channel_op(channel, &trl_recv_class, region, data, capacity, opts, &op);
    if (trl_unlikely(status))
        return status;
    op->tag = tag;
    init(trl_recv_of(op), channel);
    if (trl_unlikely(conn->status || conn->leaving) &&
        (op->mark || !trl_match_message(channel, tag))) {
        trl_op_scrap(op);
        return trl_conn_check(conn);
    }
    channel->advertises |= (op->flags & TRL_OP_ADVERTISE) != 0;
    join(trl_recv_of(op));
    trl_op_launched(op, handle);
    return TRL_OK;
}
