/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The puller's side. A pull has readings, a reading that goes by digests has a feed from each rank,
 * and a feed has a window of pieces. Events only change their states. Each ends by calling
 * trl_pull_settle, which alone ends ops and frees what is idle.
 */
#pragma once

#include "services/model/models.h"

#define TRL_WINDOW 8

/* A rank's digests of the elements that others have too, in the catalog's order. */
struct trl_replicas {
    struct trl_talk talk;
    uint64_t *digests;
    size_t count, known;
    void (*heard)(struct trl_pull *pull); /* more digests have come */
};

/* Two ranks that have different bytes for the same elements of a weight. */
struct trl_conflict {
    bool differ;
    uint32_t ranks[2];
};

struct trl_rank {
    struct trl_talk talk;
    struct trl_pull *pull;
    uint64_t peer_id, given_run;
    struct trl_op_set probe;
    enum {
        TRL_RANK_PROBED,
        TRL_RANK_ABSENT, /* its node has no model exchange open */
        TRL_RANK_ASKED,
        TRL_RANK_PARKED,
        TRL_RANK_HELD,
        TRL_RANK_CONFIRMING,
        TRL_RANK_DONE,
    } state;
    struct trl_wire_open request;
    struct trl_wire_offer offer;
    struct trl_ticket *tickets; /* `about` follows them */
    struct trl_bytes about, manifest;
    bool fetching;
    int64_t renew_at;
    struct trl_replicas replicas;
};

struct trl_pull {
    struct trl_list entry;
    struct trl_models *models;
    enum {
        TRL_PULL_IS_OPENING,
        TRL_PULL_IS_OPEN,
        TRL_PULL_IS_CONFIRMING,
        TRL_PULL_IS_COMMITTING, /* between two rounds of a confirmation */
        TRL_PULL_IS_OVER,       /* it holds nothing, and `end` says why */
    } state;
    struct trl_service_op op; /* of the open, and then of each confirmation */
    struct trl_outcome end;
    char *name;
    struct trl_wire_open request;
    int64_t wait_until, linger_until;
    bool aligning;  /* the ranks have offered different versions */
    bool backs_off; /* they are in different runs, and will be asked again at the next tick */
    bool keeps;     /* the confirmation in progress has TRL_PULL_KEEP */
    char reason[TRL_ERROR_MAX]; /* why it is still opening */
    struct trl_job merge;
    struct trl_catalog *merging, *catalog;
    struct trl_conflict *conflicts; /* by weight, or NULL if there are none */
    struct trl_pull_info info;
    uint64_t turn;
    struct trl_list readings;
    struct trl_list commits; /* the job's own, while it is busy */
    struct trl_job commit;
    bool uncommitted;       /* some read has yet to reach its destinations */
    bool committed;         /* by the confirmation in progress, which can then no longer fail */
    int read_status;        /* of the first that has failed in a second copy */
    uint32_t confirm_flags; /* for the round after the commit */
    size_t rank_count;
    struct trl_rank ranks[];
};

struct trl_reading {
    struct trl_list entry;
    struct trl_pull *pull;
    struct trl_service_op op;
    struct trl_outcome outcome;
    uint32_t flags, op_flags;
    bool compares, stopped;
    struct trl_schedule schedule;
    struct trl_commit *commit; /* NULL if it reads in place; the pull's, once it has begun */
    struct trl_op_set reads;   /* of one that has no feeds */
    struct trl_list feeds;
    struct trl_loan loan; /* to its followers */
};

struct trl_piece {
    struct trl_feed *feed;
    uint64_t index, digest;
    enum {
        TRL_PIECE_WANTED,
        TRL_PIECE_READING,
        TRL_PIECE_DIGESTING,
        TRL_PIECE_DIGESTED,
        TRL_PIECE_RIGHT,
    } state;
    enum {
        TRL_FROM_BEFORE,
        TRL_FROM_RANK,
        TRL_FROM_LEADER
    } origin;
    size_t leader; /* its number, if it came from one */
    struct trl_op_set read;
    struct trl_job job;
};

/* The puller that a feed reads from. */
struct trl_leader {
    struct trl_talk talk;
    struct trl_wire_sharer *candidates;
    size_t count, tried, unreachable;
    struct trl_job dial;
    trl_peer *dialled;    /* the job's result */
    struct trl_runs runs; /* the feed's, as they lie at the leader; empty until it has said so */
    struct trl_ticket *tickets;
    uint64_t have;
    int64_t fed_at; /* when the feed last had no need of its next piece */
};

struct trl_feed {
    struct trl_talk talk; /* with the rank */
    struct trl_list entry;
    struct trl_reading *reading;
    struct trl_rank *rank;
    struct trl_runs runs;
    bool introduced; /* it knows whom to read from */
    uint64_t *digests;
    uint64_t pieces, known; /* digests, from the first */
    uint64_t have, begun;   /* the window's pieces lie between them */
    struct trl_piece window[TRL_WINDOW];
    struct trl_leader leader;
    struct trl_wire_sharer self;
    struct trl_list followers;
    int64_t told_at;
};

static inline trl_peer *trl_talk_peer(const struct trl_talk *talk)
{
    return talk->exchange.session->peer;
}

/* pull.c. It lets go of the version, and fails what is running. The first error counts. */
void trl_pull_fail(struct trl_pull *pull, struct trl_error error);
void trl_pull_settle(struct trl_pull *pull);
/* Takes the lock, if the pull holds its version. */
int trl_pull_enter(struct trl_pull *pull);
/* Returns whether it needs another tick. */
bool trl_puller_tick(struct trl_models *models);
void trl_puller_stop(struct trl_models *models, struct trl_error error);
/* It stays as it is for as long as the pull, so it may be read with no lock. */
int trl_pull_catalog(struct trl_pull *pull, const struct trl_catalog **catalog);

/* open.c */
void trl_opening_advance(struct trl_pull *pull);
void trl_opening_tick(struct trl_pull *pull, int64_t now);
void trl_rank_leave(struct trl_rank *rank);
void trl_rank_renew(struct trl_rank *rank, int64_t now);

/* fetch.c. Asks for the manifests that are missing, or else starts the pull's merge. */
int trl_manifests_learn(struct trl_pull *pull);
/* False if the frame is malformed. */
bool trl_manifest_take(struct trl_rank *rank, const struct trl_reader *frame);

/* agree.c. TRL_EAGAIN, and the pull's reason, if their offers may be of two runs. */
int trl_ranks_check_run(struct trl_pull *pull);
/* TRL_EAGAIN until the ranks have sent their digests. */
int trl_replicas_compare(struct trl_pull *pull, const struct trl_catalog *catalog,
                         void (*heard)(struct trl_pull *pull));
void trl_replicas_forget(struct trl_rank *rank);
/* Refuses slices of a weight whose replicas differ. The pull has opened, and it needs no lock. */
int trl_replicas_check(const struct trl_pull *pull, const struct trl_slice *slices, size_t count);

/* cache.c */
struct trl_catalog *trl_catalog_recall(struct trl_pull *pull);
void trl_catalog_keep(struct trl_models *models, struct trl_catalog *latest);
/* On the service's thread, with no lock held. The service keeps the connection for a while. */
int trl_sharer_dial(struct trl_models *models, const char *address, trl_peer **peer);
/* On the same thread, under the lock. */
void trl_sharers_trim(struct trl_models *models);
void trl_sharers_release(struct trl_models *models);
/* Drops a reference to the service, and its lock. The last frees it and its catalogs. */
void trl_models_unref(struct trl_models *models);

/* read.c. Stops its reads and its lending. An error fails its op, if that is still running. */
void trl_reading_stop(struct trl_reading *reading, struct trl_error error);
/* May free it. */
void trl_reading_settle(struct trl_reading *reading);
bool trl_reading_is_followed(const struct trl_reading *reading);

/* commit.c. Allocates a second copy for slices that the reading's schedule has checked, and takes
 * that schedule's regions. `diverted` gets the same slices, as they lie in the copy. Free
 * `reading->commit` even if this fails. All but trl_commit_add run with no lock held. */
int trl_commit_make(struct trl_reading *reading, const struct trl_slice *given, size_t count,
                    struct trl_slice *diverted);
void trl_commit_free(struct trl_commit *commit);
void trl_commit_add(struct trl_pull *pull, struct trl_commit *commit);
int trl_commits_run(struct trl_job *job);
void trl_commits_free(struct trl_list *commits);

/* feed.c */
int trl_feed_start(struct trl_reading *reading, struct trl_rank *rank, struct trl_runs runs);
void trl_feed_advance(struct trl_feed *feed);
void trl_feed_tick(struct trl_feed *feed, int64_t now);
void trl_feed_stop(struct trl_feed *feed);
bool trl_feed_is_idle(const struct trl_feed *feed);
void trl_feed_free(struct trl_feed *feed);

/* leader.c */
bool trl_leaders_learn(struct trl_feed *feed, struct trl_reader *frame);
/* Gives up the present one, if any. With none left, the feed reads from the rank. */
void trl_leader_replace(struct trl_feed *feed, const char *why);
void trl_leader_leave(struct trl_feed *feed);
void trl_leader_tick(struct trl_feed *feed, int64_t now);
static inline bool trl_feed_has_leader(const struct trl_feed *feed)
{
    return feed->leader.dial.busy || trl_talk_is_open(&feed->leader.talk);
}

/* follower.c */
bool trl_on_follow(struct trl_session *session, uint64_t id, struct trl_reader *frame);
void trl_followers_tell(struct trl_feed *feed);
void trl_followers_end(struct trl_feed *feed);
