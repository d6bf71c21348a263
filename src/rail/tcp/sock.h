/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A sock joins a stream to a TCP socket, and an engine serves its socks in turn. A worker is an
 * engine with a thread. The polled engine has none: `poll` runs it, under the node's lock.
 *
 * The node queues frames for a sock, and the sock queues events for the node. The event queue's
 * lock guards both, and is never held over I/O, so posting work never waits for a copy. Everything
 * here but the workers themselves runs under the node's lock.
 */
#pragma once

#include "base/loop.h"
#include "rail/tcp/stream.h"

struct trl_tcp_link;

struct trl_tcp_event_queue {
    pthread_mutex_t lock;
    struct trl_list socks; /* socks with events for the node */
    atomic_bool pending;
    struct trl_loop *node_loop;
};

struct trl_tcp_engine {
    struct trl_tcp_event_queue *evq;
    struct trl_loop loop;
    bool threaded;
    pthread_t thread;
    struct trl_list runnable; /* socks that can send or receive */
    struct trl_tcp_io_scratch io;

    /* Under the event queue's lock. */
    struct trl_list kicked; /* socks that the node has changed */
    bool stopping;
};

/* What a sock has to report to the node. */
struct trl_tcp_events {
    struct trl_list done; /* frames */
    uint64_t requested;
    uint32_t landed;
    bool stalled; /* it has stopped reading until the node drains `imm_ring` */
    bool broken;
};

struct trl_tcp_sock {
    struct trl_tcp_engine *engine;

    /* These belong to the node. */
    struct trl_tcp_link *link;
    unsigned works;
    uint64_t load;  /* bytes of those works */
    uint64_t acked; /* of `sent`, by the peer's kernel */
    bool ready;     /* it may take work; a bulk sock may once both sides have it */
    struct trl_tcp_frame open_request, open_ack;

    /* Under the event queue's lock. */
    struct trl_list kick_entry, events_entry;
    struct trl_list inbox; /* frames to send */
    struct trl_tcp_events events;
    uint64_t send_max; /* for one call; fixed once it has `fd` */
    int fd;            /* -1 until it has one */
    bool closed, unfinished;

    /* These belong to the engine. It holds `busy` during a turn, so a close can wait for that. */
    pthread_mutex_t busy;
    atomic_bool wanted; /* the node wants `busy`, or has closed the sock */
    atomic_uint imms_taken;
    _Atomic uint64_t sent, received; /* bytes, ever */
    atomic_int low_water;            /* its SO_RCVLOWAT */
    uint64_t limit_at;               /* `sent`, when its TCP_NOTSENT_LOWAT is next set */
    struct trl_list run_entry;
    struct trl_watch watch;
    bool readable, writable, broken;
    char reason[160]; /* fixed once `broken` */
    struct trl_tcp_stream stream;
};

void trl_tcp_evq_init(struct trl_tcp_event_queue *evq, struct trl_loop *node_loop);
/* Takes one sock's events, or returns NULL. Call trl_tcp_sock_resume once they are delivered. */
struct trl_tcp_sock *trl_tcp_evq_pop(struct trl_tcp_event_queue *evq,
                                     struct trl_tcp_events *events);

int trl_tcp_engine_open(struct trl_tcp_event_queue *evq, bool threaded,
                        struct trl_tcp_engine **engine);
/* Its socks are closed by then. */
void trl_tcp_engine_close(struct trl_tcp_engine *engine);
/* Gives each sock that can move one turn, and returns how many did move. */
int trl_tcp_engine_run(struct trl_tcp_engine *engine);

/* The sock queues frames until a descriptor is attached. NULL if memory is short. */
struct trl_tcp_sock *trl_tcp_sock_open(struct trl_tcp_engine *engine, struct trl_tcp_keys *keys);
void trl_tcp_sock_attach(struct trl_tcp_sock *sock, int fd, bool may_pace);
/* Frames wait for the next trl_tcp_sock_kick, so that a batch shares system calls. */
void trl_tcp_sock_queue(struct trl_tcp_sock *sock, struct trl_tcp_frame *frame);
void trl_tcp_sock_kick(struct trl_tcp_sock *sock);
void trl_tcp_sock_resume(struct trl_tcp_sock *sock, const struct trl_tcp_events *events);
/* Bytes received, plus bytes that the peer's kernel has acknowledged. */
uint64_t trl_tcp_sock_progress(struct trl_tcp_sock *sock);
/* Waits out a turn in progress. After it the sock does not touch the frame's memory. */
void trl_tcp_sock_detach(struct trl_tcp_sock *sock, struct trl_tcp_frame *frame);
/* Waits out a turn in progress. After it the sock touches no work, key or user memory. */
void trl_tcp_sock_close(struct trl_tcp_sock *sock);
