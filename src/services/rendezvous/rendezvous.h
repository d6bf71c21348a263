/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The rendezvous. Values wait at their sender, where receivers' requests are matched with them. A
 * match only reserves a value: it is consumed when the receiver says that it has the bytes, and
 * otherwise returns to its queue.
 */
#pragma once

#include <tensorrail/rendezvous.h>

#include "services/common/tensor.h"

enum trl_rendezvous_frame {
    TRL_FRAME_REQUEST = 1, /* struct trl_wire_request, then the key */
    TRL_FRAME_OFFER,       /* a tensor; with TRL_ETOOBIG, only its description */
    TRL_FRAME_REFUSAL,     /* text */
    TRL_FRAME_TAKEN,
    TRL_FRAME_WITHDRAWN, /* the receiver cancels its request, or declines the offer */
    TRL_FRAME_ABORT,     /* the id is the step, and the reason follows */
    TRL_FRAME_GAP,       /* text; it is answered as an offer is, and may follow one */
};

struct trl_wire_request {
    uint64_t step, room;
    int64_t timeout; /* what is left of the receive's, or TRL_FOREVER */
};

/* It exists while it has keys or receives, or has been aborted and not ended. */
struct trl_step_table {
    struct trl_rendezvous *rendezvous;
    uint64_t id;
    unsigned refs;
    char *reason; /* once aborted */
    void *keys;   /* a search tree */
    struct trl_list key_list, batches, aborted;
};

struct trl_key_queue {
    const char *name; /* first, for the search tree */
    struct trl_step_table *step;
    unsigned refs;
    struct trl_list entry;
    struct trl_list values, reserved, waiters;
};

struct trl_value {
    struct trl_service_op op;
    struct trl_rendezvous *rendezvous;
    struct trl_key_queue *key;
    struct trl_list entry;
    struct trl_key_waiter *waiter;
    uint32_t op_flags;
    bool staged;
    struct trl_source source;

    /* A value whose send has failed stays in its queue as a gap. */
    int loss;     /* the status of that send, or TRL_OK if it is no gap */
    uint64_t run; /* how many gaps in a row it stands for */
    struct trl_list gap_entry;
};

/* A receiver's request for one key, at the node that has the value. */
struct trl_key_waiter {
    struct trl_exchange exchange;
    struct trl_key_recv *recv; /* if it is this node's own */
    struct trl_key_queue *key;
    struct trl_list entry; /* until it has a value */
    struct trl_value *value;
    uint64_t room;
    int64_t deadline;
};

enum trl_key_recv_state {
    TRL_KEY_REQUESTED,
    TRL_KEY_OFFERED,
    TRL_KEY_ENDED,
};

/* One key of a receive, at the receiver. */
struct trl_key_recv {
    struct trl_exchange exchange;
    struct trl_batch *batch;
    const char *key;
    struct trl_key_waiter *waiter; /* at this node */
    struct trl_list entry;         /* among the batch's copies */
    uint64_t room, copied;
    int status; /* that it is to end with */
    enum trl_key_recv_state state;
    bool typed, placing;
    struct trl_tensor tensor;
    struct trl_sink sink;
};

enum trl_batch_state {
    TRL_BATCH_NEW, /* it may be waiting for its stream */
    TRL_BATCH_STARTED,
    TRL_BATCH_STOPPING,
};

/* One call of trl_rendezvous_recv. */
struct trl_batch {
    struct trl_service_op op;
    struct trl_rendezvous *rendezvous;
    struct trl_step_table *step;
    struct trl_list entry;
    struct trl_list copies; /* keys that are matched with a value of this node's */
    uint64_t peer_id;       /* 0 for this node */
    uint32_t op_flags;
    const trl_region *region; /* whose release cancels the op */
    struct trl_buf_ref kept;  /* that region, if it is temporary and its key has ended */
    enum trl_batch_state state;
    size_t count, left;
    char *tensors; /* the user's */
    uint32_t stride;
    struct trl_outcome outcome;
    struct trl_placer placer;
    struct trl_key_recv recvs[];
};

/* Steps that have ended, as sorted ranges. */
struct trl_tombstones {
    struct trl_tombstone {
        uint64_t first, last, age;
    } * ranges;
    size_t count, capacity;
    uint64_t clock;
};

struct trl_rendezvous {
    struct trl_service service;
    uint64_t max_requests;
    struct trl_map steps;
    struct trl_list aborted; /* oldest first */
    size_t aborted_count;
    struct trl_tombstones tombstones;
    struct trl_list gaps; /* that are not reserved, oldest first */
    size_t gap_count;
};

static inline struct trl_rendezvous *trl_rendezvous_of(const struct trl_session *session)
{
    return trl_container(session->service, struct trl_rendezvous, service);
}

/* tombstones.c */
bool trl_tombstones_contain(const struct trl_tombstones *tombstones, uint64_t step);
int trl_tombstones_add(struct trl_tombstones *tombstones, uint64_t step);

/* step.c. Getting either adds a reference, and fails if the step was aborted or has ended. */
int trl_step_get(struct trl_rendezvous *rendezvous, uint64_t id, struct trl_step_table **out);
void trl_step_unref(struct trl_step_table *step);
int trl_key_get(struct trl_rendezvous *rendezvous, uint64_t id, const char *name,
                struct trl_key_queue **out);
void trl_key_unref(struct trl_key_queue *key);
int trl_step_abort(struct trl_rendezvous *rendezvous, uint64_t id, const char *reason);
int trl_step_end(struct trl_rendezvous *rendezvous, uint64_t id);
/* Tells a new peer of the steps that are aborted. */
void trl_steps_send_aborts(struct trl_session *session);
void trl_steps_free(struct trl_rendezvous *rendezvous);

/* send.c */
void trl_value_end(struct trl_value *value, struct trl_error error);
/* Ends its op and releases its memory, but leaves it in its queue. */
void trl_value_end_send(struct trl_value *value, struct trl_error error);
void trl_value_free(struct trl_value *value);
void trl_value_reserve(struct trl_value *value, struct trl_key_waiter *waiter);
void trl_value_requeue(struct trl_value *value);
/* The request comes either from a peer's `session` or from this node's `recv`. */
int trl_key_waiter_add(struct trl_rendezvous *rendezvous, struct trl_session *session, uint64_t id,
                       struct trl_key_recv *recv, struct trl_wire_request request,
                       const char *name);
void trl_key_waiter_refuse(struct trl_key_waiter *waiter, struct trl_error error);
/* Its value, if it has one, returns to the queue. */
void trl_key_waiter_withdraw(struct trl_key_waiter *waiter);
bool trl_on_request(struct trl_session *session, uint64_t id, struct trl_reader *frame);

/* gap.c. Fails the value's send, and makes it a gap. */
void trl_value_lose(struct trl_value *value, struct trl_error error);
/* The gap is in its key's queue. It may be merged with another, and freed. */
void trl_gap_keep(struct trl_value *gap);
void trl_gap_report(struct trl_value *gap, struct trl_key_waiter *waiter);
void trl_gap_unlist(struct trl_value *gap);
/* `recv` is NULL if that receive has ended. */
void trl_on_gap(struct trl_session *session, uint64_t id, struct trl_key_recv *recv,
                struct trl_error error);

/* recv.c */
void trl_batch_stop(struct trl_batch *batch, struct trl_error error);
/* A value of this node's has matched, or has proved too large. */
void trl_key_recv_matched(struct trl_key_recv *recv, const struct trl_tensor *value);
void trl_key_recv_abort(struct trl_key_recv *recv, struct trl_error error);
bool trl_on_offer(struct trl_key_recv *recv, int size_status, struct trl_reader *frame);
