/* SPDX-License-Identifier: Apache-2.0 */
/* A peer's life, and the way from its connection and its rails up to each layer. */
#include "node/core.h"

/* ---- Upcalls -------------------------------------------------------------------------------- */

static void on_writable(struct trl_link *link)
{
    trl_conn_mark_dirty(((struct trl_path *)link->owner)->conn);
}

static void on_failed(struct trl_link *link, const char *reason)
{
    if (reason)
        trl_path_break(link->owner, reason);
    else
        trl_path_reset(link->owner);
}

const struct trl_upcalls trl_core_upcalls = {
    .prepared = trl_path_prepared,
    .packet = trl_packet_receive,
    .writable = on_writable,
    .done = trl_rma_work_done,
    .landed = trl_rma_landed,
    .key_exported = trl_rma_key_exported,
    .key_invalidated = trl_rma_key_invalidated,
    .stopped = trl_path_stopped,
    .failed = on_failed,
};

static bool on_greeted(struct trl_conn *conn)
{
    return trl_rma_peer_greeted(trl_peer_of(conn));
}

static void on_ready(struct trl_conn *conn)
{
    if (!conn->dialled)
        trl_arrival_add(trl_peer_of(conn));
}

static __attribute__((noinline)) void dispatch(struct trl_peer *peer,
                                               const struct trl_record *record)
{
    if (!(record->type < TRL_RMA_RECORDS ? trl_rma_record(peer, record)
                                         : trl_tag_record(peer, record)))
        trl_conn_violation(&peer->conn, "sent a record that is unknown or cut short");
}

static void on_record(struct trl_conn *conn, const struct trl_record *record)
{
    if (!trl_recv_lazily(trl_peer_of(conn), record))
        dispatch(trl_peer_of(conn), record);
}

static bool on_closed(struct trl_path *path, bool was_up)
{
    if (was_up)
        trl_recvs_stop_counting(trl_peer_of(path->conn));
    return trl_rma_link_closed(path, was_up);
}

static bool is_busy(struct trl_conn *conn)
{
    return trl_peer_of(conn)->rma->frag_count;
}

static void redial(struct trl_conn *conn)
{
    trl_peer_of(conn)->core->hooks->redial(trl_peer_of(conn));
}

const struct trl_conn_upcalls trl_peer_upcalls = {
    .greeted = on_greeted,
    .ready = on_ready,
    .record = on_record,
    .closed = on_closed,
    .busy = is_busy,
    .redial = redial,
};

/* ---- Life ----------------------------------------------------------------------------------- */

static void destroy(struct trl_peer *peer)
{
    trl_tag_peer_free(peer);
    trl_rma_peer_free(peer);
    trl_conn_free(&peer->conn);
    free(peer);
}

int trl_peer_create(struct trl_core *core, bool dialled, const char *name, int64_t deadline,
                    struct trl_peer **out)
{
    struct trl_peer *peer =
        calloc(1, sizeof(*peer) + core->ctx.slot_count * sizeof(peer->counters[0]));
    if (!peer)
        return trl_fail_memory();
    peer->core = core;
    int status =
        trl_conn_init(&peer->conn, &core->ctx, ++core->last_peer_id, dialled, name, deadline);
    if (!status)
        status = trl_rma_peer_open(peer);
    if (!status)
        status = trl_tag_peer_open(peer, trl_services_call);
    if (!status)
        status = trl_map_put(&core->peer_ids, peer->conn.id, peer);
    if (status) {
        destroy(peer);
        return status;
    }
    trl_ops_init_peer(peer);
    peer->refs = 1;
    trl_list_init(&peer->arrival);
    trl_list_append(&core->peers, &peer->entry);
    if (dialled)
        trl_peer_hold(peer);
    else
        core->callers++;
    trl_conn_mark_for_review(&peer->conn);
    *out = peer;
    return TRL_OK;
}

static TRL_COLD void end(struct trl_peer *peer)
{
    struct trl_core *core = peer->core;
    trl_sends_confirm(peer); /* the goodbye may have acknowledged some */
    if (!trl_conn_end(&peer->conn))
        return;
    trl_tag_peer_deliver(peer);
    trl_ops_end_peer(peer);
    trl_rma_peer_end(peer);
    trl_tag_peer_end(peer);
    trl_list_remove(&peer->entry);
    trl_map_remove(&core->peer_ids, peer->conn.id);
    core->hooks->parted(peer);
    core->callers -= !peer->conn.dialled;
    trl_arrival_ended(peer);
    trl_peer_unref(peer);
}

void trl_peer_progress(struct trl_peer *peer)
{
    struct trl_conn *conn = &peer->conn;
    trl_conn_review(conn);
    if (trl_unlikely(conn->status)) {
        end(peer);
        return;
    }
    trl_tag_progress(peer);
    trl_rma_schedule(peer);
    trl_stream_flush(conn);
    trl_rma_post(peer);
    if (trl_unlikely(conn->leaving))
        trl_conn_linger(conn, trl_tag_is_sending(peer) || trl_rma_is_sending(peer),
                        peer->tag->started_at);
    trl_conn_clean(conn, is_busy(conn));
}

void trl_peer_hold(struct trl_peer *peer)
{
    peer->handles++;
    peer->refs++;
}

void trl_peer_drop(struct trl_peer *peer)
{
    if (!--peer->handles && peer->conn.dialled)
        trl_conn_leave(&peer->conn);
    trl_peer_unref(peer);
}

void trl_peer_unref(struct trl_peer *peer)
{
    if (--peer->refs)
        return;
    trl_stats_retire(peer);
    destroy(peer);
}

int trl_peer_open_channel(struct trl_peer *peer, uint64_t id, struct trl_channel **out)
{
    int status = trl_channel_claim(peer, id, out);
    if (!status) {
        peer->refs++;
        trl_arrival_review(peer);
    }
    return status;
}

void trl_peer_close_channel(struct trl_channel *channel, bool keep)
{
    struct trl_peer *peer = channel->peer;
    trl_channel_unclaim(channel, keep);
    trl_peer_unref(peer);
}
