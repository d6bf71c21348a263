/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the core asks of a rail. The shape is RDMA's: register memory, export a key for a range,
 * post batches of reads and writes, poll for completions. TCP and shared memory imitate it.
 *
 * A link is one connection of one rail to one peer. It has two queues that never wait for each
 * other: packets, which are small, reliable and ordered, and work, which is unordered. A rail knows
 * nothing of grants, deadlines, retries or striping. When a link fails, or its work must be
 * stopped, the core resets it: it closes the link and makes a new one.
 *
 * Every slot and every upcall runs under the node's lock, on any thread, except `reg` and `dereg`.
 * No slot waits for a peer, and slow work goes into a job. Upcalls are made only from `poll`, the
 * rail's loop callbacks and its jobs, and during one the core calls nothing but `key_export`,
 * `key_invalidate` and `detach`.
 *
 * Slots report failure through trl_fail. Whatever came from a peer is checked before it is used.
 */
#pragma once

#include "base/control.h"
#include "base/listener.h"
#include "base/net.h"
#include "base/nic.h"
#include "base/ranges.h"
#include "base/settings.h"
#include "mem/mem.h"

struct trl_loop;
struct trl_rail;

/* These numbers cross the wire, and rank the rails: the lowest that works is used. */
enum trl_rail_type {
    TRL_RAIL_SHM = 10,
    TRL_RAIL_VERBS = 20,
    TRL_RAIL_OFI = 30,
    TRL_RAIL_TCP = 40
};

/* A rail's own description of an address or a connection, carried to the peer by the core. */
struct trl_blob {
    uint32_t size;
    uint8_t bytes[220];
};

/* The first member of each rail's own link. */
struct trl_link {
    struct trl_rail *rail;
    void *owner; /* the core's */
};

/* The way to a peer's rail. */
struct trl_route {
    const struct trl_blob *address; /* that rail's `address` */
    /* Where the handshake reached the peer's listener. Its port means nothing on the side that
     * was dialled. */
    struct trl_endpoint endpoint;
    uint16_t traffic_class; /* that the dialler's user asked for, plus 1; or 0 */
};

/* What a peer needs in order to reach an exported range: byte n of it is at `base` + n. */
struct trl_key {
    uint64_t id;
    uint64_t base;
};

/* A registered or plain range, as a rail sees it. */
struct trl_span {
    const struct trl_mem *mem; /* what `reg` was given; it contains the range */
    void *reg;                 /* from `reg`; NULL for memory that was not registered */
    char *addr;
    uint64_t size;
    /* For `key_export`, if not NULL: the only parts that the peer may reach. It outlasts the key. A
     * rail whose CPU serves the peer refuses the rest. */
    const struct trl_range_set *set;
};

enum trl_opcode {
    TRL_WORK_READ,
    TRL_WORK_WRITE,
    TRL_WORK_WRITE_IMM
};

/* The rail owns a work and its blocks from `post` until the `done` upcall or the link's close. */
struct TRL_BY_NAME trl_work {
    enum trl_opcode opcode;
    uint32_t imm;                   /* TRL_WORK_WRITE_IMM, which has one block */
    struct trl_span local;          /* block.local counts from its address */
    struct trl_key key;             /* block.remote counts from its base */
    const struct trl_block *blocks; /* at least one, and none is empty */
    uint32_t count;
    uint64_t bytes;
    /* For a write on a TRL_RAIL_EARLY_ACK rail: it is done only once it is known to have landed. */
    bool prove;
    /* The destination is a device that sees a NIC's writes only once that NIC has read from it. The
     * work is done only after such a read, which a write's key then allows. */
    bool flush;
    /* For a read on a TRL_RAIL_LEASES rail, if not 0: no copy to `local` starts from this time on,
     * by trl_now. */
    int64_t until;
    bool batched;          /* as in struct trl_copy */
    uint64_t list;         /* as in struct trl_copy */
    uint64_t reach;        /* with a `list`: no block ends beyond this, under the key */
    struct trl_list entry; /* free for the rail's use, like `scratch` */
    uint64_t scratch[14];
};

struct trl_upcalls {
    /* The offer or answer of a link that was TRL_LINK_PENDING. */
    void (*prepared)(struct trl_link *link, const struct trl_blob *blob);
    /* The bytes may be unaligned, and are valid only during the call. */
    void (*packet)(struct trl_link *link, const void *data, size_t size);
    /* `send` and `post` are worth trying again. Owed after each refusal by `send`. */
    void (*writable)(struct trl_link *link);
    /*
     * The work has ended. TRL_OK: every byte has landed. TRL_EREVOKED: the key is dead or does
     * not cover it. TRL_EFAULT: memory at either end is not mapped. TRL_EDEADLINE: `until` has
     * come. TRL_ENOTSUP: nothing moved, since this side cannot map the source after all; the core
     * then has it staged. For any other trouble, leave the work alone and call `failed`. Unless the
     * rail is TRL_RAIL_SOFT, the core answers a transfer's first TRL_EREVOKED by resetting the link
     * and asking the key's owner.
     */
    void (*done)(struct trl_link *link, struct trl_work *work, int status);
    /* All of a peer's TRL_WORK_WRITE_IMM has landed here. */
    void (*landed)(struct trl_link *link, uint32_t imm, uint64_t bytes);
    /* A key that was TRL_KEY_PENDING has been filled in, unless it was invalidated first. */
    void (*key_exported)(struct trl_key *key);
    /* Such a key has ended. `shut` is what `key_invalidate` returns for other keys. */
    void (*key_invalidated)(struct trl_key *key, bool shut);
    /* `stop` has done its work. */
    void (*stopped)(struct trl_link *link);
    /* The link is broken, and the core will close it. Repeats are harmless. With no reason, the
     * rail only needs it reset, and that is not held against it. */
    void (*failed)(struct trl_link *link, const char *reason);
};

/* What a node provides to its rails. It outlives them. */
struct trl_rail_env {
    const struct trl_settings *settings;
    const struct trl_upcalls *up;
    struct trl_loop *loop;
    struct trl_listener *listener; /* the node's own port */
    /* For a rail's own port: takes a peer that has lost its way to the node's. */
    trl_caller_fn *redialled;
    void *node;
    struct trl_runner *runner;
    struct trl_copy_engines *copy_engines;
};

enum trl_rail_flags {
    /* The peer's CPU serves all work, so a small op may as well go inline in a packet. */
    TRL_RAIL_SOFT = 1U << 0,
    /* It only reads, between memory of one kind. To write, the core has the peer read. */
    TRL_RAIL_PULL_ONLY = 1U << 1,
    /* It reaches only memory that `reg` has accepted, and that locks the pages. */
    TRL_RAIL_PINS = 1U << 2,
    /* Its links may stay open and silent when the peer's process dies. */
    TRL_RAIL_NO_HANGUP = 1U << 3,
    /* The stream moves on to the next rail whenever all of it has been acknowledged. */
    TRL_RAIL_IN_TURN = 1U << 4,
    /* Even an empty message waits for its receive. `eager_max` is 0. */
    TRL_RAIL_NEVER_EAGER = 1U << 5,
    /* The peer's NIC acknowledges a write before its bytes are in memory, and another NIC's packet
     * may overtake them. */
    TRL_RAIL_EARLY_ACK = 1U << 6,
    /* Each of a host's NICs may be on a network of its own, with no route to the others. */
    TRL_RAIL_OWN_NETWORK = 1U << 7,
    /* Its links share endpoints and keys, and closing one may take a while and reset others. So the
     * core stops a link first wherever it can wait, and invalidates only keys that are idle. */
    TRL_RAIL_SHARED = 1U << 8,
    /* It obeys a work's `until`. */
    TRL_RAIL_LEASES = 1U << 9,
};

/* How the core cuts ops into work for one link. */
struct trl_rail_pace {
    uint64_t frag_min;    /* an op is not cut into fragments smaller than this */
    uint64_t frag_max;    /* bytes in one work */
    uint64_t window;      /* bytes in flight that keep the link busy */
    uint32_t blocks;      /* blocks in one work */
    uint32_t concurrency; /* works that move at the same time */
};

#define TRL_PACKET_HEAD 24
#define TRL_PACKET_MIN 1024

struct TRL_BY_NAME trl_rail_caps {
    uint32_t flags;
    uint32_t kinds;      /* bit n: it can reach memory of kind n */
    uint32_t packet_max; /* head and body; at least TRL_PACKET_MIN, and the same on every host */
    uint32_t eager_max;  /* up to this size a copy beats a zero-copy transfer; at most 64 KiB */
    uint32_t plain_eager_max; /* if it is higher for host memory outside the pools */
    /* On a soft rail, the largest read or write that goes inline; and the largest from a pool. */
    uint32_t inline_max, pool_write_max, pool_read_max;
    struct trl_rail_pace host, device; /* by the memory that the work touches */
    int numa_node;                     /* -1 if unknown */
    /* For a NIC whose one retransmission takes long: the link timeouts for which a link may stand
     * still, at least. */
    uint32_t patience;
    int64_t setup_time; /* that the rail may spend looking for the peer */
    /* For a link that never comes up, if there is a likelier cause than the MTU. */
    const char *advice;
};

enum trl_arm_result {
    TRL_RAIL_ASLEEP, /* a descriptor in the loop, or trl_loop_wake, will announce the next event */
    TRL_RAIL_BUSY,   /* poll again: an event waits, or will come soon and unannounced */
};

/* Bytes that have crossed a link. Only their change means anything. */
struct trl_progress {
    uint64_t work;    /* either side's, in either direction */
    uint64_t packets; /* inbound */
};

/* From `reach`, this or more: the rail knows a route, and does not merely hope for one. */
#define TRL_REACH_ROUTED 16
/* From `offer` or `answer`: the link exists, and `prepared` or `failed` will follow. */
#define TRL_LINK_PENDING 1
/* From `key_export`, for a lasting key. The device makes and ends that key, and an upcall tells of
 * each step. */
#define TRL_KEY_PENDING 1

struct trl_rail_ops {
    /* All links are closed and all memory is deregistered by then. */
    void (*close)(struct trl_rail *rail);

    /* How well this rail suits a peer's rail of the same type: above 0, higher being better, or a
     * failure that says why not at all. The core pairs the best first, and tries others if a pair
     * never answers. Sends nothing. */
    int (*reach)(struct trl_rail *rail, const struct trl_route *route);
    /* Optional. Where the peer's rail passes handshakes to `redialled`, if it does. */
    bool (*port)(struct trl_rail *rail, const struct trl_route *route, struct trl_endpoint *port);
    /* The dialling side calls `offer`, the other side `answer`, and the first side `join`. The
     * core then proves the link with packets, and times it out itself. Upcalls may begin as soon
     * as the slot that made the link has returned. */
    int (*offer)(struct trl_rail *rail, const struct trl_route *route, struct trl_blob *offer,
                 struct trl_link **link);
    int (*answer)(struct trl_rail *rail, const struct trl_route *route,
                  const struct trl_blob *offer, struct trl_blob *answer, struct trl_link **link);
    int (*join)(struct trl_link *link, const struct trl_blob *answer);
    /* Optional. Starts the slow part of `disconnect`, which follows `stopped`, or comes sooner if
     * the core cannot wait. The link takes no more packets or work. */
    void (*stop)(struct trl_link *link);
    /* When this returns, nothing posted on this link by either side touches this process's memory,
     * no read of it that is still running succeeds, the link's keys and work are forgotten, and no
     * upcall names it. Legal in any state. */
    void (*disconnect)(struct trl_link *link);

    /* Optional, and called with or without the lock, since registering can take seconds. `mem`
     * stays valid until `dereg`; by then its keys are invalidated and no work uses it. TRL_ENOTSUP
     * means that the memory must be staged. A limit that was hit gives TRL_ELIMIT and is named. */
    int (*reg)(struct trl_rail *rail, const struct trl_mem *mem, void **reg);
    void (*dereg)(struct trl_rail *rail, void *reg);
    /* Lets the link's peer reach `span` (never empty) with enum trl_access. A `lasting` key is a
     * grant's, and is worth a memory window; others serve one transfer and must be cheap.
     * TRL_ENOTSUP means that the memory must be staged. */
    int (*key_export)(struct trl_link *link, const struct trl_span *span, unsigned access,
                      bool lasting, struct trl_key *key, void **handle);
    /* Optional, for a rail whose CPU serves the peer. Refuses the key once trl_now reaches `until`,
     * or never if that is 0. A timer would not do: work that waited out a pause of this process is
     * served before any timer fires. */
    void (*key_limit)(void *handle, int64_t until);
    /* Ends a key; `handle` is what `key_export` stored. True if that alone has stopped all access
     * under it, as `disconnect` would. Otherwise the core resets the link, unless it knows that the
     * key is idle. */
    bool (*key_invalidate)(struct trl_link *link, void *handle);
    /* Optional, for a TRL_RAIL_PULL_ONLY rail. Why this side (if `reading`) or the peer cannot read
     * the other's memory of that kind, with the cure; or NULL if nothing is known against it. */
    const char *(*obstacle)(const struct trl_link *link, bool reading, unsigned kind);

    /* Copies the head, of TRL_PACKET_HEAD bytes, and the body into one packet. TRL_EAGAIN if there
     * is no room, or no connection yet; any other failure breaks the link. */
    int (*send)(struct trl_link *link, const void *head, size_t head_size, const void *body,
                size_t body_size);
    /* Takes a prefix of the batch and returns its length. The core offers the rest again after
     * the link's next `done` or `writable`. A failure breaks the link. */
    int (*post)(struct trl_link *link, struct trl_work *const *work, int count);
    /* Optional. True if the rail will not touch the work's local memory again. It still reports the
     * work's end, and the rest of a write may land as zeros. */
    bool (*detach)(struct trl_link *link, struct trl_work *work);
    /* Optional, for a rail that can see bytes move before a whole work or packet has. */
    struct trl_progress (*progress)(struct trl_link *link);
    /* Does a bounded amount of work and returns how many events it handled. Called in a tight
     * loop while the rail has links. */
    int (*poll)(struct trl_rail *rail);
    /* The node is about to sleep, or is asleep and has just been given work. */
    enum trl_arm_result (*arm)(struct trl_rail *rail);
};

/* The first member of each rail's own state. */
struct trl_rail {
    const struct trl_rail_ops *ops;
    const struct trl_rail_env *env;
    struct trl_rail_caps caps;
    struct trl_blob address;
    struct trl_nic nic; /* zeroed where nothing is known */
    /* Work that the rail's own threads are moving. While there is any, waiters leave them the
     * cores instead of spinning. Changed under the lock. */
    unsigned offloaded;
    char detail[192];
};

/* One rail that a driver found: open, or NULL with the cause and the cure in trl_last_error(). */
typedef void trl_rail_found_fn(void *context, const char *name, struct trl_rail *rail);

struct trl_rail_driver {
    const char *name;
    enum trl_rail_type type;
    /* `selector` is what follows "name:" in a rail list, or NULL for all that the machine has.
     * Calls `found` at least once. Starts no thread until there is work for it. */
    void (*open)(const struct trl_rail_env *env, const char *selector, trl_rail_found_fn *found,
                 void *context);
};

/* Best first, ending with NULL. */
extern const struct trl_rail_driver *trl_rail_drivers[]; /* only the fuzzers change it */
