/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rename changes one name, and the folder itself cannot be exchanged: it may be a mount point, or
 * somebody's working directory. So for a moment all the names lead through one symbolic link.
 *
 *   1. SWAP/new has the new files, and SWAP/current links to SWAP/old.
 *   2. Each old file gets a hard link in SWAP/old, and its name then links to SWAP/current/NAME.
 *   3. One rename points SWAP/current at SWAP/new.
 *   4. The files of the current side move to their names, and SWAP is removed.
 *
 * Wherever the process dies, the names give the old files or the new ones, and step 4 tidies up.
 * Where the file system has no links, step 2 moves the old files away, and step 3 makes
 * SWAP/current an empty folder. Names may then be absent for a while, but old and new are never
 * mixed.
 */
#include "pull/swap.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SWAP ".tensorrail-swap"
#define OLD SWAP "/old"
#define NEW SWAP "/new"
#define CURRENT SWAP "/current"
#define SPARE SWAP "/link" /* a link on its way to another name */

struct path {
    char text[PATH_MAX + 1]; /* one that was cut short is too long for the kernel */
};

static struct path join(const char *folder, const char *name)
{
    struct path path;
    if (snprintf(path.text, sizeof(path.text), "%s/%s", folder, name) < 0)
        *path.text = '\0';
    return path;
}

static int walk_parents(const char *folder, const char *name, bool make)
{
    struct path path = join(folder, name);
    char *slash = path.text + strnlen(path.text, strlen(folder) + 1);
    for (; (slash = strchr(slash, '/')); *slash++ = '/') {
        struct stat about;
        *slash = '\0';
        if (make && mkdir(path.text, 0777) && errno != EEXIST)
            return -1;
        if (lstat(path.text, &about))
            return !make && errno == ENOENT ? 0 : -1;
        if (!S_ISDIR(about.st_mode)) {
            errno = ENOTDIR;
            return -1;
        }
    }
    return 0;
}

int trl_make_parents(const char *folder, const char *name)
{
    return walk_parents(folder, name, true);
}

int trl_check_parents(const char *folder, const char *name)
{
    return walk_parents(folder, name, false);
}

static struct path target_of(const char *link)
{
    struct path target;
    ssize_t size = readlink(link, target.text, sizeof(target.text) - 1);
    target.text[size < 0 ? 0 : size] = '\0';
    return target;
}

static bool is_folder(const char *path)
{
    struct stat about;
    return !lstat(path, &about) && S_ISDIR(about.st_mode);
}

static int put_link(const char *folder, const char *name, const char *target)
{
    struct path spare = join(folder, SPARE);
    return symlink(target, spare.text) ? -1 : rename(spare.text, join(folder, name).text);
}

/* What to do with the file at `path`, which stands for the one at `place`. */
typedef int file_fn(const char *path, const char *place);

static int discard(const char *path, const char *place)
{
    if (strstr(target_of(place).text, CURRENT "/") && unlink(place))
        return -1;
    return unlink(path);
}

/* Applies `act` to each file of a subfolder, if that exists, and removes the subfolder. */
static int drain(const char *folder, const char *side, file_fn *act)
{
    struct path root = join(folder, side);
    if (!is_folder(root.text))
        return 0;
    FTS *walk = fts_open((char *[]){root.text, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return -1;
    int error = 0;
    for (FTSENT *entry; !error && (entry = fts_read(walk));) {
        const char *path = entry->fts_path;
        if (entry->fts_info == FTS_DP)
            error = rmdir(path) ? errno : 0;
        else if (entry->fts_info != FTS_D)
            error = act(path, join(folder, path + strlen(root.text) + 1).text) ? errno : 0;
    }
    fts_close(walk);
    errno = error;
    return error ? -1 : 0;
}

/* Renaming a file onto another of its hard links does nothing, and leaves both. */
static int install(const char *path, const char *place)
{
    return rename(path, place) || (unlink(path) && errno != ENOENT) ? -1 : 0;
}

/* Step 4. It can be cut short and run again, since CURRENT outlasts the side that it rejects. */
int trl_swap_finish(const char *folder)
{
    struct path swap = join(folder, SWAP), current = join(folder, CURRENT);
    if (!is_folder(swap.text))
        return 0;
    bool forward = is_folder(current.text) || !strcmp(target_of(current.text).text, "new");
    if (drain(folder, forward ? NEW : OLD, install) || drain(folder, forward ? OLD : NEW, discard))
        return -1;
    unlink(join(folder, SPARE).text);
    remove(current.text);
    return rmdir(swap.text);
}

/* Step 2, for one name. */
static int set_aside(const char *folder, const char *name, bool links)
{
    struct path place = join(folder, name), old = join(folder, OLD), kept = join(old.text, name);
    char real[PATH_MAX];
    if (trl_make_parents(old.text, name))
        return -1;
    int status;
    if (links && *target_of(place.text).text) /* a relative link would not work from OLD */
        status = realpath(place.text, real) ? symlink(real, kept.text) : -1;
    else
        status = links && !link(place.text, kept.text) ? 0 : rename(place.text, kept.text);
    if (status && errno != ENOENT)
        return -1;
    if (!links)
        return 0;
    struct path target = join(CURRENT, name);
    for (const char *at = name; (at = strchr(at, '/')); at++)
        target = join("..", target.text);
    return put_link(folder, name, target.text);
}

/* Steps 1 to 3. */
static int turn(const char *folder, const char *staging, const char *const *names, size_t count)
{
    struct path new = join(folder, NEW), current = join(folder, CURRENT);
    if (trl_make_parents(folder, OLD "/") || trl_make_parents(folder, NEW "/"))
        return -1;
    for (size_t i = 0; i < count; i++) {
        struct path staged = join(join(folder, staging).text, names[i]);
        if (trl_make_parents(new.text, names[i]) ||
            (rename(staged.text, join(new.text, names[i]).text) && errno != ENOENT))
            return -1;
    }
    bool links = !symlink("old", current.text);
    for (size_t i = 0; i < count; i++)
        if (set_aside(folder, names[i], links))
            return -1;
    return links ? put_link(folder, CURRENT, "new") : mkdir(current.text, 0777);
}

int trl_swap(const char *folder, const char *staging, const char *const *names, size_t count)
{
    if (!turn(folder, staging, names, count))
        return trl_swap_finish(folder);
    int error = errno;
    trl_swap_finish(folder);
    errno = error;
    return -1;
}
