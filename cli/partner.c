/* SPDX-License-Identifier: Apache-2.0 */
/* Starts and stops the other end of `bench` or `check`, and runs that end's accept loop. */
#include "partner.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static int read_address(int fd, char *address, size_t capacity)
{
    for (size_t used = 0; used < capacity && read(fd, address + used, 1) == 1; used++) {
        if (address[used] == '\n') {
            address[used] = '\0';
            return 0;
        }
    }
    return trl_cli_fail("the second process did not start");
}

int trl_partner_start(struct trl_partner *partner, const char *command,
                      const struct trl_options *options)
{
    char self[PATH_MAX] = "";
    const char *argv[] = {self,
                          command,
                          "--listen=127.0.0.1:0",
                          "--advertise=127.0.0.1",
                          "--device",
                          options->device,
                          options->rails ? "--rails" : NULL,
                          options->rails,
                          NULL};
    int ends[2];
    if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0 || pipe2(ends, O_CLOEXEC))
        return trl_cli_fail("cannot start a second process: %s; start one with --listen",
                            strerror(errno));
    pid_t parent = getpid(), pid = fork();
    if (!pid) {
        /* Its own group, so that Ctrl-C reaches only the process that reports it. */
        setpgid(0, 0);
        signal(SIGTTOU, SIG_IGN);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() == parent && dup2(ends[1], STDOUT_FILENO) >= 0)
            execv(self, (char *const *)argv);
        _exit(1);
    }
    int status = pid < 0 ? trl_cli_fail("cannot start a second process: %s", strerror(errno)) : 0;
    close(ends[1]);
    if (!status) {
        partner->pid = pid;
        status = read_address(ends[0], partner->address, sizeof(partner->address));
    }
    close(ends[0]);
    return status;
}

int trl_partner_stop(struct trl_partner *partner, int status)
{
    int ending = 0;
    if (partner->pid) {
        kill(partner->pid, SIGTERM);
        kill(partner->pid, SIGCONT);
        waitpid(partner->pid, &ending, 0);
        partner->pid = 0;
    }
    return ending && !status ? trl_cli_fail("the second process did not end cleanly") : status;
}

int trl_partner_listen(const struct trl_options *options, trl_serve_client_fn *serve_client)
{
    /* Not an error: scripts give both sides the same options. */
    if (options->given &
        ~(OPTION(LISTEN) | OPTION(ADVERTISE) | OPTION(DEVICE) | OPTION(RAILS) | OPTION(JSON)))
        trl_cli_note("the client chooses the cases; a listener uses only --device and --rails");
    trl_node *node;
    if (trl_session_open(options, &node))
        return -1;
    int status = trl_session_announce(node);
    while (!status) {
        trl_peer *peer;
        status = trl_cli_try(trl_accept(node, TRL_FOREVER, &peer), "cannot accept");
        if (status)
            break;
        trl_cli_talk_leave_notice(
            peer, "this address belongs to `tensorrail bench` or `tensorrail check`");
        serve_client(options, node, peer);
    }
    trl_session_close(node);
    return trl_signals_caught() ? 0 : status;
}
