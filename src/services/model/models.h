/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the model exchange's two sides have in common. All of it runs under the service's lock, on
 * the thread that drives the node, except jobs: digests, merges, dialling and the user's checks go
 * to a thread of the service's own, which starts with the first of them.
 */
#pragma once

#include "rma/rma.h"
#include "services/common/service.h"
#include "services/model/catalog.h"

/* A holder or a leader that says nothing for this long is given up. One that is alive speaks four
 * times in that time. */
#define TRL_LEASE TRL_SEC
#define TRL_BEAT (TRL_LEASE / 4)

struct trl_models {
    struct trl_service service;
    unsigned refs; /* the handle and each pull */
    uint64_t last_id, pull_count;
    size_t pending; /* jobs, and sets with ops in flight */
    struct trl_service_op ticker;
    struct trl_list jobs;
    pthread_cond_t work;
    pthread_t thread;
    bool has_thread, thread_ends;
    /* The publisher's. */
    struct trl_list names, parked;
    uint64_t stream_bytes;
    /* The puller's. The last two have the most recently used at the end. */
    struct trl_list pulls, catalogs, dialled;
};

/* ---- talk.c --------------------------------------------------------------------------------- */

/* One side of an exchange. */
struct trl_talk {
    struct trl_exchange exchange;
    /* False if the frame is malformed. NULL if none is expected. */
    bool (*hear)(struct trl_talk *talk, uint32_t kind, struct trl_reader *frame);
    /* The other side has ended it, or is lost. It has left its session by then. */
    void (*ended)(struct trl_talk *talk, struct trl_error error);
    int64_t heard;
};

/* What is known of a peer, for as long as its session lasts. */
struct trl_contact {
    struct trl_talk talk;
    bool serves; /* it has the service open */
    bool asks;   /* it knows that this node has, and must be told of the close */
    struct trl_list workers;
    size_t worker_count;
};

struct trl_worker_record {
    struct trl_list entry;
    const struct trl_name *name;
    uint64_t run;
    int64_t version;
    char label[TRL_LABEL_MAX];
};

static inline struct trl_models *trl_models_of(const struct trl_session *session)
{
    return trl_container(session->service, struct trl_models, service);
}

static inline bool trl_talk_is_open(const struct trl_talk *talk)
{
    return talk->exchange.session;
}

static inline size_t trl_reader_left(const struct trl_reader *reader)
{
    return (size_t)(reader->end - reader->at);
}

int trl_talk_begin(struct trl_talk *talk, struct trl_session *session);
int trl_talk_accept(struct trl_talk *talk, struct trl_session *session, uint64_t id);
/* A frame that cannot be sent ends the connection. */
void trl_talk_send(struct trl_talk *talk, uint32_t kind, const struct trl_bytes *parts,
                   size_t count);
#define trl_talk_say(talk, kind, ...)                                                              \
    trl_talk_send(talk, kind, (const struct trl_bytes[]){__VA_ARGS__},                             \
                  TRL_COUNT(((const struct trl_bytes[]){__VA_ARGS__})))
/* Tells the other side, if it is still open. `ended` is not called. */
void trl_talk_leave(struct trl_talk *talk, struct trl_error error);
/* Ends a connection between sharers at once. Otherwise, closing would linger for a frozen one. */
void trl_sharer_hang_up(const struct trl_session *session, const char *why);
/* Since a frame of it came, or any payload moved on its connection. */
int64_t trl_talk_silence(const struct trl_talk *talk, int64_t now);
bool trl_talk_is_connecting(const struct trl_talk *talk);
/* Fails with TRL_EDEADLINE once it has been silent for the node's timeout. */
int trl_talk_check(const struct trl_talk *talk, int64_t now);
/* NULL if it has none, and none can be made. */
struct trl_contact *trl_contact_of(struct trl_session *session, bool make);

/* ---- work.c --------------------------------------------------------------------------------- */

struct trl_job {
    struct trl_list entry;
    int (*run)(struct trl_job *job); /* with no lock held */
    void (*done)(struct trl_job *job, struct trl_error error);
    bool busy;
};

/* Ops that end together. The first failure cancels the rest. */
struct trl_op_set {
    struct trl_event event;
    struct trl_models *models;
    void (*done)(struct trl_op_set *set, const struct trl_result *result, struct trl_error error);
    trl_op **ops;
    size_t count, capacity, pending;
    struct trl_outcome outcome;
};

int trl_job_start(struct trl_models *models, struct trl_job *job);
/* False if there is none. It drops the lock meanwhile. */
bool trl_job_run_next(struct trl_models *models);
void trl_jobs_stop(struct trl_models *models);
/* Before each post: makes room for its handle, which goes to `set->ops[set->count]`. */
int trl_ops_prepare(struct trl_op_set *set, uint32_t flags, struct trl_op_opts *opts);
/* After it. Returns `status`. */
int trl_ops_posted(struct trl_op_set *set, int status);
void trl_ops_cancel(struct trl_op_set *set);
/* Has the ticker fire soon. */
void trl_ticker_arm(struct trl_models *models);
/* Begins a user's op, which by default has no deadline. `allowed` is the op flags that it takes. */
int trl_model_op_begin(struct trl_models *models, struct trl_service_op *op,
                       const struct trl_op_opts *given, uint32_t allowed, trl_op **handle);
void trl_model_op_end(struct trl_service_op *op, struct trl_error error);

/* ---- loan.c --------------------------------------------------------------------------------- */

/* Keeps the regions' handles valid, even if their owner releases them. NULL ones are skipped. */
int trl_regions_hold(trl_node *node, struct trl_regions regions, bool write);
void trl_regions_drop(trl_node *node, struct trl_regions regions);

/* Read-only grants of whole regions. */
struct trl_loan {
    trl_grant **grants;
    struct trl_ticket *tickets;
    size_t count;
    struct trl_op_set revokes;
};

int trl_loan_make(struct trl_loan *loan, struct trl_regions regions);
/* It has ended once `revokes` has none pending, which may be at once and with no call to `done`. */
void trl_loan_end(struct trl_loan *loan);

/* ---- runs.c --------------------------------------------------------------------------------- */

struct trl_stretch {
    uint64_t begin, end; /* in a stream */
};

uint64_t trl_piece_count(const struct trl_runs *stream);
struct trl_stretch trl_piece_span(const struct trl_runs *stream, uint64_t piece);
/* Of the piece as it lies at its source, or at its destination. It blocks. */
int trl_piece_digest(const struct trl_runs *stream, uint64_t piece, trl_region *const *regions,
                     bool at_source, uint64_t *digest);

/* Where runs are read from, and to. */
struct trl_ends {
    trl_peer *peer;
    const struct trl_ticket *tickets;
    trl_region *const *regions;
    uint32_t op_flags;
};

/* If it fails, the set may have some of the ops. */
int trl_runs_post(const struct trl_runs *stream, struct trl_stretch span, struct trl_ends route,
                  struct trl_op_set *set);
