/* SPDX-License-Identifier: Apache-2.0 */
/* Notifications that wait to be read. They outlive the peer that sent them. */
#include <string.h>

#include "core/channel.h"

/* Credit bounds each peer's share. This bounds what peers that have left can add up to. */
#define UNREAD_MAX (256 * TRL_MIB)

struct note {
    struct trl_list entry;
    uint64_t peer_id;
    size_t size;
    char payload[];
};

int trl_note_add(struct trl_peer *peer, const void *payload, size_t size)
{
    struct trl_core *core = peer->core;
    if (core->note_bytes > UNREAD_MAX)
        return trl_fail(TRL_ELIMIT, "256 MiB of notifications are unread; the node must call "
                                    "trl_next_notification");
    struct note *note = trl_freelist_get(&core->freelist, sizeof(*note) + size);
    if (!note)
        return trl_fail_memory();
    note->peer_id = peer->id;
    note->size = size;
    memcpy(note->payload, payload, size);
    core->note_bytes += size + TRL_MESSAGE_COST;
    trl_inbox_put(core, &core->notes, &note->entry);
    return TRL_OK;
}

static void drop(struct trl_core *core, struct note *note)
{
    core->note_bytes -= note->size + TRL_MESSAGE_COST;
    trl_inbox_take(core, &core->notes, &note->entry);
    trl_freelist_put(&core->freelist, note);
}

int trl_note_take(struct trl_core *core, void *payload, size_t capacity, uint64_t *peer_id)
{
    struct note *note = trl_list_first(&core->notes.items, struct note, entry);
    if (!note)
        return TRL_EAGAIN;
    size_t size = note->size;
    if (size > capacity)
        return trl_fail(
            TRL_ETOOBIG,
            "the notification has %zu bytes and the buffer %zu; TRL_NOTIFY_MAX fits any", size,
            capacity);
    if (size)
        memcpy(payload, note->payload, size);
    if (peer_id)
        *peer_id = note->peer_id;
    struct trl_peer *peer = trl_map_get(&core->peer_ids, note->peer_id);
    if (peer)
        trl_credit_return(peer->notes, size);
    drop(core, note);
    return (int)size;
}

void trl_notes_free(struct trl_core *core)
{
    trl_list_each (note, &core->notes.items, struct note, entry)
        drop(core, note);
}
