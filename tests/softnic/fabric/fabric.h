/* SPDX-License-Identifier: Apache-2.0 */
/* The fabric: every host's NICs and the network between them, on one thread. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "abi.h"
#include "base/list.h"

#define MSEC INT64_C(1000000)
#define SECOND (1000 * MSEC)
#define HOSTS_MAX 4096
#define NICS_MAX 250 /* of a host; also its ports that have addresses */
#define PKEYS_MAX 4
#define PKEY_FULL 0x8000
#define MESSAGE_MAX TRL_GIB

/* ---- util.c --------------------------------------------------------------------------------- */

TRL_PRINTF(1) _Noreturn void die(const char *format, ...);
/* Zeroed. */
void *allocate(size_t size);
void seed_random(uint64_t seed);
uint64_t random_below(uint64_t limit);

/* Numbers for objects, from 1. The last one freed is the next one used. */
struct table {
    void **slots;
    uint32_t *spare;
    uint32_t used, spare_count, capacity;
};
uint32_t table_add(struct table *table, void *object);
void *table_get(const struct table *table, uint64_t index);
void table_remove(struct table *table, uint32_t index);

/* A number for each key, which is 0 at first. */
struct tallies {
    struct tally *slots;
    size_t used, capacity;
};
/* Valid until the next call. */
uint64_t *tally(struct tallies *tallies, uint64_t key);

struct timer {
    int64_t due;
    uint32_t place; /* in the heap; 0 unless it is set */
    void (*fire)(struct timer *timer);
};
void timer_set(struct timer *timer, int64_t due);
void timer_cancel(struct timer *timer);
/* Fires those that are due. */
void timers_run(void);
int64_t timers_next(void);

extern char *arena;
extern int arena_fd;
void arena_open(void);
/* Not zeroed. */
void *arena_take(size_t size);
void arena_give(void *block, size_t size);
struct sn_ring *ring_new(uint32_t depth, size_t stride);
void ring_free(struct sn_ring *ring);

static inline uint64_t arena_offset(const void *block)
{
    return block ? (uint64_t)((const char *)block - arena) : 0;
}

/* ---- spec.c: what a NIC is like ------------------------------------------------------------- */

struct profile {
    const char *name, *prefix;
    enum sn_provider provider;
    uint32_t vendor, part;
    bool ethernet, mlx5, srq, announces_windows, windows;
    bool silent_refusal;   /* too much inline data fails without setting errno */
    bool swallows_flushes; /* a shared queue's flushed receive gets no completion */
    uint32_t inline_max, sge_max, reads, depth_max;
    int64_t gbps;
};

enum far {
    NEAR,
    FAR_REFUSES,
    FAR_CRAWLS,
    FAR_FAILS
};

enum rdma {
    RDMA_NONE,
    RDMA_READ,
    RDMA_WRITE /* and read */
};

/* docs/internals/softnic.md explains each. */
struct spec {
    int64_t profile, ports, switchdev, address, foreign, prefix, fabric, rail_only, numa, pci_bus;
    int64_t data_direct, traffic_class, floating_lid, vf, discard;
    int64_t state, gbps, mtu, switch_mtu, pkeys, sm_lid, cm_class;
    int64_t landing, gpu_flush, dma_buf, peer_memory, bar1, far;
    int64_t neighbour, firmware, bad_binds, refusals, retry_floor, loss, qp_mbps, local_only;
    int64_t libfabric, part, endpoints, rdma, in_order, unsolicited, hmem, gdrcopy;
    int64_t security_group, give_up, jitter, again;
};

extern const struct spec default_spec;
const struct profile *profile_of(const struct spec *spec);
/* These return NULL, or what is wrong. */
const char *spec_assign(struct spec *spec, const char *assignment, bool running);
const char *parse_duration(const char *text, int64_t *value);

/* ---- network.c: hosts, their NICs, and who reaches whom ------------------------------------- */

struct port {
    struct nic *nic;
    uint8_t number;
    int net; /* its place among the host's ports that have addresses, or -1 */
    enum ibv_port_state state;
    bool moved; /* it has its other LID */
    int64_t dark_until;
    struct neighbour *neighbours;
};

struct nic {
    struct host *host;
    uint32_t index;
    char name[IBV_SYSFS_NAME_MAX];
    struct spec spec;
    const struct profile *profile;
    struct port *ports;
    struct table qps, keys, endpoints;
    uint32_t queue_count, endpoint_count;
    uint8_t next_tag;
    struct trl_list contexts;
    uint64_t sent, received;
};

struct host {
    uint32_t number;
    struct nic *nics;
    struct port *nets[NICS_MAX];
    struct trl_list exports;
    uint64_t bar1;
};

/* What each host starts with, and what it has from then on. */
extern struct spec inventory[NICS_MAX], templates[NICS_MAX];
extern uint32_t nic_count;
extern struct host *hosts[HOSTS_MAX];

/* Where a NIC is in every host, and what it is called there. */
extern struct slot {
    char name[IBV_SYSFS_NAME_MAX];
    char path[96]; /* below the root of sysfs */
    uint8_t bus, device, ordinal;
} slots[NICS_MAX];

/* The caller may then change the slot. */
struct slot *inventory_add(const struct spec *spec);
/* Makes it on first use. NULL if there can be none of that number. */
struct host *host_get(uint64_t number);
struct port *port_get(struct nic *nic, uint32_t number);
void nic_forget(struct nic *nic);
uint64_t guid_of(const struct port *port);
uint16_t lid_of(const struct port *port);
uint32_t gid_count(const struct port *port);
struct ibv_gid_entry gid_at(const struct port *port, uint32_t index);
uint16_t pkey_at(const struct port *port, uint64_t index);
struct port *port_with_gid(const union ibv_gid *gid);
bool cabled(const struct port *from, const struct port *to);
/* Where a packet for this address arrives, or NULL. */
struct port *route(const struct port *from, const struct ibv_ah_attr *ah);
/* How long until the neighbour answers. */
int64_t neighbour_wait(struct port *from, const union ibv_gid *gid);

/* machines.c: real types of host. */
const struct machine *machine_named(const char *name);
void machine_defaults(const struct machine *machine, struct spec *spec);
/* Adds up to `limit` of its NICs to the inventory. */
void machine_install(const struct machine *machine, const struct spec *spec, unsigned long limit);
/* Writes the installed machine, if there is one, to sysfs and to a file for hwloc. */
void machine_describe(const char *folder);

/* sandbox.c: what a command finds around it. */
extern char sysfs_root[];
void sysfs_write(const char *folder);
TRL_PRINTF(3) void sysfs_file(const char *folder, const char *name, const char *format, ...);
void sysfs_link(const char *folder, const char *name, const char *target);
void data_direct_path(uint32_t index, char *path, size_t capacity);
void enter_own_network(void);
void add_address(const struct port *port);

/* ---- Objects -------------------------------------------------------------------------------- */

struct watch {
    int fd;
    void (*ready)(struct watch *watch);
};

struct process {
    struct trl_list entry;
    pid_t pid;
    int memory_fd;
    bool gone; /* its memory is, a moment before its descriptors close */
    uint32_t users;
    uint64_t locked, registered;
};

/* A connection, which has a NIC once it has opened a device. */
struct context {
    struct watch watch, copier;
    struct trl_list entry, objects;
    pid_t pid;
    struct nic *nic;
    struct process *process;
    struct sn_status *status;
    struct channel *async;
    bool failed;
    struct trl_list held[2]; /* writes that have not landed; [1] lands only at a read */
    uint64_t held_bytes;
    struct timer landing;
    struct trl_list copies_queued, copies_sent;
    uint64_t copies_made, copies_flying;
    struct key *unregistered[SN_CUDA + SN_GPUS_MAX];
    struct tallies address_handles, answered; /* by NIC */
};

enum kind {
    CHANNEL,
    PD,
    MR,
    MW,
    CQ,
    SRQ,
    QP,
    QUEUE, /* libfabric's completion queue */
    ENDPOINT,
    KINDS
};

struct object {
    enum kind kind;
    uint32_t handle, users, events_taken;
    uint64_t cookie;
    struct context *context;
    struct trl_list entry;
    struct object *pd, *needs[3];
};

struct channel {
    struct object object;
    struct trl_list events;
    int fd;
    bool signalled;
};

/* A registration, or a window. */
struct key {
    struct object object;
    uint32_t key;
    struct sn_reg reg; /* a window has only iova, size and access */
    struct key *mr;    /* itself; or what the window is bound to, if anything */
    struct export *export;
};

struct cq {
    struct object object;
    struct sn_ring *ring;
    bool failed;
};

struct receives {
    struct sn_ring *ring;
    uint64_t next;
};

struct srq {
    struct object object;
    struct receives receives;
    uint32_t limit;
};

/* Whatever reads memory, and may have to wait for a GPU. */
struct reader {
    struct copy *fetch;
    void (*wake)(struct reader *reader);
};

struct qp {
    struct object object;
    struct cq *send_cq, *recv_cq;
    struct srq *srq;
    struct port *port;
    uint32_t number, bell;
    struct ibv_qp_attr attr;
    enum ibv_qp_state asked; /* the state that its owner last set */
    struct ibv_ece ece;
    bool signal_all, scatters;

    struct sn_ring *sends;
    uint64_t next, offset; /* the request in progress, and its bytes so far */
    unsigned retries, rnr_retries;
    struct trl_list runnable;
    struct timer pause;
    struct reader reader;
    uint64_t moved; /* bytes of all its requests */
    int64_t paced;  /* when its rate allows more */

    struct receives receives;
    struct sn_wqe *receiving; /* a copy of the receive that a message is filling */
};

/* server.c */
void watch_add(struct watch *watch);
void watch_close(struct watch *watch);
/* Serves until the child has ended, and returns its status. */
int serve(int listener, int signals, pid_t child);

/* A request's handler leaves the answer in `message`, and returns its errno. */
struct request {
    struct context *context;
    struct sn_message *message;
    int fd, answer_fd; /* both are closed afterwards */
};
typedef int handler(struct request *request);

/* objects.c */
extern struct trl_list processes;
extern char last_misuse[SN_TEXT_MAX];
handler on_open, on_misuse, on_alloc_pd, on_destroy;
void context_close(struct context *context);
/* Tells the test's author, and aborts the process at its next verb. Returns EINVAL. */
TRL_PRINTF(2) int misuse(struct context *context, const char *format, ...);
void *object_new(struct request *request, enum kind kind, size_t size, struct object *pd);
/* NULL, and a misuse, unless the context has it. */
void *object_get(struct context *context, uint32_t handle, enum kind kind);
void object_need(struct object *object, unsigned slot, void *needed);

/* query.c */
handler on_device, on_resolve, on_query_device, on_query_port, on_query_gids, on_query_pkey;

/* events.c */
handler on_create_channel, on_get_event;
void channel_close(struct channel *channel);
void channel_post(struct channel *channel, struct object *object, uint32_t type, uint64_t cookie);
void raise_event(struct object *object, enum ibv_event_type type);
void raise_port_event(struct port *port, enum ibv_event_type type);
void forget_events(struct object *object);
void set_port_state(struct port *port, enum ibv_port_state state);
/* Raises the event of that name, with its effects. `qp_number` is 0 for all. */
bool inject_event(struct port *port, const char *name, uint32_t qp_number);

/* keys.c */
struct place {
    struct key *mr;
    uint64_t addr; /* in the owning process */
};
extern uint64_t inherited_memlock;
handler on_reg_mr, on_alloc_mw;
void key_close(struct key *key);
bool key_resolve(const struct object *pd, uint32_t number, uint64_t iova, uint64_t size,
                 unsigned access, struct place *place);
/* Memory that a provider reaches by its address, whatever becomes of any key. */
struct place place_unregistered(struct context *context, unsigned memory, unsigned gpu,
                                uint64_t addr);
bool window_bind(struct qp *qp, const struct sn_wqe *wqe);

/* bus.c: between a NIC and its owner's memory. */
handler on_copier;
void bus_open(struct context *context);
void bus_close(struct context *context);
void bus_write(struct place to, const void *bytes, size_t size);
/* False if `reader` must wait; it is then woken, and asks again. */
bool bus_read(struct reader *reader, struct place from, void *bytes, size_t size, bool flushes);
/* The same, until what a completion would push ahead of it is in memory, a GPU's included. */
bool bus_settle(struct reader *reader, struct context *context);
void bus_abandon(struct reader *reader);
/* Lands what a completion would push ahead of it, or everything. */
void bus_land(struct context *context, bool all);

/* queues.c */
extern struct table bells;
handler on_create_cq, on_create_srq, on_srq_limit, on_create_qp, on_modify_qp, on_query_qp, on_ece;
void qp_close(struct qp *qp);
struct qp *qp_find(const struct nic *nic, uint32_t number);
void qp_fail(struct qp *qp);

/* completions.c */
void qp_flush(struct qp *qp);
void complete_send(struct qp *qp, enum ibv_wc_status status);
/* `cqe` has all but the request's and the queue pair's identity. */
void complete_receive(struct qp *qp, struct sn_cqe *cqe, bool solicited);
bool take_receive(struct qp *qp);

/* engine.c */
void qp_wake(struct qp *qp);
void qp_resume(struct timer *timer);
void qp_fetched(struct reader *reader);
/* Gives some queue pairs a turn. */
void engine_run(void);
bool engine_is_idle(void);

/* endpoints.c and datagrams.c serve the stand-in for libfabric. */
handler on_list_nics, on_create_queue, on_create_endpoint, on_count_unsent, on_insert_address,
    on_remove_address, on_bind_key;
void queue_close(struct object *object);
void queue_rung(struct object *object);
void endpoint_close(struct object *object);
void endpoint_rung(struct object *object);
uint64_t endpoint_receives(const struct object *object);
void datagrams_run(void);
bool datagrams_are_idle(void);

/* commands.c */
/* clang-format off */
#define COUNTERS(X)                                                                                \
    X(misuse) X(qps_made) X(sends) X(writes) X(immediates) X(reads) X(flushes) X(binds) X(bytes)   \
    X(gpu_bytes) X(retries) X(rnr_retries) X(access_errors) X(registrations) X(relaxed) X(strict)  \
    X(dma_bufs) X(data_direct) X(exports) X(ece_set) X(firmware_calls) X(resolutions)            \
    X(unanswered) X(write_immediates) X(busy_qps) X(endpoints_made) X(in_order) X(low_latency)     \
    X(lookups) X(addresses) X(posts) X(injected) X(emulated) X(cuda_calls) X(blocked_closes)
/* clang-format on */
#define COUNTER_FIELD(name) uint64_t name;

extern struct counters {
    COUNTERS(COUNTER_FIELD)
    uint64_t by_class[256], by_level[16], by_partition[PKEY_FULL];
} counted;
extern uint64_t alive[KINDS], held_bytes;
handler on_command;
