/* SPDX-License-Identifier: Apache-2.0 */
/* The keys of this node's grants: one for each link that uses a grant. */
#include "rma/frag.h"

enum key_state {
    NEW,
    EXPORTING, /* the rail will say when the key works */
    VALID,
    INVALIDATING, /* the rail will say when it has ended */
    INVALID,      /* or the memory is staged, and it never had one */
};

struct key {
    struct trl_list grant_entry, path_entry;
    struct trl_grant *grant; /* NULL if that ended while the rail was invalidating the key */
    struct trl_path *path;
    uint8_t state;
    bool pending;   /* it was TRL_KEY_PENDING */
    bool reachable; /* the peer's work may touch the memory */
    struct trl_key key;
    void *handle;
};

static void set_state(struct key *key, enum key_state state)
{
    static const unsigned moves[] = {
        [NEW] = TRL_TO(EXPORTING) | TRL_TO(VALID) | TRL_TO(INVALID),
        [EXPORTING] = TRL_TO(VALID) | TRL_TO(INVALIDATING),
        [VALID] = TRL_TO(INVALIDATING) | TRL_TO(INVALID),
        [INVALIDATING] = TRL_TO(INVALID),
        [INVALID] = 0,
    };
    trl_state_move(key->state, state, moves);
}

/* ---- Exporting ------------------------------------------------------------------------------ */

static int export_key(struct trl_grant *grant, struct trl_path *path, struct key **out)
{
    const struct trl_rail_ops *ops = trl_path_ops(path);
    trl_list_each (key, &grant->keys, struct key, grant_entry) {
        *out = key;
        if (key->path == path)
            return TRL_OK;
    }
    struct key *key = trl_freelist_get(&grant->core->freelist, sizeof(*key));
    if (!key)
        return trl_fail_memory();
    *key = (struct key){.grant = grant, .path = path};
    int status = TRL_ENOTSUP;
    if (grant->view.size && trl_view_is_direct(&grant->view, path)) {
        struct trl_span span = trl_view_span(&grant->view, path);
        span.set = trl_grant_set(grant);
        unsigned access = grant->access | (trl_grant_needs_flush(grant, path) ? TRL_READ : 0);
        status = ops->key_export(path->link, &span, access, !grant->brief, &key->key, &key->handle);
    }
    if (status < 0 && status != TRL_ENOTSUP) {
        trl_freelist_put(&grant->core->freelist, key);
        return status;
    }
    key->pending = status == TRL_KEY_PENDING;
    key->reachable = !status;
    set_state(key, key->pending ? EXPORTING : status ? INVALID : VALID);
    if (!status && grant->expires && ops->key_limit)
        ops->key_limit(key->handle, grant->expires);
    trl_list_append(&grant->keys, &key->grant_entry);
    trl_list_append(&trl_rma_path(path)->keys, &key->path_entry);
    *out = key;
    return TRL_OK;
}

void trl_keys_limit(const struct trl_grant *grant)
{
    trl_list_each (key, &grant->keys, struct key, grant_entry)
        if (key->state == VALID && trl_path_ops(key->path)->key_limit)
            trl_path_ops(key->path)->key_limit(key->handle, grant->expires);
}

static unsigned flags_of(const struct key *key)
{
    const struct trl_view *view = &key->grant->view;
    unsigned far = view->arena->near & trl_bit(key->path->slot->index) ? 0 : TRL_WIRE_FAR;
    if (key->state != VALID)
        return far | TRL_WIRE_STAGED;
    return far | (trl_grant_needs_flush(key->grant, key->path) ? TRL_WIRE_FLUSH : 0) |
           (trl_view_gains_by_packing(view) ? TRL_WIRE_PACK : 0);
}

static void send_key(struct trl_path *path, uint64_t id)
{
    struct trl_grant *grant = NULL;
    struct key *key = NULL;
    int status = trl_grant_find(trl_peer_of(path->conn), id, 0, &grant);
    if (!status)
        status = export_key(grant, path, &key);
    if (!status && key->state == EXPORTING)
        return;
    struct trl_wire_key *record =
        trl_stream_put_text(path->conn, TRL_RECORD_KEY, status ? 0 : flags_of(key), sizeof(*record),
                            status ? trl_last_error() : NULL);
    if (record) {
        record->grant = id;
        record->link = trl_path_wire(path);
        record->id = status ? 0 : key->key.id;
        record->base = status ? 0 : key->key.base;
        record->lifetime = !status && grant->expires ? grant->expires - grant->core->ctx.now : 0;
        record->status = status;
    }
}

void trl_grant_push_keys(struct trl_grant *grant)
{
    const struct trl_conn *conn = &grant->peer->conn;
    for (uint64_t left = conn->active; left; left &= left - 1)
        if (trl_route_writes_by_key(trl_first_path(conn, left)))
            send_key(trl_first_path(conn, left), grant->id);
}

void trl_on_key_request(struct trl_peer *peer, const struct trl_wire_key_request *request)
{
    struct trl_path *path = trl_path_find(&peer->conn, request->link);
    if (path)
        send_key(path, request->grant);
}

void trl_rma_key_exported(struct trl_key *exported)
{
    struct key *key = trl_container(exported, struct key, key);
    set_state(key, VALID);
    key->reachable = true;
    send_key(key->path, key->grant->id);
}

/* ---- Ending --------------------------------------------------------------------------------- */

static void invalidate(struct key *key)
{
    if (key->state != EXPORTING && key->state != VALID)
        return;
    set_state(key, key->pending ? INVALIDATING : INVALID);
    if (trl_path_ops(key->path)->key_invalidate(key->path->link, key->handle))
        key->reachable = false;
}

static void free_key(struct key *key)
{
    trl_list_remove(&key->grant_entry);
    trl_list_remove(&key->path_entry);
    trl_freelist_put(&trl_peer_of(key->path->conn)->core->freelist, key);
}

/* The peer has no work under it. The grant still waits until the device refuses the key. */
static void end_idle(struct key *key)
{
    key->reachable = false;
    invalidate(key);
    if (key->state != INVALIDATING)
        free_key(key);
}

void trl_keys_retire(struct trl_grant *grant, bool idle)
{
    trl_list_each (key, &grant->keys, struct key, grant_entry) {
        /* Where refusing a key takes the link down, as on a NIC, keys stay until they are idle. */
        if (trl_path_has(key->path, TRL_RAIL_SOFT))
            invalidate(key);
        bool drains = key->reachable && !idle;
        /* The keys to a receive's grant go with their send. */
        struct trl_wire_grant *end = drains || !grant->landed
                                         ? trl_stream_put(key->path->conn, TRL_RECORD_GRANT_END,
                                                          drains ? TRL_WIRE_DRAIN : 0, sizeof(*end))
                                         : NULL;
        if (end)
            end->grant = grant->id;
        if (!drains)
            end_idle(key);
    }
}

void trl_on_drained(struct trl_peer *peer, const struct trl_wire_grant *drained)
{
    struct trl_grant *grant = trl_map_get(&peer->core->rma->grants, drained->grant);
    if (!grant || grant->state != TRL_GRANT_DRAINING)
        return;
    trl_list_each (key, &grant->keys, struct key, grant_entry)
        if (key->path->conn == &peer->conn)
            end_idle(key);
    trl_grant_review(grant);
}

bool trl_keys_reset_shared(struct trl_grant *grant)
{
    bool any = false;
    trl_list_each (key, &grant->keys, struct key, grant_entry) {
        if (key->reachable && trl_path_has(key->path, TRL_RAIL_SHARED)) {
            trl_path_reset(key->path);
            any = true;
        }
    }
    return any;
}

bool trl_keys_invalidate_pending(struct trl_grant *grant)
{
    bool any = false;
    trl_list_each (key, &grant->keys, struct key, grant_entry) {
        if (key->pending && key->state == VALID)
            any = true;
        else if (key->reachable)
            return false;
    }
    trl_list_each (key, &grant->keys, struct key, grant_entry)
        invalidate(key);
    return any;
}

void trl_rma_key_invalidated(struct trl_key *exported, bool shut)
{
    struct key *key = trl_container(exported, struct key, key);
    struct trl_grant *grant = key->grant;
    set_state(key, INVALID);
    key->reachable &= !shut;
    if (grant && key->reachable) {
        trl_grant_end(grant, false);
        return;
    }
    free_key(key);
    if (grant)
        trl_grant_review(grant);
}

void trl_keys_end(struct trl_grant *grant, bool idle)
{
    trl_list_each (key, &grant->keys, struct key, grant_entry) {
        if (idle || !key->reachable || !trl_path_has(key->path, TRL_RAIL_SHARED))
            invalidate(key);
        if (key->reachable && !idle)
            trl_path_break(key->path, NULL);
        key->grant = NULL;
        trl_list_remove(&key->grant_entry);
        if (key->state != INVALIDATING)
            free_key(key);
    }
}

void trl_keys_forget_link(struct trl_path *path)
{
    struct trl_list *keys = &trl_rma_path(path)->keys;
    for (struct key *key; (key = trl_list_first(keys, struct key, path_entry));) {
        struct trl_grant *grant = key->grant;
        free_key(key);
        if (grant)
            trl_grant_review(grant);
    }
}
