/* SPDX-License-Identifier: Apache-2.0 */
/* A real node with the simulator as its kernel and its user, and what that user knows. */
#pragma once

#include "node/node.h"
#include "world.h"

#define CHANNELS_MAX 20
#define SLOTS_MAX 4
#define TAGS 3

/* One life of a host's process. */
struct node {
    struct trl_node base; /* with no sockets */
    struct host *host;
    unsigned name;
    struct rail *rails[CONTROL + 1];
    int64_t paused_until, copy_engine_idle_at;
    bool alive;
    bool killed;       /* it says nothing more */
    bool lazy;         /* it leaves notifications unread for a while */
    bool told_of_loss; /* its log has said that messages were lost */
    bool in_upcall;
    unsigned service_locked; /* by a thread that sleeps, so the user has to wait its turn */
    bool called;             /* since it was last observed */
    struct trl_queue *queue;
    struct trl_list regions, released, grants, running, finished;

    struct trl_rendezvous *rendezvous;
    struct trl_rpc *rpc;
    struct trl_list jobs;
    uint64_t steps_aborted, steps_ended; /* sets */
    bool closing;
};

/* One side of a connection. */
struct end {
    struct connection *connection;
    struct end *far;
    struct node *node;
    struct trl_peer *peer; /* while it lasts, or the handle is held */
    uint64_t peer_id;
    int64_t moved_at;
    bool held, ready, parted;
    int status;
    int64_t ready_by, ends_by;
    struct {
        struct trl_channel *handle;
        bool closed;  /* once */
        bool dropped; /* a send or receive failed, which may take the other with it */
        bool receive_failed;
    } channels[CHANNELS_MAX];
};

struct connection {
    struct trl_list entry;
    struct end ends[2]; /* the dialler's first */
    bool hung_up;
    bool hasty; /* its deadline may be too short */
    enum {
        NOT_DIALLING,
        CALLING,
        ANSWERED
    } stage;
    struct trl_timer handshake;
    struct link *answered; /* the dialler's new control link, until it is attached */
};

/* A range that the user hands over for one purpose at a time: to an op, or in a grant. */
struct slot {
    struct region *region;
    uint64_t offset, size;
    char *addr;       /* as the library sees it */
    char *bytes;      /* where it really is */
    const char *fill; /* what it held when it was handed over */
    char *expected;
    struct op *op;
    struct grant *grant;
    struct job *job;
    enum trl_access job_access;
    bool pinned;              /* the job needs its region to stay */
    struct op *visitor;       /* the peer's op that uses it through the grant */
    struct connection *taint; /* whose failed write may yet land */
    int64_t ready_at;         /* when its stream reaches it */
    unsigned unflushed;       /* networks whose writes the device may not see yet */
};

struct region {
    struct trl_list entry;
    struct node *node;
    struct trl_region *handle;
    bool device, hooked, releasing;
    char *addr;
    uint64_t size;
    unsigned slot_count;
    struct slot slots[SLOTS_MAX];
};

struct grant {
    struct trl_list entry, node_entry;
    unsigned name;
    struct node *node;
    struct trl_grant *handle;
    struct trl_op *revoke; /* which has taken the handle over */
    struct trl_ticket ticket;
    struct end *bound;
    struct slot *slots;
    unsigned slot_count;
    uint64_t pivot; /* if not 0, it is two ranges: from this offset on, and then what is before */
    int64_t expires_at, revoked_at;
    bool ended;
};

struct op {
    struct trl_list entry, node_entry;
    unsigned name;
    enum trl_op_type type;
    struct end *end;
    struct trl_op *handle;
    bool queued, ended, cancelled, awaited;
    bool by_default;   /* its timeout counts from its last progress */
    bool fenced, many; /* either may outlive its region, once it is done with that memory */
    bool lost_region;
    bool plain;       /* its memory is given with no region */
    bool ready;       /* a ready send, */
    bool unconfirmed; /* which needs no word from its receive */
    int64_t posted_at, deadline, ends_by, ended_at;
    struct trl_result result;
    struct slot *local;
    uint64_t size;
    const char *source; /* what `local` held */

    struct grant *grant;
    struct slot *remote;      /* until the grant or the op ends */
    bool moved;               /* all that success needs had been done when the grant ended */
    struct trl_block *blocks; /* within the two slots */
    size_t block_count;
    const char *notify; /* what follows the op's name in its notification */
    uint32_t notify_size;
    bool notified;

    unsigned channel;
    uint64_t tag;
    struct op *match;
};

/* node.c */
void node_start(struct host *host);
void node_stop(struct node *node, bool kill);
/* A node that can make a call now, or NULL. */
struct node *any_node(void);
bool is_running(const struct node *node);
/* Around each public call. Leaving looks at all that the user could now see. */
void enter(struct node *node);
void leave(struct node *node);
/* The same for a call into the core, which needs the lock. */
void enter_core(struct node *node);
void leave_core(struct node *node);
void observe(struct node *node);

/* threads.c */
void threads_init(void);
/* One of the node's descriptors becomes ready then. */
void wake(struct node *node, int64_t when);
/* Checks that some thread will see to the node's deferred work and timers in time. */
void threads_check(struct node *node);

/* connection.c */
void connect_nodes(struct node *from, struct node *to, int64_t timeout);
void connection_redial(struct trl_peer *peer);
void connection_parted(struct trl_peer *peer);
void connections_observe(struct node *node);
void connections_release(struct node *node);
bool connection_is_up(const struct connection *connection);
/* One that a running node has a handle to, or NULL. */
struct end *any_end(void);
struct trl_channel *channel_of(struct end *end, unsigned channel);
void close_channel(struct end *end, unsigned channel);
void act_connect(void);
void act_disconnect(void);

/* NOLINTBEGIN(bugprone-macro-parentheses): `it` is declared here */
#define EACH_END(it, connection)                                                                   \
    for (struct end *it = (connection)->ends; (it) != (connection)->ends + 2; (it)++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* memory.c */
void memory_init(void);
/* As many random bytes as any slot has. */
const char *any_bytes(void);
char *memory_address(char *bytes, bool on_device);
char *memory_bytes(char *addr);
void memory_forbid(struct slot *slot);
void memory_permit(struct slot *slot);
/* Checks an access by a rail or a device, and gives the real address. `by` is the networks that
 * must flush a write. */
char *touch(struct node *node, const char *addr, uint64_t size, enum trl_access access,
            unsigned by);
/* When the node's device next finishes something. */
int64_t memory_next(struct node *node);

/* region.c */
/* An idle slot of at least that size, with new bytes. NULL if there is no memory. */
struct slot *slot_take(struct node *node, uint64_t size);
void slot_give(struct slot *slot);
void slot_verify(const struct slot *slot, const char *what);
struct grant *grant_create(struct node *node, uint64_t size, unsigned access, struct end *bound,
                           int64_t lifetime);
void revoke_grant(struct grant *grant, bool waits);
void grants_observe(struct node *node);
void regions_release(struct node *node);
void act_grant(void);
void act_revoke(void);
void act_release_region(void);

/* post.c. A `sure` op has no deadline, and no reason of its own to fail. */
void post_transfer(struct end *end, enum trl_op_type type, bool sure);
void post_notify(struct end *end, uint64_t size, bool sure);
void post_send(struct end *end, unsigned channel, uint64_t tag, uint64_t size, bool sure);
void post_recv(struct end *end, unsigned channel, uint64_t tag, uint64_t capacity, bool sure);
void cancel(struct op *op);
void wait_for(struct op *op);
extern const char *const op_names[];
/* Its end is now due, with TRL_ECANCELLED. */
void expect_cancelled(struct op *op);

/* judge.c */
bool has_landed(const struct op *op);
struct op *find_send(const struct end *end, unsigned channel, uint64_t size);
/* Whether a post or an op may fail so. */
bool may_fail(const struct op *op, int status);
void op_return_slots(struct op *op);
/* When the op must have ended. Progress puts that off, if its deadline is the default. */
int64_t end_due(const struct op *op);
void ops_check_deadlines(struct node *node);
void ops_observe(struct node *node);
void ops_release(struct node *node);
void notifications_read(struct node *node);
void ops_check_delivery(void);
/* Once every node has closed. */
void ops_check_losses(void);

/* jobs.c, values.c and calls.c */
void services_open(struct node *node);
void services_close(struct node *node);
const char *services_unrest(void);
void services_exercise(struct end *end);
void values_forget_gaps(struct node *node);
void values_check_delivery(void);
void jobs_observe(struct node *node);
void jobs_check_deadlines(struct node *node);
/* Its region has been released. */
void job_lose_slot(struct slot *slot);
void act_cancel_job(void);
void act_value(void);
void act_want(struct end *end);
void act_finish_step(void);
void act_call(struct end *end);
void act_answer(void);

/* audit.c */
void audit_credit(const struct end *sender);
/* In a healthy run, only the end of its connection closes a link or repeats a fragment. */
void audit_closing(const struct trl_path *path);
void audit_retries(const struct end *end);
void audit_matching(const struct trl_channel *channel);
/* Why the connection is not at rest, or NULL. */
const char *audit_unrest(const struct connection *connection);
