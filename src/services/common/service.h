/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the services have in common: a lock, an ordered session of frames with each peer, and the
 * ops that their users wait for. A service has no thread. Its events arrive one at a time
 * on the thread that drives the node, and all of it runs under the service's lock, which is dropped
 * around user code. The node's lock is taken inside it.
 */
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "base/abi.h"
#include "node/node.h"

/* The services' reserved channels. */
#define TRL_SERVICE_RENDEZVOUS (UINT64_C(1) << 63)
#define TRL_SERVICE_RPC (TRL_SERVICE_RENDEZVOUS + 1)
#define TRL_SERVICE_MODEL (TRL_SERVICE_RENDEZVOUS + 2)

/* A failure that is passed down as an argument, since any call may overwrite trl_last_error(). */
struct trl_error {
    int status;
    const char *message;
};

#define TRL_ERROR(status, message) ((struct trl_error){status, message})
#define TRL_NO_ERROR TRL_ERROR(TRL_OK, "")
/* The error of a call that has just returned `status`. It lasts until the enclosing block ends. */
#define TRL_ERROR_OF(status) trl_error_copy(status, (char[TRL_ERROR_MAX]){0})
#define TRL_ERRORF(status, ...) TRL_ERROR_OF(trl_fail(status, __VA_ARGS__))

static inline struct trl_error trl_error_copy(int status, char message[TRL_ERROR_MAX])
{
    return TRL_ERROR(status, status ? memcpy(message, trl_last_error(), TRL_ERROR_MAX) : "");
}

/* Returns the status, with the message in trl_last_error(). */
static inline int trl_error_raise(struct trl_error error)
{
    return error.status ? trl_fail(error.status, "%s", error.message) : TRL_OK;
}

/* The `user` of an op that the service has posted. */
struct trl_event {
    void (*fire)(struct trl_event *event, const struct trl_result *result, struct trl_error error);
};

/* User code, which is run once the lock has been dropped. */
struct trl_callback {
    struct trl_list entry;
    void (*run)(struct trl_callback *callback);
};

/* The result of an op in the making. It keeps the first failure while the op winds down. */
struct trl_outcome {
    struct trl_result result;
    char *message;
};

/* An op that the service ends itself. The node tells it of deadlines and cancels by `signal`. */
struct trl_service_op {
    struct trl_service *service;
    struct trl_op *handle; /* NULL before it begins and after it ends */
    uint64_t id;           /* never used again by the node */
    int64_t deadline;      /* by trl_now(), or TRL_NEVER */
    bool awaits_stream;    /* its memory must not be touched before its first signal */
    struct trl_list entry;
    /* With no error, its stream has reached it, or it was woken. */
    void (*signal)(struct trl_service_op *op, struct trl_error error);
};

struct trl_reader {
    const char *at, *end;
};

enum trl_side {
    TRL_OURS, /* this side began it, and chose its number */
    TRL_THEIRS
};

/* A request and the frames that follow from it, which all carry its id. */
struct trl_exchange {
    struct trl_session *session; /* NULL while it is in none */
    enum trl_side side;
    uint64_t id;
    struct trl_list entry;
};

/* The service's channel with one peer. */
struct trl_session {
    struct trl_service *service;
    trl_peer *peer;
    trl_channel *channel;
    uint64_t peer_id;
    uint64_t backlog; /* bytes of frames that have not left */
    uint64_t rails;   /* that carried the frame which is being handled */
    unsigned refs;
    bool closed;
    struct trl_list entry;
    struct trl_event event;
    char *buffer;
    uint64_t capacity;
    struct trl_map ids[2]; /* by side */
    struct trl_list exchanges[2];
};

struct trl_service_class {
    void (*opened)(struct trl_session *session); /* optional */
    /* False if the frame is malformed. Its bytes stay valid even while the lock is dropped. */
    bool (*frame)(struct trl_session *session, struct trl_reader *frame);
    /* Must remove the exchange from its session, which is ending. */
    void (*abort_exchange)(struct trl_exchange *exchange, struct trl_error error);
};

struct trl_service {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    unsigned generation; /* a copy of the node's, since a call may outlive the node */
    const struct trl_service_class *class;
    trl_node *node;
    struct trl_dispatcher *dispatcher;
    struct trl_map session_ids, op_ids;
    struct trl_list sessions, ops, callbacks;
    uint64_t session_count; /* ended ones too, until their ops have ended */
    bool closing;
};

/* service.c */
int trl_service_open(struct trl_service *service, trl_node *node, uint64_t channel_id,
                     const struct trl_service_class *class);
/* Called under the lock. Fails every op with the error, and waits until they have ended. */
void trl_service_close(struct trl_service *service, struct trl_error error);
void trl_service_destroy(struct trl_service *service);
void trl_service_lock(struct trl_service *service);
/* Runs the queued callbacks. Returns `status`, with trl_last_error() as it was. */
int trl_service_unlock(struct trl_service *service, int status);
/* False once `until`, by trl_now(), has passed. It may return early. */
bool trl_service_wait(struct trl_service *service, pthread_cond_t *cond, int64_t until);
bool trl_service_has_backlog(const struct trl_service *service);

/* Takes the lock for a user's call. Fails in a forked child. */
static inline int trl_service_enter(struct trl_service *service)
{
    if (trl_unlikely(service->generation != trl_generation))
        return trl_fail_forked();
    trl_service_lock(service);
    return TRL_OK;
}

/* op.c. `opts` is of full size. `region`, if any, names the stream's device, and its release
 * cancels the op. */
int trl_service_op_begin(struct trl_service *service, struct trl_service_op *op,
                         const struct trl_op_opts *opts, trl_region *region, trl_op **handle);
/* Frees the outcome's message. */
void trl_service_op_end(struct trl_service_op *op, struct trl_outcome *outcome);
/* Has it signalled on the thread that drives the node. */
void trl_service_op_wake(const struct trl_service_op *op);
/* As a timeout for a peer: TRL_FOREVER, or at least 1. */
int64_t trl_service_op_time_left(const struct trl_service_op *op);
/* Whether it was cancelled by the release of its region, and not by its user. */
bool trl_service_op_lost_region(const struct trl_service_op *op);
/* Keeps the error if it is the first, and returns whether it was. */
bool trl_outcome_fail(struct trl_outcome *outcome, struct trl_error error);
struct trl_error trl_outcome_error(const struct trl_outcome *outcome);

/* session.c. Opens the session if there is none. */
int trl_session_get(struct trl_service *service, uint64_t peer_id, struct trl_session **out);
/* Whether a user may post to this peer. It refuses while too much waits to be sent there. */
int trl_session_admit(struct trl_service *service, trl_peer *peer);
/* Opens one with each connected peer, as far as memory allows. */
void trl_sessions_open_all(struct trl_service *service);
void trl_session_unref(struct trl_session *session);
void trl_session_abort(struct trl_session *session, struct trl_error error);
/* Aborts its exchanges, and closes its channel. */
void trl_session_end(struct trl_session *session, struct trl_error error);
int trl_exchange_add(struct trl_session *session, enum trl_side side, struct trl_exchange *exchange,
                     uint64_t id);
void trl_exchange_remove(struct trl_exchange *exchange);

/* Added to a frame's kind. */
enum trl_frame_flags {
    TRL_FRAME_STAGED = 1U << 16,    /* the tensors that it answers were staged */
    TRL_FRAME_UNTOUCHED = 1U << 17, /* what it refuses has had no effect */
    TRL_FRAME_FLAGS = TRL_FRAME_STAGED | TRL_FRAME_UNTOUCHED,
};

static inline uint32_t trl_frame_staging(const struct trl_outcome *outcome)
{
    return outcome->result.flags & TRL_RESULT_STAGED ? TRL_FRAME_STAGED : 0;
}

/* Every frame begins with this. */
struct trl_frame_head {
    uint32_t kind;
    int32_t status;
    uint64_t id;
};

struct trl_frame {
    struct trl_event event;
    struct trl_session *session;
    size_t size;
    char bytes[];
};

/* With room for `room` bytes after its head. */
int trl_frame_new(struct trl_frame_head head, size_t room, struct trl_frame **out);
/* Takes the frame. One that cannot be sent ends the connection, since later ones would mislead. */
void trl_frame_send(struct trl_session *session, struct trl_frame *frame, uint32_t op_flags);
/* Sends a frame that has only a head and the error's message. */
void trl_frame_send_control(struct trl_session *session, uint32_t kind, uint64_t id,
                            struct trl_error error);
/* Fails with the status of such a frame, and quotes the rest of it as the peer's message. */
int trl_frame_failure(const struct trl_session *session, int status,
                      const struct trl_reader *frame);

static inline void trl_frame_put(struct trl_frame *frame, const void *bytes, size_t size)
{
    if (size)
        memcpy(frame->bytes + frame->size, bytes, size);
    frame->size += size;
}

/* The next `size` bytes, or NULL. */
static inline const char *trl_read_bytes(struct trl_reader *reader, uint64_t size)
{
    if (size > (uint64_t)(reader->end - reader->at))
        return NULL;
    reader->at += size;
    return reader->at - size;
}

static inline bool trl_read_into(struct trl_reader *reader, void *to, size_t size)
{
    const char *bytes = trl_read_bytes(reader, size);
    if (bytes)
        memcpy(to, bytes, size);
    return bytes;
}
