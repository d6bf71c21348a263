/* SPDX-License-Identifier: Apache-2.0 */
/* What the files of a channel's receiving side share. */
#pragma once

#include "tag/channel.h"

static inline void trl_channel_pump_later(struct trl_channel *channel)
{
    trl_channel_stall(channel);
    trl_conn_mark_dirty(&channel->peer->conn);
}

/* Whether the last byte to land may end the receive, with no word from the sender. */
static inline bool trl_rts_is_counted(const struct trl_peer *peer, const struct trl_wire_rts *rts)
{
    return !(rts->head.flags & TRL_WIRE_CHECKSUM) && !peer->conn.checksum;
}

/* Whether a small message needs no more than a copy to end a receive with these arguments. */
static inline bool trl_recv_is_plain(const struct trl_core *core, const struct trl_region *region,
                                     const void *data, uint64_t capacity,
                                     const struct trl_op_opts *opts)
{
    return trl_op_is_plain(core, opts) && trl_buffer_is_plain(core, region, data, capacity) &&
           trl_likely(!region || !region->read_only);
}

/* recv.c */
extern const struct trl_op_class trl_recv_class;
/* Opens the receive's buffer to the message. False if the receive has failed. */
bool trl_recv_grant_buffer(struct trl_recv *recv, struct trl_message *message);
/* Parts a receive from its large message. `idle` is as for trl_grant_end. */
void trl_recv_unmatch(struct trl_recv *recv, bool idle);
void trl_recv_put_verdict(struct trl_peer *peer, uint64_t send, int status);

/* advertise.c */
void trl_recvs_cancel_rtrs(struct trl_channel *channel);
void trl_recv_retract_rtr(const struct trl_recv *recv);
void trl_on_matched_rts(struct trl_peer *peer, const struct trl_wire_rts *rts);
