/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Block lists that a peer keeps. A GPU copies 16,384 blocks in less time than their list takes to
 * reach another process, so a plan's list is sent once, into a slot that later pulls name. The
 * stream loses nothing, so the asking side always knows what each slot holds.
 */
#include "core/channel.h"

#define SLOTS 8
#define BLOCKS_MIN 256

struct trl_kept {
    struct {
        uint64_t list, count, used_at;
    } sent[SLOTS];
    struct trl_plan *received[SLOTS];
};

uint64_t trl_piece_list(const struct trl_piece *piece)
{
    if (piece->count < BLOCKS_MIN || trl_view_is_host(&piece->view) ||
        piece->route & (TRL_STEP_CHUNK | TRL_STEP_STAGE))
        return 0;
    const struct trl_plan *plan = piece->op ? piece->op->plan : piece->kept;
    return plan && plan->serial ? plan->serial + (uint64_t)(piece->blocks - plan->blocks) : 0;
}

static struct trl_kept *kept_of(struct trl_peer *peer)
{
    if (!peer->kept)
        peer->kept = calloc(1, sizeof(*peer->kept));
    return peer->kept;
}

uint32_t trl_kept_choose(const struct trl_piece *piece, bool *known)
{
    uint64_t list = trl_piece_list(piece);
    struct trl_kept *kept = list ? kept_of(piece->path->peer) : NULL;
    uint32_t slot = 0;
    *known = false;
    if (!kept)
        return 0;
    for (uint32_t i = 0; i < SLOTS && !*known; i++) {
        *known = kept->sent[i].list == list && kept->sent[i].count == piece->count;
        if (*known || kept->sent[i].used_at < kept->sent[slot].used_at)
            slot = i;
    }
    kept->sent[slot].list = list;
    kept->sent[slot].count = piece->count;
    kept->sent[slot].used_at = piece->ask;
    return slot + 1;
}

struct trl_plan *trl_kept_take(struct trl_peer *peer, const struct trl_wire_ask *ask)
{
    size_t count = trl_wire_tail_size(ask) / sizeof(struct trl_block);
    if (!kept_of(peer)) {
        trl_peer_doom(peer, trl_fail_memory());
        return NULL;
    }
    struct trl_plan **slot = ask->slot <= SLOTS ? &peer->kept->received[ask->slot - 1] : NULL;
    int status = TRL_OK;
    if (slot && count) {
        if (*slot)
            trl_plan_unref(NULL, *slot);
        *slot = NULL;
        status = trl_plan_make(NULL, trl_wire_tail(ask), count, slot);
    }
    if (slot && *slot && (*slot)->count)
        return *slot;
    if (status == TRL_ENOMEM)
        trl_peer_doom(peer, status);
    else
        trl_peer_violation(peer, "named a block list that it has not sent");
    return NULL;
}

void trl_kept_free(struct trl_peer *peer)
{
    for (unsigned i = 0; peer->kept && i < SLOTS; i++)
        if (peer->kept->received[i])
            trl_plan_unref(NULL, peer->kept->received[i]);
    free(peer->kept);
    peer->kept = NULL;
}
