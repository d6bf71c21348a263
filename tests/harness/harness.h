/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Cases that run in two processes. Both run the case's body, as the client, which dialled, and as
 * the server. A third process runs cmocka, never calls the library, and fails the case if either
 * side fails a check, crashes, draws a sanitizer's report or outlasts the time limit.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <tensorrail/tensorrail.h>

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define ADDRESS_MAX 512

/* How long to wait for what must happen, and for what must not. */
#define PATIENCE (60 * TRL_SEC)
#define MOMENT (50 * TRL_MSEC)

enum scale {
    SCALE_TINY,
    SCALE_SMALL,
    SCALE_FULL,
    SCALE_HUGE
};

struct side {
    bool client;
    unsigned life; /* how many times restart_other has replaced this side */
    enum scale scale;
    bool figures; /* are printed, from longer runs */
    const char *rails, *device, *settings, *listen;
    trl_node *node;
    trl_peer *peer;
    char address[ADDRESS_MAX]; /* the other side's */
};

/* ---- Cases ---------------------------------------------------------------------------------- */

enum start {
    CONNECTED, /* both sides have a node and a peer */
    APART,     /* the body opens and connects what it needs */
    ALONE,     /* the same, and there is only a client */
};

struct test_case {
    const char *name;
    void (*body)(struct side *s);
    enum start start;
    enum scale least;     /* the smallest scale that includes it */
    const char *settings; /* for both sides, over the command line's */
    bool own_network;     /* both sides share a new network namespace, which has only loopback */
    bool own_shm;         /* both sides share a new /dev/shm, which is empty */
    struct test_case *next;
};

void case_add(struct test_case *test);

/* CASE(name, .start = ALONE) { ...uses `s`... } */
#define CASE(title, ...)                                                                           \
    static void title(struct side *s);                                                             \
    __attribute__((constructor)) static void add_##title(void)                                     \
    {                                                                                              \
        static struct test_case test = {.name = #title, .body = title, __VA_ARGS__};               \
        case_add(&test);                                                                           \
    }                                                                                              \
    static void title(__attribute__((unused)) struct side *s)

/* ---- Checks: any thread may make them, and a failure ends the case --------------------------- */

#define AT __FILE__, __LINE__
#ifdef HARNESS_INSIDE
#define STEP ((void)0)
#else
#define STEP step_at(AT) /* a failure in a helper, or a hang, names the case's last step */
#endif

#define fail_case(...) fail_at(AT, __VA_ARGS__)
#define expect(condition) (STEP, (condition) ? (void)0 : fail_case("not true: %s", #condition))
#define expect_eq(got, want) (STEP, check_eq(AT, #got, (int64_t)(got), (int64_t)(want)))
#define expect_text(text, part) (STEP, check_text(AT, #text, text, part))
#define expect_status(call, want) (STEP, check_status(AT, #call, call, want))
#define expect_ok(call) expect_status(call, TRL_OK)
/* The call fails with this status, and itself leaves a message that has `word` in it. */
#define expect_error(call, want, word)                                                             \
    (STEP, spoil_last_error(), check_status(AT, #call, call, want), check_message(AT, word))

/* Polls until the condition holds, which it must. */
#define eventually(condition)                                                                      \
    for (int64_t limit_ = (STEP, now() + PATIENCE); !(condition); nap(TRL_MSEC))                   \
    now() < limit_ ? (void)0 : fail_case("never true: %s", #condition)

/* Prints a measurement, under --figures. */
PRINTF(1) void figure(const char *format, ...);
/* A machine may be busy, so it is the simulator that holds such times to their bounds. */
void figure_time(const char *what, int64_t took);
/* Says what this thread is doing, such as the size that a loop has reached, if it then fails. */
PRINTF(1) void note(const char *format, ...);
PRINTF(1) _Noreturn void skip_case(const char *format, ...);

PRINTF(3) _Noreturn void fail_at(const char *file, int line, const char *format, ...);
void step_at(const char *file, int line);
void check_eq(const char *file, int line, const char *what, int64_t got, int64_t want);
void check_text(const char *file, int line, const char *what, const char *text, const char *part);
void check_status(const char *file, int line, const char *what, int got, int want);

void check_message(const char *file, int line, const char *word);
void spoil_last_error(void);

/* ---- The other side, reached without the library -------------------------------------------- */

/* Messages of up to 64 KiB, in order. The sizes must agree. */
void tell(const void *message, size_t size);
void hear(void *message, size_t size);
/* Returns once both sides have called it. */
#define meet() (STEP, meet_other())
void meet_other(void);

/* Each returns once it has taken effect on every thread of the other side. */
void pause_other(void);
void resume_other(void);
void kill_other(void);
/* Kills it, and runs the body again in a new process, with `life` one higher and no node. */
void restart_other(void);
/* For the side that is about to be killed. */
_Noreturn void await_death(void);

/* Forks, and returns in the child, which is this side from then on. */
void become_a_child(void);

/* ---- A third process ------------------------------------------------------------------------ */

/* Call it before opening a node. `body` runs in a new process, whose other side is the caller. */
void third_start(struct side *s, void (*body)(struct side *s));
/* Whether this thread's tell, hear and meet, and all that is built on them, go to the third. */
void talk_to_third(bool on);
/* Waits until it has run its body and passed. */
void third_finish(void);

/* ---- Nodes ---------------------------------------------------------------------------------- */

/* Whether this side's rail list starts with `prefix`. */
bool rails_are(const struct side *s, const char *prefix);
/* On the software NIC, the nodes that this process opens from now on are on that host. */
void move_to_host(unsigned host);
/* From now on the library sees the machine of this lstopo file. Skips the case without hwloc. */
void load_topology(const char *xml_file);
/* A further node with this side's rails and settings. It is closed when the case ends. */
trl_node *node_new(struct side *s);
/* Both sides call it. */
void swap_addresses(const trl_node *node, char theirs[ADDRESS_MAX]);
/* What CONNECTED does: opens s->node, unless it is open, and joins the sides as s->peer. */
void side_connect(struct side *s);
/* Connects, and lets the peer go at once. */
int try_connect(trl_node *node, const char *address, int64_t timeout);
/* For a case that is ALONE: opens s->node, with s->peer as a connection to itself. */
void connect_to_itself(struct side *s);
/* For a case that this side's rails cannot pass. They must refuse to open, or with `address` to
 * connect, and have `word` in the message, which is then the reason for the skip. */
_Noreturn void skip_as_refused(struct side *s, const char *address, const char *word);
/* Both sides call it for a further connection, between their two `node`s. */
trl_peer *peer_new(struct side *s, trl_node *node);
/* A channel to s->peer that is closed when the case ends. */
trl_channel *channel_new(struct side *s, uint64_t id);
trl_queue *queue_new(struct side *s);
/* The next result, which must come. */
struct trl_result queue_next(trl_queue *queue);

/* ---- Odds and ends -------------------------------------------------------------------------- */

/* Calls `release` when the case ends, latest first, after both sides have finished the body. */
void defer(void (*release)(void *), void *thing);
/* For a case with many rounds: releases now what was deferred after the mark. */
const struct deferred *deferred_mark(void);
void release_since(const struct deferred *mark);
void node_close(void *node);
void peer_release(void *peer);
/* Zeroed memory that lasts until the case ends. */
void *scratch(size_t size);
/* `full` at full scale; an eighth of it when small, and a 64th when tiny. */
uint64_t scaled(const struct side *s, uint64_t full);
/* A size that is cut into many fragments, and is in flight for a while. */
uint64_t bulk_size(const struct side *s);
/* A repeatable sequence, so that both sides can draw the same numbers. */
uint64_t draw(uint64_t *state, uint64_t below);
int64_t now(void);
void nap(int64_t duration);
int64_t longer(int64_t a, int64_t b);
bool readable(int fd, int64_t timeout);
size_t count_paths(const char *glob_pattern);
/* Threads of this process that are not asleep, the caller among them. */
unsigned running_threads(void);
/* Whether the command succeeded. */
PRINTF(1) bool run_shell(const char *format, ...);
/* Runs `body` on `count` threads at once, and waits for them. */
void in_threads(unsigned count, void (*body)(void *context, unsigned index), void *context);

/* From now on this process keeps the library's warnings. */
void warnings_keep(void);
/* How many of them have `part` in them. */
unsigned warnings_with(const char *part);

/* A thread that calls `step` again and again, until that gives false or the thread is stopped. */
struct loop_thread *loop_thread_start(bool (*step)(void *context), void *context);
/* Waits for a step that begins after the call. Returns the longest step since the last call. */
int64_t loop_thread_await(struct loop_thread *loop_thread);
void loop_thread_join(struct loop_thread *loop_thread);
void loop_thread_stop(struct loop_thread *loop_thread);
