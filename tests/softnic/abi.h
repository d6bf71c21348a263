/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What passes between the stand-in libraries and the fabric. Control verbs are messages on a
 * socket, one for each open device. Queues are rings in one arena, which every process maps.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>

#include "base/util.h"

#define SN_SOCKET_VARIABLE "SOFTNIC_SOCKET"
#define SN_ARENA_SIZE (16 * TRL_GIB) /* sparse */
#define SN_BELLS (1U << 18)          /* and so many queue pairs */
#define SN_CHUNK_MAX (128 * TRL_KIB) /* what a request moves at a time */
#define SN_SGE_MAX 30
#define SN_SCATTER_MAX 32
#define SN_GID_PAGE 16
#define SN_TEXT_MAX 512
#define SN_FOREVER INT64_MAX
#define SN_GPUS_MAX 16
#define SN_NIC_PAGE 40

/* ---- The arena ------------------------------------------------------------------------------ */

/* At offset 0. A bit for each queue pair, and one for each word of those. Ringing takes no lock,
 * so a process may be stopped or killed at any point in it. */
struct sn_bells {
    atomic_bool asleep; /* the fabric needs SN_WAKE */
    _Atomic uint64_t words[SN_BELLS / 64 / 64];
    _Atomic uint64_t bits[SN_BELLS / 64];
};

/* One for each open device. */
struct sn_status {
    atomic_bool misused;
    _Atomic uint64_t copies_done;
    atomic_uint answers; /* times that stalled firmware has been told to answer */
};

struct sn_ring {
    _Atomic uint64_t head; /* entries written */
    _Atomic uint64_t tail; /* completions polled; or receives that ended with no completion */
    atomic_uint armed;     /* enum sn_arming */
    atomic_bool flushing;  /* the fabric wants the doorbell when the owner next uses it */
    uint32_t depth, stride;
    uint64_t entries[];
};

enum sn_arming {
    SN_UNARMED,
    SN_ARMED_SOLICITED,
    SN_ARMED
};

static inline void *sn_entry(struct sn_ring *ring, uint64_t number)
{
    return (char *)ring->entries + number % ring->depth * ring->stride;
}

struct sn_wqe {
    uint64_t wr_id, length;
    uint64_t remote_addr; /* or the start of a window */
    uint32_t opcode, flags, imm, rkey;
    uint32_t bind_lkey, bind_access;
    uint32_t count;
    struct ibv_sge sges[]; /* or the inline data */
};

struct sn_cqe {
    struct ibv_wc wc;
    uint64_t qp;      /* its cookie, or 0 once it is destroyed */
    uint64_t retires; /* the send queue's entries up to here; 0 for a receive */
    uint64_t copies;  /* to a GPU, which must be done before anyone sees this */
    uint64_t scatter_addr;
    uint32_t scatter_size;
    uint8_t scatter[SN_SCATTER_MAX];
};

/* A copy between the arena and CUDA memory, for the owning process. The answer is an int. */
struct sn_copy {
    uint64_t addr, offset;
    uint32_t size;
    uint16_t gpu, to_gpu;
};

/* ---- libfabric's endpoints ------------------------------------------------------------------ */

enum sn_provider {
    SN_VERBS,
    SN_EFA,
    SN_EFA_DIRECT, /* of a domain; its NIC is SN_EFA */
    SN_CXI
};

union sn_address {
    struct {
        uint64_t qkey : 32, number : 12, nic : 8, host : 12;
    };
    uint64_t bits;
};
#define SN_ANYONE UINT64_MAX

enum sn_action {
    SN_SEND,
    SN_WRITE,
    SN_READ,
    SN_RECEIVE,
    SN_CANCEL,
    SN_WRITTEN /* only in a completion */
};

/* With no key it is the provider that reaches the memory, and `addr` is the owner's address. */
struct sn_piece {
    uint64_t addr, size;
    uint32_t key;
    uint16_t memory, gpu;
};

/* It takes as many entries of its endpoint's ring as it needs. */
struct sn_post {
    uint8_t action, count;
    bool tagged, has_data, until_delivered, silent, injected, looked_up;
    uint64_t context, serial, size, data;
    union sn_address peer;
    uint64_t tag, ignore, remote_addr, key;
    struct sn_piece pieces[]; /* or the injected bytes */
};

static inline size_t sn_post_size(const struct sn_post *post)
{
    return sizeof(*post) + (post->injected ? post->size : post->count * sizeof(struct sn_piece));
}

enum sn_outcome {
    SN_DONE,
    SN_CANCELLED,
    SN_TRUNCATED,
    SN_OVERFILLED, /* a receive, where the NIC cannot truncate */
    SN_TOO_LONG,   /* and its send */
    SN_DEVICE_FAILED,
    SN_BAD_ADDRESS_HANDLE,
    SN_BAD_LOCAL_KEY,
    SN_BAD_REMOTE_KEY,
    SN_NO_ENDPOINT,
    SN_OTHER_VNI,
    SN_NOT_READY,
    SN_UNKNOWN_PEER,
    SN_UNRESPONSIVE,
    SN_UNREACHABLE,
    SN_SENDER_ABORTED,
    SN_PEER_USED_BAD_KEY, /* for the event queue */
    SN_OUTCOMES
};

struct sn_completion {
    uint8_t action, outcome;
    bool tagged, has_data, used_receive;
    bool silent, forgotten; /* not reported if it succeeded; not reported at all */
    uint64_t endpoint;      /* its cookie */
    uint64_t context, serial, size, excess, data, tag, copies;
    union sn_address peer;
};

/* ---- Messages ------------------------------------------------------------------------------- */

enum sn_op {
    SN_WAKE, /* one byte, and no answer */
    SN_COMMAND,
    SN_ARENA,
    SN_DEVICE,
    SN_RESOLVE,
    SN_OPEN,
    SN_MISUSE,
    SN_QUERY_DEVICE,
    SN_QUERY_PORT,
    SN_QUERY_GIDS,
    SN_QUERY_PKEY,
    SN_CREATE_CHANNEL,
    SN_GET_EVENT,
    SN_COPIER,
    SN_ALLOC_PD,
    SN_REG_MR,
    SN_ALLOC_MW,
    SN_CREATE_CQ,
    SN_CREATE_SRQ,
    SN_SRQ_LIMIT,
    SN_CREATE_QP,
    SN_MODIFY_QP,
    SN_QUERY_QP,
    SN_ECE,
    SN_DESTROY,
    SN_LIST_NICS,
    SN_CREATE_QUEUE,
    SN_CREATE_ENDPOINT,
    SN_COUNT_UNSENT,
    SN_INSERT_ADDRESS,
    SN_REMOVE_ADDRESS,
    SN_BIND_KEY,
    SN_OPS
};

enum sn_memory {
    SN_HOST,
    SN_EMULATED,
    SN_CUDA
};

struct sn_device {
    uint32_t host, index, count;
    uint8_t provider;
    bool mlx5, data_direct, discard;
    uint64_t guid;
    char name[IBV_SYSFS_NAME_MAX];
    char pci_path[96]; /* below the root of sysfs */
    char sysfs[IBV_SYSFS_NAME_MAX * 2];
};

struct sn_reg {
    uint64_t addr, iova, size;
    uint64_t export_id, export_size; /* of a dma-buf */
    uint64_t memlock;                /* the process's limit */
    uint32_t access, memory, gpu;
    bool data_direct;
    bool staged; /* the NIC cannot reach it, and the provider copies with CUDA */
};

struct sn_queue {
    struct ibv_qp_cap cap; /* a completion queue's size is max_recv_wr */
    uint32_t send_cq, recv_cq, srq, limit, bell;
    bool signal_all, no_scatter, set_limit;
    uint64_t send_ring, recv_ring;
};

struct sn_nic {
    uint8_t provider, index, bus, slot;
    uint16_t gbps, part, endpoints;
    uint8_t ordinal; /* among its provider's */
    bool up : 1, reads : 1, writes : 1, in_order : 1, unsolicited : 1;
    bool hmem : 1, peer_access : 1, gdrcopy : 1;
};

/* What an endpoint's info and options have made of it. */
struct sn_endpoint {
    uint8_t provider;
    bool ordered, writes_take_receives, homogeneous, shm, emulated_reads, emulated_writes;
    bool may_call_cuda, pins_with_cuda, in_order, low_latency, rnr_fails;
    uint16_t vni;
    uint32_t send_queue, receive_queue;
    /* The answer. */
    uint32_t bell, again;
    uint64_t ring;
    union sn_address address;
};

/* A request, and then its answer. Either may come with a descriptor. */
struct sn_message {
    uint32_t op;
    int32_t error;
    pid_t pid;       /* of the sender */
    uint32_t handle; /* the object; in a request to create one, its protection domain or channel */
    uint32_t number; /* a port, mask, key, queue pair number, event type or count */
    uint64_t cookie; /* the library's own object */
    int64_t wait;    /* the call takes this much longer */
    union {
        char text[SN_TEXT_MAX];
        uint64_t value;
        struct sn_device device;
        struct ibv_device_attr device_attr;
        struct {
            struct ibv_port_attr attr;
            uint32_t speed;
        } port;
        struct {
            uint32_t skip, count;
            struct ibv_gid_entry entries[SN_GID_PAGE];
        } gids;
        struct {
            union ibv_gid from, to;
            uint8_t traffic_class;
        } route;
        struct sn_reg reg;
        struct sn_queue queue;
        struct ibv_qp_attr qp_attr;
        struct ibv_ece ece;
        struct {
            uint32_t host, next, count, release;
            struct sn_nic entries[SN_NIC_PAGE];
        } nics;
        struct sn_endpoint endpoint;
        struct {
            uint32_t endpoint;
            uint64_t key;
        } binding;
    };
};

/* These give -1 or false on failure. `fd` is -1, or NULL, for none. */
int sn_connect(void);
bool sn_send(int socket, const void *message, size_t size, int fd);
ssize_t sn_receive(int socket, void *message, size_t size, int *fd);
/* Replaces the message with its answer, and returns its error. */
int sn_exchange(int socket, struct sn_message *message, int fd, int *answer_fd);
/* The same, on a connection of its own. */
int sn_ask(struct sn_message *message, int *answer_fd);
/* The host that this process is on at present. */
uint32_t sn_host(void);
int64_t sn_now(void);
