/* SPDX-License-Identifier: Apache-2.0 */
/* Processes that are confined as in a container or on a shared machine. */
#include <errno.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "faults.h"
#include "interrupt.h"

#define NOBODY 65534

/* Returns the flags of a read from registered memory. */
static uint32_t expect_all_to_work(struct side *s)
{
    const struct trl_block all = {0, 0, 3 * MIB};
    uint32_t flags = 0;
    for (enum memory memory = POOL; memory <= PLAIN; memory++) {
        struct buffer_pair *pair = pair_new(s, all.size, memory);
        EACH_DIRECTION (way)
            flags = move_checked(s, pair, way, &all, 1, NULL).flags;
    }
    s->peer = peer_new(s, s->node);
    traffic_stop(traffic_start(s, MIB));
    return flags;
}

/* The shm rail must say that it staged what it may not read, and why. */
static void expect_staged_on_shm(struct side *s, uint32_t flags, const char *cause)
{
    struct trl_rail_info first = rail_of(s->peer, 0);
    if (strcmp(first.name, "shm") || first.state != TRL_RAIL_ACTIVE || strcmp(s->device, "cpu"))
        return;
    expect(flags & TRL_RESULT_STAGED);
    expect_ok(trl_node_rail(s->node, 0, &first));
    if (s->client)
        expect_text(first.staging, cause);
}

static void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
    expect(!syscall(SYS_capset, &header, none));
}

CASE(host_with_a_full_dev_shm, .start = APART, .own_shm = true)
{
    if (s->client)
        expect(!mount(NULL, "/dev/shm", NULL, MS_REMOUNT, "nr_blocks=1") &&
               !run_shell("head -c 1M /dev/zero >/dev/shm/filler 2>/dev/null"));
    meet();
    if (rails_are(s, "ofi:shm"))
        skip_as_refused(s, NULL, "/dev/shm");
    side_connect(s);
    expect_all_to_work(s);
}

CASE(host_may_lock_no_memory, .start = APART)
{
    trl_node *node = NULL;
    trl_region *region = NULL;
    side_connect(s);
    bool may_need_it = on_a_nic(s);
    drop_capabilities();
    expect(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}));
    int status = trl_node_open(&TRL_INIT(trl_node_opts, .rails = s->rails), &node);
    if (!status)
        status = trl_region_alloc(node, MIB, NULL, &region);
    if (status && may_need_it)
        expect_text(trl_last_error(), "ulimit -l");
    else
        expect_ok(status);
    trl_region_release(region);
    trl_node_close(node);
    if (!may_need_it) {
        s->node = NULL;
        side_connect(s);
        expect_all_to_work(s);
    }
}

static void become(uid_t user)
{
    if (setgroups(0, NULL) || setresgid(user, user, user) || setresuid(user, user, user))
        skip_case("only root can run as other users");
    /* Changing the user has cleared both. */
    expect(!prctl(PR_SET_PDEATHSIG, SIGKILL) && !prctl(PR_SET_DUMPABLE, 1));
}

CASE(host_is_not_root, .start = APART)
{
    if (!geteuid())
        become(NOBODY);
    side_connect(s);
    expect_all_to_work(s);
}

CASE(host_is_another_user_than_its_peer, .start = APART)
{
    become(NOBODY - s->client);
    if (rails_are(s, "ofi:shm")) {
        s->node = node_new(s);
        swap_addresses(s->node, s->address);
        if (s->client)
            skip_as_refused(s, s->address, "same user");
        expect(trl_accept_fd(s->node) >= 0); /* which starts it */
        await_death();
    }
    side_connect(s);
    expect_staged_on_shm(s, expect_all_to_work(s), "the same user");
}

static void forbid(unsigned call, unsigned error)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT(rules), rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program))
        skip_case("this kernel has no seccomp filters");
}

void forbid_reading_other_processes(void)
{
    forbid(SYS_process_vm_readv, EPERM);
}

CASE(host_forbids_ptrace, .start = APART)
{
    forbid_reading_other_processes();
    side_connect(s);
    expect_staged_on_shm(s, expect_all_to_work(s), "seccomp");
}

/* As a server does that locks itself down once it has started. */
CASE(host_forbids_ptrace_after_it_has_connected)
{
    struct traffic *traffic = traffic_start(s, MIB);
    forbid(SYS_process_vm_readv, s->client ? ENOSYS : EPERM);
    meet();
    traffic_await(traffic);
    meet();
    traffic_stop(traffic);
    expect_staged_on_shm(s, expect_all_to_work(s), "seccomp");
}

CASE(host_forbids_membarrier, .start = APART)
{
    forbid(SYS_membarrier, ENOSYS);
    side_connect(s);
    interrupt_a_sender(s, channel_new(s, 1), 2);
}

CASE(host_forbids_membarrier_after_it_has_connected)
{
    forbid(SYS_membarrier, EPERM);
    interrupt_a_sender(s, channel_new(s, 1), 2);
}

CASE(host_forbids_memory_files, .start = APART)
{
    if (s->client && !strcmp(s->device, "emulated"))
        skip_case("emulated memory is a memory file");
    if (s->client)
        forbid(SYS_memfd_create, ENOSYS);
    s->rails = "shm,tcp";
    side_connect(s);
    expect_all_to_work(s);
    if (s->client)
        expect_text(rail_of(s->peer, 0).reason, "seccomp");
}
