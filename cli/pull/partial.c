/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Version 1 of the stored format:
 *
 *   version   the line below; the pull that owns the folder holds a flock on it
 *   files/    the output's files at their final sizes, filled from the front
 *
 * Nothing records which bytes have arrived. A pull compares what it finds with the server's
 * digests, so a kill, a power cut or another model at the address can cost only time.
 */
#include "pull/partial.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model/names.h"
#include "pull/swap.h"
#include "session.h"

#define VERSION_LINE "tensorrail partial pull 1\n"
#define LOCK_RETRY_MS 20

struct path {
    char text[2 * PATH_MAX];
};

static struct path inside(const struct trl_partial *partial, const char *folder, const char *name)
{
    struct path path;
    snprintf(path.text, sizeof(path.text), "%s/%s%s", partial->path, folder, name);
    return path;
}

static void set_name(struct trl_partial *partial, const char *suffix)
{
    char name[NAME_MAX + 1];
    snprintf(name, sizeof(name), TRL_RESERVED_PREFIX "partial%s%.200s", *suffix ? "-" : "", suffix);
    snprintf(partial->path, sizeof(partial->path), "%s%s%s", partial->parent,
             trl_cli_ends_with(partial->parent, "/") ? "" : "/", name);
    snprintf(partial->files, sizeof(partial->files), "%s/files", name);
}

/* In a place like /tmp, anybody could have made the folder, and would own what comes out of it. */
static int make_folder(struct trl_partial *partial)
{
    struct stat parent, about;
    if (!mkdir(partial->path, 0777))
        return 0;
    if (errno != EEXIST || stat(partial->parent, &parent))
        return -1;
    if (lstat(partial->path, &about))
        return errno == ENOENT ? 0 : -1;
    partial->foreign = !S_ISDIR(about.st_mode) ||
                       (parent.st_mode & S_ISVTX && about.st_uid != geteuid()) ||
                       (access(partial->path, W_OK) && errno == EACCES);
    return partial->foreign
               ? trl_cli_fail("%s is not a folder of yours; move it away, or give -o another path",
                              partial->path)
               : 0;
}

/* 1 if another pull has it, or has just removed it. NFS passes on the lock of a file, but not that
 * of a folder. */
static int try_lock(struct trl_partial *partial, bool *can_lock)
{
    struct path path = inside(partial, "", "version");
    if (make_folder(partial))
        return -1;
    int fd = open(path.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
    if (fd < 0)
        return errno == ENOENT && !access(partial->parent, F_OK) ? 1 : -1;
    int error = flock(fd, LOCK_EX | LOCK_NB) ? errno : 0;
    struct stat held, named;
    if (error == EWOULDBLOCK || fstat(fd, &held) || stat(path.text, &named) ||
        held.st_ino != named.st_ino) {
        close(fd);
        return 1;
    }
    partial->lock = fd;
    *can_lock = !error;
    return 0;
}

static int check_version(struct trl_partial *partial)
{
    char line[64] = "";
    ssize_t size = pread(partial->lock, line, sizeof(line) - 1, 0);
    if (size < 0)
        return -1;
    if (!*line) /* it is new, or the power failed before it reached the disk */
        return pwrite(partial->lock, VERSION_LINE, strlen(VERSION_LINE), 0) < 0 ? -1 : 0;
    if (!strcmp(line, VERSION_LINE))
        return 0;
    partial->foreign = true;
    return trl_cli_fail("%s is \"%.*s\", and this release knows version 1; finish that pull with "
                        "the release that began it, or remove the folder",
                        partial->path, (int)strcspn(line, "\n"), line);
}

static int lock(struct trl_partial *partial, bool *can_lock)
{
    int busy;
    for (int tries = 0; (busy = try_lock(partial, can_lock)) > 0; tries++) {
        if (tries == 1000 / LOCK_RETRY_MS)
            trl_cli_note("waiting for the other pull that has %s", partial->path);
        if (trl_signals_sleep(LOCK_RETRY_MS)) {
            errno = EINTR;
            return -1;
        }
    }
    return busy;
}

int trl_partial_open(struct trl_partial *partial, const char *parent, const char *leaf)
{
    *partial = (struct trl_partial){.parent = parent, .lock = -1};
    set_name(partial, leaf);
    bool can_lock;
    if (lock(partial, &can_lock))
        return -1;
    if (!can_lock) {
        /* Two pulls must never write the same files. */
        char unique[40];
        trl_partial_close(partial, !access(inside(partial, "", "files").text, F_OK));
        trl_cli_note("%s has no file locks, so this pull cannot be resumed", parent);
        snprintf(unique, sizeof(unique), "%x-%" PRIx64, getpid(), (uint64_t)trl_cli_now());
        set_name(partial, unique);
        if (lock(partial, &can_lock))
            return -1;
    }
    if (check_version(partial))
        return -1;
    partial->inherited = !access(inside(partial, "", "files").text, F_OK);
    return 0;
}

int trl_partial_prune(struct trl_partial *partial, bool (*wanted)(void *user, const char *name),
                      void *user)
{
    struct path root = inside(partial, "", "files");
    FTS *walk = fts_open((char *[]){root.text, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return errno == ENOENT ? 0 : -1;
    int error = 0;
    for (FTSENT *entry; (entry = fts_read(walk));) {
        /* Writing to a file that has another name would change that one too. */
        bool plain =
            entry->fts_level && entry->fts_info == FTS_F && entry->fts_statp->st_nlink == 1;
        if (entry->fts_info == FTS_DP)
            rmdir(entry->fts_path);
        else if (entry->fts_info != FTS_D &&
                 !(plain && wanted && wanted(user, entry->fts_path + strlen(root.text) + 1)) &&
                 unlink(entry->fts_path) && errno != ENOENT)
            error = errno;
    }
    fts_close(walk);
    errno = error;
    return error ? -1 : 0;
}

int trl_partial_file(const struct trl_partial *partial, const char *name)
{
    struct path path = inside(partial, "files/", name);
    if (trl_make_parents(partial->path, path.text + strlen(partial->path) + 1))
        return -1;
    return open(path.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
}

void trl_partial_close(struct trl_partial *partial, bool keep)
{
    if (partial->lock < 0)
        return;
    bool remove = !keep && !partial->foreign;
    if (remove) {
        trl_partial_prune(partial, NULL, NULL);
        unlink(inside(partial, "", "version").text);
    }
    close(partial->lock); /* on NFS, an open file would keep the folder from going */
    partial->lock = -1;
    if (remove)
        rmdir(partial->path);
}
