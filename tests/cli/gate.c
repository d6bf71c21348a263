/* SPDX-License-Identifier: Apache-2.0 */
/* Preloaded, this holds a pull's main thread for as long as the test keeps the FIFO at GATE open:
 * once GATE_BYTES have been written, or else at the first sync. The library's threads go on. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static void hold(void)
{
    static bool held;
    const char *path = getenv("GATE");
    if (held || !path)
        return;
    held = true;
    char byte;
    int fd = open(path, O_RDONLY);
    while (read(fd, &byte, 1) > 0)
        continue;
    close(fd);
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset)
{
    static size_t written;
    const char *limit = getenv("GATE_BYTES");
    if (limit && written >= strtoul(limit, NULL, 10))
        hold();
    written += n;
    return REAL(pwrite)(fd, buf, n, offset);
}

int fdatasync(int fildes)
{
    hold();
    return REAL(fdatasync)(fildes);
}
