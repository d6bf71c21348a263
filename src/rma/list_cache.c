/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Block lists that a peer caches. A GPU copies 16,384 blocks in less time than their list takes to
 * reach another process, so a plan's list is sent once, into a slot that later pulls name. The
 * stream loses nothing, so the asking side always knows what each slot holds.
 */
#include "rma/frag.h"

#define SLOTS 8
#define BLOCKS_MIN 256

struct trl_list_cache {
    struct {
        uint64_t list, count, used_at;
    } sent[SLOTS];
    struct trl_plan *received[SLOTS];
};

uint64_t trl_frag_list(const struct trl_frag *frag)
{
    if (frag->count < BLOCKS_MIN || trl_view_is_host(&frag->view) || frag->owned ||
        frag->route & (TRL_STEP_BOUNCE | TRL_STEP_STAGE))
        return 0;
    const struct trl_plan *plan = frag->xfer ? frag->xfer->plan : frag->plan;
    return plan && plan->serial ? plan->serial + (uint64_t)(frag->blocks - plan->blocks) : 0;
}

static struct trl_list_cache *cache_of(struct trl_peer *peer)
{
    if (!peer->rma->lists)
        peer->rma->lists = calloc(1, sizeof(*peer->rma->lists));
    return peer->rma->lists;
}

uint32_t trl_list_cache_choose(const struct trl_frag *frag, bool *known)
{
    uint64_t list = trl_frag_list(frag);
    struct trl_list_cache *cache = list ? cache_of(frag->peer) : NULL;
    uint32_t slot = 0;
    *known = false;
    if (!cache)
        return 0;
    for (uint32_t i = 0; i < SLOTS && !*known; i++) {
        *known = cache->sent[i].list == list && cache->sent[i].count == frag->count;
        if (*known || cache->sent[i].used_at < cache->sent[slot].used_at)
            slot = i;
    }
    cache->sent[slot].list = list;
    cache->sent[slot].count = frag->count;
    cache->sent[slot].used_at = frag->request;
    return slot + 1;
}

struct trl_plan *trl_list_cache_take(struct trl_peer *peer, const struct trl_wire_remote *request)
{
    size_t count = trl_wire_tail_size(request) / sizeof(struct trl_block);
    if (!cache_of(peer)) {
        trl_conn_fail_memory(&peer->conn);
        return NULL;
    }
    struct trl_plan **slot =
        request->list <= SLOTS ? &peer->rma->lists->received[request->list - 1] : NULL;
    int status = TRL_OK;
    if (slot && count) {
        if (*slot)
            trl_plan_unref(NULL, *slot);
        *slot = NULL;
        status = trl_plan_make(NULL, trl_wire_tail(request), count, slot);
    }
    if (slot && *slot && (*slot)->count)
        return *slot;
    if (status == TRL_ENOMEM)
        trl_conn_fail_memory(&peer->conn);
    else
        trl_conn_violation(&peer->conn, "named a block list that it has not sent");
    return NULL;
}

void trl_list_cache_free(struct trl_peer *peer)
{
    for (unsigned i = 0; peer->rma->lists && i < SLOTS; i++)
        if (peer->rma->lists->received[i])
            trl_plan_unref(NULL, peer->rma->lists->received[i]);
    free(peer->rma->lists);
    peer->rma->lists = NULL;
}
