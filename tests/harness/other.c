/* SPDX-License-Identifier: Apache-2.0 */
/* Talking to the other side's process, pausing, killing and restarting it, and a third one. */
#include <errno.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "run.h"

bool is_third;
static pid_t third;
static int third_socket = -1;
static _Thread_local bool to_third;

static int talk_socket(void)
{
    return to_third ? third_socket : this_run->sockets[this_role];
}

static struct process *other(void)
{
    return &this_run->processes[!this_role];
}

void tell(const void *message, size_t size)
{
    order_with_nodes();
    expect_eq(TEMP_FAILURE_RETRY(send(talk_socket(), message, size, 0)), size);
}

void hear(void *message, size_t size)
{
    ssize_t got = TEMP_FAILURE_RETRY(recv(talk_socket(), message, size, MSG_TRUNC));
    if (got != (ssize_t)size)
        fail_case("the sides are out of step: heard %zd bytes, not %zu", got, size);
    order_with_nodes();
}

void meet_other(void)
{
    char word[3] = "hi";
    tell(word, sizeof(word));
    hear(word, sizeof(word));
}

static pid_t signal_other(int number)
{
    pid_t pid = other()->pid;
    expect(pid > 0 && !kill(pid, number));
    return pid;
}

/* How many of the process's threads are in one of these states, as /proc writes them. */
static unsigned count_threads(pid_t pid, const char *states)
{
    char pattern[64], line[512];
    snprintf(pattern, sizeof(pattern), "/proc/%d/task/*/stat", pid);
    glob_t threads;
    expect(!glob(pattern, 0, NULL, &threads));
    unsigned count = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *file = fopen(threads.gl_pathv[i], "re");
        if (!file)
            continue;
        const char *name_end = fgets(line, sizeof(line), file) ? strrchr(line, ')') : NULL;
        count += name_end && strchr(states, name_end[2]);
        fclose(file);
    }
    globfree(&threads);
    return count;
}

unsigned running_threads(void)
{
    return count_threads(getpid(), "R");
}

void pause_other(void)
{
    for (pid_t pid = signal_other(SIGSTOP); count_threads(pid, "RSD");)
        nap(TRL_MSEC);
}

void resume_other(void)
{
    signal_other(SIGCONT);
}

static void end_other(enum fate fate)
{
    other()->fate = fate;
    for (pid_t pid = signal_other(SIGKILL); other()->pid == pid;)
        nap(TRL_MSEC);
}

void kill_other(void)
{
    end_other(FATE_DIE);
}

void restart_other(void)
{
    end_other(FATE_RESTART);
}

void await_death(void)
{
    for (;;)
        pause();
}

void become_a_child(void)
{
    int status = 0;
    pid_t child = fork_bound();
    if (!child)
        return;
    expect_eq(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE);
}

void third_start(struct side *s, void (*body)(struct side *s))
{
    int ends[2];
    expect(!s->node && !socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    third = fork_bound();
    third_socket = ends[!third];
    close(ends[!!third]);
    if (third)
        return;
    struct side side = *s;
    side.client = !s->client;
    is_third = to_third = true;
    side_run(&side, body);
}

void talk_to_third(bool on)
{
    to_third = on;
}

void third_finish(void)
{
    int status = 0;
    expect_eq(TEMP_FAILURE_RETRY(waitpid(third, &status, 0)), third);
    if (status)
        fail_case("the third process failed, with wait status %#x", (unsigned)status);
    close(third_socket);
    to_third = false;
}
