/* SPDX-License-Identifier: Apache-2.0 */
/* The same-host rail's state, and the functions that its files share. See docs/internals/shm.md. */
#pragma once

#include <pthread.h>
#include <stdalign.h>
#include <sys/types.h>

#include "base/error.h"
#include "base/loop.h"
#include "rail/rail.h"
#include "rail/shm/wire.h"

/* The threads that copy large host reads. */
struct trl_shm_copy_pool {
    pthread_mutex_t lock;
    pthread_cond_t posted, ended;
    struct trl_list todo, done;
    atomic_bool has_done;
    bool closing;
    unsigned started, unfinished;
    pthread_t *threads;
};

/* A peer's share, mapped for one device. */
struct trl_shm_view {
    struct trl_shm_view *next;
    unsigned index;
    bool usable;
    struct trl_mem mem;
};

struct trl_shm_unmapper {
    pthread_mutex_t lock; /* over `views` and `running` */
    struct trl_shm_view *views;
    bool running, joinable;
    pthread_t thread;
};

#define TRL_SHM_RECENT 16

struct trl_shm_rail {
    struct trl_rail base;
    /* Every poll visits the hot links, and only the next few of the cold ones. */
    struct trl_list hot, cold;
    struct trl_list unarmed; /* links whose peer may not ring the doorbell for its next packet */

    struct trl_list queued;  /* reads that have not started */
    struct trl_list copying; /* reads on a device's copy engine */
    uint64_t backlog;        /* bytes of host reads that are posted and have not ended */
    struct {
        const char *addr;
        uint64_t bytes;
    } recent[TRL_SHM_RECENT]; /* the destinations of the last large host reads */
    unsigned recent_count;
    struct trl_shm_copy_pool copy_pool;
    struct trl_shm_unmapper unmapper;

    uint64_t generation; /* of the last key; it spans links, so an old link's key never matches */
    _Atomic(struct trl_shm_reg *) retired; /* deregistered, and still shared with peers */
    /* A random word that no other process has at this address, not even a forked child. NULL if
     * peers may not use process_vm_readv. */
    uint64_t *canary;
    alignas(TRL_SHM_LINE) char packet[TRL_SHM_PACKET_MAX];
};

/* A peer's process, as process_vm_readv finds it. */
struct trl_shm_process {
    pid_t pid;
    uint64_t canary_addr, canary;
};

struct trl_shm_link {
    struct trl_link base;
    struct trl_shm_segment *own, *peer; /* `peer` is NULL until its hello */
    uint64_t rx_at, rx_reported;
    uint64_t tx_at, tx_consumed, tx_dirty_end;
    uint32_t answered_packet,
        answered_room;   /* the peer's wake-up requests that were last answered */
    uint32_t unanswered; /* packets sent since one came */
    uint32_t idle_polls;
    bool hot;
    bool blocked; /* a send was refused, so the core awaits the `writable` upcall */
    bool failed;
    struct trl_list entry, unarmed_entry;

    struct trl_watch socket;
    struct trl_watch listener; /* where the dialling side waits for the other to connect */
    uint8_t expected_cookie[16];
    struct trl_list ctrl_queue;
    int ctrl_error; /* the errno that made this end hang up */
    struct trl_shm_process process;

    struct {
        struct trl_shm_slot *extents[TRL_SHM_EXTENTS];
        struct trl_shm_key_handle *handles[TRL_SHM_EXTENTS], *free;
        unsigned extent_count;
        size_t used; /* of the last extent */
        uint64_t last_share;
        void *exports; /* a tsearch tree, by registration */
    } exported;

    struct {
        struct trl_shm_slot *extents[TRL_SHM_EXTENTS];
        unsigned extent_count, share_count;
        uint64_t last_share;
        void *shares;            /* a tsearch tree, by number */
        struct trl_list waiting; /* reads whose extent or share has not arrived yet */
        unsigned running;        /* reads that a worker is copying; under the copy pool's lock */
    } imported;
};

/* A range that the peer has exported. */
struct trl_shm_source {
    struct trl_shm_slot *slot;
    struct trl_shm_share *share; /* held; NULL if the range is not mapped here */
    char *base;                  /* the key's base: in that mapping, or else in the peer */
};

/* A read's state, kept in its work's scratch. */
struct __attribute__((may_alias)) trl_shm_read {
    struct trl_shm_link *link;
    struct trl_shm_source source;
    union {
        struct {
            int status;
            bool stream; /* bypass the cache */
        } host;
        struct {
            struct trl_copy_engine *engine;
            struct trl_copy copy;
        } device;
    };
};

_Static_assert(sizeof(struct trl_shm_read) <= sizeof(((struct trl_work *)0)->scratch), "no room");

static inline struct trl_shm_read *trl_shm_read_of(struct trl_work *work)
{
    return (struct trl_shm_read *)work->scratch;
}

static inline struct trl_shm_rail *trl_shm_rail(struct trl_rail *rail)
{
    return trl_container(rail, struct trl_shm_rail, base);
}

static inline struct trl_shm_link *trl_shm_link(struct trl_link *link)
{
    return trl_container(link, struct trl_shm_link, base);
}

static inline struct trl_shm_rail *trl_shm_rail_of(const struct trl_shm_link *link)
{
    return trl_shm_rail(link->base.rail);
}

static inline const struct trl_rail_env *trl_shm_env(const struct trl_shm_link *link)
{
    return link->base.rail->env;
}

/* An address in the peer. It is passed to the kernel, and never dereferenced. */
static inline char *trl_shm_remote_ptr(uint64_t addr)
{
    return (char *)(uintptr_t)addr; /* NOLINT(performance-no-int-to-ptr) */
}

extern const struct trl_rail_driver trl_rail_shm;

/* link.c: making and ending links. */
int trl_shm_offer(struct trl_rail *rail, const struct trl_route *route, struct trl_blob *blob,
                  struct trl_link **out);
int trl_shm_answer(struct trl_rail *rail, const struct trl_route *route,
                   const struct trl_blob *blob, struct trl_blob *answer, struct trl_link **out);
void trl_shm_disconnect(struct trl_link *base);
/* Handles the control messages that have arrived. Like trl_shm_fail, it makes upcalls. */
void trl_shm_ctrl_poll(struct trl_shm_link *link);
/* Tells the peer that this side cannot use process_vm_readv on it, and why. */
void trl_shm_refuse_ptrace(struct trl_shm_link *link);
const char *trl_shm_obstacle(const struct trl_link *base, bool reading, unsigned kind);
/* Delivers the packets that are left, then reports the link with trl_last_error(). */
void trl_shm_fail(struct trl_shm_link *link);

/* control.c: control messages, and the sealed memory that they carry. */
/* Sends now, or queues until the peer's hello has come and the socket has room. `share` may be
 * NULL; its descriptors are consumed. A message that cannot be sent shuts the socket down. */
void trl_shm_ctrl_send(struct trl_shm_link *link, struct trl_shm_ctrl_msg msg,
                       struct trl_share *share);
void trl_shm_ctrl_flush(struct trl_shm_link *link);
void trl_shm_ctrl_discard(struct trl_shm_link *link);
void trl_shm_doorbell(struct trl_shm_link *link);
/* Fills the descriptors and blob of `share`. TRL_EAGAIN if no message has arrived. */
int trl_shm_ctrl_receive(struct trl_shm_link *link, struct trl_shm_ctrl_msg *msg,
                         struct trl_share *share);
void trl_shm_close_fds(struct trl_share *share);
/* Maps new memory that only this process can write, and sends its descriptor with `msg`. */
int trl_shm_ctrl_send_memory(struct trl_shm_link *link, struct trl_shm_ctrl_msg msg, size_t size,
                             void **addr);
/* Maps what trl_shm_ctrl_send_memory sent. */
int trl_shm_map_memory(const struct trl_share *share, size_t size, void **addr);

/* packet.c: packets, and sleeping until there are some. */
int trl_shm_send(struct trl_link *base, const void *head, size_t head_size, const void *body,
                 size_t body_size);
/* Stops once `budget` bytes are taken. Returns how many packets it delivered, or TRL_EPROTO. */
int trl_shm_deliver(struct trl_shm_link *link, uint64_t budget);
/* Has the link polled every time, and armed anew before the next sleep. */
void trl_shm_activate(struct trl_shm_link *link);
int trl_shm_links_poll(struct trl_shm_rail *rail);
enum trl_arm_result trl_shm_links_arm(struct trl_shm_rail *rail);

/* export.c: this process's memory, as keys and shares. */
int trl_shm_reg(struct trl_rail *rail, const struct trl_mem *mem, void **out);
void trl_shm_dereg(struct trl_rail *base, void *handle);
int trl_shm_key_export(struct trl_link *base, const struct trl_span *span, unsigned access,
                       bool lasting, struct trl_key *key, void **out);
bool trl_shm_key_invalidate(struct trl_link *base, void *handle);
/* Has peers drop the shares of what has been deregistered. */
void trl_shm_drop_retired(struct trl_shm_rail *rail);
void trl_shm_exports_free(struct trl_shm_link *link);

/* import.c: the peer's keys and shares. */
/* Takes an extent, a share or a drop. Descriptors left in `share` are the caller's to close. */
int trl_shm_import(struct trl_shm_link *link, const struct trl_shm_ctrl_msg *msg,
                   struct trl_share *share);
/* Checks the work's key and blocks, and finds its source. TRL_EAGAIN: its extent or share is still
 * to come. */
int trl_shm_find_source(struct trl_shm_link *link, const struct trl_work *work,
                        struct trl_shm_source *source);
/* On any thread: TRL_OK if the key and the link were valid for all that was read so far. */
int trl_shm_recheck_key(struct trl_work *work);
void trl_shm_share_release(struct trl_shm_share *share);
void trl_shm_imports_free(struct trl_shm_link *link);

/* read.c: work, from `post` to `done`. */
int trl_shm_post(struct trl_link *base, struct trl_work *const *work, int count);
int trl_shm_reads_poll(struct trl_shm_rail *rail);
/* Forgets the link's reads, and waits for those that are moving. */
void trl_shm_reads_cancel(struct trl_shm_link *link);

/* copy.c: moving host memory, on any thread. */
/* Whether process_vm_readv reaches the process: 0 or an errno. */
int trl_shm_probe(const struct trl_shm_process *process);
/* Leaves the result in the read's host.status. */
void trl_shm_copy(struct trl_work *work);
/* Returns the final status of a copy, of any kind of memory, that ended with `status`. If the key
 * was invalidated meanwhile, the first `landed` bytes may be ones that the owner stored later, and
 * are erased. */
int trl_shm_copied(struct trl_work *work, int status, uint64_t landed);

/* unmapper.c: unmapping device memory outside the node's lock. */
/* Unmaps and frees the view, now or soon. */
void trl_shm_unmapper_submit(struct trl_shm_unmapper *unmapper, struct trl_shm_view *view);
void trl_shm_unmapper_wait(struct trl_shm_unmapper *unmapper);

/* copy_pool.c: the threads for large host reads. */
void trl_shm_copy_pool_init(struct trl_shm_copy_pool *pool);
void trl_shm_copy_pool_close(struct trl_shm_copy_pool *pool);
/* False if there is no thread to take it. */
bool trl_shm_copy_pool_submit(struct trl_shm_rail *rail, struct trl_work *work);
/* Moves the reads that have been copied to `out`. */
void trl_shm_copy_pool_collect(struct trl_shm_copy_pool *pool, struct trl_list *out);
/* Moves all of the link's reads to `out`, once no worker is copying one, and counts them. */
unsigned trl_shm_copy_pool_withdraw(struct trl_shm_copy_pool *pool, struct trl_shm_link *link,
                                    struct trl_list *out);

/* Moves the link's reads from one list to another, and returns how many. */
static inline unsigned trl_shm_reads_move(struct trl_list *to, struct trl_list *from,
                                          const struct trl_shm_link *link)
{
    unsigned count = 0;
    trl_list_each (work, from, struct trl_work, entry) {
        if (trl_shm_read_of(work)->link == link) {
            trl_list_move(to, &work->entry);
            count++;
        }
    }
    return count;
}
