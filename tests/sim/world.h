/* SPDX-License-Identifier: Apache-2.0 */
/* One seed's world: virtual time, chance, and the hosts. See docs/internals/simulator.md. */
#pragma once

#include "node/core.h"

#define HOSTS_MAX 3
#define MODELS_MAX 5
#define GRACE (250 * TRL_MSEC)  /* that an end may come after its deadline */
#define PROMPTLY (2 * TRL_MSEC) /* the longest nap, and the time that a thread takes to wake */
#define FORCED_WITHIN (100 * TRL_MSEC + 3 * PROMPTLY) /* a silent peer is shut out */
#define CONTROL MODELS_MAX                            /* the number of the handshake's network */

/* A safeguard that is taken away, to show that the checks notice. */
enum sabotage {
    SABOTAGE_NONE,
    SABOTAGE_RESET,      /* a link that is reset to keep a peer out goes on working */
    SABOTAGE_DISCONNECT, /* a closed link's work goes on */
    SABOTAGE_INVALIDATE, /* a key that was invalidated still works */
    SABOTAGE_FLUSH,
    SABOTAGE_CREDIT,  /* credit that was returned is lost */
    SABOTAGE_GAP,     /* a rendezvous value that is lost leaves none */
    SABOTAGE_ERASE,   /* a copy that outlasts its key keeps what it read */
    SABOTAGE_PROOF,   /* a write is done when the NIC has acknowledged it */
    SABOTAGE_DETACH,  /* work that was detached still uses its memory */
    SABOTAGE_DRAIN,   /* a peer says that it has drained while its work is in flight */
    SABOTAGE_WAKE,    /* a thread that sleeps is not woken for another's work */
    SABOTAGE_ASK,     /* an owner does not hear that its peer has drained */
    SABOTAGE_COUNTER, /* TCP does not tell of bytes that move */
    SABOTAGE_PACE,    /* a slow rail gets whole fragments */
    SABOTAGE_LAG,     /* a link's past stops are forgotten */
    SABOTAGE_PROBE,   /* a probe passes where no other large frame does */
    SABOTAGE_SPARE,   /* no spare link is opened */
};

struct options {
    bool verbose;
    bool services; /* the rendezvous and RPC run too */
    bool healthy;  /* no fault, pause or slow rail */
    bool brief;    /* few actions, and no allocation fails by chance */
    uint64_t fail_allocation;
    enum sabotage sabotage;
    void (*script)(void); /* runs in place of the random scenario */
    const char *script_name;
};

/* One network, which has a rail on most hosts. */
struct model {
    enum trl_rail_type type;
    struct trl_rail_caps caps;
    int64_t latency;
    uint64_t bytes_per_usec;
    unsigned depth; /* of each of a link's queues */
};

struct host {
    struct node *node;
    unsigned machine;
    int gpu;            /* in a scripted case: where all its memory is, or -1 for the host */
    unsigned described; /* how often that GPU was looked up */
    unsigned refusing;  /* bit n: the NIC on network n cannot register that GPU's memory */
    bool has[MODELS_MAX];
    int64_t cut_until[CONTROL + 1], stalled_until[CONTROL + 1];
    bool drops_large[CONTROL + 1]; /* of the frames that it sends */
};

struct world {
    uint64_t seed, random, digest, steps;
    int64_t now;
    struct options options;
    struct trl_settings settings;
    struct model models[CONTROL + 1];
    struct host hosts[HOSTS_MAX];
    unsigned model_count, host_count, channel_count;
    bool isolated; /* a link between two networks can be set up, but carries nothing */
    bool flooded;
    bool by_default; /* even sure ops take the default timeout */
    bool scripted;   /* delays are exact, and ops and host memory have no random options */
    unsigned advertise_odds;
    bool ready_sends;
    uint64_t slot_max; /* bytes */
    struct node *current;
    unsigned depth; /* of entering it, which a service's callback does again */
    bool stepping;  /* through the agenda, so the user's thread is not running */
    struct trl_list links, transfers, connections, grants, ops, jobs;
    unsigned serial, job_count;
    uint64_t last_step;                   /* that was aborted or ended */
    uint64_t steps_over, steps_withdrawn; /* sets */
    bool calm;                            /* the faults have ended */

    /* One in how many; 0 for never. */
    struct odds {
        unsigned late, refusal, allocation, damage;
    } odds;
    int64_t faults_end, paused_for;
    uint64_t allocations;
    /* What has happened that makes a failure legitimate. */
    struct excuses {
        bool starved, damaged, unmapped;
        bool released;     /* a region that a service was using */
        bool rail_trouble; /* may stop a connection from coming up */
        bool cut_off;      /* may end one that is up */
    } excuses, past_excuses;
};

/* Over all seeds, to show that a run was not idle. */
struct totals {
    uint64_t steps, succeeded, failed, bytes, links, faults, allocations_failed;
};

extern struct world world;
extern struct totals totals;

/* world.c */
void world_begin(uint64_t seed, const struct options *options);
void world_end(void);
/* Zeroed memory that lasts as long as the world. */
void *keep(size_t size);
uint64_t below(uint64_t limit);
bool one_in(unsigned odds);
/* From 1 to `most`, with each power of two as likely as the next. */
uint64_t any_scale(uint64_t most);
/* From microseconds to a second. */
int64_t any_duration(void);
void schedule(struct trl_timer *timer, int64_t when);
void unschedule(struct trl_timer *timer);
/* Lets the next thing on the agenda happen. */
void run_next(void);
void run_for(int64_t duration);
void print_trace(const char *format, ...) TRL_PRINTF(1);
void print_replay(void);
_Noreturn void fail(const char *format, ...) TRL_PRINTF(1);

#define trace(...) (world.options.verbose ? print_trace(__VA_ARGS__) : (void)0)
#define check(condition, ...) (trl_likely(condition) ? (void)0 : fail(__VA_ARGS__))

static inline int64_t later(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline void digest(uint64_t value)
{
    world.digest = (world.digest ^ value) * UINT64_C(0x100000001b3);
}

/* heap.c. The simulator's own memory never runs out. */
void *heap_get(size_t size);
/* Counts one of the library's allocations. If it is to fail, so does trl_last_error(). */
bool allocation_fails(void);
extern int64_t heap_blocks;

/* scenario.c */
void scenario_run(void);
/* Hosts that share all networks, with the library's default timeouts. Unless the caller has chosen
 * the networks, there are two or more, all fast. */
void scenario_plain_cluster(unsigned host_count);

/* bounds.c */
void bound_failover(void);
void bound_death(void);
void bound_stalled_peer(void);
void bound_unequal_rails(void);

/* cases.c. NULL if there is none. */
void (*case_named(const char *name))(void);

/* faults.c */
void fault_cut(void);
void fault_stall(void);
void fault_kill_link(void);
void fault_jam_link(void);
void fault_control(void);
void fault_pause(void);
void fault_restart(void);
