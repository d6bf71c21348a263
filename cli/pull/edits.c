/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The mark is an extended attribute, "1 SIZE MTIME", where 1 is the version. A file that has none,
 * or another, counts as the user's. So a file system without attributes only gets more backups.
 */
#include "pull/edits.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "model/names.h"

#define ATTRIBUTE "user.tensorrail.pulled"

struct mark {
    char text[80];
};

static struct mark mark_for(int fd)
{
    struct mark mark = {"?"};
    struct stat about;
    if (!fstat(fd, &about))
        snprintf(mark.text, sizeof(mark.text), "1 %lld %lld.%09ld", (long long)about.st_size,
                 (long long)about.st_mtim.tv_sec, about.st_mtim.tv_nsec);
    return mark;
}

bool trl_edits_none(const struct trl_output *output, const char *name)
{
    struct mark found = {""};
    int fd = openat(output->parent_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool same = fgetxattr(fd, ATTRIBUTE, found.text, sizeof(found.text) - 1) > 0 &&
                !strcmp(found.text, mark_for(fd).text);
    close(fd);
    return same;
}

static bool exists(const struct trl_output *output, const char *name, int flags)
{
    struct stat about;
    return !fstatat(output->parent_fd, name, &about, flags);
}

static bool is_free(const struct trl_output *output, const char *name)
{
    for (size_t i = 0; i < output->count; i++)
        if (!strcmp(name, output->files[i].name))
            return false;
    return !exists(output, name, AT_SYMLINK_NOFOLLOW);
}

int trl_edits_keep(struct trl_output *output)
{
    for (size_t i = 0, count = output->count; output->kind != TRL_OUTPUT_FILE && i < count; i++) {
        const struct trl_output_file *file = &output->files[i];
        if (file->right || trl_name_is_weights(file->name))
            continue;
        struct mark mark = mark_for(file->fd);
        fsetxattr(file->fd, ATTRIBUTE, mark.text, strlen(mark.text), 0);
        if (output->kind == TRL_OUTPUT_NEW_FOLDER || !exists(output, file->name, 0) ||
            trl_edits_none(output, file->name))
            continue;
        char backup[PATH_MAX];
        unsigned number = 0;
        do
            snprintf(backup, sizeof(backup), "%s.~%u~", file->name, ++number);
        while (!is_free(output, backup));
        if (trl_output_add_copy(output, backup, file->name))
            return -1;
    }
    return 0;
}
