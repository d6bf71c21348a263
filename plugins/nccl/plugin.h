/* SPDX-License-Identifier: Apache-2.0 */
/* The one implementation behind every version of the ABI. docs/internals/nccl.md has the design. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "wire.h"

#define PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define RAIL_NAME_MAX sizeof(((struct trl_rail_info *)0)->name)
#define RAIL_LIST_MAX (TRL_RAILS_MAX * RAIL_NAME_MAX)
#define ENDPOINT_MAX 64
#define GROUP_MAX 8
#define SAME_CALLS "check that all ranks make the same calls, with the same NCCL variables"

static inline int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * TRL_SEC + time.tv_nsec;
}

/* ---- plugin.c: loading and unloading -------------------------------------------------------- */

/* A communicator. Before version 11 there is none, and pointers to one are NULL. */
struct context {
    int traffic_class;
};

/* What NCCL_NET has to match. */
extern char plugin_name[];

nccl_result plugin_init(int version, nccl_logger *logger, const struct nccl_config *config,
                        void **context);
nccl_result plugin_finalize(void *context);

/* ---- log.c ---------------------------------------------------------------------------------- */

void log_use(nccl_logger *logger);
/* From a hold to its release, the library's lines go to NCCL's logger unless the program takes
 * them, and the code of both the plugin and the logger stays loaded. */
void log_hold(void);
void log_release(void);
/* While on, this thread's warnings also reach users who have not set NCCL_DEBUG. */
void log_aloud(bool on);
PRINTF(4) void log_at(int level, const char *file, int line, const char *format, ...);
nccl_result result_of(int status);

#define inform(...) log_at(NCCL_INFO, __FILE__, __LINE__, __VA_ARGS__)
#define warn(...) log_at(NCCL_WARN, __FILE__, __LINE__, __VA_ARGS__)
#define fail(result, ...) (warn(__VA_ARGS__), (nccl_result)(result))
#define fail_memory() fail(NCCL_SYSTEM_ERROR, "out of memory")
/* For a library call that has just failed. */
#define fail_call(status, doing) fail(result_of(status), "%s: %s", doing, trl_last_error())

/* ---- environment.c: reading and setting NCCL's variables ------------------------------------ */

struct interface {
    char name[16];
    char endpoint[ENDPOINT_MAX]; /* to listen on */
};

/* What an entry of NCCL_IB_HCA says of an adapter, or NCCL_UNDEFINED. */
struct wiring {
    int rail, plane;
};

/* NULL if it is unset or empty. */
const char *variable(const char *name);
long long variable_number(const char *name, long long standard);
bool variable_set(const char *name, const char *value);
/* Whether a list in the form of NCCL_IB_HCA admits the name. A port of -1 is any. `wiring` may be
 * NULL. */
bool list_admits(const char *list, const char *name, int port, struct wiring *wiring);
/* The interfaces that such a list admits, or with NULL those that NCCL would choose. */
int find_interfaces(const char *list, struct interface found[TRL_RAILS_MAX]);
bool may_use_ll128(void);
/* Whether NCCL's buffers for the LL or LL128 protocol have this size. */
bool is_flag_buffer_size(size_t size);

/* ---- variables.c: what job scripts set ------------------------------------------------------ */

extern struct tuning {
    char settings[512]; /* for every node */
    bool dmabuf, flush;
    float latency_us; /* negative if it was not given */
} tuning;

/* Fills `tuning`, and warns of each variable that has no effect. */
void tuning_load(void);

/* ---- device.c, discover.c, topology_file.c -------------------------------------------------- */

/* What NCCL takes for a NIC: some rails of one kind, and a node that stripes over them. */
struct device {
    char name[256];
    char pci_path[256];
    char endpoint[ENDPOINT_MAX];
    char rails[RAIL_LIST_MAX];
    uint64_t guid;
    int port, speed_mbps, numa_node;
    int pci_slots; /* that its NICs are in */
    float latency_us;
    struct wiring wiring;
    bool gpudirect;
    bool needs_flush;     /* into GPU memory */
    bool in_order;        /* NICs write each 128 bytes in order, so flags may be polled in place */
    uint32_t flush_flags; /* of a receive: TRL_OP_NO_FLUSH, if NCCL will call iflush where needed */
    struct nccl_fusion_v12 fusion;
    uint64_t spool_limit; /* bytes, of all its comms */

    atomic_uint contenders; /* for the lock */

    /* The lock guards the rest, and all that is reached from it. */
    pthread_mutex_t mutex;
    trl_node *node; /* open while there is a comm or a memory */
    trl_queue *queue;
    int64_t ctrl_read_at;
    struct connection *connections;
    struct comm **comms;
    uint32_t comm_count, capacity, cursor, serial;
    struct pin *pins;
    struct request *spare_requests;
    struct flusher *flusher;
    uint64_t spool_bytes;
};

/* Adds a device for each group of usable rails. */
nccl_result discover(int version);
/* Adds the device that has the rails of all the parts. `fusion` is NULL for a physical one. */
nccl_result device_add(const struct device *const *parts, int count,
                       const struct nccl_fusion_v12 *fusion, int *index);
nccl_result device_find(int index, struct device **device);
nccl_result device_count(int *count);
nccl_result device_properties(int index, struct nccl_properties_v12 *properties);
nccl_result device_fuse(int *index, const struct nccl_fusion_v12 *fusion);
/* After a failed discovery. */
void devices_forget(void);
/* Tells NCCL that devices with several NICs have the PCIe lanes of them all. */
void topology_file_offer(void);

/* ---- node.c: a device's lock and node ------------------------------------------------------- */

/* The `user` of every op that is posted to the device's queue. `why` is a failure's message. */
struct completion {
    void (*run)(struct completion *self, const struct trl_result *result, const char *why);
};

void device_lock(struct device *device);
void device_unlock(struct device *device);
/* Locks the device and opens its node, or fails and leaves it unlocked. */
nccl_result device_enter(int index, struct device **device);
/* Closes the node if nothing uses it, and unlocks the device. */
void device_leave(struct device *device);
/* Drives the rails, and runs the completions of every comm's ops that have ended. */
void device_poll(struct device *device, int64_t timeout_ns);

static inline struct trl_op_opts device_op(const struct device *device, uint32_t flags,
                                           int64_t timeout_ns, struct completion *completion)
{
    return TRL_INIT(trl_op_opts, .flags = flags, .timeout_ns = timeout_ns, .queue = device->queue,
                    .user = completion);
}

/* ---- memory.c ------------------------------------------------------------------------------- */

/* One call of regMr. */
struct memory {
    struct device *device;
    struct pin *pin;
    struct memory *next; /* of the same pin */
    trl_region *region;  /* the pin's */
    char *addr;
    size_t size;
    bool on_host;
    bool holds_flags;   /* of the LL or LL128 protocol, which a kernel polls */
    unsigned users;     /* ops */
    trl_region *shadow; /* a bounce buffer, for flags that the rail may write before their data */
};

nccl_result memory_register(void *comm, void *data, size_t size, int type, void **out);
/* `offset` is that of the memory's first page. */
nccl_result memory_register_dmabuf(void *comm, void *data, size_t size, int type, uint64_t offset,
                                   int fd, void **out);
nccl_result memory_deregister(void *comm, void *handle);
/* Bytes from `data` to the end of the memory; 0 if it is not the device's, or lies elsewhere. */
size_t memory_room(const struct device *device, const struct memory *memory, const void *data);
nccl_result fail_outside(const void *data, size_t size);
/* Copies a message to host memory so that no flag shows before its data. */
void memory_reveal(char *to, const char *from, size_t size);

/* ---- connection.c: all need the device's lock ----------------------------------------------- */

/* To another node. It serves all comms of one traffic class, in both directions. */
struct connection {
    struct device *device;
    struct connection *next;
    struct comm *comms;
    trl_peer *peer;
    uint64_t peer_id, incarnation;
    int traffic_class;
    bool dialled;
    bool chosen; /* one end has opened a comm on it, so the other may too */
    trl_op *claim, *probe;
    int64_t checked_at;
};

/* Takes the connection that this node should use for that, or dials one. */
int connection_get(struct device *device, const struct handle *handle, int traffic_class,
                   struct connection **out);
/* TRL_EAGAIN until the other node knows that this one would use it. */
int connection_claim(struct connection *connection);
/* Then, with the control messages read: TRL_EAGAIN until the two nodes agree on one. The comms of
 * one that loses move to the other. */
int connection_settle(struct connection *connection);
/* The one that a control message came by; NULL if it has ended, or memory ran out. */
struct connection *connection_of(struct device *device, uint64_t peer_id, int traffic_class);
int connection_tell(const struct connection *connection, struct ctrl ctrl, trl_op **op);
/* Those that work, as bits. */
uint64_t connection_rails(const struct connection *connection);
/* For one on which a comm waits. Fails if it has ended, or has had no rail for too long. */
int connection_check(struct connection *connection, int64_t now);
void connection_join(struct connection *connection, struct comm *comm);
void connection_leave(struct comm *comm);
void connections_close(struct device *device);

/* ---- comm.c --------------------------------------------------------------------------------- */

enum role {
    LISTENER,
    SENDER,
    RECEIVER
};

struct tag_count {
    int tag;
    uint32_t count;
};

struct comm {
    struct device *device;
    const struct context *context;
    enum role role;
    uint64_t id;
    uint64_t sender; /* the id of the comm that sends, at whichever end that is */
    struct connection *connection;
    struct comm *sibling; /* the next on the connection */
    struct comm *next;    /* from a listener, the receivers that wait for accept */
    trl_op *hello;
    trl_channel *channel, *spool_channel;
    bool given;         /* NCCL has it, and will close it */
    bool redialled;     /* after a connection that it had found has ended */
    bool remote_closed; /* the other end has closed */
    bool lost;          /* its connection has failed */
    nccl_result error;  /* it has halted */
    int64_t checked_at;
    unsigned running; /* ops */
    struct request *requests;
    struct tag_count *tags;
    size_t tag_count;

    int64_t stalled_since; /* a sender's wait for a receive */
    struct spool *spool;   /* a receiver's */
    uint64_t carried, largest;
};

nccl_result comm_listen(void *context, int index, void *out, void **listener);
nccl_result comm_connect(const struct context *context, int traffic_class, int index, void *copy,
                         void **out);
nccl_result comm_accept(void *handle, void **out);
nccl_result comm_close(void *handle);
/* The rest need the device's lock. */
/* Drops what the communicator left half made. */
void comms_finalize(struct device *device, const struct context *context);
/* Cancels the comm's ops for good, tells the other end, and returns the comm's error. */
nccl_result comm_halt(struct comm *comm, nccl_result error);
/* The same, but returns once they have ended. */
void comm_drain(struct comm *comm);
/* Whether nothing more will come from the other end. */
bool comm_is_stranded(struct comm *comm);
/* Halts such a comm, with the reason. */
nccl_result comm_fail_stranded(struct comm *comm);
/* The count of messages with the tag, or NULL if memory ran out. */
uint32_t *comm_tag_count(struct comm *comm, int tag);

static inline uint64_t comm_channel_id(const struct comm *comm, bool spool)
{
    return channel_id(comm->sender, comm->connection->dialled == (comm->role == SENDER), spool);
}

/* ---- request.c, send.c, receive.c, flush.c -------------------------------------------------- */

/* One message of a request. */
struct part {
    struct completion completion;
    struct request *request;
    struct memory *memory; /* NULL for an empty one */
    char *data;
    size_t size; /* a buffer's capacity, until the message has come */
    uint64_t tag;
    unsigned running;     /* ops */
    bool awaited;         /* a receive whose message has yet to come */
    bool shadowed;        /* it lands in its memory's shadow first */
    trl_op *op;           /* of a receive that the spool may overtake */
    struct slot *spooled; /* it has, and the receive is being cancelled */
    uint64_t unflushed;   /* rails */
    int64_t flush_until;
};

struct request {
    struct comm *comm;
    struct request *next, **link;
    int count;
    unsigned running; /* ops */
    bool failed;
    struct part parts[GROUP_MAX];
};

nccl_result send_post(void *handle, void *data, size_t size, int tag, void *memory, void **request);
/* *request may hold NCCL_POLLED on entry. */
nccl_result receive_post(void *handle, int count, void **data, const size_t *sizes, const int *tags,
                         void **memories, void **request);
nccl_result flush_post(void *handle, int count, void **data, const int *sizes, void **memories,
                       void **request);
nccl_result request_test(void *handle, int *done, int *sizes);

/* The rest need the device's lock. */
struct request *request_new(struct comm *comm, int count);
/* None of its ops may be running. */
void request_free(struct request *request);
void requests_free_spares(struct device *device);
bool requests_use(const struct comm *comm, const struct memory *memory);
/* An op of the part has been posted, or has ended. */
void part_started(struct part *part);
void part_ended(struct part *part);
/* Halts its comm. */
void part_fail(struct part *part, int status, const char *what, const char *why);
void flusher_close(struct device *device);

/* ---- spool.c: spare receives, so that a sender can run ahead; all need the device's lock ---- */

/* For a message that has no receive. TRL_EAGAIN if it has to go on waiting. */
int spool_send(struct comm *comm, uint64_t tag, trl_region *region, const void *data, size_t size,
               const struct trl_op_opts *opts);
/* Counts a message that has arrived, and opens the spool once the comm has carried enough. */
void spool_consider(struct comm *comm, size_t size);
/* The slot that holds the message, or NULL. */
struct slot *spool_find(const struct comm *comm, uint64_t tag);
/* Copies the slot's message to the part's buffer, and offers the slot again. */
void spool_deliver(struct slot *slot, struct part *part);
/* None of its ops may be running. */
void spool_close(struct comm *comm);
