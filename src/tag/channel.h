/* SPDX-License-Identifier: Apache-2.0 */
/* Tagged messages. Small ones travel eagerly, in the stream. For a large one the sender says RTS,
 * the receive that matches it answers CTS with its buffer as a grant, and the send goes on as a
 * write. A receive that is advertised says RTR in advance, so that the write starts at once. For a
 * ready send the write's immediate is then enough, and its records follow when a packet is due. */
#pragma once

#include "rma/rma.h"
#include "tag/wire.h"

/*
 * Unread messages hold credit, of their channel and of their peer. Once the channels have used the
 * peer's shared credit, each may still hold one largest message, so that unread ones block no
 * others. The rest is out of their reach, for the services.
 */
#define TRL_CHANNEL_CREDIT TRL_MIB
#define TRL_SHARED_CREDIT (16 * TRL_MIB)
#define TRL_CHANNELS_CREDIT (32 * TRL_MIB)
#define TRL_PEER_CREDIT (40 * TRL_MIB)
#define TRL_MESSAGE_COST 64
#define TRL_EAGER_MAX TRL_SMALL_COPY_MAX
#define TRL_STAGED_EAGER "small messages travel through host memory"

#define TRL_CHANNEL_RESERVED (UINT64_C(1) << 63)

struct trl_tag_peer {
    struct trl_map channel_ids;
    struct trl_channel *recent; /* that the last message came for, or NULL */
    struct trl_map sends;       /* large ones, from their RTS to their end */
    struct trl_map messages;    /* large ones, by the peer's number for their send */
    uint64_t last_send;
    struct trl_list channels;
    struct trl_list stalled;    /* channels with ops that could not start */
    struct trl_list owing;      /* channels with credit to return */
    struct trl_list confirming; /* sends that wait for an ack */
    struct trl_list landing;    /* large messages that have a receive */
    int64_t started_at;         /* when a send that had to wait last started */
    uint64_t unmatched_end;     /* the furthest of the channels that are gone */
    unsigned open_channels, rtr_count;
    uint64_t credit_used, credit_held;
    /* A message waits on a reserved channel that is not open. */
    void (*unopened)(struct trl_channel *channel);
};

struct trl_tag_index {
    struct trl_list *buckets; /* and one more, for TRL_ANY_TAG; NULL while there is no index */
    size_t size, added;
};

/* It exists while it is open, or holds messages or RTRs. */
struct trl_channel {
    struct trl_peer *peer;
    uint64_t id;
    bool open;
    bool advertises; /* a receive has asked for that */
    bool knows_rtrs; /* `rtrs` lacks none that the peer has sent */
    bool wants_rtrs; /* the peer has been asked to send them again, and has yet to */
    struct trl_list entry, owing, stalled;
    struct trl_list service_entry; /* among the channels that a service is due to open */
    struct trl_list sends;         /* that have not started */
    struct trl_list unstarted;     /* receives that wait for a stream or a store, or behind those */
    struct trl_list parked;        /* receives behind a message that is too large */
    struct trl_list recvs, messages;
    /* Lazy receives, which are newer than all others. There are none while a message waits. */
    struct trl_list lazy, lazy_entry;
    /* A small message is being copied to a device. It stays if that fails, so nothing else is
     * matched meanwhile. */
    struct trl_message *storing;
    struct trl_small_copy *store;
    struct trl_list rtrs;   /* the peer's */
    uint64_t unmatched_end; /* in the stream, of the last message sent that matched no RTR */
    struct trl_tag_index recv_index, message_index;
    uint64_t last_recv, last_served; /* the newest receive, and the newest that got a message */
    uint64_t credit_used, credit_owed;
};

struct trl_message {
    struct trl_list entry, tag_entry;
    uint64_t tag, size;
    struct trl_channel *channel;
    struct trl_slot *slot;   /* that it came through */
    struct trl_op *refused;  /* the last receive that failed for being too small */
    uint64_t refused_before; /* receives up to this one were posted before that */
    uint64_t send;           /* 0 for an eager message, or for one that an RTR waits for */

    /* For a large one. An eager one has its bytes here instead, and so fits fewer cache lines. */
    struct trl_grant *grant; /* of its receive */
    uint64_t landed;
    bool counting; /* no byte can land twice or be damaged, so the last one ends the receive */
};

struct trl_recv {
    struct trl_op op;
    struct trl_channel *channel;
    struct trl_message *message; /* a large one that is landing, or that it has advertised for */
    struct trl_list tag_entry;
    uint64_t serial; /* among its channel's */
    bool was_parked;
};

struct trl_rtr {
    struct trl_list entry;
    uint64_t tag, capacity;
    uint32_t grant, kind;
    struct trl_rkey *rkey;
};

static inline struct trl_recv *trl_recv_of(const struct trl_op *op)
{
    return trl_container(op, struct trl_recv, op);
}

/* channel.c */
int trl_tag_peer_open(struct trl_peer *peer, void (*unopened)(struct trl_channel *channel));
/* Starts the ops that waited, and ends the sends whose acks have come. */
void trl_tag_progress(struct trl_peer *peer);
/* Whether sends wait to start. */
bool trl_tag_is_sending(const struct trl_peer *peer);
/* Before its ops are ended: messages that have come still reach their receives. */
void trl_tag_peer_deliver(struct trl_peer *peer);
/* After its ops have ended. Eager messages stay, to be read. */
void trl_tag_peer_end(struct trl_peer *peer);
void trl_tag_peer_free(struct trl_peer *peer);
/* Whether messages wait on a channel that has yet to be opened, by the user or by a service. */
bool trl_tag_has_unopened(const struct trl_peer *peer);
/* False if it is not one of this layer's, or is cut short. */
bool trl_tag_record(struct trl_peer *peer, const struct trl_record *record);
int trl_channel_get(struct trl_peer *peer, uint64_t id, struct trl_channel **out);
int trl_channel_claim(struct trl_peer *peer, uint64_t id, struct trl_channel **out);
/* Cancels its ops. With `keep`, its messages wait for the next claim. */
void trl_channel_unclaim(struct trl_channel *channel, bool keep);
/* Frees it if it is neither open nor holds anything. */
void trl_channel_review(struct trl_channel *channel);
/* Checks a message's buffer, and makes its op. */
int trl_channel_op(struct trl_channel *channel, const struct trl_op_class *class,
                   struct trl_region *region, const void *data, uint64_t size,
                   const struct trl_op_opts *opts, struct trl_op **out);

static inline void trl_channel_stall(struct trl_channel *channel)
{
    if (trl_list_empty(&channel->stalled))
        trl_list_append(&channel->peer->tag->stalled, &channel->stalled);
}

/* Whether a message's buffer is host memory, and sound beyond doubt. Says nothing of why not. */
static inline bool trl_buffer_is_plain(const struct trl_core *core, const struct trl_region *region,
                                       const void *data, uint64_t size)
{
    if (!region)
        return trl_likely(data && size <= UINTPTR_MAX - (uintptr_t)data);
    return trl_likely(region->memory == &core->memory) && trl_likely(region->view.arena) &&
           trl_likely(!region->draining) && trl_likely(trl_view_is_plain(&region->view)) &&
           trl_likely(
               trl_within((uintptr_t)data - (uintptr_t)region->view.addr, size, region->view.size));
}

/* credit.c. Sizes are payloads. */
bool trl_credit_spend(struct trl_channel *channel, uint64_t size);
void trl_credit_refund(struct trl_channel *channel, uint64_t size);
/* False if the peer has overdrawn, which fails the connection. */
bool trl_credit_hold(struct trl_peer *peer, uint64_t size);
void trl_credit_return(struct trl_channel *channel, uint64_t size);
/* Both, for a message that never waits. */
void trl_credit_pass(struct trl_channel *channel, uint64_t size);
void trl_credit_flush(struct trl_channel *channel);
void trl_on_credit(struct trl_peer *peer, const struct trl_wire_credit *credit);

/* send.c. Most small sends need only the first, and have no op but their result. With `flush`, the
 * message goes to its rail ahead of the bookkeeping. If it returns false, nothing has changed. */
bool trl_send_at_once(struct trl_channel *channel, uint64_t tag, struct trl_region *region,
                      const void *data, uint64_t size, const struct trl_op_opts *opts, bool flush,
                      struct trl_op **handle);
int trl_send_post(struct trl_channel *channel, uint64_t tag, struct trl_region *region,
                  const void *data, uint64_t size, const struct trl_op_opts *opts,
                  struct trl_op **handle);
/* False if it has to wait. */
bool trl_send_start(struct trl_op *op);
/* Whether it is on that channel, which is closing. It may outlive it while it drains. */
bool trl_send_leave_channel(struct trl_op *op, const struct trl_channel *channel);
void trl_sends_confirm(struct trl_peer *peer);
void trl_on_cts(struct trl_peer *peer, const struct trl_wire_cts *cts);
void trl_on_recv_end(struct trl_peer *peer, const struct trl_wire_end *end);

/* rtr.c. The oldest for the tag, or NULL. */
struct trl_rtr *trl_rtr_match(const struct trl_channel *channel, uint64_t tag);
void trl_rtr_free(struct trl_peer *peer, struct trl_rtr *rtr);
void trl_rtrs_drop(struct trl_channel *channel);
/* For a ready send that has found none: asks for those that were missed, if any may have been. */
void trl_rtrs_request(struct trl_channel *channel);
void trl_on_rtr(struct trl_peer *peer, const struct trl_wire_rtr *rtr);
void trl_on_rtr_end(struct trl_peer *peer, const struct trl_wire_rtr_end *end);

/* The newest record makes the receiver cancel its RTRs. */
static inline void trl_rtrs_cancelled(struct trl_channel *channel)
{
    channel->unmatched_end = channel->peer->conn.tx.end;
    if (trl_unlikely(!trl_list_empty(&channel->rtrs)))
        trl_rtrs_drop(channel);
}

/* match.c */
struct trl_recv *trl_match_recv(struct trl_channel *channel, uint64_t tag);
struct trl_message *trl_match_message(struct trl_channel *channel, uint64_t tag);
/* For an item that has joined the end of its list, if the index has buckets. */
void trl_tag_index_add(struct trl_tag_index *index, struct trl_list *entry, uint64_t tag);
void trl_tag_index_drop(struct trl_tag_index *index);

/* recv.c */
int trl_recv_post(struct trl_channel *channel, uint64_t tag, struct trl_region *region, void *data,
                  uint64_t capacity, const struct trl_op_opts *opts, struct trl_op **handle);
/* Makes the lazy receives into ordinary ones. */
void trl_recvs_enrol(struct trl_channel *channel);
void trl_recvs_enrol_all(struct trl_core *core);
void trl_recv_start(struct trl_recv *recv);
/* Ends the channel's store now. If it had not started, its receive waits to start again. */
void trl_recv_end_store(struct trl_channel *channel);
/* Frees a message that no receive has taken. */
void trl_message_drop(struct trl_message *message);
/* A link has closed, so the sender may now repeat bytes that have landed. */
void trl_recvs_stop_counting(struct trl_peer *peer);
void trl_on_eager(struct trl_peer *peer, const struct trl_wire_eager *eager);
void trl_on_rts(struct trl_peer *peer, const struct trl_wire_rts *rts);
void trl_on_send_end(struct trl_peer *peer, const struct trl_wire_end *end);

/* advertise.c. Says RTR for the oldest receives that ask for it. False if that has to wait. */
bool trl_recvs_advertise(struct trl_channel *channel);
void trl_on_rtr_request(struct trl_peer *peer, const struct trl_wire_rtr_request *request);

/* lazy.c. The post leaves no deferred work. If it returns false, nothing has changed. */
bool trl_recv_post_lazily(struct trl_channel *channel, uint64_t tag, struct trl_region *region,
                          void *data, uint64_t capacity, const struct trl_op_opts *opts,
                          struct trl_op **handle);
/* True if the record is a small message, and has ended a lazy receive. */
bool trl_recv_lazily(struct trl_peer *peer, const struct trl_record *record);
