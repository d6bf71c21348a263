/* SPDX-License-Identifier: Apache-2.0 */
/* Preloaded, this steps in where the command changes a name on the disk. The call whose number is
 * MISHAP_AT raises MISHAP_SIGNAL, or fails if that is 0. Calls fail too if MISHAP_LACKS lists them,
 * as on a file system without them. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static long number(const char *name)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

static bool lacks(const char *ability)
{
    const char *list = getenv("MISHAP_LACKS");
    errno = ENOSYS;
    return list && strstr(list, ability);
}

static bool fails(const char *ability)
{
    static long calls;
    if (++calls != number("MISHAP_AT"))
        return lacks(ability);
    fputs("mishap\n", stderr);
    raise((int)number("MISHAP_SIGNAL"));
    errno = EIO;
    return !number("MISHAP_SIGNAL");
}

int rename(const char *old, const char *new)
{
    return fails("rename") ? -1 : REAL(rename)(old, new);
}

int renameat(int oldfd, const char *old, int newfd, const char *new)
{
    return fails("rename") ? -1 : REAL(renameat)(oldfd, old, newfd, new);
}

int link(const char *from, const char *to)
{
    return fails("hard") ? -1 : REAL(link)(from, to);
}

int symlink(const char *from, const char *to)
{
    return fails("soft") ? -1 : REAL(symlink)(from, to);
}

int unlink(const char *name)
{
    return fails("unlink") ? -1 : REAL(unlink)(name);
}

int flock(int fd, int operation)
{
    return lacks("flock") ? -1 : REAL(flock)(fd, operation);
}
