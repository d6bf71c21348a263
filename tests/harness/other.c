/* SPDX-License-Identifier: Apache-2.0 */
/* Talking to the other side's process, and pausing, killing and restarting it. */
#include <errno.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "run.h"

static struct process *other(void)
{
    return &this_run->processes[!this_role];
}

void tell(const void *message, size_t size)
{
    expect_eq(TEMP_FAILURE_RETRY(send(this_run->sockets[this_role], message, size, 0)), size);
}

void hear(void *message, size_t size)
{
    ssize_t got = TEMP_FAILURE_RETRY(recv(this_run->sockets[this_role], message, size, MSG_TRUNC));
    if (got != (ssize_t)size)
        fail_case("the sides are out of step: heard %zd bytes, not %zu", got, size);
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
