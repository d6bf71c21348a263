/* SPDX-License-Identifier: Apache-2.0 */
/* Writes a pull's files so that they get their names only when all are complete. */
#include "pull/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "pull/swap.h"

#define WRITEBACK_MIN MIB

struct path {
    char text[PATH_MAX + TRL_PARTIAL_NAME_MAX + 1];
};

int trl_output_failed(struct trl_output *output, int error)
{
    output->broken = true;
    const char *cure = "";
    if (error == ENOSPC || error == EDQUOT)
        cure = "; the disk is full, so free some space or choose another with -o";
    else if (error == EFBIG)
        cure = "; raise `ulimit -f`, or choose another file system with -o";
    else if (error == EACCES || error == EROFS || error == EPERM)
        cure = "; choose a folder that you may write to with -o";
    return trl_cli_fail("cannot write %s: %s%s", output->shown, strerror(error), cure);
}

static int rename_failed(struct trl_output *output, int error)
{
    output->broken = true;
    if (error == ENOSYS || error == EOPNOTSUPP || error == EPERM || error == EXDEV ||
        error == EBUSY)
        return trl_cli_fail("cannot write %s: renaming fails there (%s), as on a bucket mount or "
                            "onto a mounted file; pull to a local disk, and copy from there",
                            output->shown, strerror(error));
    return trl_output_failed(output, error);
}

static void split(struct trl_output *output, const char *path)
{
    char *parent = output->parent;
    size_t size = strlen(path);
    while (size > 1 && path[size - 1] == '/')
        size--;
    size_t start = size;
    while (start && path[start - 1] != '/')
        start--;
    snprintf(output->leaf, sizeof(output->leaf), "%.*s", (int)(size - start), path + start);
    snprintf(parent, sizeof(output->parent), "%.*s", start ? (int)start : 1, start ? path : ".");
}

static int locate(struct trl_output *output, const char *path)
{
    *output = (struct trl_output){.parent_fd = -1, .partial.lock = -1};
    snprintf(output->shown, sizeof(output->shown), "%s", path);
    struct stat about;
    output->exists = !stat(path, &about);
    if (!output->exists && errno != ENOENT)
        return trl_output_failed(output, errno);
    char real[PATH_MAX];
    if (output->exists && S_ISDIR(about.st_mode)) {
        output->kind = TRL_OUTPUT_INTO;
        snprintf(output->parent, sizeof(output->parent), "%s", path);
    } else if (output->exists && !S_ISREG(about.st_mode)) {
        return trl_cli_fail("%s is not a file or a folder; leave out -o to discard the bytes",
                            path);
    } else {
        /* A link is followed. */
        split(output, output->exists && realpath(path, real) ? real : path);
    }
    output->parent_fd = open(output->parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (output->parent_fd < 0 && errno == ENOENT)
        return trl_cli_fail("cannot write %s: the folder %s does not exist; create it first", path,
                            output->parent);
    return output->parent_fd < 0 ? trl_output_failed(output, errno) : 0;
}

int trl_output_open(struct trl_output *output, const char *path)
{
    for (;; trl_output_close(output, output->partial.inherited)) {
        if (locate(output, path))
            return -1;
        if (trl_partial_open(&output->partial, output->parent, output->leaf))
            return output->partial.foreign ? -1 : trl_output_failed(output, errno);
        if (output->kind == TRL_OUTPUT_INTO)
            return trl_swap_finish(output->parent) ? trl_output_failed(output, errno) : 0;
        /* The pull that this one waited for may have made the destination. */
        if (output->exists || access(path, F_OK))
            return 0;
    }
}

int trl_output_choose(struct trl_output *output, bool from_folder)
{
    const char *path = output->shown;
    bool folder =
        trl_cli_ends_with(path, "/") || (from_folder && !trl_cli_ends_with(path, ".safetensors"));
    if (output->kind == TRL_OUTPUT_INTO || !folder)
        return 0;
    if (output->exists)
        return trl_cli_fail("%s is a file, but the model is a folder; give -o a folder, or a name "
                            "that ends in .safetensors",
                            path);
    output->kind = TRL_OUTPUT_NEW_FOLDER;
    return 0;
}

static struct path staged_path(const struct trl_output *output, const char *name)
{
    struct path path;
    snprintf(path.text, sizeof(path.text), "%s/%s", output->partial.files, name);
    return path;
}

int trl_output_add(struct trl_output *output, const char *name, uint64_t size)
{
    struct trl_output_file *files = trl_cli_grow(output->files, output->count, sizeof(*files));
    if (!files)
        return -1;
    output->files = files;
    struct trl_output_file *file = &files[output->count++];
    *file = (struct trl_output_file){strdup(output->kind == TRL_OUTPUT_FILE ? output->leaf : name),
                                     size, .fd = -1, .mode = -1};
    if (!file->name)
        return trl_cli_fail("out of memory for a name");
    if (output->kind == TRL_OUTPUT_NEW_FOLDER)
        return 0;
    if (trl_check_parents(output->parent, file->name))
        return trl_cli_fail(
            "cannot write %s in %s: %s; no link to a folder is followed, so move it "
            "away",
            name, output->shown, strerror(errno));
    struct stat old;
    if (fstatat(output->parent_fd, file->name, &old, 0))
        return 0;
    if (!S_ISREG(old.st_mode))
        return trl_cli_fail("%s in %s is not a regular file; move it away", name, output->shown);
    file->mode = (int)(old.st_mode & 0777);
    if ((uint64_t)old.st_size == size)
        file->fd = openat(output->parent_fd, file->name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return 0;
}

static int stage(struct trl_output *output, struct trl_output_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    file->fd = trl_partial_file(&output->partial, file->name);
    if (file->fd < 0)
        return trl_output_failed(output, errno);
    if (file->mode >= 0) /* no more public than the old one, and open to the next pull */
        fchmod(file->fd, (mode_t)file->mode | S_IRUSR | S_IWUSR);
    off_t hole = lseek(file->fd, 0, SEEK_HOLE);
    file->filled = hole < 0 ? 0 : trl_cli_min((uint64_t)hole, file->size);
    if (ftruncate(file->fd, (off_t)file->size) ||
        (file->size && fallocate(file->fd, 0, 0, (off_t)file->size) && errno != EOPNOTSUPP &&
         errno != EINVAL)) {
        trl_output_failed(output, errno);
        return trl_cli_fail("%s (%s needs %s)", trl_cli_error(), file->name,
                            trl_cli_size(file->size).text);
    }
    return 0;
}

static bool is_staged(void *user, const char *name)
{
    const struct trl_output *output = user;
    for (size_t i = 0; i < output->count; i++)
        if (!strcmp(output->files[i].name, name))
            return !output->files[i].right;
    return false;
}

/* A bucket mount may take files, but not rename them. That is best known before the transfer. */
static int try_rename(struct trl_output *output)
{
    struct path from = staged_path(output, ".tensorrail-1");
    struct path to = staged_path(output, ".tensorrail-2");
    int parent = output->parent_fd, fd = trl_partial_file(&output->partial, ".tensorrail-1");
    if (fd < 0)
        return trl_output_failed(output, errno);
    close(fd);
    if (renameat(parent, from.text, parent, to.text))
        return rename_failed(output, errno);
    return unlinkat(parent, to.text, 0) ? trl_output_failed(output, errno) : 0;
}

int trl_output_stage(struct trl_output *output)
{
    if (trl_partial_prune(&output->partial, is_staged, output))
        return trl_output_failed(output, errno);
    if (try_rename(output))
        return -1;
    for (size_t i = 0; i < output->count; i++)
        if (!output->files[i].right && stage(output, &output->files[i]))
            return -1;
    return 0;
}

int trl_output_add_copy(struct trl_output *output, const char *name, const char *original)
{
    struct stat about;
    int from = openat(output->parent_fd, original, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (from < 0)
        return trl_cli_fail("cannot keep a copy of %s in %s: %s; move it away", original,
                            output->shown, strerror(errno));
    int status = fstat(from, &about) ? trl_output_failed(output, errno)
                                     : trl_output_add(output, name, (uint64_t)about.st_size);
    struct trl_output_file *file = &output->files[output->count - 1];
    if (!status) {
        file->mode = (int)(about.st_mode & 0777);
        status = stage(output, file);
    }
    for (off_t at = 0; !status && at < about.st_size;) {
        ssize_t sent = sendfile(file->fd, from, &at, (size_t)(about.st_size - at));
        if (sent <= 0)
            status = trl_output_failed(output, sent ? errno : EIO);
    }
    close(from);
    return status;
}

int trl_output_write(struct trl_output *output, size_t index, uint64_t offset, const void *bytes,
                     uint64_t size)
{
    int fd = output->files[index].fd;
    for (uint64_t done = 0; done < size;) {
        ssize_t wrote = pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (wrote <= 0)
            return trl_output_failed(output, wrote ? errno : ENOSPC);
        done += (uint64_t)wrote;
    }
    /* The disk works while the rest arrives, which leaves the final sync little to do. */
    if (size >= WRITEBACK_MIN)
        sync_file_range(fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    return 0;
}

int trl_output_sync(struct trl_output *output)
{
    for (size_t i = 0; i < output->count; i++)
        if (!output->files[i].right && fdatasync(output->files[i].fd) && errno != EINVAL)
            return trl_output_failed(output, errno);
    return 0;
}

static int make_ready(struct trl_output *output, const struct trl_output_file *file)
{
    /* A swap would take a missing file for an order to remove the old one. */
    struct stat held, named;
    if (fstat(file->fd, &held) ||
        fstatat(output->parent_fd, staged_path(output, file->name).text, &named, 0) ||
        held.st_ino != named.st_ino)
        return trl_cli_fail("%s was removed from %s during the pull; pull again", file->name,
                            output->partial.path);
    if (file->mode >= 0)
        fchmod(file->fd, (mode_t)file->mode);
    if (output->kind == TRL_OUTPUT_INTO && trl_make_parents(output->parent, file->name))
        return trl_output_failed(output, errno);
    return 0;
}

/* The first `leftovers` of the names are to go, and the rest are staged. */
static int rename_all(const struct trl_output *output, const char **names, size_t count,
                      size_t leftovers)
{
    int parent = output->parent_fd;
    if (output->kind == TRL_OUTPUT_NEW_FOLDER)
        return renameat(parent, output->partial.files, parent, output->leaf);
    if (count > 1 || leftovers)
        return trl_swap(output->parent, output->partial.files, names, count);
    return count ? renameat(parent, staged_path(output, *names).text, parent, *names) : 0;
}

int trl_output_commit(struct trl_output *output, char *const *leftovers, size_t count)
{
    const char **names = trl_cli_alloc(output->count + count, sizeof(*names));
    if (!names)
        return -1;
    size_t total = 0;
    for (; total < count; total++)
        names[total] = leftovers[total];
    int status = 0;
    for (size_t i = 0; !status && i < output->count; i++) {
        if (output->files[i].right)
            continue;
        status = make_ready(output, &output->files[i]);
        names[total++] = output->files[i].name;
    }
    if (!status && rename_all(output, names, total, count))
        status = rename_failed(output, errno);
    free(names);
    return status;
}

void trl_output_close(struct trl_output *output, bool keep)
{
    for (size_t i = 0; i < output->count; i++) {
        if (output->files[i].fd >= 0)
            close(output->files[i].fd);
        free(output->files[i].name);
    }
    trl_partial_close(&output->partial, keep);
    if (output->parent_fd >= 0)
        close(output->parent_fd);
    free(output->files);
}
