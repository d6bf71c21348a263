/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Tensorrail moves tensors between the host or GPU memory of processes.
 *
 * Rules that hold for every function:
 *  - A function that can fail returns a negative TRL_E* code, leaves its outputs alone, and
 *    leaves the cause and the cure in trl_last_error().
 *  - Any thread may call any function at any time, until the handle is released.
 *  - Each handle is released once, before or after its node is closed. Releasing NULL is a no-op.
 *  - A struct that begins with struct_size only grows at its end. Build one with TRL_INIT, also
 *    one that is to be filled. Its other fields default to zero. An options pointer may be NULL.
 *  - No function may be interrupted by pthread_cancel.
 *  - Times are in nanoseconds. A wait takes 0 (only poll), a duration, or TRL_FOREVER.
 */
#ifndef TENSORRAIL_TENSORRAIL_H
#define TENSORRAIL_TENSORRAIL_H

#include <stddef.h>
#include <stdint.h>

#include "init.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TRL_API __attribute__((visibility("default")))

#define TRL_VERSION_MAJOR 0
#define TRL_VERSION_MINOR 1
#define TRL_VERSION_PATCH 0

#define TRL_FOREVER INT64_C(-1)
#define TRL_MSEC INT64_C(1000000)
#define TRL_SEC INT64_C(1000000000)

#define TRL_TICKET_MAX 128  /* bytes that hold any ticket, in this and later releases */
#define TRL_NOTIFY_MAX 4096 /* bytes in a short notification, which suits a fixed buffer */
#define TRL_NOTIFY_LONG_MAX (1U << 24) /* bytes in any notification */
#define TRL_TRANSFERS_MAX (1U << 12)   /* transfers in one op */
#define TRL_RANGES_MAX (1U << 20)      /* ranges in a grant */
#define TRL_BLOCKS_MAX (1U << 26)      /* blocks in a list */
#define TRL_CHANNELS_MAX 4096          /* channels in use with one peer */
#define TRL_RAILS_MAX 64               /* rails on a node */

typedef struct trl_node trl_node;
typedef struct trl_peer trl_peer;
typedef struct trl_region trl_region;
typedef struct trl_grant trl_grant;
typedef struct trl_plan trl_plan;
typedef struct trl_channel trl_channel;
typedef struct trl_op trl_op;
typedef struct trl_queue trl_queue;
struct trl_block;
struct trl_op_opts;

/* ---- Errors and logs ------------------------------------------------------------------------ */

enum trl_status {
    TRL_OK = 0,
    TRL_EAGAIN = -1,     /* the wait ended first; nothing has changed */
    TRL_EINVAL = -2,     /* a bad argument, setting, address or ticket */
    TRL_ENOMEM = -3,     /* out of memory */
    TRL_ELIMIT = -4,     /* a limit of the library or the system; the message names it */
    TRL_ENOTSUP = -5,    /* the rail or device is absent, or cannot do this */
    TRL_ESYSTEM = -6,    /* a system call, NIC or GPU failed */
    TRL_ESTOPPED = -7,   /* the node has stopped */
    TRL_ECONNECT = -8,   /* the address, or every shared rail, is out of reach */
    TRL_EAUTH = -9,      /* wrong token or secret */
    TRL_EPROTO = -10,    /* the other end speaks another protocol or version */
    TRL_EPEERLOST = -11, /* the peer closed, died or fell silent */
    TRL_EDEADLINE = -12,
    TRL_ECANCELLED = -13,
    TRL_EREVOKED = -14,    /* the grant has ended */
    TRL_ESTALE = -15,      /* the ticket is from another node, or from before a restart */
    TRL_ERANGE = -16,      /* a block lies outside its region or grant */
    TRL_EACCESS = -17,     /* the grant or region does not allow this */
    TRL_ETOOBIG = -18,     /* the message is larger than the receive's buffer */
    TRL_EFAULT = -19,      /* registered memory is no longer mapped */
    TRL_EFORKED = -20,     /* the handle belongs to the process that this one was forked from */
    TRL_ECHECKSUM = -21,   /* the bytes that arrived differ from those at the source */
    TRL_EABORTED = -22,    /* the rendezvous step was aborted, or has ended */
    TRL_EOVERLOADED = -23, /* the other end has too much in hand; try again later */
    TRL_ENOMETHOD = -24,   /* the server has no such method */
    TRL_EREMOTE = -25,     /* the handler failed the call */
};

/* The version of the library that is loaded, as "0.1.0". */
TRL_API const char *trl_version(void);
/* A status in a word or two, such as "revoked". */
TRL_API const char *trl_status_name(int status);
/* Why this thread's last failed call failed. Valid until the thread's next call. */
TRL_API const char *trl_last_error(void);

enum trl_log_level {
    TRL_LOG_OFF,
    TRL_LOG_ERROR,
    TRL_LOG_WARN,
    TRL_LOG_INFO,
    TRL_LOG_DEBUG
};
typedef void trl_log_fn(void *user, int level, const char *line);

/* Sends the process's log lines up to `level` to `fn`, on any thread, with no lock held.
 * NULL restores the default: silence, or stderr when TENSORRAIL_LOG names a level. Unless a sink
 * calls it, it returns once no thread is in an earlier sink. */
TRL_API void trl_set_log(trl_log_fn *fn, void *user, int level);
/* The same for a plugin, which must not take its host's log: this sink is used only while the
 * program has set none, and TENSORRAIL_LOG is not set. Here NULL stands for stderr. */
TRL_API void trl_set_default_log(trl_log_fn *fn, void *user, int level);

typedef void trl_contention_fn(void);

/* For language bindings. A thread calls `fn` just before it sleeps on a node's or a service's lock,
 * perhaps several times in one call, and so may the library's own threads. `fn` may let go of an
 * interpreter's lock, to be taken back only after the call has returned. It must not block or call
 * the library. A process has one; NULL removes it. */
TRL_API void trl_set_contention_hook(trl_contention_fn *fn);

/* ---- Nodes ---------------------------------------------------------------------------------- */

struct trl_node_opts {
    uint32_t struct_size;
    uint32_t flags;       /* none yet */
    const char *listen;   /* "HOST:PORT", "[IPV6]:PORT" or "INTERFACE:PORT"; default loopback */
    const char *rails;    /* "auto" or a list; default TENSORRAIL_RAILS, then "auto" */
    const char *secret;   /* replaces the address's token; default TENSORRAIL_SECRET */
    const char *settings; /* "name=value name=value", over the TENSORRAIL_* variables */
    /* "cuda:N": use only the NICs nearest this GPU, and those that `rails` names one by one. */
    const char *near;
};

/* Binds the address and opens the rails. Peers that come before the start wait for it. */
TRL_API int trl_node_open(const struct trl_node_opts *opts, trl_node **node);
/* Starts serving peers in the background. Connecting, accepting or waiting also starts a node.
 * A stopped node stays stopped. */
TRL_API int trl_node_start(trl_node *node);
/* Waits up to `linger` for messages already sent, ends every op and wait with TRL_ESTOPPED, and
 * drops every peer. When it returns, no peer can touch this process's memory through the node. */
TRL_API void trl_node_stop(trl_node *node);
/* Waits until the node has stopped and its progress thread has ended. */
TRL_API int trl_node_join(trl_node *node, int64_t timeout_ns);
/* Stops and joins the node, closes its rails and releases the handle. */
TRL_API void trl_node_close(trl_node *node);
/* What trl_connect takes: "HOST:PORT/TOKEN", or "HOST:PORT" with a secret. Whoever has it may
 * connect. The host is the setting `advertise`, or else where the node listens; for a wildcard, the
 * routing table chooses. Lives as long as the node. */
TRL_API const char *trl_node_address(const trl_node *node);
/* A random number that tells this node from any other, and from its own next start. */
TRL_API uint64_t trl_node_incarnation(const trl_node *node);

enum trl_rail_state {
    TRL_RAIL_UNUSABLE, /* `reason` has the cause and the cure */
    TRL_RAIL_STANDBY,  /* usable; with a peer, not in use while a better rail is */
    TRL_RAIL_DOWN,     /* failed with this peer and being retried; see `reason` */
    TRL_RAIL_ACTIVE,   /* carries this peer's traffic */
};

enum trl_rail_info_flags {
    /* Each aligned 128 bytes of a write land in order, as NCCL's LL128 needs. They may land more
     * than once before the write ends, so whoever polls them must not change them until then. */
    TRL_RAIL_IN_ORDER_128 = 1U << 0,
    /* A NIC moves the bytes of reads and writes, with no help from the peer's CPU. */
    TRL_RAIL_NATIVE_RDMA = 1U << 1,
};

struct trl_rail_info {
    uint32_t struct_size;
    uint32_t state;          /* enum trl_rail_state */
    uint64_t bytes_sent;     /* payload that this side's ops moved out */
    uint64_t bytes_received; /* payload that this side's ops moved in */
    uint64_t bytes_staged;   /* the part of both that passed through a staging buffer */
    uint64_t resets;         /* times that a working link was closed by a fault, or to stop ops */
    char name[64];           /* as in a rail list: "shm", "tcp", "verbs:mlx5_0:1" */
    char detail[192];        /* the device and how it is used */
    char reason[256];
    uint64_t guid;       /* of the NIC; 0 if unknown */
    uint32_t speed_mbps; /* of its link; 0 if unknown */
    int32_t numa_node;   /* -1 if unknown */
    char pci_path[256];  /* its folder in sysfs; empty if it has none */
    char staging[256];   /* why bytes were last staged */
    uint32_t flags;      /* enum trl_rail_info_flags */
    uint32_t reserved;
};

/* Rails are numbered from 0, best kind first, unusable ones included. */
TRL_API int trl_node_rail_count(const trl_node *node);
/* The rail's state on this machine (unusable or standby), and its totals over all peers. */
TRL_API int trl_node_rail(trl_node *node, int index, struct trl_rail_info *info);

/* ---- Peers ---------------------------------------------------------------------------------- */

/* Connects, proves the token, and brings up the best shared rails. A timeout of 0 means the
 * node's default. Each call makes a connection of its own, with its own channels. */
TRL_API int trl_connect(trl_node *node, const char *address, int64_t timeout_ns, trl_peer **peer);
/* The same, but returns once the host name is resolved. Ops may be posted at once. */
TRL_API int trl_connect_start(trl_node *node, const char *address, int64_t timeout_ns,
                              trl_peer **peer);

enum trl_connect_flags {
    TRL_CONNECT_TRAFFIC_CLASS = 1U << 0, /* `traffic_class` is set */
};

struct trl_connect_opts {
    uint32_t struct_size;
    uint32_t flags;
    int64_t timeout_ns;
    /* For both directions on verbs: the traffic class, and on InfiniBand the service level. A node
     * that has a setting for either keeps to that. */
    uint8_t traffic_class;
    uint8_t reserved[7];
};

/* trl_connect_start with options. */
TRL_API int trl_connect_with(trl_node *node, const char *address,
                             const struct trl_connect_opts *opts, trl_peer **peer);
/* TRL_OK once connected, TRL_EAGAIN while connecting, or why the connection ended. */
TRL_API int trl_peer_wait(trl_peer *peer, int64_t timeout_ns);
/* The next peer that connected to this node. Peers are served whether or not they are accepted;
 * one that leaves first is forgotten, unless it left messages on a channel. Those are kept up to
 * 128 MiB in all. */
TRL_API int trl_accept(trl_node *node, int64_t timeout_ns, trl_peer **peer);
/* A descriptor that is readable while trl_accept has a peer. The node owns it. */
TRL_API int trl_accept_fd(trl_node *node);
/* A number for the connection that this node never uses again. */
TRL_API uint64_t trl_peer_id(const trl_peer *peer);
/* The incarnation of the node at the other end, or 0 until it has answered. */
TRL_API uint64_t trl_peer_incarnation(trl_peer *peer);
/* A further handle to the connected peer with this id. */
TRL_API int trl_peer_find(trl_node *node, uint64_t id, trl_peer **peer);
/* The state and totals of the node's rail `index` with this peer, and why it is not in use. */
TRL_API int trl_peer_rail(trl_peer *peer, int index, struct trl_rail_info *info);
/* An op that ends when the connection does, with the reason as its status: TRL_EPEERLOST if the
 * peer closed, died or fell silent. It has no deadline unless it is given one. */
TRL_API int trl_peer_watch(trl_peer *peer, const struct trl_op_opts *opts, trl_op **op);
/* Waits up to `linger` for messages already sent, then ends the connection and its ops. */
TRL_API void trl_peer_disconnect(trl_peer *peer);
/* Releasing the last handle disconnects a peer that this node dialled. One that dialled this
 * node stays until it leaves or is disconnected. */
TRL_API void trl_peer_release(trl_peer *peer);

/* ---- Memory --------------------------------------------------------------------------------- */

enum trl_region_flags {
    TRL_REGION_READ_ONLY = 1U << 0, /* only ever a source, so it may be mapped read-only */
    TRL_REGION_NO_PIN = 1U << 1,    /* never lock its pages; RDMA rails stage it */
    TRL_REGION_DMABUF = 1U << 2,    /* `dmabuf_fd` is set */
};

struct trl_region_opts {
    uint32_t struct_size;
    uint32_t flags;
    /* "cpu", "cuda:N", or "emulated": memory that the CPU cannot touch, which takes a GPU's paths
     * on a machine without one. Default: "cpu" to allocate; found from the address to register. */
    const char *device;
    /* To register GPU memory: NICs reach it through this dma-buf, in which it begins at that
     * offset, and the library exports none. The caller may close it after the call. */
    uint64_t dmabuf_offset;
    int32_t dmabuf_fd;
    uint32_t reserved;
};

/* Makes the caller's memory usable by ops and grants. It must stay mapped until the region is
 * released. Inside an arena or an allocated region this is cheap: the registration is shared. */
TRL_API int trl_region_register(trl_node *node, void *addr, uint64_t size,
                                const struct trl_region_opts *opts, trl_region **region);
/* Takes uninitialised memory from the node's registered pools, aligned to 256 bytes and near the
 * NIC. Peers on the same host map it, which is their fastest path. */
TRL_API int trl_region_alloc(trl_node *node, uint64_t size, const struct trl_region_opts *opts,
                             trl_region **region);
/* Revokes the region's grants and cancels its ops. When it returns, nothing touches the memory. */
TRL_API void trl_region_release(trl_region *region);
TRL_API void *trl_region_addr(const trl_region *region);
TRL_API uint64_t trl_region_size(const trl_region *region);
/* Blocking copies between a region on any device and plain host memory. */
TRL_API int trl_region_store(trl_region *region, uint64_t offset, const void *from, uint64_t size);
TRL_API int trl_region_load(trl_region *region, uint64_t offset, void *to, uint64_t size);
/* A blocking checksum of up to 65,536 blocks, of which `remote` is ignored. A GPU makes it with a
 * kernel. Equal sizes and bytes give an equal sum on every device, within one release. */
TRL_API int trl_region_checksum(trl_region *region, const struct trl_block *blocks, size_t count,
                                uint64_t *sum);

struct trl_region_info {
    uint32_t struct_size;
    uint32_t reserved;
    uint64_t direct_rails; /* bit i: the node's rail i reaches it without staging */
    char device[32];
    char reason[256];     /* why another usable rail does not */
    uint64_t flush_rails; /* bit i: kernels see what rail i writes to it only after a flush */
};
TRL_API int trl_region_describe(trl_region *region, struct trl_region_info *info);

/* Hooks for an allocator: call the first for each arena that it gets from the system, and the
 * second before it gives one back. That ends every grant and op on regions inside the arena;
 * those regions refuse further use and must still be released. */
TRL_API int trl_arena_add(trl_node *node, void *addr, uint64_t size,
                          const struct trl_region_opts *opts);
TRL_API int trl_arena_remove(trl_node *node, void *addr);

struct trl_device_info {
    uint32_t struct_size;
    uint32_t reserved;
    uint64_t memory;  /* bytes */
    char device[32];  /* "cuda:0" */
    char model[96];   /* the product's name */
    char detail[192]; /* PCI address, dma-buf support, whether RDMA writes need a flush */
    char pci[32];     /* "0000:3b:00.0" */
};
/* The number of GPUs, or an error that says why there is none. Loads the driver. */
TRL_API int trl_device_count(void);
TRL_API int trl_device_describe(int index, struct trl_device_info *info);

/* ---- Grants --------------------------------------------------------------------------------- */

enum trl_access {
    TRL_READ = 1U << 0,
    TRL_WRITE = 1U << 1
};

struct trl_grant_opts {
    uint32_t struct_size;
    uint32_t access;     /* TRL_READ, TRL_WRITE or both; default TRL_READ */
    uint64_t offset;     /* in the region */
    uint64_t size;       /* default: the rest of the region */
    int64_t lifetime_ns; /* it revokes itself after this long; default never */
    trl_peer *peer;      /* only this peer may use it, and it ends with that peer */
};

TRL_API int trl_grant_create(trl_region *region, const struct trl_grant_opts *opts,
                             trl_grant **grant);

struct trl_range {
    uint64_t offset; /* in the region */
    uint64_t size;
};

/* Grants scattered ranges, and nothing between them. Offsets in the grant run through the ranges
 * end to end, in the order given. They may not overlap, and an empty list lends nothing. The
 * options' `offset` and `size` must be 0. */
TRL_API int trl_grant_create_ranges(trl_region *region, const struct trl_range *ranges,
                                    size_t count, const struct trl_grant_opts *opts,
                                    trl_grant **grant);
/* Gives it a new lifetime, from now, under the same ticket. 0 means no end. A grant that has
 * expired stays so, and gives TRL_EREVOKED. */
TRL_API int trl_grant_renew(trl_grant *grant, int64_t lifetime_ns);
/* Writes the ticket, which may travel over anything, and returns its length. */
TRL_API int trl_grant_ticket(const trl_grant *grant, void *ticket, size_t capacity);
/* Revokes the grant and releases the handle. When it returns, no peer can change the memory
 * through this grant, even one paused in mid-write, and no later read succeeds. */
TRL_API void trl_grant_revoke(trl_grant *grant);

struct trl_ticket_info {
    uint32_t struct_size;
    uint32_t access;
    uint64_t size;
};
TRL_API int trl_ticket_describe(const void *ticket, size_t ticket_size,
                                struct trl_ticket_info *info);

/* ---- Ops ------------------------------------------------------------------------------------ */

enum trl_op_flags {
    TRL_OP_AFTER_STREAM = 1U << 0, /* start after the work now queued on `stream` */
    TRL_OP_CONFIRM = 1U << 1,      /* a small send ends only once the peer's node has it */
    /* Compare checksums of source and destination, each made on its own device. The setting
     * checksum=1, on either node, does so for every op. Not for a receive: the sender decides. */
    TRL_OP_CHECKSUM = 1U << 2,
    /* For trl_recv: tell the sender of the buffer now, so that a message is written to it with no
     * round trip first. That send, however small, then succeeds only if this receive does. */
    TRL_OP_ADVERTISE = 1U << 3,
    /* For trl_send: a ready send. It needs an advertised receive; without one the call gives
     * TRL_EAGAIN, or TRL_ETOOBIG if that is too small. It ends once its bytes have landed, with no
     * word from the peer's CPU, and so is lost if the receive is cancelled at that moment.
     * TRL_OP_CONFIRM has it wait for that word. */
    TRL_OP_READY = 1U << 4,
    /* For trl_recv: end without the flush that some GPUs need. Their kernels may then miss the
     * bytes until each rail in the result has read from that GPU, as a write from it does. */
    TRL_OP_NO_FLUSH = 1U << 5,
    /* For a write: if it fails or is cancelled, no byte of it lands after its end, even at a peer
     * that was paused and resumes. With a silent peer, that end comes one `link_timeout` later.
     * docs/reference/promises.md has the limits. */
    TRL_OP_FENCED = 1U << 6,
};

/*
 * A call that posts an op either fails and posts nothing, or returns TRL_OK and the op ends
 * exactly once, by its deadline. Until then its memory is the library's; nothing else that was
 * passed needs to outlive the call. Learn of the end through the handle, a queue, or both; the
 * handle argument may be NULL. Ops are not ordered with each other, except on a channel.
 */
struct trl_op_opts {
    uint32_t struct_size;
    uint32_t flags;
    /* Counts from the post. The default is the node's, which a read, a write or a large message
     * counts from its last progress. TRL_FOREVER lasts as long as the peer. */
    int64_t timeout_ns;
    trl_queue *queue; /* gets the op's result */
    void *user;       /* comes back in the result */
    void *stream;     /* a CUstream or cudaStream_t; of the op's GPU, if it has memory on one */
    /* Of the op's notification. A library that shares its node picks a number of its own, such as a
     * hash of its name. UINT64_MAX is reserved. */
    uint64_t topic;
};

enum trl_result_flags {
    TRL_RESULT_STAGED = 1U << 0,         /* bytes passed through a staging buffer */
    TRL_RESULT_REMOTE_TOUCHED = 1U << 1, /* it failed, and the peer's memory may have changed */
};

struct trl_result {
    uint32_t struct_size;
    int32_t status;
    void *user;
    uint64_t size;  /* bytes moved; with TRL_ETOOBIG, the size of the message */
    uint64_t tag;   /* of a send or receive */
    uint64_t rails; /* bit i: the node's rail i carried payload */
    uint32_t flags;
    uint32_t reserved;
};

/* The op's status, or TRL_EAGAIN while it runs. Fills `result`, if given, once the op has ended.
 * The waiting thread drives the rails. */
TRL_API int trl_op_wait(trl_op *op, int64_t timeout_ns, struct trl_result *result);
/* Asks the op to end with TRL_ECANCELLED. It may succeed first. Its memory is the caller's only
 * once it has ended. */
TRL_API void trl_op_cancel(trl_op *op);
/* Releases the handle. An op that is still running carries on. */
TRL_API void trl_op_release(trl_op *op);
/* Waits for the end, releases the handle and returns the status. */
TRL_API int trl_op_finish(trl_op *op, struct trl_result *result);

TRL_API int trl_queue_create(trl_node *node, trl_queue **queue);
/* Takes up to `count` results, waiting for the first, and returns how many: 0 on timeout. Only
 * results[0].struct_size need be set; it is the array's stride. A failed op ends the batch, and
 * trl_last_error() has its message. An empty queue on a stopped node gives TRL_ESTOPPED. */
TRL_API int trl_queue_poll(trl_queue *queue, struct trl_result *results, int count,
                           int64_t timeout_ns);
/* A descriptor that is readable while the queue holds results. The queue owns it. */
TRL_API int trl_queue_fd(trl_queue *queue);
/* Its running ops carry on, and their results are dropped. Failures among them are logged. */
TRL_API void trl_queue_release(trl_queue *queue);

/* trl_grant_revoke without the wait: the memory is safe once the op has ended, which it does as a
 * success. A cancel or a deadline only forces the revoke sooner. On failure the grant stays. */
TRL_API int trl_grant_revoke_start(trl_grant *grant, const struct trl_op_opts *opts, trl_op **op);

/* ---- One-sided transfers -------------------------------------------------------------------- */

struct trl_block {
    uint64_t local;  /* offset in the region */
    uint64_t remote; /* offset in the grant */
    uint64_t size;
};

/* A block list that is checked and merged once, and can be posted any number of times, with any
 * node, region and ticket. It may be released while ops use it. */
TRL_API int trl_plan_create(const struct trl_block *blocks, size_t count, trl_plan **plan);

/* `count` blocks of one size, each a stride after the one before. */
struct trl_strided_block {
    uint64_t local, remote, size; /* of the first */
    uint64_t count;
    uint64_t local_stride, remote_stride;
};

/* The same from strided blocks, which stand for up to TRL_BLOCKS_MAX blocks in all. */
TRL_API int trl_plan_create_strided(const struct trl_strided_block *blocks, size_t count,
                                    trl_plan **plan);
TRL_API void trl_plan_release(trl_plan *plan);

enum trl_transfer_flags {
    /* With neither `blocks` nor `plan`, move the whole source to the start of the destination.
     * Without this flag that is an error, so an empty list never moves everything. */
    TRL_TRANSFER_WHOLE = 1U << 0,
};

struct trl_transfer {
    uint32_t struct_size;
    uint32_t flags;
    trl_region *region;
    const void *ticket;
    size_t ticket_size;
    const struct trl_block *blocks;
    size_t block_count;
    trl_plan *plan;
    const void *notify; /* if not NULL, the peer gets it once, after every byte has moved */
    size_t notify_size;
    uint64_t rails; /* bit i: prefer the node's rail i, while it is active with the peer */
};

/* A write succeeds once its bytes are visible at the target, to GPU kernels too. */
TRL_API int trl_write(trl_peer *peer, const struct trl_transfer *transfer,
                      const struct trl_op_opts *opts, trl_op **op);
TRL_API int trl_read(trl_peer *peer, const struct trl_transfer *transfer,
                     const struct trl_op_opts *opts, trl_op **op);
/* Any number of transfers, each with its own region and ticket, as one op: one deadline, one cancel
 * and one end. The first failure stops them all. If `notify` is not NULL, the peer gets it once,
 * after every byte of every transfer has moved; the transfers have none of their own.
 * transfers[0].struct_size is the array's stride. A stream is one of the first GPU among the
 * regions. */
TRL_API int trl_write_many(trl_peer *peer, const struct trl_transfer *transfers, size_t count,
                           const void *notify, size_t notify_size, const struct trl_op_opts *opts,
                           trl_op **op);
TRL_API int trl_read_many(trl_peer *peer, const struct trl_transfer *transfers, size_t count,
                          const void *notify, size_t notify_size, const struct trl_op_opts *opts,
                          trl_op **op);
/* A notification with no transfer. */
TRL_API int trl_notify(trl_peer *peer, const void *payload, size_t size,
                       const struct trl_op_opts *opts, trl_op **op);

struct trl_notification {
    uint64_t peer_id;
    size_t size;
    const void *payload;
};

/* Takes the topic's oldest notification from any peer, whatever its size. */
TRL_API int trl_topic_next(trl_node *node, uint64_t topic, int64_t timeout_ns,
                           struct trl_notification **notification);
TRL_API void trl_notification_release(struct trl_notification *notification);
/* A descriptor that is readable while a notification of the topic waits. The node owns it. */
TRL_API int trl_topic_fd(trl_node *node, uint64_t topic);
/* Copies out the oldest notification of topic 0, and returns its size. `peer_id` may be NULL. One
 * that does not fit gives TRL_ETOOBIG and stays. */
TRL_API int trl_next_notification(trl_node *node, void *payload, size_t capacity, uint64_t *peer_id,
                                  int64_t timeout_ns);
/* The descriptor of topic 0. */
TRL_API int trl_notification_fd(trl_node *node);

/* ---- Channels ------------------------------------------------------------------------------- */

#define TRL_ANY_TAG UINT64_MAX

/* Both ends of a connection open the same id, in any order; early messages wait. Ids from 2^63
 * up are kept for the library's own services. */
TRL_API int trl_channel_open(trl_peer *peer, uint64_t id, trl_channel **channel);
/* Cancels the channel's ops, drops its unread messages with a warning, and releases the handle. */
TRL_API void trl_channel_close(trl_channel *channel);
/* The same, but its unread messages wait for the next open. */
TRL_API void trl_channel_release(trl_channel *channel);

/*
 * Messages match in the order sent: each takes the oldest receive with its tag or TRL_ANY_TAG.
 * `data` lies in `region`, or is plain host memory if that is NULL. A small send ends once it is
 * copied; a large one once its receive has succeeded. A receive that is too small ends with
 * TRL_ETOOBIG, and the message stays for a larger one. Other small receives that were already
 * posted wait behind it.
 */
TRL_API int trl_send(trl_channel *channel, uint64_t tag, trl_region *region, const void *data,
                     uint64_t size, const struct trl_op_opts *opts, trl_op **op);
TRL_API int trl_recv(trl_channel *channel, uint64_t tag, trl_region *region, void *data,
                     uint64_t capacity, const struct trl_op_opts *opts, trl_op **op);

#ifdef __cplusplus
}
#endif

#endif
