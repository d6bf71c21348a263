/* SPDX-License-Identifier: Apache-2.0 */
/* Starts the sides of a case, and judges it by how they end. */
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "run.h"

/* After one side fails, the other has this long to say what it saw. */
#define LAST_WORDS (300 * TRL_MSEC)

static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS};
static struct sigaction crash_actions[COUNT(crashes)];
static sigset_t child_signal;

struct run *this_run;
enum role this_role;

void supervisor_init(void)
{
    for (size_t i = 0; i < COUNT(crashes); i++)
        sigaction(crashes[i], NULL, &crash_actions[i]);
    /* Whoever started us may have ignored these, and the sides must feel a SIGPIPE. */
    signal(SIGPIPE, SIG_DFL);
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child_signal, NULL);
}

static _Noreturn void give_up(const char *what)
{
    perror(what);
    exit(EXIT_FAILURE);
}

pid_t fork_bound(void)
{
    pid_t parent = getpid();
    fflush(NULL);
    pid_t pid = fork();
    if (pid < 0)
        give_up("fork");
    if (pid)
        return pid;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
        _exit(EXIT_FAILURE);
    for (size_t i = 0; i < COUNT(crashes); i++)
        sigaction(crashes[i], &crash_actions[i], NULL);
    return 0;
}

static void spawn(struct run *run, enum role role, unsigned life)
{
    struct process *process = &run->processes[role];
    process->fate = FATE_LIVE;
    process->life = life;
    pid_t pid = fork_bound();
    process->pid = pid ? pid : getpid();
    if (pid)
        return;
    sigprocmask(SIG_UNBLOCK, &child_signal, NULL);
    this_run = run;
    this_role = role;
    side_main();
}

static void report(const struct run *run, enum role role, const char *event)
{
    const struct process *process = &run->processes[role];
    const char *file = process->file;
    fprintf(stderr, "%s: the %s %s; its last step was %s:%d\n", run->test->name, role_name(role),
            event, file ? basename(file) : "set-up", process->line);
}

/* Reaps the side if it has ended. One that still runs has PASSED so far. */
static enum outcome reap(struct run *run, enum role role)
{
    struct process *process = &run->processes[role];
    int status;
    if (!process->pid || waitpid(process->pid, &status, WNOHANG) <= 0)
        return PASSED;
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (killed && process->fate == FATE_RESTART) {
        /* What it left unheard is not for its successor. */
        while (recv(run->sockets[role], NULL, 0, MSG_DONTWAIT | MSG_TRUNC) > 0)
            continue;
        spawn(run, role, process->life + 1);
        return PASSED;
    }
    process->pid = 0;
    if (!status || (killed && process->fate == FATE_DIE))
        return PASSED;
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIP)
        return SKIPPED;
    report(run, role, WIFEXITED(status) ? "failed" : strsignal(WTERMSIG(status)));
    return FAILED;
}

static enum outcome watch(struct run *run)
{
    int64_t deadline = now() + run->options->time_limit;
    bool failed = false;
    for (;;) {
        for (enum role role = CLIENT; role < ROLES; role++) {
            enum outcome outcome = reap(run, role);
            if (outcome == SKIPPED && !failed)
                return SKIPPED;
            if (outcome == FAILED) {
                failed = true;
                deadline = now() + LAST_WORDS;
            }
        }
        if (!run->processes[CLIENT].pid && !run->processes[SERVER].pid)
            return failed ? FAILED : PASSED;
        int64_t left = deadline - now();
        if (left <= 0)
            break;
        sigtimedwait(&child_signal, NULL, &(struct timespec){left / TRL_SEC, left % TRL_SEC});
    }
    for (enum role role = CLIENT; role < ROLES; role++)
        if (run->processes[role].pid)
            report(run, role, failed ? "was still running" : "ran out of time");
    return FAILED;
}

static enum outcome run_sides(const struct options *options, const struct test_case *test)
{
    struct run *run =
        mmap(NULL, sizeof(*run), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (run == MAP_FAILED || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, run->sockets))
        give_up("setting up a case");
    run->options = options;
    run->test = test;
    if (test->start != ALONE)
        spawn(run, SERVER, 0);
    spawn(run, CLIENT, 0);

    enum outcome outcome = watch(run);
    for (enum role role = CLIENT; role < ROLES; role++) {
        pid_t pid = run->processes[role].pid;
        if (pid && !kill(pid, SIGKILL))
            waitpid(pid, NULL, 0);
        close(run->sockets[role]);
    }
    if (outcome == SKIPPED)
        printf("skip: %s\n", run->skip_reason);
    munmap(run, sizeof(*run));
    return outcome;
}

static bool write_file(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool written = write(fd, text, strlen(text)) > 0;
    close(fd);
    return written;
}

/* Without privilege, a user namespace comes first, in which this user is root. */
static bool enter(int namespaces)
{
    char user[32], group[32];
    snprintf(user, sizeof(user), "0 %u 1", geteuid());
    snprintf(group, sizeof(group), "0 %u 1", getegid());
    return !unshare(namespaces) ||
           (!unshare(CLONE_NEWUSER | namespaces) && write_file("/proc/self/uid_map", user) &&
            write_file("/proc/self/setgroups", "deny") && write_file("/proc/self/gid_map", group));
}

static bool enter_own_shm(void)
{
    return enter(CLONE_NEWNS) && !mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
           !mount("shm", "/dev/shm", "tmpfs", 0, "size=1G");
}

static bool enter_own_network(void)
{
    if (!enter(CLONE_NEWNET))
        return false;
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool up = !ioctl(fd, SIOCSIFFLAGS, &loopback);
    close(fd);
    return up;
}

enum outcome supervise(const struct options *options, const struct test_case *test)
{
    if (!test->own_network && !test->own_shm)
        return run_sides(options, test);

    /* A deputy enters the namespace, since a user without privilege could never leave it. */
    pid_t deputy = fork_bound();
    if (!deputy) {
        enum outcome outcome = SKIPPED;
        if (test->own_network && !enter_own_network())
            printf("skip: cannot make a network namespace: %s\n", strerror(errno));
        else if (test->own_shm && !enter_own_shm())
            printf("skip: cannot mount a /dev/shm of its own: %s\n", strerror(errno));
        else
            outcome = run_sides(options, test);
        fflush(NULL);
        _exit(outcome);
    }
    int status;
    if (waitpid(deputy, &status, 0) < 0 || !WIFEXITED(status) || WEXITSTATUS(status) >= OUTCOMES)
        return FAILED;
    return (enum outcome)WEXITSTATUS(status);
}
