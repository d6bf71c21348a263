/* SPDX-License-Identifier: Apache-2.0 */
/* A thread that turns SIGINT, SIGTERM and SIGHUP into a stop of the node. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "session.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static trl_node *watched;
static atomic_int caught;
static sigset_t stopping;
static int event_fd;

static void *watch(void *unused)
{
    for (int number; !sigwait(&stopping, &number);) {
        pthread_mutex_lock(&lock);
        if (!watched && !caught)
            trl_signals_die(number);
        caught = number;
        eventfd_write(event_fd, 1);
        if (watched)
            trl_node_stop(watched);
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

int trl_signals_start(void)
{
    /* A closed pipe or a file size limit is then an error with a message. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    struct sigaction hangup;
    sigemptyset(&stopping);
    sigaddset(&stopping, SIGINT);
    sigaddset(&stopping, SIGTERM);
    if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN) /* as under nohup */
        sigaddset(&stopping, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &stopping, NULL);

    event_fd = eventfd(0, EFD_CLOEXEC);
    if (event_fd < 0)
        return trl_cli_fail("cannot make a descriptor: %s", strerror(errno));
    pthread_t thread;
    int error = pthread_create(&thread, NULL, watch, NULL);
    if (error)
        return trl_cli_fail("cannot start a thread: %s; see `ulimit -u`", strerror(error));
    pthread_detach(thread);
    return 0;
}

void trl_signals_watch(trl_node *node)
{
    pthread_mutex_lock(&lock);
    watched = node;
    pthread_mutex_unlock(&lock);
}

int trl_signals_caught(void)
{
    return caught;
}

int trl_signals_sleep(int milliseconds)
{
    poll(&(struct pollfd){.fd = event_fd, .events = POLLIN}, 1, milliseconds);
    return caught ? trl_cli_fail("interrupted") : 0;
}

void trl_signals_die(int number)
{
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &stopping, NULL);
    raise(number);
    _exit(128 + number); /* process 1 of a container outlives its own signals */
}
