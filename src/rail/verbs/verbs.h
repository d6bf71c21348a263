/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The verbs rail: one port of an InfiniBand or RoCE device.
 *
 * A link is one RC queue pair for packets, and a few for work. All links of a port receive into one
 * completion queue, which has an entry for each buffer. Each link sends through a completion queue
 * of its own, with an entry for each request that its queue pairs hold. So neither can overflow,
 * however many links there are, and a link's completions die with it.
 *
 * The port's control thread makes, connects and destroys queue pairs. It alone changes the port's
 * address, under the lock, and so may read that without it. A second one binds memory windows.
 */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "base/loop.h"
#include "rail/rail.h"
#include "rail/verbs/lib.h"

enum {
    VERBS_PACKET_MAX = 4096 + 128,
    VERBS_SLAB_BYTES = 2 << 20,
    VERBS_SHARED_SENDS = 112, /* buffers for whichever link needs them */
    VERBS_OWN_SENDS = 2,      /* and those of each link, which no stalled peer can take */

    VERBS_PACKET_DEPTH = 64,
    VERBS_WORK_DEPTH = 256,
    VERBS_QPS_MAX = 8,   /* for a link's work */
    VERBS_SGE_MAX = 4,   /* more would double the size of an mlx5 send queue */
    VERBS_CHAIN = 67,    /* requests behind one doorbell: 64, and room for those that end them */
    VERBS_RECEIVES = 32, /* of a queue pair, where there is no shared receive queue */

    VERBS_GIDS = 4, /* addresses that a port tells its peers */
    VERBS_PKEYS = 4,
    VERBS_BUCKETS = 1024,
};

#define VERBS_ROCE_PORT 4791
/* Linux asks for a neighbour three times, a second apart. */
#define VERBS_RESOLVE_TIME (3 * TRL_SEC)
#define VERBS_FULL_MEMBER 0x8000U /* in a partition key */

struct verbs_gid {
    uint8_t raw[16];
    uint8_t prefix_bits; /* of the IP subnet, counted in the GID; 0 if unknown */
    uint8_t index;       /* in its port's table */
};

struct verbs_pkey {
    uint16_t value; /* 0 if the place is unused */
    uint16_t index; /* in its port's table */
};

/* A port as its peers see it. This crosses the wire. */
struct verbs_address {
    uint32_t name_hash;
    uint16_t ordinal; /* among the machine's devices, in the order of their names */
    uint16_t lid, sm_lid;
    uint8_t number;
    uint8_t link_layer; /* IBV_LINK_LAYER_INFINIBAND or IBV_LINK_LAYER_ETHERNET */
    uint8_t mtu;        /* enum ibv_mtu */
    uint8_t reads;      /* that one queue pair serves at a time */
    uint8_t needs_grh;
    uint8_t gid_count;
    uint8_t qps, qps_given; /* that it wants for a link's work, and whether by a setting */
    uint8_t inlines;        /* its provider is sound enough for inline data */
    uint8_t reserved[5];
    struct verbs_gid gids[VERBS_GIDS];    /* best first */
    struct verbs_pkey pkeys[VERBS_PKEYS]; /* likewise */
};

/* What one end of a link uses, as positions in its address. */
struct verbs_choice {
    uint8_t gid, pkey;
};

/* An offer or an answer. It carries the address afresh, as that may change after the handshake. */
struct verbs_terms {
    struct verbs_address address;
    uint64_t sink_addr; /* a byte that flushes write to; the one that proofs read follows it */
    uint32_t sink_rkey, proof_rkey;
    uint32_t ece_vendor, ece_options; /* 0 for none */
    uint32_t psn;
    uint16_t queue_count;
    uint16_t traffic_class; /* as in struct trl_route */
    uint32_t qp_nums[1 + VERBS_QPS_MAX];
    struct verbs_choice dialler, answerer; /* the answer's */
};

/* What a queue pair needs in order to reach a peer's port. */
struct verbs_path {
    struct ibv_ah_attr ah;
    enum ibv_mtu mtu;
    uint16_t pkey_index;
    uint8_t reads;
};

struct verbs_buffer {
    _Alignas(64) char data[VERBS_PACKET_MAX];
    uint32_t lkey;
    struct verbs_buffer *next; /* while it is free */
};

/* Requests are numbered as they are posted, and complete in that order. */
struct verbs_queue {
    struct ibv_qp *qp;
    struct verbs_link *link;
    uint64_t posted, completed;
    uint64_t awaited; /* `posted` as of the last signalled request */
    uint32_t qp_num, inline_max, sizes_lkey;
    bool failed;              /* it is in the error state */
    bool drained;             /* and holds no buffer of the shared receive queue */
    struct verbs_queue *next; /* in its bucket */

    struct trl_list works;    /* whose requests are all in the queue pair */
    struct trl_work *posting; /* the one that found it full, and its next block */
    uint32_t block;
    bool denied;        /* the peer refused the one key that its work uses */
    uint64_t refused;   /* the request's number */
    uint64_t in_flight; /* bytes */
    uint64_t burst;     /* bytes of writes posted since it was last empty */
};

enum verbs_state {
    VERBS_OPENING, /* its queues are the control thread's */
    VERBS_OFFERED,
    VERBS_JOINING,
    VERBS_ANSWERED, /* connected, but the dialler's queue pairs may not be yet */
    VERBS_READY,
    VERBS_STOPPING,
    VERBS_CLOSED, /* the core has let go of it, and the control thread will free it */
};

/* What a refused caller waits for. */
enum verbs_wait {
    VERBS_WAIT_NOTHING,
    VERBS_WAIT_ROOM,
    VERBS_WAIT_BUFFER
};

struct verbs_link {
    struct trl_link base;
    struct verbs_port *port;
    enum verbs_state state;
    enum verbs_wait wait;
    bool armed;
    struct ibv_cq *cq;
    struct trl_list active_entry;

    uint64_t reclaimed; /* packets before this one have given their buffers back */
    unsigned buffers_held;
    struct verbs_buffer *buffers[VERBS_PACKET_DEPTH]; /* by packet number; NULL for an inline one */
    struct verbs_buffer *receives; /* a list of those in its queue pairs' own receive queues */

    struct trl_list entry;
    bool dialled;
    bool counted;   /* among the links that the port's buffers must serve */
    bool connected; /* a queue pair may have left INIT */
    bool exposed;   /* the peer has had a key, or work has been posted */
    bool stopped;   /* its queue pairs for work are gone */
    struct trl_control_job setup, teardown;
    pthread_mutex_t closing; /* held while a queue pair for work is destroyed */
    struct verbs_terms own, peer;
    struct verbs_path path;
    struct {
        struct rdma_cm_id *id;
        struct trl_endpoint from, to;
        int msec; /* of this try */
        int64_t until;
    } resolving;
    struct trl_list windows, spare_windows; /* a spare one is unbound and has unused keys */
    unsigned window_count;
    char failure[TRL_REASON_MAX]; /* empty while the link works */

    unsigned queue_count;
    struct verbs_queue queues[]; /* the first is for packets */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `it` is declared here */
#define verbs_each_queue(it, link, first)                                                          \
    for (struct verbs_queue *it = (link)->queues + (first);                                        \
         it != (link)->queues + (link)->queue_count; it++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): what polling reads comes first */
struct verbs_port {
    struct trl_rail rail;
    struct ibv_cq *recv_cq;
    struct ibv_srq *srq;    /* NULL if each queue pair has its own receives */
    struct trl_list active; /* links with a completion to come, or an upcall to make */
    bool armed;
    bool adaptive; /* the fabric may route adaptively */
    int write_sges, read_sges;
    uint32_t message_max;

    struct verbs_buffer *free_buffers;
    unsigned shared_sends;                        /* that links may still take */
    unsigned receives, receive_goal, receive_max; /* buffers given to receive queues */
    unsigned arrival_count;
    struct ibv_wc *arrivals;                    /* polled, and not yet passed on */
    struct verbs_queue *buckets[VERBS_BUCKETS]; /* by queue pair number */
    struct ibv_send_wr chain[VERBS_CHAIN];
    struct ibv_sge chain_sges[VERBS_CHAIN][VERBS_SGE_MAX];
    uint32_t chain_sizes[VERBS_CHAIN]; /* what a send that follows a write carries */
    struct ibv_mr *sink_mr, *proof_mr;

    struct verbs_slab *slabs;
    unsigned buffer_count, link_count;
    bool short_of_buffers;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct rdma_event_channel *cm; /* NULL on InfiniBand, and without librdmacm */
    struct trl_watch completions, events, cm_events;
    struct trl_list links;
    struct trl_control_job refresh, cm_job;
    struct ibv_device_attr device;
    struct verbs_address address;
    uint32_t interfaces[VERBS_GIDS]; /* the network interface behind each of its GIDs */
    int global_class;                /* the traffic class that the driver imposes, or -1 */
    bool mlx5, software, windows;
    bool unusable;      /* when it was last queried */
    bool tells_drained; /* it has been seen to raise IBV_EVENT_QP_LAST_WQE_REACHED */

    struct trl_control_job window_job;
    struct trl_list window_queue; /* those that are to be bound, unbound or freed */
    struct ibv_qp *loopback;      /* which binds them; made on first use */
    struct ibv_cq *loopback_cq;
    bool loopback_stale;

    char name[IBV_SYSFS_NAME_MAX + 8]; /* "mlx5_0:1" */
    char failure[TRL_REASON_MAX];      /* not empty once the device is beyond use */
};

struct verbs_reg {
    struct ibv_mr *mr;
    bool bindable;
    atomic_uint windows; /* that are bound to it, or about to be */
};

static inline struct verbs_port *verbs_port_of(struct trl_rail *rail)
{
    return trl_container(rail, struct verbs_port, rail);
}

static inline struct verbs_link *verbs_link_of(struct trl_link *link)
{
    return trl_container(link, struct verbs_link, base);
}

static inline struct verbs_buffer *verbs_buffer_take(struct verbs_port *port)
{
    struct verbs_buffer *buffer = port->free_buffers;
    port->free_buffers = buffer->next;
    return buffer;
}

static inline void verbs_buffer_give(struct verbs_port *port, struct verbs_buffer *buffer)
{
    buffer->next = port->free_buffers;
    port->free_buffers = buffer;
}

static inline struct verbs_queue **verbs_bucket(struct verbs_port *port, uint32_t qp_num)
{
    return &port->buckets[qp_num % VERBS_BUCKETS];
}

static inline bool verbs_is_polled(const struct verbs_link *link)
{
    return link->state != VERBS_OPENING && link->state < VERBS_STOPPING;
}

static inline void verbs_activate(struct verbs_link *link)
{
    if (trl_list_empty(&link->active_entry) && verbs_is_polled(link))
        trl_list_append(&link->port->active, &link->active_entry);
}

/* The queue's position in its link, and the request's number. */
static inline uint64_t verbs_next_request_id(struct verbs_queue *queue)
{
    return queue->posted++ << 8 | (uint64_t)(queue - queue->link->queues);
}

static inline void verbs_unlock(const struct verbs_port *port)
{
    port->rail.env->runner->unlock(port->rail.env->runner);
}

static inline void verbs_lock(const struct verbs_port *port)
{
    port->rail.env->runner->lock(port->rail.env->runner);
}

static inline int verbs_submit(struct verbs_port *port, struct trl_control_job *job)
{
    return port->rail.env->runner->submit(port->rail.env->runner, port, job);
}

extern const struct trl_rail_driver trl_rail_verbs;

/* port.c */
int trl_verbs_port_open(const struct trl_rail_env *env, struct ibv_device *device, unsigned ordinal,
                        unsigned number, struct trl_rail **rail);

/* events.c */
int trl_verbs_events_open(struct verbs_port *port);
void trl_verbs_events_close(struct verbs_port *port);
/* Reads the device's asynchronous events. Makes no upcall. */
void trl_verbs_take_events(struct verbs_port *port);

/* address.c. Reads the port's state and addresses, unlocked, and its partitions if asked to. Fails
 * if it cannot carry traffic now. */
int trl_verbs_refresh(struct verbs_port *port, struct trl_runner *runner, bool partitions);
enum verbs_family {
    VERBS_LINK_LOCAL,
    VERBS_IPV6,
    VERBS_IPV4,
};
enum verbs_family trl_verbs_family(const uint8_t *gid);
struct trl_endpoint trl_verbs_endpoint(const uint8_t *gid, uint32_t interface);
/* The LID under which InfiniBand routers reach the GID's subnet, or 0. */
uint16_t trl_verbs_floating_lid(const uint8_t *gid);

/* path.c */
int trl_verbs_check_address(const struct verbs_port *port, const struct verbs_address *peer);
/* Picks the best pair of GIDs and of partition keys, and returns its score. */
int trl_verbs_match(const struct verbs_port *port, const struct verbs_address *peer,
                    struct verbs_choice *ours, struct verbs_choice *theirs);
int trl_verbs_reach(struct trl_rail *rail, const struct trl_route *route);
/* `asked` is as in struct trl_route, and `hint` is the route that rdma_cm found, or NULL. */
uint8_t trl_verbs_traffic_class(const struct verbs_port *port, unsigned asked,
                                const struct ibv_sa_path_rec *hint);
struct verbs_path trl_verbs_path(const struct verbs_port *port, const struct verbs_address *own,
                                 struct verbs_choice ours, const struct verbs_address *peer,
                                 struct verbs_choice theirs, unsigned asked);

/* resolve.c. Unlocked, on the control thread. Finds the neighbour behind `link->path`. After
 * TRL_EAGAIN, trl_verbs_resolved follows. */
int trl_verbs_resolve(struct verbs_link *link, unsigned gid);
void trl_verbs_resolve_cancel(struct verbs_link *link);
void trl_verbs_take_cm_events(struct trl_control_job *job);

/* qp.c */
/* Leaves it in INIT, and stores in `init` the limits that it got. `access` is the peer's. */
int trl_verbs_qp_create(struct verbs_port *port, struct ibv_qp_init_attr *init, unsigned access,
                        struct ibv_qp **qp);
int trl_verbs_qp_connect(struct verbs_port *port, struct ibv_qp *qp, const struct verbs_path *path,
                         uint32_t psn, uint32_t peer_qp_num, uint32_t peer_psn);

/* buffers.c */
int trl_verbs_buffers_open(struct verbs_port *port);
void trl_verbs_buffers_close(struct verbs_port *port);
/* In a job: makes sure that the port has buffers for the link too. */
int trl_verbs_buffers_add_link(struct verbs_link *link);
void trl_verbs_buffers_drop_link(struct verbs_link *link);
/* Tops up the shared receive queue. */
int trl_verbs_replenish(struct verbs_port *port);
/* For a port with no shared receive queue. The first fills a new queue pair's receive queue, and
 * the second replaces a receive that has ended. */
int trl_verbs_post_receives(struct verbs_queue *queue);
int trl_verbs_post_receive(const struct verbs_queue *queue, void *place);

/* link.c */
void trl_verbs_set_state(struct verbs_link *link, enum verbs_state state);
int trl_verbs_offer(struct trl_rail *rail, const struct trl_route *route, struct trl_blob *offer,
                    struct trl_link **out);
int trl_verbs_answer(struct trl_rail *rail, const struct trl_route *route,
                     const struct trl_blob *offer, struct trl_blob *answer, struct trl_link **out);
int trl_verbs_join(struct trl_link *base, const struct trl_blob *answer);
/* Called unlocked, and returns with the lock. */
void trl_verbs_resolved(struct verbs_link *link, int status);
/* Keeps the first reason, for the next poll to report. */
void trl_verbs_break(struct verbs_link *link, const char *format, ...) TRL_PRINTF(2);

/* close.c */
void trl_verbs_stop(struct trl_link *base);
void trl_verbs_disconnect(struct trl_link *base);

/* packet.c */
int trl_verbs_send(struct trl_link *base, const void *head, size_t head_size, const void *body,
                   size_t body_size);
/* Tells the side that answered that it may send. */
int trl_verbs_greet(struct verbs_link *link);
/* Whether what a refused caller waits for is there now. */
bool trl_verbs_is_writable(const struct verbs_link *link);
/* Takes back the send buffers of the packets before number `end`. */
void trl_verbs_reclaim(struct verbs_link *link, uint64_t end);

/* work.c */
int trl_verbs_ring(struct verbs_queue *queue, struct ibv_send_wr *first);
int trl_verbs_post(struct trl_link *base, struct trl_work *const *work, int count);
/* Whether trl_verbs_report_work has something to do. */
bool trl_verbs_work_is_due(const struct verbs_queue *queue);
/* Posts what waited for room, and tells of the work that has ended. Returns how many have. */
int trl_verbs_report_work(struct verbs_queue *queue);

/* poll.c */
int trl_verbs_poll(struct trl_rail *rail);
enum trl_arm_result trl_verbs_arm(struct trl_rail *rail);
/* Drops what has arrived on one queue pair, and keeps the rest for the next poll. */
void trl_verbs_discard(struct verbs_port *port, uint32_t qp_num);

/* memory.c */
/* trl_fail_errno for a call that locks memory, which names the limit on that. */
int trl_verbs_fail_locking(int error, const char *format, ...) TRL_PRINTF(2);
/* The last step of opening a port. If the NIC has Data Direct, it becomes the rail's way to GPUs,
 * its place in the PCI tree and a part of its `detail`. */
void trl_verbs_find_data_direct(struct verbs_port *port);
int trl_verbs_reg(struct trl_rail *rail, const struct trl_mem *mem, void **out);
void trl_verbs_dereg(struct trl_rail *rail, void *handle);

/* window.c */
int trl_verbs_key_export(struct trl_link *base, const struct trl_span *span, unsigned access,
                         bool lasting, struct trl_key *key, void **handle);
bool trl_verbs_key_invalidate(struct trl_link *base, void *handle);
/* The link's queue pairs for work are gone, so its windows can go too. */
void trl_verbs_free_windows(struct verbs_link *link);
/* Unlocked: waits until no window is bound to the registration. */
void trl_verbs_await_windows(struct verbs_reg *reg);
void trl_verbs_serve_windows(struct trl_control_job *job);
/* The port has changed under its queue pair to itself. */
void trl_verbs_loopback_expire(struct verbs_port *port);
void trl_verbs_loopback_close(struct verbs_port *port);
