/* SPDX-License-Identifier: Apache-2.0 */
/* The descriptors that a node sleeps on. All but trl_loop_sleep and trl_loop_wake run under the
 * node's lock, and so do the callbacks. */
#pragma once

#include <stdatomic.h>
#include <sys/epoll.h>

#include "base/util.h"

struct trl_watch {
    int fd;
    /* Level-triggered. May remove and free any watch, this one included. */
    void (*ready)(struct trl_watch *watch, uint32_t events);
};

struct trl_loop {
    int epoll_fd;
    struct trl_watch wakeup;
    atomic_bool sleeping; /* and not yet woken */
    bool sleeper_inside;
    struct epoll_event batch[64];
    int batch_size;
};

int trl_loop_open(struct trl_loop *loop);
void trl_loop_close(struct trl_loop *loop);
int trl_loop_add(struct trl_loop *loop, struct trl_watch *watch, uint32_t events);
void trl_loop_change(struct trl_loop *loop, struct trl_watch *watch, uint32_t events);
/* Call before the descriptor is closed. */
void trl_loop_remove(struct trl_loop *loop, struct trl_watch *watch);
/* Runs the callbacks of ready descriptors, without blocking, and returns how many. */
int trl_loop_dispatch(struct trl_loop *loop);

/* To sleep: announce it, check once more for work, sleep, and withdraw the announcement. */
void trl_loop_announce(struct trl_loop *loop, bool sleeping);
void trl_loop_sleep(struct trl_loop *loop, int64_t timeout_ns);
/* From any thread, after it has published work with a sequentially consistent store or under a
 * mutex. Makes a system call only if a sleep has been announced. */
void trl_loop_wake(struct trl_loop *loop);
