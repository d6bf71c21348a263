/* SPDX-License-Identifier: Apache-2.0 */
/* This layer's part of a node and of a peer: making it, the deferred work, and the records. */
#include "rma/frag.h"

int trl_rma_open(struct trl_core *core)
{
    struct trl_rma *rma = core->rma = calloc(1, sizeof(*rma));
    if (!rma)
        return trl_fail_memory();
    rma->core = core;
    rma->staging_retry.fire = trl_staging_retry;
    trl_list_init(&rma->copying);
    trl_list_init(&rma->small.waiting);
    trl_list_init(&rma->small.running);
    trl_control_job_init(&rma->small.supply, trl_small_copies_supply);
    trl_list_init(&rma->fenced);
    trl_list_init(&rma->topics);
    for (size_t i = 0; i < TRL_COUNT(rma->staging); i++) {
        trl_bounce_pool_init(&rma->staging[i].pool, &core->memory);
        trl_list_init(&rma->staging[i].waiting);
        trl_control_job_init(&rma->staging[i].supply, trl_staging_supply);
    }
    return TRL_OK;
}

void trl_rma_close(struct trl_core *core)
{
    for (size_t i = 0; i < TRL_COUNT(core->rma->staging); i++)
        trl_bounce_pool_free(&core->rma->staging[i].pool);
    if (core->rma->small.slab)
        trl_arena_destroy(&core->memory, core->rma->small.slab);
    core->rma->small.slab = NULL;
    trl_notifications_free(core->rma);
}

void trl_rma_free(struct trl_core *core)
{
    trl_map_free(&core->rma->grants);
    trl_map_free(&core->rma->topic_ids);
    free(core->rma);
}

int trl_rma_peer_open(struct trl_peer *peer)
{
    struct trl_rma_peer *rma = peer->rma = calloc(1, sizeof(*rma));
    if (!rma)
        return trl_fail_memory();
    struct trl_list *lists[] = {
        &rma->ready[0],           &rma->ready[1],           &rma->rkey_list,    &rma->grants,
        &rma->inlined.waiting[0], &rma->inlined.waiting[1], &rma->inlined.sent, &rma->failing,
        &rma->ranges_wanted};
    for (size_t i = 0; i < TRL_COUNT(lists); i++)
        trl_list_init(lists[i]);
    rma->peer = peer;
    rma->orphan_timer.fire = trl_orphans_check;
    rma->batch_timer.fire = trl_remote_end_batch;
    return TRL_OK;
}

bool trl_rma_peer_greeted(struct trl_peer *peer)
{
    struct trl_rma_path *paths = peer->rma->paths = calloc(peer->conn.path_count, sizeof(*paths));
    for (unsigned i = 0; paths && i < peer->conn.path_count; i++) {
        trl_list_init(&paths[i].frags);
        trl_list_init(&paths[i].pending);
        trl_list_init(&paths[i].keys);
    }
    return paths;
}

TRL_HOT void trl_rma_schedule(struct trl_peer *peer)
{
    struct trl_rma_peer *rma = peer->rma;
    if (trl_unlikely(!trl_list_empty(&rma->failing)))
        trl_groups_fail(peer);
    if (!trl_list_empty(&rma->inlined.waiting[0]) || !trl_list_empty(&rma->inlined.waiting[1]))
        trl_inline_pump(peer);
    if (!trl_list_empty(&rma->ready[0]) || !trl_list_empty(&rma->ready[1]))
        trl_sched_run(peer);
}

TRL_HOT void trl_rma_post(struct trl_peer *peer)
{
    if (peer->rma->frag_count && trl_likely(!peer->rma->batch_timer.place))
        trl_each_path (path, &peer->conn)
            trl_sched_post(path);
}

bool trl_rma_is_sending(const struct trl_peer *peer)
{
    return !trl_list_empty(&peer->rma->inlined.waiting[1]) ||
           !trl_list_empty(&peer->rma->inlined.sent);
}

bool trl_rma_link_closed(struct trl_path *path, bool was_up)
{
    trl_keys_forget_link(path);
    bool any = trl_frags_recall(path);
    if (was_up)
        trl_rkeys_sweep(trl_peer_of(path->conn));
    return any;
}

void trl_rma_peer_end(struct trl_peer *peer)
{
    for (struct trl_grant *grant;
         (grant = trl_list_first(&peer->rma->grants, struct trl_grant, peer_entry));)
        trl_grant_end(grant, true);
    trl_rkeys_sweep(peer);
    trl_list_cache_free(peer);
    trl_timer_unset(&peer->core->ctx.timers, &peer->rma->orphan_timer);
    trl_timer_unset(&peer->core->ctx.timers, &peer->rma->batch_timer);
    trl_notification_drop_partial(peer);
}

void trl_rma_peer_free(struct trl_peer *peer)
{
    if (!peer->rma)
        return;
    trl_map_free(&peer->rma->requests);
    trl_map_free(&peer->rma->staged);
    trl_map_free(&peer->rma->rkeys);
    free(peer->rma->paths);
    free(peer->rma);
}

void trl_rma_landed(struct trl_link *link, uint32_t imm, uint64_t bytes)
{
    struct trl_path *path = link->owner;
    struct trl_peer *peer = trl_peer_of(path->conn);
    struct trl_grant *grant = trl_map_get(&peer->core->rma->grants, imm & ~TRL_IMM_WHOLE);
    trl_path_moved(path);
    if (grant && grant->peer == peer && grant->state == TRL_GRANT_OPEN)
        grant->landed(grant->op, path, bytes, NULL, imm & TRL_IMM_WHOLE);
}

TRL_HOT bool trl_rma_record(struct trl_peer *peer, const struct trl_record *record)
{
    switch (record->type) {
    case TRL_RECORD_INLINE:
        return trl_record_handle(trl_on_inline, peer, record, struct trl_wire_inline);
    case TRL_RECORD_DONE:
        return trl_record_handle(trl_on_done, peer, record, struct trl_wire_done);
    case TRL_RECORD_NOTIFY_CREDIT:
        return trl_record_handle(trl_on_notify_credit, peer, record, struct trl_wire_notify_credit);
    case TRL_RECORD_KEY_REQUEST:
        return trl_record_handle(trl_on_key_request, peer, record, struct trl_wire_key_request);
    case TRL_RECORD_KEY:
        return trl_record_handle(trl_on_key, peer, record, struct trl_wire_key);
    case TRL_RECORD_GRANT_END:
        return trl_record_handle(trl_on_grant_end, peer, record, struct trl_wire_grant);
    case TRL_RECORD_DRAINED:
        return trl_record_handle(trl_on_drained, peer, record, struct trl_wire_grant);
    case TRL_RECORD_PULL:
    case TRL_RECORD_STAGE:
    case TRL_RECORD_CHECK:
        return trl_record_handle(trl_on_remote, peer, record, struct trl_wire_remote);
    case TRL_RECORD_RESULT:
        return trl_record_handle(trl_on_result, peer, record, struct trl_wire_result);
    case TRL_RECORD_RELEASE:
        return trl_record_handle(trl_on_release, peer, record, struct trl_wire_release);
    case TRL_RECORD_PREFER_NICS:
        return trl_record_handle(trl_on_prefer_nics, peer, record, struct trl_wire_prefer_nics);
    case TRL_RECORD_NOTIFY_PART:
        return trl_record_handle(trl_on_notify_part, peer, record, struct trl_wire_notify_part);
    case TRL_RECORD_RANGES_REQUEST:
        return trl_record_handle(trl_on_ranges_request, peer, record,
                                 struct trl_wire_ranges_request);
    case TRL_RECORD_RANGES:
        return trl_record_handle(trl_on_ranges, peer, record, struct trl_wire_ranges);
    default:
        return false;
    }
}
