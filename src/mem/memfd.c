/* SPDX-License-Identifier: Apache-2.0 */
/* Creates sealed memory files, and checks those that come from a peer. */
#include "mem/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/error.h"
#include "mem/kinds.h"

#ifndef F_SEAL_FUTURE_WRITE
#define F_SEAL_FUTURE_WRITE 0x10 /* glibc 2.28 lacks it */
#endif

#define SIZE_LIMIT (UINT64_C(1) << 46)

int trl_memfd_map(int fd, uint64_t size, int protection, char **addr)
{
    /* Reserve a huge page too much, and give back what lies around the aligned part. */
    size = trl_round_up(size, (uint64_t)getpagesize());
    char *room = mmap(NULL, size + TRL_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return trl_fail_errno(errno, "cannot map %" PRIu64 " bytes", size);
    uint64_t lead = -(uintptr_t)room & (TRL_HUGE_PAGE - 1);
    if (mmap(room + lead, size, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
        int status = trl_fail_errno(errno, "cannot map %" PRIu64 " bytes", size);
        munmap(room, size + TRL_HUGE_PAGE);
        return status;
    }
    if (lead)
        munmap(room, lead);
    munmap(room + lead + size, TRL_HUGE_PAGE - lead);
    madvise(room + lead, size, MADV_HUGEPAGE);
    *addr = room + lead;
    return TRL_OK;
}

static int check_size(uint64_t size)
{
    /* The kernel would agree to any size, and kill the process when it came to use it. */
    struct sysinfo machine;
    uint64_t most = SIZE_LIMIT;
    if (!sysinfo(&machine))
        most = trl_min(most, ((uint64_t)machine.totalram + machine.totalswap) * machine.mem_unit);
    if (size > most)
        return trl_fail(TRL_ENOMEM,
                        "cannot allocate %" PRIu64 " bytes: the host's memory is %" PRIu64 " bytes",
                        size, most);
    /* Past this limit the kernel would raise SIGXFSZ. */
    struct rlimit limit;
    if (!getrlimit(RLIMIT_FSIZE, &limit) && size > limit.rlim_cur)
        return trl_fail(TRL_ELIMIT,
                        "cannot allocate %" PRIu64 " bytes of shared memory: files are limited to "
                        "%" PRIu64 " bytes; raise `ulimit -f`",
                        size, (uint64_t)limit.rlim_cur);
    return TRL_OK;
}

static int size_and_map(int fd, uint64_t size, char **addr)
{
    if (ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
        return trl_fail_errno(errno, "cannot size a memory file to %" PRIu64 " bytes", size);
    int status = trl_memfd_map(fd, size, PROT_READ | PROT_WRITE, addr);
    /* Holding the descriptor then gives no right to write. Linux has this seal from 5.1. */
    if (!status)
        fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL);
    return status;
}

int trl_memfd_create(const char *name, uint64_t size, char **addr)
{
    int status = check_size(size);
    if (status)
        return status;
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return trl_fail_errno(errno, "cannot create a memory file");
    status = size_and_map(fd, size, addr);
    if (status) {
        close(fd);
        return status;
    }
    return fd;
}

int trl_memfd_share(int fd, uint64_t offset, const struct trl_mem *mem, struct trl_share *share)
{
    share->fds[0] = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (share->fds[0] < 0)
        return trl_fail_errno(errno, "cannot share memory");
    share->kind = mem->device.kind;
    share->fd_count = 1;
    share->size = mem->size;
    share->blob_size = sizeof(offset);
    memcpy(share->blob, &offset, sizeof(offset));
    return TRL_OK;
}

int trl_memfd_check(const struct trl_share *share, enum trl_mem_id kind, uint64_t *offset)
{
    if (share->kind != kind || share->fd_count != 1 || share->blob_size != sizeof(*offset))
        return trl_fail(TRL_ENOTSUP, "the peer's description of its memory is malformed");
    memcpy(offset, share->blob, sizeof(*offset));

    /* Reading past the end of a file that has shrunk would raise SIGBUS. */
    int seals = fcntl(share->fds[0], F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return trl_fail(TRL_ENOTSUP, "the peer's memory file is not sealed against shrinking");
    struct stat file;
    if (fstat(share->fds[0], &file))
        return trl_fail_errno(errno, "cannot examine the peer's memory file");
    if (!share->size ||
        !trl_within(*offset, share->size, trl_min((uint64_t)file.st_size, SIZE_LIMIT)))
        return trl_fail(TRL_ENOTSUP, "the peer's memory file is smaller than it claims");
    return TRL_OK;
}
