/* SPDX-License-Identifier: Apache-2.0 */
/* The rkey cache: the keys to a peer's grants, kept until their owner takes them back. */
#include <string.h>

#include "rma/frag.h"

static void wake(struct trl_rkey *rkey)
{
    trl_list_each (op, &rkey->waiting, struct trl_op, entry)
        trl_xfer_ready(trl_xfer_of(op));
}

static bool is_current(const struct trl_rkey *rkey, const struct trl_path *path)
{
    return path->link && rkey->keys[path->index].epoch == path->epoch;
}

/* An unused entry is kept only while the owner knows of it, and so will report the grant's end. */
static void review(struct trl_peer *peer, struct trl_rkey *rkey)
{
    if (rkey->refs)
        return;
    if (!rkey->status && !rkey->once)
        trl_each_path (path, &peer->conn)
            if (is_current(rkey, path))
                return;
    trl_map_remove(&peer->rma->rkeys, rkey->grant);
    trl_list_remove(&rkey->entry);
    free(rkey->message);
    free(rkey->map);
    trl_list_remove(&rkey->ranges_entry);
    trl_freelist_put(&peer->core->freelist, rkey);
}

struct trl_rkey *trl_rkey_hold(struct trl_peer *peer, uint64_t grant, bool once)
{
    struct trl_rkey *rkey = trl_map_get(&peer->rma->rkeys, grant);
    if (!rkey) {
        size_t size = sizeof(*rkey) + peer->conn.path_count * sizeof(rkey->keys[0]);
        rkey = trl_freelist_get(&peer->core->freelist, size);
        if (!rkey || trl_map_put(&peer->rma->rkeys, grant, rkey)) {
            trl_freelist_put(&peer->core->freelist, rkey);
            return NULL;
        }
        memset(rkey, 0, size);
        rkey->grant = grant;
        rkey->once = once;
        trl_list_init(&rkey->waiting);
        trl_list_init(&rkey->ranges_entry);
        trl_list_append(&peer->rma->rkey_list, &rkey->entry);
    }
    rkey->refs++;
    return rkey;
}

int trl_rkey_get(struct trl_xfer *xfer)
{
    xfer->rkey = trl_rkey_hold(xfer->op.peer, xfer->grant, xfer->op.type == TRL_OP_SEND);
    return xfer->rkey ? TRL_OK : trl_fail_memory();
}

bool trl_rkey_has_failed(const struct trl_rkey *rkey)
{
    return rkey->status;
}

static void send_drained(struct trl_peer *peer, uint64_t grant)
{
    struct trl_wire_grant *drained =
        trl_stream_put(&peer->conn, TRL_RECORD_DRAINED, 0, sizeof(*drained));
    if (drained)
        drained->grant = grant;
}

TRL_HOT void trl_rkey_put(struct trl_peer *peer, struct trl_rkey *rkey, bool frag)
{
    const struct trl_path *path = peer->conn.stream_path;
    rkey->frags -= frag;
    if (trl_unlikely(rkey->owes_drained) && !rkey->frags) {
        rkey->owes_drained = false;
        send_drained(peer, rkey->grant);
    }
    if (!--rkey->refs && (rkey->status || rkey->once || !path || !is_current(rkey, path)))
        review(peer, rkey);
}

static void request_key(struct trl_peer *peer, struct trl_rkey *rkey, const struct trl_path *path)
{
    struct trl_path_key *key = &rkey->keys[path->index];
    trl_core_read_clock(peer->core);
    /* Fragments that have started keep the key, which the answer will only repeat. */
    key->epoch = path->epoch;
    key->known = false;
    key->asked_at = peer->core->ctx.now;
    key->until = 0;
    struct trl_wire_key_request *request =
        trl_stream_put(&peer->conn, TRL_RECORD_KEY_REQUEST, 0, sizeof(*request));
    if (request) {
        request->grant = rkey->grant;
        request->link = trl_path_wire(path);
    }
}

bool trl_rkey_await(struct trl_xfer *xfer)
{
    struct trl_peer *peer = xfer->op.peer;
    struct trl_rkey *rkey = xfer->rkey;
    bool known = !xfer->scattered || trl_scatter_is_known(peer, rkey);
    for (uint64_t left = peer->conn.active; left; left &= left - 1) {
        const struct trl_path *path = trl_first_path(&peer->conn, left);
        const struct trl_path_key *key = &rkey->keys[path->index];
        if (trl_unlikely(key->epoch != path->epoch || trl_key_is_stale(peer->core, key)))
            request_key(peer, rkey, path);
        known &= key->known;
    }
    if (!known)
        trl_list_move(&rkey->waiting, &xfer->op.entry);
    return known;
}

int trl_rkey_failure(const struct trl_xfer *xfer, int status)
{
    const char *name = xfer->op.peer->conn.name;
    if (xfer->op.type == TRL_OP_SEND && status == TRL_EREVOKED)
        return trl_fail(TRL_ECANCELLED, TRL_RECEIVE_ENDED, name);
    if (xfer->rkey && xfer->rkey->status == status && xfer->rkey->message)
        return trl_fail(status, "%s", xfer->rkey->message);
    if (status == TRL_EREVOKED)
        return trl_fail(status, "%s has revoked the grant, or it has expired; get a new ticket",
                        name);
    return trl_fail(status, "%s refused the grant: %s", name, trl_status_name(status));
}

void trl_rkeys_sweep(struct trl_peer *peer)
{
    trl_list_each (rkey, &peer->rma->rkey_list, struct trl_rkey, entry) {
        wake(rkey);
        review(peer, rkey);
    }
}

static void refuse(struct trl_peer *peer, struct trl_rkey *rkey, int64_t status, const char *text,
                   size_t size)
{
    rkey->status = trl_conn_failure(&peer->conn, status, text, size);
    rkey->message = strdup(trl_last_error());
}

void trl_on_ranges(struct trl_peer *peer, const struct trl_wire_ranges *answer)
{
    struct trl_rkey *rkey = trl_map_get(&peer->rma->rkeys, answer->grant);
    trl_scatter_answered(peer);
    if (!rkey || rkey->status)
        return;
    if (answer->status)
        refuse(peer, rkey, answer->status, trl_wire_tail(answer), trl_wire_tail_size(answer));
    if (answer->status || trl_scatter_learn(peer, rkey, answer))
        wake(rkey);
    review(peer, rkey);
}

void trl_on_key(struct trl_peer *peer, const struct trl_wire_key *key)
{
    struct trl_rkey *rkey = trl_map_get(&peer->rma->rkeys, key->grant);
    struct trl_path *path = trl_path_find(&peer->conn, key->link);
    if (!rkey || rkey->status)
        return;
    if (key->status) {
        refuse(peer, rkey, key->status, trl_wire_tail(key), trl_wire_tail_size(key));
    } else if (path) {
        /* The owner counted from some time after the question, so this errs on the early side. */
        int64_t asked_at = rkey->keys[path->index].asked_at, life = key->lifetime;
        rkey->keys[path->index] = (struct trl_path_key){
            .epoch = path->epoch,
            .known = true,
            .staged = key->head.flags & TRL_WIRE_STAGED,
            .flush = key->head.flags & TRL_WIRE_FLUSH,
            .packs = key->head.flags & TRL_WIRE_PACK,
            .far = key->head.flags & TRL_WIRE_FAR,
            .key = {key->id, key->base},
            .until = life > 0 ? trl_until(asked_at, life - life / TRL_DRIFT_SHARE) : 0,
        };
    }
    wake(rkey);
    review(peer, rkey);
}

void trl_rkey_revoke(struct trl_peer *peer, struct trl_rkey *rkey)
{
    if (!rkey->status)
        rkey->status = TRL_EREVOKED;
    wake(rkey);
    review(peer, rkey);
}

/* Fragments in flight keep the verdict of their rail, since they may have landed first. */
void trl_on_grant_end(struct trl_peer *peer, const struct trl_wire_grant *end)
{
    struct trl_rkey *rkey = trl_map_get(&peer->rma->rkeys, end->grant);
    if (end->head.flags & TRL_WIRE_DRAIN && rkey && rkey->frags) {
        rkey->refs++; /* its last transfer may end here */
        trl_frags_withhold(peer, rkey);
        rkey->refs--;
    }
    if (end->head.flags & TRL_WIRE_DRAIN && rkey && rkey->frags)
        rkey->owes_drained = true;
    else if (end->head.flags & TRL_WIRE_DRAIN)
        send_drained(peer, end->grant);
    if (rkey)
        trl_rkey_revoke(peer, rkey);
}
