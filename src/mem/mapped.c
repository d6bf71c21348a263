/* SPDX-License-Identifier: Apache-2.0 */
/* Finds host memory that maps a file, and copies it in a way that survives a truncation. */
#include "mem/mapped.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/error.h"
#include "mem/mem.h"

#define MAPS_PATH "/proc/self/maps"
/* Reading the list of mappings takes about as long as the kernel's copy of this much loses. */
#define WORTH_READING TRL_MIB
#define BOUNCE_SIZE (16 * TRL_KIB)

/* PROCMAP_QUERY of Linux 6.11, which older headers lack. */
struct mapping_query {
    uint64_t size, flags, addr;
    uint64_t start, end, protection, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name, build_id;
};
#define QUERY_MAPPING _IOWR('f', 17, struct mapping_query)
#define IF_READABLE 1

enum answer {
    NO,
    YES,
    UNKNOWN
};

/* The kernel gives these kinds of memory a file too, but nobody can truncate it. */
static bool can_shrink(const char *path)
{
    static const char *const fixed[] = {"/dev/zero", "/dev/nvidia", "/SYSV", "/anon_hugepage",
                                        "/memfd:tensorrail"};
    for (size_t i = 0; i < TRL_COUNT(fixed); i++)
        if (!strncmp(path, fixed[i], strlen(fixed[i])))
            return false;
    return *path == '/';
}

static enum answer ask_kernel(int maps, uintptr_t at, uintptr_t end)
{
    while (at < end) {
        char path[PATH_MAX];
        struct mapping_query query = {.size = sizeof(query), .flags = IF_READABLE, .addr = at};
        if (ioctl(maps, QUERY_MAPPING, &query))
            return UNKNOWN;
        /* Asking for the name costs more, and most memory has no file. */
        if (query.inode) {
            query.name_size = sizeof(path);
            query.name = (uintptr_t)path;
            path[0] = '\0';
            if (ioctl(maps, QUERY_MAPPING, &query) || can_shrink(path))
                return YES;
        }
        at = query.end;
    }
    return NO;
}

/* Lines are sorted by address, and only a path has a slash. */
static enum answer read_list(uintptr_t at, uintptr_t end)
{
    FILE *list = fopen(MAPS_PATH, "re");
    enum answer answer = UNKNOWN;
    char *line = NULL, *rest;
    size_t capacity = 0;
    if (!list)
        return UNKNOWN;
    while (answer == UNKNOWN && getline(&line, &capacity, list) > 0) {
        uintptr_t first = strtoul(line, &rest, 16), last = strtoul(rest + 1, NULL, 16);
        const char *path = strchr(rest, '/');
        if (first < end && last > at && path && can_shrink(path))
            answer = YES;
        else if (last >= end)
            answer = NO;
    }
    free(line);
    fclose(list);
    return answer;
}

int trl_maps_open(void)
{
    return open(MAPS_PATH, O_RDONLY | O_CLOEXEC);
}

bool trl_maps_are_plain(int maps, const void *addr, uint64_t size)
{
    return ask_kernel(maps, (uintptr_t)addr, (uintptr_t)addr + size) == NO;
}

bool trl_maps_have_file(int maps, const void *addr, uint64_t size, bool brief)
{
    enum answer answer = ask_kernel(maps, (uintptr_t)addr, (uintptr_t)addr + size);
    if (answer == UNKNOWN && (!brief || size >= WORTH_READING))
        answer = read_list((uintptr_t)addr, (uintptr_t)addr + size);
    return answer != NO;
}

/* These return 0 or an errno. The mapping is the call's local side, whose pages are not pinned. */
static int copy_by_process(char *to, const char *from, uint64_t size, bool store, int64_t until)
{
    pid_t self = getpid();
    for (uint64_t done = 0; done < size;) {
        struct iovec target = {to + done, size - done}, source = {(char *)from + done, size - done};
        if (trl_has_lapsed(until))
            return ETIMEDOUT;
        ssize_t moved = store ? process_vm_readv(self, &target, 1, &source, 1, 0)
                              : process_vm_writev(self, &source, 1, &target, 1, 0);
        if (moved <= 0)
            return moved ? errno : EFAULT;
        done += (uint64_t)moved;
    }
    return 0;
}

static int copy_by_pipe(char *to, const char *from, uint64_t size, int64_t until)
{
    int ends[2], error = 0;
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
        return errno;
    for (uint64_t done = 0; !error && done < size;) {
        ssize_t moved = write(ends[1], from + done, size - done);
        if (moved < 0)
            error = errno;
        else if (trl_has_lapsed(until))
            error = ETIMEDOUT;
        else if (read(ends[0], to + done, (size_t)moved) != moved)
            error = EFAULT;
        else
            done += (uint64_t)moved;
    }
    close(ends[0]);
    close(ends[1]);
    return error;
}

static int copy_apart(char *to, const char *from, uint64_t size, bool store, int64_t until)
{
    int error = copy_by_process(to, from, size, store, until);
    /* Sandboxes forbid those calls, even within a process. */
    if (error && error != EFAULT && error != ETIMEDOUT)
        error = copy_by_pipe(to, from, size, until);
    if (error == ETIMEDOUT)
        return trl_fail_lease();
    if (error == EFAULT)
        return trl_fail(TRL_EFAULT, "the memory is no longer mapped: its file was truncated, or "
                                    "its disk is full; replace a mapped file by renaming");
    return error ? trl_fail_errno(error, "cannot copy a mapped file's bytes") : TRL_OK;
}

/* The kernel copies forwards only, so overlapping ranges pass through a buffer, as in memmove. */
static int copy(char *to, const char *from, uint64_t size, bool store)
{
    uintptr_t ahead = (uintptr_t)to - (uintptr_t)from;
    if (ahead >= size && -ahead >= size)
        return copy_apart(to, from, size, store, 0);
    char buffer[BOUNCE_SIZE];
    int status = TRL_OK;
    for (uint64_t done = 0, part; !status && done < size; done += part) {
        part = trl_min(size - done, sizeof(buffer));
        uint64_t at = ahead < size ? size - done - part : done;
        status = copy_apart(buffer, from + at, part, false, 0);
        if (!status)
            status = copy_apart(to + at, buffer, part, true, 0);
    }
    return status;
}

int trl_mapped_load(void *to, const char *mapped, uint64_t size)
{
    return copy(to, mapped, size, false);
}

int trl_mapped_store(char *mapped, const void *from, uint64_t size)
{
    return copy(mapped, from, size, true);
}

int trl_mapped_store_until(char *to, const void *from, uint64_t size, int64_t until)
{
    return copy_apart(to, from, size, true, until);
}
