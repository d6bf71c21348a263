/* SPDX-License-Identifier: Apache-2.0 */
/* Hands each record of the stream to the part of the core that it is for. */
#include "core/channel.h"

static const uint32_t fixed_sizes[TRL_RECORD_TYPES] = {
    [TRL_RECORD_EAGER] = sizeof(struct trl_wire_eager),
    [TRL_RECORD_ANNOUNCE] = sizeof(struct trl_wire_announce),
    [TRL_RECORD_ADVERT] = sizeof(struct trl_wire_advert),
    [TRL_RECORD_SEND_END] = sizeof(struct trl_wire_send_end),
    [TRL_RECORD_CREDIT] = sizeof(struct trl_wire_credit),
    [TRL_RECORD_INLINE] = sizeof(struct trl_wire_inline),
    [TRL_RECORD_DONE] = sizeof(struct trl_wire_done),
    [TRL_RECORD_LEASE] = sizeof(struct trl_wire_lease),
    [TRL_RECORD_KEY] = sizeof(struct trl_wire_key),
    [TRL_RECORD_GRANT_END] = sizeof(struct trl_wire_grant_end),
    [TRL_RECORD_PULL] = sizeof(struct trl_wire_ask),
    [TRL_RECORD_STAGE] = sizeof(struct trl_wire_ask),
    [TRL_RECORD_CHECK] = sizeof(struct trl_wire_ask),
    [TRL_RECORD_RESULT] = sizeof(struct trl_wire_result),
    [TRL_RECORD_RELEASE] = sizeof(struct trl_wire_release),
};

void trl_record_dispatch(struct trl_peer *peer, const struct trl_record *record)
{
    const void *body = record;
    bool whole = record->type < TRL_RECORD_TYPES && record->size >= fixed_sizes[record->type];
    if (record->flags & TRL_WIRE_ACK_NOW)
        peer->rx.ack_now = true;
    switch (whole ? record->type : 0) {
    case TRL_RECORD_EAGER:
        trl_on_eager(peer, body);
        break;
    case TRL_RECORD_ANNOUNCE:
        trl_on_announce(peer, body);
        break;
    case TRL_RECORD_ADVERT:
        trl_on_advert(peer, body);
        break;
    case TRL_RECORD_SEND_END:
        trl_on_send_end(peer, body);
        break;
    case TRL_RECORD_CREDIT:
        trl_on_credit(peer, body);
        break;
    case TRL_RECORD_INLINE:
        trl_on_inline(peer, body);
        break;
    case TRL_RECORD_DONE:
        trl_on_done(peer, body);
        break;
    case TRL_RECORD_LEASE:
        trl_on_lease(peer, body);
        break;
    case TRL_RECORD_KEY:
        trl_on_key(peer, body);
        break;
    case TRL_RECORD_GRANT_END:
        trl_on_grant_end(peer, body);
        break;
    case TRL_RECORD_PULL:
    case TRL_RECORD_STAGE:
    case TRL_RECORD_CHECK:
        trl_on_ask(peer, body);
        break;
    case TRL_RECORD_RESULT:
        trl_on_result(peer, body);
        break;
    case TRL_RECORD_RELEASE:
        trl_on_release(peer, body);
        break;
    default:
        trl_peer_violation(peer, "sent a record that is unknown or cut short");
    }
}

int trl_record_failure(const struct trl_peer *peer, int64_t status, const char *text, size_t size)
{
    char clean[TRL_ERROR_MAX];
    trl_text_copy(clean, sizeof(clean), text, size);
    return trl_fail(trl_wire_status(status), "%s says: %s", peer->name, clean);
}
