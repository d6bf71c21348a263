/* SPDX-License-Identifier: Apache-2.0 */
/* Puts the layers together into a core and its peers.
 * Nothing here has a socket, a thread or a clock. */
#pragma once

#include "tag/channel.h"

/* core.c. The caller has zeroed it, and then fills in the settings. */
int trl_core_init(struct trl_core *core, const struct trl_core_hooks *hooks);
/* Takes over a rail, or records why there is none. Best type first. */
int trl_core_add_rail(struct trl_core *core, const char *name, enum trl_rail_type type, bool named,
                      struct trl_rail *rail, const char *reason);
void trl_core_close_rail(struct trl_slot *slot, const char *reason);
/* After the last rail. */
int trl_core_open(struct trl_core *core);
/* Polls the rails and devices once, and returns the number of events. */
int trl_core_poll(struct trl_core *core);
/* Fires timers, closes the links that must close, schedules and sends. It runs before the lock is
 * dropped, so nobody sees an op's end before the resets that the end needs. */
void trl_core_run_deferred(struct trl_core *core);
enum trl_arm_result trl_core_arm(struct trl_core *core);
/* Whether the rails' own threads are moving data. */
bool trl_core_offloaded(const struct trl_core *core);
/* On the user's request. */
void trl_core_cancel(struct trl_op *op);
/* Ends every peer at once. */
void trl_core_stop(struct trl_core *core);
/* After the stop: deregisters all memory and closes the rails. Handles stay valid. */
void trl_core_close(struct trl_core *core);
/* After the close, and the release of the last handle. */
void trl_core_free(struct trl_core *core);

static inline bool trl_core_has_deferred(const struct trl_core *core)
{
    return !trl_list_empty(&core->ctx.dirty) || core->rma->staging_due ||
           trl_timers_next(&core->ctx.timers) <= core->ctx.now;
}

/* peer.c */
extern const struct trl_upcalls trl_core_upcalls;
extern const struct trl_conn_upcalls trl_peer_upcalls;
/* A dialled peer comes with one handle. */
int trl_peer_create(struct trl_core *core, bool dialled, const char *name, int64_t deadline,
                    struct trl_peer **out);
/* The deferred work of one that is dirty. */
void trl_peer_progress(struct trl_peer *peer);
void trl_peer_hold(struct trl_peer *peer);
void trl_peer_drop(struct trl_peer *peer);
void trl_peer_unref(struct trl_peer *peer);
/* An open channel keeps its peer. With `keep`, its messages wait for the next open. */
int trl_peer_open_channel(struct trl_peer *peer, uint64_t id, struct trl_channel **out);
void trl_peer_close_channel(struct trl_channel *channel, bool keep);

/* arrival.c: peers that dialled this node, until they are accepted. */
void trl_arrival_add(struct trl_peer *peer);
/* A handle to the oldest, or NULL. */
struct trl_peer *trl_peer_accept(struct trl_core *core);
/* The peer has ended. It stays for as long as it has messages, and there is room for them. */
void trl_arrival_ended(struct trl_peer *peer);
/* Forgets a peer that has ended, once accepting it would lead to no further message. */
void trl_arrival_review(struct trl_peer *peer);

/* The hooks run one at a time, with no lock held, and must not wait for the node. Each is entered
 * with its failure's message, if any, in trl_last_error(). */
struct trl_dispatcher_hooks {
    /* An op that was posted to the dispatcher's queue has ended. */
    void (*ended)(void *context, const struct trl_result *result);
    /* The peer has sent on the service's channel, which is not open yet. */
    int (*incoming)(void *context, uint64_t peer_id);
    /* The service is to fail its op with this status. TRL_OK means that the op's stream has reached
     * it, or that it was woken. The op may have ended meanwhile, so it is named by its id. */
    void (*signal)(void *context, uint64_t op_id, int status);
};

/* dispatcher.c: the events that wait for one service, such as RPC. */
struct trl_dispatcher {
    struct trl_core *core;
    struct trl_list entry;
    uint64_t channel_id;
    struct trl_queue *queue;
    struct trl_list incoming; /* channels that have messages and are not open */
    struct trl_peer *sender;  /* held during the `incoming` hook, since it may have left */
    struct trl_list ops, signalled;
    const struct trl_dispatcher_hooks *hooks;
    void *context;
    bool pumping, detached;
};

/* An op that the core times and cancels, but only its service ends. */
struct trl_dispatcher_op {
    struct trl_op op;
    struct trl_dispatcher *dispatcher;
    uint64_t id;
};

extern const struct trl_op_class trl_dispatcher_op_class;
int trl_dispatcher_new(struct trl_core *core, uint64_t channel_id,
                       const struct trl_dispatcher_hooks *hooks, void *context,
                       struct trl_dispatcher **out);
/* All of its ops must have ended. */
void trl_dispatcher_free(struct trl_dispatcher *dispatcher);
/* A message waits on a reserved channel that is not open. */
void trl_services_call(struct trl_channel *channel);
void trl_services_stop(struct trl_core *core);
void trl_dispatcher_signal(struct trl_op *op);
