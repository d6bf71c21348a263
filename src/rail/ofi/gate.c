/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Makes the shm provider safe. It takes spin locks in memory that both ends share, so a peer that
 * is paused or dies while it holds one would hang this node. The ends of a link therefore take
 * turns in the provider, by a word that they only ever try to take.
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "rail/ofi/ofi.h"

struct ofi_gate {
    atomic_uint holder; /* a process id, or 0 */
    atomic_uint closed;
    atomic_uint waiting[2]; /* by `dialled`: that end was turned away */
    unsigned pids[2];
};

static const char *name_of(const struct ofi_link *link, char name[48])
{
    snprintf(name, 48, "/tensorrail-ofi-%" PRIx64,
             trl_hash(&link->secret, sizeof(link->secret), 0));
    return name;
}

int trl_ofi_gate_open(struct ofi_link *link)
{
    char name[48];
    struct stat file;
    if (!link->rail->gated)
        return TRL_OK;
    int fd = shm_open(name_of(link, name), O_RDWR | (link->dialled ? O_CREAT | O_EXCL : 0), 0600);
    if (fd < 0 && errno == EACCES)
        return trl_fail(TRL_ENOTSUP, "libfabric's shm provider reaches only processes of the same "
                                     "user; use the shm rail");
    if (fd < 0)
        return trl_fail_errno(errno, "cannot share /dev/shm with the peer");
    int error = link->dialled ? posix_fallocate(fd, 0, sizeof(*link->gate)) : 0;
    if (!error && (fstat(fd, &file) || (size_t)file.st_size < sizeof(*link->gate)))
        error = EINVAL;
    void *gate = MAP_FAILED;
    if (!error) {
        gate = mmap(NULL, sizeof(*link->gate), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        error = gate == MAP_FAILED ? errno : 0;
    }
    close(fd);
    if (error || !link->dialled)
        shm_unlink(name);
    if (error)
        return trl_fail_errno(error, "cannot map a file in /dev/shm");
    link->gate = gate;
    link->gate->pids[link->dialled] = (unsigned)getpid();
    return TRL_OK;
}

static bool take(struct ofi_link *link)
{
    unsigned nobody = 0;
    return atomic_compare_exchange_strong(&link->gate->holder, &nobody,
                                          link->gate->pids[link->dialled]);
}

bool trl_ofi_gate_enter(struct ofi_link *link)
{
    struct ofi_gate *gate = link->gate;
    if (trl_likely(!gate))
        return true;
    /* Giving way once keeps a spinning end from shutting the other out. */
    bool inside = !atomic_exchange(&gate->waiting[!link->dialled], 0) && take(link);
    if (!inside)
        atomic_store(&gate->waiting[link->dialled], atomic_load(&gate->holder) != 0);
    if (!atomic_load(&gate->closed))
        return inside;
    if (inside)
        trl_ofi_gate_leave(link);
    trl_ofi_break(link, "the peer closed its end");
    return false;
}

void trl_ofi_gate_leave(struct ofi_link *link)
{
    if (trl_unlikely(link->gate))
        atomic_store(&link->gate->holder, 0);
}

/* The provider would do this in the signal handlers that it is not allowed to keep. */
void trl_ofi_gate_unlink(const struct ofi_link *link)
{
    for (unsigned role = 0; link->gate && role < link->site.count; role++) {
        const char *separator = strstr(link->site.names[role].bytes, "://");
        if (separator)
            shm_unlink(separator + 3);
    }
}

void trl_ofi_gate_close(struct ofi_link *link)
{
    char name[48];
    struct ofi_gate *gate = link->gate;
    if (!gate)
        return;
    atomic_store(&gate->closed, 1);
    /* Within one process the other end uses this end's own mapping, which is about to go. */
    for (int tries = 0; tries < 1000000 && atomic_load(&gate->holder) == (unsigned)getpid();
         tries++)
        sched_yield();
    if (link->dialled)
        shm_unlink(name_of(link, name));
    munmap(gate, sizeof(*gate));
    link->gate = NULL;
}
