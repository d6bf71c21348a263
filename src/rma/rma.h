/* SPDX-License-Identifier: Apache-2.0 */
/* One-sided transfers, as the layers above see them: grants, block lists, transfers,
 * notifications. */
#pragma once

#include <stdatomic.h>

#include "mem/bounce.h"
#include "op/op.h"
#include "rma/wire.h"

/* Bounce buffers, and the fragments that wait for one. */
struct trl_staging {
    struct trl_bounce_pool pool;
    struct trl_list waiting;
    struct trl_control_job supply;
};

struct trl_small_copies {
    struct trl_arena *slab; /* of their bounce buffers; NULL until one is needed */
    uint32_t taken;         /* bit n: buffer n */
    struct trl_list waiting, running;
    struct trl_control_job supply;
};

/* It exists while it has notifications or a descriptor. */
struct trl_topic {
    uint64_t id;
    struct trl_list entry;
    struct trl_inbox inbox;
};

/* A notification that has come. */
struct trl_kept {
    struct trl_notification public;
    struct trl_list entry;
    char payload[];
};

struct trl_rma {
    bool staging_due;        /* a waiting fragment may be able to get a bounce buffer */
    struct trl_list copying; /* fragments on a device's copy engine */
    struct trl_small_copies small;
    struct trl_map grants;
    uint32_t last_receive_grant;
    /* For this node's fragments and for those that it serves, so that neither starves the other. */
    struct trl_staging staging[2];
    struct trl_timer staging_retry;
    struct trl_list fenced; /* groups that have failed, and wait out their leases */
    struct trl_map topic_ids;
    struct trl_list topics;
    uint64_t notification_bytes;
    struct trl_core *core;
};

struct trl_rma_peer {
    struct trl_rma_path *paths; /* by index; NULL until the peer's hello */
    struct trl_list ready[2];   /* transfers with bytes left to cut: small, large */
    struct trl_list failing;    /* groups of which a member has failed */
    uint64_t turn;
    uint64_t frag_count;
    uint64_t orphans, orphan_writes;
    struct trl_timer orphan_timer;
    struct trl_timer batch_timer; /* while it is set, more of a batch of pulls is on its way */
    uint64_t bounces[2];          /* held from each pool */
    uint64_t last_request;
    struct trl_map requests, staged; /* fragments: ours that wait for a result, and the peer's */
    struct trl_map rkeys;
    struct trl_list rkey_list;
    struct trl_list ranges_wanted; /* rkeys */
    unsigned ranges_asked;         /* questions without an answer */
    struct trl_list grants;        /* that are bound to it */
    struct trl_list_cache *lists;
    bool has_mapped; /* some of the peer's device memory */
    struct {
        /* Notifications wait apart, so that a peer that leaves them unread holds up nothing
         * else. */
        struct trl_list waiting[2], sent;
        uint64_t asked, answered;
        uint64_t abandoned; /* the last write whose op has ended without its answer */
        uint64_t bytes;
        /* The part of `bytes` whose ops have ended without their answers, and the last of them. */
        uint64_t orphan_bytes, last_orphan;
    } inlined;
    struct {
        uint64_t used, held, owed;
    } notify_credit;
    struct trl_kept *partial; /* a long notification that is arriving */
    uint32_t partial_size;    /* so far */
    struct trl_peer *peer;
};

/* ---- Grants --------------------------------------------------------------------------------- */

enum trl_grant_state {
    TRL_GRANT_OPEN,
    TRL_GRANT_DRAINING, /* it takes no new request, and peers are letting go of its keys */
    TRL_GRANT_ENDED,
};

/* The ranges of a grant, from the start of the span that holds them. */
struct trl_scatter {
    struct trl_range span; /* in the region */
    uint64_t size;
    struct trl_range_set *set;
    size_t count;
    struct trl_range ranges[]; /* in the grant's order */
};

struct trl_grant {
    struct trl_core *core;
    uint64_t id;
    struct trl_view view;
    struct trl_scatter *scatter; /* NULL if it lends all of the view */
    uint8_t state, access, kind;
    bool pooled;
    bool brief; /* it serves one transfer, and is not worth a memory window */
    bool owner_flushes;
    struct trl_peer *peer; /* that it is bound to */
    struct trl_op *op;     /* a receive or a revoke, which ends when the grant has drained */
    /* For a receive's: bytes have landed in it. `staging` is why they were staged, or NULL. */
    void (*landed)(struct trl_op *op, struct trl_path *path, uint64_t bytes, const char *staging,
                   bool whole);
    struct trl_list region_entry, peer_entry;
    struct trl_list keys, frags;
    int64_t expires; /* 0 for never */
    struct trl_timer timer;
};

static inline const struct trl_range_set *trl_grant_set(const struct trl_grant *grant)
{
    return grant->scatter ? grant->scatter->set : NULL;
}

#define TRL_TICKET_VERSION 1

enum trl_ticket_flags {
    TRL_TICKET_POOLED = 1U << 0, /* a hint */
    TRL_TICKET_SCATTERED = 1U << 1,
};

struct TRL_BY_NAME trl_ticket {
    char magic[3];
    uint8_t version;
    uint16_t access;
    uint8_t kind;
    uint8_t flags;
    uint64_t incarnation, grant, size;
    uint64_t check;
};

/* grant.c */
int trl_grant_make(struct trl_region *region, const struct trl_grant_opts *opts,
                   struct trl_grant **out);
/* The same for scattered ranges, which it takes over whatever the outcome. */
int trl_grant_make_scattered(struct trl_region *region, struct trl_scatter *scatter,
                             struct trl_grant_opts opts, struct trl_grant **out);
int trl_grant_set_lifetime(struct trl_grant *grant, int64_t lifetime);
/* Grants the first `size` bytes of a receive's buffer to its peer. */
int trl_grant_for_receive(struct trl_op *recv, uint64_t size, struct trl_grant **out);
/* Sends its keys unasked, for the paths on which the peer will write. */
void trl_grant_push_keys(struct trl_grant *grant);
/* Ends it with the peers' help, or by force after TRL_DRAIN_MAX. True if that takes a while. */
bool trl_grant_drain(struct trl_grant *grant);
/* Ends it at once. `idle`: the peer is known to have nothing in flight, so no link need close. */
void trl_grant_end(struct trl_grant *grant, bool idle);
void trl_grant_free(struct trl_grant *grant, bool idle);
/* Takes the grant over, if it succeeds. */
int trl_revoke_post(struct trl_grant *grant, const struct trl_op_opts *opts,
                    struct trl_op **handle);
void trl_grants_evict(struct trl_region *region, bool force);

/* rkey.c. The entry that gathers a grant's keys, or NULL if memory ran out. `once`: it is a
 * receive's. */
struct trl_rkey *trl_rkey_hold(struct trl_peer *peer, uint64_t grant, bool once);
void trl_rkey_put(struct trl_peer *peer, struct trl_rkey *rkey, bool frag);
/* Its grant has ended, so no further fragment may start with it. */
void trl_rkey_revoke(struct trl_peer *peer, struct trl_rkey *rkey);
bool trl_rkey_has_failed(const struct trl_rkey *rkey);

/* scatter.c. Needs no lock. `limit` is the region's size, and free() releases the result. */
int trl_scatter_make(const struct trl_range *ranges, size_t count, uint64_t limit,
                     struct trl_scatter **out);

/* ticket.c */
void trl_ticket_write(const struct trl_grant *grant, struct trl_ticket *ticket);
int trl_ticket_read(const void *bytes, size_t size, struct trl_ticket *ticket);

/* ---- Transfers ------------------------------------------------------------------------------ */

/* A longer list is merged and sorted without the lock. */
#define TRL_LOCKED_BLOCKS_MAX 4096

struct trl_plan {
    atomic_uint refs;
    atomic_bool disjoint[2]; /* its remote ranges, and its local ones, are known not to overlap */
    bool recycled;           /* it is from the node's freelist, and used only under the lock */
    size_t count;
    uint64_t serial; /* of its first block, among all in this process; 0 if it serves one op */
    uint64_t bytes, local_end, remote_end;
    size_t runs[2]; /* of blocks that lie end to end: in its remote ranges, and its local ones */
    uint64_t given_bytes; /* before any overlap was dropped */
    struct trl_block blocks[];
};

/* What is left of a block list. */
struct trl_cursor {
    const struct trl_block *at, *end;
    uint64_t offset;
};

enum trl_xfer_state {
    TRL_XFER_NEW,
    TRL_XFER_MOVING, /* in fragments */
    TRL_XFER_MOVED,  /* all its bytes have landed */
    TRL_XFER_INLINE, /* it waits for the answer to its inline record */
};

/* An op that moves bytes to or from a peer's grant: a read, a write, or a large send. */
struct trl_xfer {
    struct trl_op op;
    uint8_t state;
    uint8_t remote_kind;
    bool moves_inline;
    bool source_pooled;
    bool may_read;     /* the grant allows it */
    bool stage_source; /* the reader could not map it */
    bool unpacked;     /* there was no bounce buffer to pack its blocks in */
    bool unannounced;  /* a send whose receive may not have heard of it yet */
    bool flushed;      /* a fragment of it needed a flush */
    bool scattered;    /* its grant is */
    uint32_t notify_size;
    struct trl_group *group; /* that it is a member of */
    uint64_t total;          /* bytes of the user's op */
    char *notify;            /* NULL for none, as opposed to an empty one */
    /* Its last fragment has landed. */
    void (*landed)(struct trl_xfer *xfer);
    struct trl_rkey *rkey;
    struct trl_plan *plan;
    uint64_t incarnation, grant;
    uint64_t moved;
    uint64_t paths;
    uint64_t preferred; /* rails */
    uint64_t recalled;  /* rails of fragments that it lost, which may have landed all the same */
    struct trl_cursor todo;
    struct trl_list frags, redo;

    /* Set where they come into use. */
    uint64_t inline_seq;
    uint64_t topic;
    uint32_t notify_sent; /* bytes of a long notification */
    struct trl_block one;
};

static inline struct trl_xfer *trl_xfer_of(const struct trl_op *op)
{
    return trl_container(op, struct trl_xfer, op);
}

struct trl_group {
    struct trl_xfer xfer;
    struct trl_list members;
    uint64_t uncut;       /* bytes that are in no fragment yet */
    int64_t lease;        /* of its fragments, if it is fenced */
    int64_t leased_until; /* by this side's clock, the end of leases that the peer has not ended */
    bool batched;         /* it has several members, whose GPU copies share a launch */
    bool withdrawing;     /* the end of its last member is not its own */
};

/* A notification to be posted. */
struct trl_notice {
    const void *payload;
    size_t size;
    /* Past TRL_INLINE_MAX, the caller's copy from malloc. NULL once an op has taken it. */
    char *copy;
};

/* plan.c. Needs no lock unless it is given a freelist. The blocks may lie unaligned. */
int trl_plan_make(struct trl_freelist *freelist, const void *blocks, size_t count,
                  struct trl_plan **out);
int trl_plan_make_strided(const struct trl_strided_block *blocks, size_t count,
                          struct trl_plan **out);
/* A reference to a plan that moves the same, and whose `local` or remote ranges do not overlap. */
int trl_plan_drop_overlap(struct trl_plan *plan, bool local, struct trl_plan **out);
void trl_plan_unref(struct trl_freelist *freelist, struct trl_plan *plan);

/* transfer.c. The structs are of full size. */
int trl_transfer_post(struct trl_peer *peer, enum trl_op_type type,
                      const struct trl_transfer *transfer, struct trl_notice *notice,
                      const struct trl_op_opts *opts, struct trl_op **handle);
/* group.c. The same for any number of transfers, and for every fenced write. */
int trl_group_post(struct trl_peer *peer, enum trl_op_type type,
                   const struct trl_transfer *transfers, size_t count, struct trl_notice *notice,
                   const struct trl_op_opts *opts, struct trl_op **handle);
#define TRL_RECEIVE_ENDED "the receive at %s was cancelled or passed its deadline"
/* Has a send write all of its buffer to a receive's grant. It then uses the three below. */
void trl_xfer_write_message(struct trl_xfer *xfer, uint32_t grant, unsigned kind, bool unannounced,
                            void (*landed)(struct trl_xfer *xfer));
static inline bool trl_xfer_is_checked(const struct trl_xfer *xfer)
{
    return xfer->op.flags & TRL_OP_CHECKSUM || xfer->op.peer->conn.checksum;
}

/* For a message that has landed: whether the receiver can tell so by counting the bytes. */
static inline bool trl_xfer_is_counted(const struct trl_xfer *xfer)
{
    return !xfer->flushed && !xfer->recalled && !trl_xfer_is_checked(xfer);
}

bool trl_xfer_progress(const struct trl_op *op, uint64_t *moved, uint64_t *total);
bool trl_xfer_withdraw(struct trl_op *op, bool force);
void trl_xfer_release(struct trl_op *op);

/* route.c. Why bytes for or from `view` were staged on the path. `remote_kind` may be
 * TRL_MEM_KINDS, if it is unknown. */
const char *trl_route_reason(const struct trl_view *view, const struct trl_path *path, bool reading,
                             unsigned remote_kind);

/* Whether what the path's NIC writes into the view is visible only after a flush. */
static inline bool trl_view_needs_flush(const struct trl_view *view, const struct trl_path *path)
{
    return trl_unlikely(view->arena->needs_flush) && trl_path_has(path, TRL_RAIL_PINS);
}

/* Whether a peer that writes into the grant has to flush. */
static inline bool trl_grant_needs_flush(const struct trl_grant *grant, const struct trl_path *path)
{
    return trl_view_needs_flush(&grant->view, path) && !grant->owner_flushes;
}

/* notification.c. The topic's oldest, or NULL. */
struct trl_kept *trl_notification_first(const struct trl_core *core, uint64_t topic);
/* Hands that one to the caller, as a block of the node's freelist. */
void trl_notification_take(struct trl_core *core, uint64_t topic, struct trl_kept *kept);
/* Finds or makes it. */
int trl_topic_get(struct trl_rma *rma, uint64_t id, struct trl_topic **out);

/* ---- Small messages in a device's memory ---------------------------------------------------- */

#define TRL_SMALL_COPY_MAX (64 * TRL_KIB)

/* `bytes` are what was copied, and last until it returns. A failure is in trl_last_error(). */
typedef void trl_small_copy_fn(struct trl_op *op, int status, const void *bytes);

struct trl_small_copy {
    struct trl_list entry;
    struct trl_op *op;
    trl_small_copy_fn *done;
    const void *from;
    uint32_t buffer_bit; /* 0 until it has started */
    struct trl_copy_engine *engine;
    struct trl_block block;
    struct trl_copy device;
};

/* small_copy.c. Stores `from`, which must last, in the op's buffer; or with NULL loads from there.
 * Unless this fails, `done` is called once, and later. */
int trl_small_copy_post(struct trl_op *op, const void *from, uint64_t size, trl_small_copy_fn *done,
                        struct trl_small_copy **out);
/* One that has not started ends now, with TRL_ECANCELLED. `force` waits for one that has. */
void trl_small_copy_withdraw(struct trl_small_copy *copy, bool force);

/* ---- rma.c: what the node calls ------------------------------------------------------------- */

int trl_rma_open(struct trl_core *core);
/* After the peers have ended. */
void trl_rma_stop(struct trl_core *core);
/* While the rails are still open. */
void trl_rma_close(struct trl_core *core);
void trl_rma_free(struct trl_core *core);
int trl_rma_peer_open(struct trl_peer *peer);
bool trl_rma_peer_greeted(struct trl_peer *peer);
/* Starts what can start, which adds to the stream; and, once that is flushed, posts to the
 * rails. */
void trl_rma_schedule(struct trl_peer *peer);
void trl_rma_post(struct trl_peer *peer);
/* Whether notifications or small transfers wait to start, or for their answers. */
bool trl_rma_is_sending(const struct trl_peer *peer);
/* As the upcall `closed`. */
bool trl_rma_link_closed(struct trl_path *path, bool was_up);
/* After its ops have ended. */
void trl_rma_peer_end(struct trl_peer *peer);
void trl_rma_peer_free(struct trl_peer *peer);
/* False if it is not one of this layer's, or is cut short. */
bool trl_rma_record(struct trl_peer *peer, const struct trl_record *record);
void trl_rma_work_done(struct trl_link *link, struct trl_work *work, int status);
void trl_rma_landed(struct trl_link *link, uint32_t imm, uint64_t bytes);
void trl_rma_key_exported(struct trl_key *exported);
void trl_rma_key_invalidated(struct trl_key *exported, bool shut);
int trl_rma_poll_copies(struct trl_rma *rma);
void trl_staging_feed(struct trl_rma *rma);

static inline bool trl_rma_is_copying(const struct trl_rma *rma)
{
    return !trl_list_empty(&rma->copying) || rma->small.taken;
}
