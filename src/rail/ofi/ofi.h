/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The ofi rail: one libfabric domain, used through reliable-datagram endpoints.
 *
 * All links share one endpoint set, with its completion queue and its buffers. A peer is an entry
 * in the address vector, and a link is an id in each message. Flows add order and credit to the
 * messages (flow.c). Work travels by RMA (rma.c), or as requests and replies in two flows
 * (sendrecv.c). fence.c stops one link's RMA while the others go on.
 */
#pragma once

#include <pthread.h>

#include "base/freelist.h"
#include "base/loop.h"
#include "base/map.h"
#include "rail/ofi/lib.h"
#include "rail/rail.h"

enum {
    OFI_WINDOW = 64,           /* messages of a flow that the peer has yet to consume */
    OFI_PACKET_SIZE = 8 << 10, /* within one EFA packet, and rxm's eager size */
    OFI_REQUEST_SIZE = 32 << 10,
    OFI_SENDS_MAX = 1024, /* buffers of an endpoint set */
    OFI_RMA_DEPTH = 128,  /* of one link */
    OFI_ID_BITS = 24,     /* a write's completion data holds a link's id and a message's number */
    OFI_IOV_MAX = 4,
    OFI_NAME_MAX = 80,
    OFI_REASON_MAX = 224,
    OFI_HELD_KEYS = 64,
};

/* A rail as its peers see it. This crosses the wire. */
struct ofi_address {
    char provider[32]; /* on EFA, the fabric: "efa" or "efa-direct" */
    uint32_t wire_protocol, address_format;
    uint64_t host; /* 0 if it reaches other hosts */
    uint32_t domain_hash;
    uint16_t vni;     /* Slingshot's; 0 if unknown */
    uint8_t function; /* which of the devices on an EFA card it is */
    uint8_t ordinal;  /* among its provider's domains of that function */
    uint8_t rdma;
    uint8_t endpoints;
    struct trl_endpoint ip; /* if the provider has such addresses */
};

struct ofi_name {
    uint32_t size;
    char bytes[OFI_NAME_MAX];
};

enum ofi_role {
    OFI_DATA,
    OFI_CONTROL,
    OFI_ROLES
};

enum ofi_op_kind {
    OFI_OP_SEND,
    OFI_OP_RECV,
    OFI_OP_RMA
};

/* Something that the provider completes. A send or a receive keeps its buffer for good. */
struct ofi_op {
    struct fi_context2 context; /* the provider's, until the completion */
    struct trl_list entry;
    enum ofi_op_kind kind;
    enum ofi_role role; /* of a receive */
    uint32_t size;      /* of a send */
    char *buffer;
    void *desc;
    struct ofi_link *link; /* of a send or RMA */
    struct ofi_flow *flow; /* of a send */
    struct trl_work *work; /* of RMA */
};

/* What an endpoint has agreed to. */
struct ofi_traits {
    bool emulates_rdma;
    bool copies_with_cuda;
    bool in_order_128;
};

/* A peer's endpoints, in the address vector. */
struct ofi_peer {
    struct trl_list entry; /* among the idle */
    uint64_t hash;         /* of their names */
    unsigned links;
    fi_addr_t addresses[OFI_ROLES];
};

enum ofi_set_state {
    OFI_SET_OPEN,
    OFI_SET_CLOSING, /* nothing posts to it or polls it any more */
    OFI_SET_CLOSED,
};

/* One or two endpoints, and all that they share. */
struct ofi_ep_set {
    struct ofi_rail *rail;
    struct trl_list entry; /* among those that the rail polls */
    enum ofi_set_state state;
    struct ofi_traits traits;
    struct trl_control_job close, grow;

    struct fid_domain *domain; /* the rail's if it has one, and else its own */
    struct fid_cq *cq;
    struct fid_eq *eq;
    struct fid_wait *wait_set;
    struct fid_av *avs[OFI_ROLES]; /* before 2.2, efa binds only one endpoint to each */
    struct fid_ep *endpoints[OFI_ROLES];
    struct ofi_name names[OFI_ROLES];
    struct fid_mr *sink_mr;
    struct trl_key sink;
    struct trl_map peers;       /* by hash; the control thread's, like the next two */
    struct trl_list idle_peers; /* with no link, the oldest first */
    unsigned idle_count;

    struct trl_list slabs;
    struct trl_list free_sends, unposted;
    unsigned send_count, free_count; /* buffers */
    bool cannot_grow;
    unsigned sends, rmas; /* that the provider holds */

    struct trl_list links, active; /* all, and those that need a turn in the next poll */
    struct trl_map ids;            /* the links that take messages */
    unsigned live;                 /* links that the core has */
    struct ofi_link *only;         /* on a rail whose links cannot share a set */

    struct trl_watch watch; /* its descriptor is -1 if the set has to be polled */
    bool watched, armed;
    unsigned polls;
    struct ofi_sockets *sockets;
};

struct ofi_rail {
    struct trl_rail base;
    struct trl_rail_ops ops;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct ofi_sockets *sockets;
    struct fid_domain *domain; /* NULL unless it pins */
    struct ofi_address address;
    struct ofi_traits traits;
    unsigned iov_max, buffer_size;
    bool pins;            /* the provider drives a NIC */
    bool needs_shm_lock;  /* see shm_lock.c; each link then has an endpoint set of its own */
    bool completion_data; /* a write can carry four bytes to the peer's queue */
    bool keys_fence;      /* closing a registration stops all access under its key */
    bool wait_fds;
    bool has_leaked; /* it has left open an endpoint that the provider cannot close */

    struct ofi_ep_set *eps; /* for new links; NULL if the next has to open one */
    struct trl_list sets;
    uint32_t last_id;
    struct trl_freelist freelist;
    struct trl_control_job rekey;
    char *sink; /* a page where flushes land */

    /* Held to close endpoints, and to change what follows. It comes after the node's lock. */
    pthread_mutex_t mutex;
    pthread_cond_t opened;
    struct trl_list regs, closed_regs;
    struct ofi_ep_set *bound; /* the set that uses them, until its endpoints close */
    struct fid_mr *held_keys[OFI_HELD_KEYS];
    unsigned held_count;
};

enum ofi_kind {
    OFI_PACKETS,
    OFI_REQUESTS,
    OFI_REPLIES,
    OFI_FLOWS,
    /* These two are outside the flows. */
    OFI_STOP = OFI_FLOWS, /* post no more RMA on this link, and say when yours has ended */
    OFI_DRAINED,          /* all mine has ended; post no more either */
};

/* Starts each message. A flow's message with no body only returns credit, and has no number. */
struct ofi_header {
    uint64_t secret;
    uint32_t link; /* the receiver's id, and above it an enum ofi_kind */
    uint16_t number, consumed;
};

/* Messages of one kind, which are numbered in each direction. */
struct ofi_flow {
    uint16_t sent, peer_consumed;
    uint16_t consumed, reported;
    unsigned held;          /* send buffers */
    struct trl_list unsent; /* ops that the provider has yet to take */
    struct trl_list parked; /* copies of messages that have to wait, by number */
};

/* An offer or an answer. */
struct ofi_conn_params {
    uint64_t secret; /* both ends know it, and strangers who reach an endpoint do not */
    uint64_t id;
    struct trl_key sink;
    struct ofi_name names[OFI_ROLES];
};

/* The rail's control thread connects a link. Until it has `joined`, nothing else uses it. */
struct ofi_link {
    struct trl_link base;
    struct ofi_rail *rail;
    struct ofi_ep_set *eps;
    struct ofi_peer *peer;
    struct trl_list entry, active_entry;
    struct trl_control_job setup, teardown;
    struct ofi_conn_params theirs;
    uint64_t secret;
    uint32_t id;
    bool dialled, joined;
    bool probed;   /* its data endpoint has heard from the peer's */
    bool verified; /* a packet has arrived */
    bool owes_writable;
    bool refused; /* a post was refused, and no completion will say when to try again */
    struct ofi_shm_lock *shm_lock;

    struct ofi_flow flows[OFI_FLOWS];
    uint64_t written; /* by number in the window: the write that a request announces has landed */
    struct trl_list queued, in_flight, finished; /* work, by how far it has come */
    struct trl_list rmas;                        /* ops that the provider holds */
    unsigned rma_count;

    struct trl_list exports;
    struct trl_map keys; /* the send/receive protocol's exports, by id */
    uint64_t last_key;

    bool halted;   /* it posts no more RMA */
    bool broken;   /* the core is to be told, with `failure` unless that is empty */
    bool stopping; /* the core has been told, or has asked; no upcall but `stopped` follows */
    bool stopped, closed;
    bool owes_stop, said_drained, peer_drained;
    bool may_land; /* a failed write's bytes may still be in the peer's socket */
    int64_t stopped_at;
    char failure[OFI_REASON_MAX];
};

enum ofi_reg_state {
    OFI_REG_OPEN,
    OFI_REG_DRAINING, /* its key must go, but this side's RMA still uses it */
    OFI_REG_DRAINED,
    OFI_REG_CLOSED, /* until it is renewed, with another key */
};

/* Whoever holds the node's lock may use it while it is open, and may end that state. */
struct ofi_reg {
    struct trl_list entry;
    const struct trl_mem *mem;
    _Atomic enum ofi_reg_state state;
    atomic_uint epoch; /* counts its closes */
    unsigned rmas;
    bool opening;
    struct fid_mr *mr;
    uint64_t key;
    void *desc;
    char *start;   /* where the provider finds its first byte, */
    uint64_t iova; /* and where the core does */
};

struct ofi_export {
    struct trl_list entry;
    /* With RDMA. */
    struct ofi_reg *reg;
    unsigned epoch;
    /* With send/receive. */
    unsigned access;
    uint64_t id;
    char *addr;
    uint64_t size;
    const struct trl_range_set *set;
    int64_t until; /* 0 if it never expires */
};

struct ofi_cursor {
    uint32_t block;
    uint64_t offset;
};

/* Lives in a work's scratch space. */
struct ofi_work_state {
    struct ofi_cursor issued, retired;
    int status;
    uint32_t pending; /* RMA operations in flight */
    uint16_t imm_msg; /* the number of its struct imm_msg, once `imm_sent` */
    bool imm_sent, flushed;
} __attribute__((may_alias));
_Static_assert(sizeof(struct ofi_work_state) <= sizeof(((struct trl_work *)0)->scratch),
               "must fit");

static inline struct ofi_work_state *ofi_work_state_of(struct trl_work *work)
{
    return (struct ofi_work_state *)work->scratch;
}

static inline struct ofi_rail *ofi_rail_of(struct trl_rail *rail)
{
    return trl_container(rail, struct ofi_rail, base);
}

static inline struct ofi_link *ofi_link_of(struct trl_link *link)
{
    return trl_container(link, struct ofi_link, base);
}

static inline const struct trl_upcalls *ofi_up(const struct ofi_link *link)
{
    return link->rail->base.env->up;
}

static inline bool ofi_needs(const struct ofi_rail *rail, int mr_mode)
{
    return rail->info->domain_attr->mr_mode & mr_mode;
}

static inline bool ofi_provider_is(const struct fi_info *info, const char *name)
{
    return !__builtin_strcmp(info->fabric_attr->prov_name, name);
}

static inline bool ofi_provider_pins(const struct fi_info *info)
{
    return info->domain_attr->mr_mode & (FI_MR_ALLOCATED | FI_MR_LOCAL);
}

/* Whether registrations go when an endpoint set does. */
static inline bool ofi_binds(const struct ofi_rail *rail)
{
    return !rail->domain || ofi_needs(rail, FI_MR_ENDPOINT);
}

/* Where the provider finds the memory that the core knows as `addr`. */
static inline char *ofi_translate(const struct ofi_reg *reg, const char *addr)
{
    return (char *)((uintptr_t)reg->start + ((uintptr_t)addr - reg->iova));
}

static inline void ofi_activate(struct ofi_link *link)
{
    if (trl_list_empty(&link->active_entry) && link->joined)
        trl_list_append(&link->eps->active, &link->active_entry);
}

/* Keeps the first reason, for the next poll to report. NULL asks for a reset, with no fault. */
static inline void ofi_break(struct ofi_link *link, const char *reason)
{
    if (!link->broken && reason)
        trl_text_copy(link->failure, sizeof(link->failure), reason, TRL_ERROR_MAX);
    link->broken = link->halted = true;
    ofi_activate(link);
}

/* Handles the provider's return code from a post. True if it took the post. */
static inline bool ofi_accepted(struct ofi_link *link, ssize_t code, const char *what)
{
    if (code == -FI_EAGAIN) {
        link->refused = true;
    } else if (trl_unlikely(code)) {
        trl_fi_fail(code, "cannot post %s", what);
        ofi_break(link, trl_last_error());
    }
    return !code;
}

static inline int ofi_submit(struct ofi_rail *rail, struct trl_control_job *job)
{
    return rail->base.env->runner->submit(rail->base.env->runner, rail, job);
}

static inline bool ofi_reg_move(struct ofi_reg *reg, enum ofi_reg_state from, enum ofi_reg_state to)
{
    return reg->state == from && atomic_compare_exchange_strong(&reg->state, &from, to);
}

static inline void ofi_rekey_if_drained(struct ofi_rail *rail, struct ofi_reg *reg)
{
    if (!reg->rmas && ofi_reg_move(reg, OFI_REG_DRAINING, OFI_REG_DRAINED))
        ofi_submit(rail, &rail->rekey);
}

static inline void ofi_unlock(const struct ofi_rail *rail)
{
    rail->base.env->runner->unlock(rail->base.env->runner);
}

static inline void ofi_lock(const struct ofi_rail *rail)
{
    rail->base.env->runner->lock(rail->base.env->runner);
}

#define ofi_fail_unjoined() trl_fail(TRL_EPROTO, "the peer uses a link that is not connected yet")

extern const struct trl_rail_driver trl_rail_ofi;

/* domain.c */
int trl_ofi_domain_open(const struct trl_rail_env *env, const struct fi_info *info, bool rdma,
                        unsigned ordinal, struct trl_rail **out);
/* False if the provider's addresses are not IP's. */
bool trl_ofi_ip_of(const struct fi_info *info, struct trl_endpoint *ip);

/* nic.c: these know every provider, and do nothing for most */
/* Which of the devices on its card the domain is. */
unsigned trl_ofi_nic_function(const struct fi_info *info);
/* Fills in the rail's `nic`, and adjusts its `info`. */
int trl_ofi_nic_prepare(struct ofi_rail *rail);
void trl_ofi_nic_configure_domain(struct ofi_rail *rail);
void trl_ofi_nic_configure_endpoint(struct ofi_ep_set *eps, enum ofi_role role);
/* Sets this thread's error from a failed completion. */
void trl_ofi_nic_explain(const struct ofi_ep_set *eps, const struct fi_cq_err_entry *error);

/* ep_set.c: all but the last run unlocked */
int trl_ofi_ep_set_open(struct ofi_rail *rail, struct ofi_ep_set **out);
/* Closes the endpoints, which ends all RMA in either direction. Harmless when it is repeated. */
void trl_ofi_ep_set_stop(struct ofi_ep_set *eps);
void trl_ofi_ep_set_free(struct ofi_ep_set *eps);
int trl_ofi_peer_add(struct ofi_ep_set *eps, const struct ofi_name *names, struct ofi_peer **out);
void trl_ofi_peer_drop(struct ofi_ep_set *eps, struct ofi_peer *peer);
/* Returns how many completions it stored, or a failure. If `failed`, that is one, which has only
 * its context, and this thread's error says why. */
int trl_ofi_ep_set_read(struct ofi_ep_set *eps, struct fi_cq_data_entry *entries, size_t capacity,
                        bool *failed);

/* buffers.c */
int trl_ofi_buffers_open(struct ofi_ep_set *eps);
void trl_ofi_buffers_free(struct ofi_ep_set *eps);
/* Gives back the pages that a burst has touched, unless they are registered or in use. */
void trl_ofi_buffers_trim(struct ofi_ep_set *eps);
/* Hands the provider the receive buffers in `unposted`. */
int trl_ofi_receives_post(struct ofi_ep_set *eps);
/* The send buffer that the flow would get, or NULL if it has to wait. */
struct ofi_op *trl_ofi_buffer_next(struct ofi_link *link, const struct ofi_flow *flow);
struct ofi_op *trl_ofi_buffer_take(struct ofi_link *link, struct ofi_flow *flow);
void trl_ofi_buffer_give(struct ofi_op *op);

/* sockets.c */
/* The descriptors that the provider will be given next. */
struct ofi_spare_fds {
    int count, fds[32];
};
/* Ask before opening anything: providers that run out of descriptors misreport it, or crash. */
int trl_ofi_spare_fds(struct ofi_spare_fds *spare);
/* Has a forked child close the provider's sockets that are new since `spare` was taken, and those
 * that `wait_fd` watches, unless it is -1. */
int trl_ofi_sockets_enrol(const struct ofi_spare_fds *spare, int wait_fd, struct ofi_sockets **out);
void trl_ofi_sockets_forget(struct ofi_sockets *sockets);

/* shm_lock.c: these do nothing unless the rail has `needs_shm_lock` */
int trl_ofi_shm_lock_open(struct ofi_link *link);
/* The lock must be held around each call that can reach the peer's queues. */
bool trl_ofi_shm_trylock(struct ofi_link *link);
void trl_ofi_shm_unlock(struct ofi_link *link);
/* Removes the provider's files from /dev/shm. Call it once both ends have mapped them. */
void trl_ofi_shm_unlink(const struct ofi_link *link);
void trl_ofi_shm_lock_close(struct ofi_link *link);

/* link.c */
int trl_ofi_offer(struct trl_rail *base, const struct trl_route *route, struct trl_blob *offer,
                  struct trl_link **out);
int trl_ofi_answer(struct trl_rail *base, const struct trl_route *route,
                   const struct trl_blob *offer, struct trl_blob *answer, struct trl_link **out);
int trl_ofi_join(struct trl_link *base, const struct trl_blob *answer);
void trl_ofi_disconnect(struct trl_link *base);
/* Queues the freeing of a link that the core has closed, if the provider holds nothing of it. */
void trl_ofi_link_review(struct ofi_link *link);
/* For a rail that closes: frees its sets, and the links that waited for their sends. */
void trl_ofi_links_free(struct ofi_rail *rail);

/* fence.c */
void trl_ofi_stop(struct trl_link *base);
/* Takes a stopping link as far as it can go now. True once no RMA of it can touch memory here. */
bool trl_ofi_fence_step(struct ofi_link *link);
/* The same, but it does not return before then. */
void trl_ofi_fence(struct ofi_link *link);
/* Breaks all the set's links, as ofi_break does, and has its endpoints closed. */
void trl_ofi_ep_set_retire(struct ofi_ep_set *eps, const char *reason);
void trl_ofi_rekey(struct trl_control_job *job);

/* flow.c */
/* The place for the next message, which holds ofi_room() bytes, or NULL if it must wait. */
char *trl_ofi_flow_claim(struct ofi_link *link, enum ofi_kind kind);
void trl_ofi_flow_commit(struct ofi_link *link, enum ofi_kind kind, size_t size);
/* Queues a message that is only a header, whatever the credit. False if it must wait. */
bool trl_ofi_signal(struct ofi_link *link, enum ofi_kind kind);
/* Hands the provider the committed messages, and any credit that is due. */
void trl_ofi_flow_post(struct ofi_link *link, enum ofi_kind kind);
/* Takes any message of the set. It makes upcalls only if `may_call`, and else keeps a copy. */
void trl_ofi_message_take(struct ofi_ep_set *eps, const char *data, size_t size, bool may_call);
/* Delivers the copies whose turn has come. Returns how many. */
int trl_ofi_flows_serve(struct ofi_link *link);
void trl_ofi_flows_clear(struct ofi_link *link);

static inline size_t ofi_room(const struct ofi_link *link)
{
    return link->rail->buffer_size - sizeof(struct ofi_header);
}

/* poll.c */
int trl_ofi_send(struct trl_link *base, const void *head, size_t head_size, const void *body,
                 size_t body_size);
int trl_ofi_post(struct trl_link *base, struct trl_work *const *work, int count);
int trl_ofi_poll(struct trl_rail *base);
enum trl_arm_result trl_ofi_arm(struct trl_rail *base);
/* Hands the provider all that the link has ready. */
void trl_ofi_push(struct ofi_link *link);
/* Handles some completions, and returns how many. */
int trl_ofi_reap(struct ofi_ep_set *eps, bool may_call);

/* rma.c and sendrecv.c. Those that take a message return false if it has to wait. */
void trl_ofi_rma_issue(struct ofi_link *link);
void trl_ofi_rma_completed(struct ofi_op *op, bool failed);
void trl_ofi_rma_written(struct ofi_ep_set *eps, uint64_t data);
bool trl_ofi_rma_take_imm(struct ofi_link *link, const char *data, size_t size);
/* Reports the work that has finished, and returns how much. */
int trl_ofi_rma_report(struct ofi_link *link);
void trl_ofi_sendrecv_issue(struct ofi_link *link);
bool trl_ofi_sendrecv_take(struct ofi_link *link, enum ofi_kind kind, const char *data,
                           size_t size);

/* memory.c */
/* Registers the library's own host memory. Only remote access ties it to an endpoint. */
int trl_ofi_register(struct ofi_ep_set *eps, char *addr, uint64_t size, uint64_t access,
                     struct fid_mr **mr);
/* Closes and clears it, if there is one. */
void trl_ofi_deregister(struct fid_mr **mr);
int trl_ofi_reg(struct trl_rail *base, const struct trl_mem *mem, void **out);
void trl_ofi_dereg(struct trl_rail *base, void *handle);
/* Closes the registrations that are in `state`, or beyond. The caller holds the rail's mutex. */
void trl_ofi_regs_close(struct ofi_rail *rail, enum ofi_reg_state state);
/* Registers again all that were closed. */
int trl_ofi_regs_renew(struct ofi_rail *rail);
int trl_ofi_key_export(struct trl_link *base, const struct trl_span *span, unsigned access,
                       bool lasting, struct trl_key *key, void **handle);
void trl_ofi_key_limit(void *handle, int64_t until);
bool trl_ofi_key_invalidate(struct trl_link *base, void *handle);
