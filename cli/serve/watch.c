/* SPDX-License-Identifier: Apache-2.0 */
/*
 * No single sign of a write is enough. A writer can put mtime back. It cannot put ctime back, but
 * that moves with every chown, link and rename too. inotify reports writes whatever the times say,
 * but not those of another host or through a mapping.
 */
#include "serve/watch.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <time.h>
#include <unistd.h>

#define CLOCK_TICK_NS 20000000 /* two of the slowest kernel's ticks */

struct trl_watched_file {
    int id;           /* inotify's, or -1 */
    uint32_t events;  /* since the last check */
    struct stat stat; /* at the last check */
};

static int64_t nanoseconds(struct timespec time)
{
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

/* A write in the same clock tick as the last one would leave the times alone. */
static void outwait_tick(const struct stat *stat)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (llabs(nanoseconds(now) - nanoseconds(stat->st_ctim)) < CLOCK_TICK_NS)
        nanosleep(&(struct timespec){.tv_nsec = CLOCK_TICK_NS}, NULL);
}

int trl_file_watch_open(struct trl_file_watch *watch, const struct trl_model *model)
{
    watch->files = trl_cli_alloc(model->count, sizeof(*watch->files));
    if (!watch->files)
        return -1;
    watch->fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    int error = watch->fd < 0 ? errno : 0;
    for (size_t i = 0; i < model->count; i++) {
        const struct trl_model_file *file = &model->files[i];
        char self[32];
        if (file->copied)
            continue;
        snprintf(self, sizeof(self), "/proc/self/fd/%d", file->fd);
        int id = inotify_add_watch(watch->fd, self, IN_MODIFY | IN_CLOSE_WRITE);
        if (id < 0 && !error)
            error = errno;
        watch->files[i] = (struct trl_watched_file){.id = id, .stat = file->stat};
        /* A store through a mapping moves mtime only if its page is clean. */
        fdatasync(file->fd);
        outwait_tick(&file->stat);
    }
    if (error)
        trl_cli_note("cannot watch the files: %s; a chown or rename will count as a write, unless "
                     "/proc is mounted and the sysctls fs.inotify.max_user_* have room",
                     strerror(error));
    return 0;
}

void trl_file_watch_close(struct trl_file_watch *watch)
{
    if (watch->files && watch->fd >= 0)
        close(watch->fd);
    free(watch->files);
}

static void take_events(struct trl_file_watch *watch, size_t count)
{
    struct inotify_event event; /* that of a file carries no name */
    while (read(watch->fd, &event, sizeof(event)) == sizeof(event))
        for (size_t i = 0; i < count; i++)
            if (event.wd == watch->files[i].id || event.mask & IN_Q_OVERFLOW)
                watch->files[i].events |= event.mask;
}

static bool was_written(const struct trl_watched_file *file, const struct stat *now)
{
    const struct stat *then = &file->stat;
    if (file->events & IN_MODIFY || now->st_size != then->st_size ||
        nanoseconds(now->st_mtim) != nanoseconds(then->st_mtim))
        return true;
    if (nanoseconds(now->st_ctim) == nanoseconds(then->st_ctim))
        return false;
    /* Without inotify, the one harmless cause that shows is a file being deleted or replaced. */
    return file->id < 0 ? now->st_nlink == then->st_nlink
                        : file->events & (IN_CLOSE_WRITE | IN_Q_OVERFLOW);
}

int trl_file_watch_check(struct trl_file_watch *watch, const struct trl_model *model)
{
    take_events(watch, model->count);
    for (size_t i = 0; i < model->count; i++) {
        struct trl_watched_file *file = &watch->files[i];
        const char *name = model->files[i].name;
        struct stat now;
        if (model->files[i].copied)
            continue;
        if (fstat(model->files[i].fd, &now))
            return trl_cli_fail("cannot check %s: %s", name, strerror(errno));
        if (was_written(file, &now))
            return trl_cli_fail("%s was %s after it was opened", name,
                                now.st_size < file->stat.st_size ? "truncated" : "changed");
        file->events = 0;
        file->stat = now;
    }
    return 0;
}
