/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The reader reuses its buffers before others could fetch from them, so this maps the files.
 * Pullers serve each other only if they ask for the same slices, so each asks for all of them, and
 * the library passes over those that are in place.
 */
#include "pull/share.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "pull/position.h"

#define POLL_NS (100 * TRL_MSEC)

struct trl_shared_part {
    trl_region *region;
    void *mapping;
    uint64_t size;
};

static int map(struct trl_shared_part *shared, trl_node *node, struct trl_output *output,
               const struct trl_output_file *file)
{
    /* A full disk would be a fault in the mapping, so this reserves even where that is slow. */
    int error = file->right ? 0 : posix_fallocate(file->fd, 0, (off_t)file->size);
    if (error)
        return trl_output_failed(output, error);
    /* A file that is at the destination must never be written. */
    void *mapping = mmap(NULL, file->size, PROT_READ | PROT_WRITE,
                         file->right ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED, file->fd, 0);
    if (mapping == MAP_FAILED)
        return trl_cli_fail("cannot map %s in %s: %s; leave out --share, or pull to a local disk",
                            file->name, output->shown, strerror(errno));
    *shared = (struct trl_shared_part){.mapping = mapping, .size = file->size};
    struct trl_region_opts opts =
        TRL_INIT(trl_region_opts, .flags = TRL_REGION_NO_PIN, .device = "cpu");
    return trl_cli_try(trl_region_register(node, mapping, file->size, &opts, &shared->region),
                       file->name);
}

static int allocate(struct trl_shared_part *shared, trl_node *node, const char *device,
                    uint64_t size)
{
    struct trl_region_opts opts = TRL_INIT(trl_region_opts, .device = device);
    if (trl_region_alloc(node, size, &opts, &shared->region))
        return trl_cli_fail("cannot hold the model on %s: %s; with -o, --share uses its files",
                            device, trl_last_error());
    return 0;
}

static int add_slices(struct trl_sharing *share, const struct trl_part *part, trl_region *region)
{
    for (struct trl_position next = trl_position_at(part, 0); next.passed < part->data_size;) {
        struct trl_slice *slices = trl_cli_grow(share->slices, share->slice_count, sizeof(*slices));
        if (!slices)
            return -1;
        share->slices = slices;
        uint64_t offset = part->head_size + next.passed;
        struct trl_slice *slice = &slices[share->slice_count++];
        *slice = trl_position_take(&next, UINT64_MAX);
        slice->region = region;
        slice->offset = offset;
    }
    return 0;
}

static int run(const struct trl_sharing *share, struct trl_server *server, uint32_t flags,
               struct trl_progress_bar *progress)
{
    trl_op *op = NULL;
    int status = trl_pull_read(server->pull, share->slices, share->slice_count,
                               flags | TRL_PULL_IN_PLACE, NULL, &op);
    if (!status) {
        while (trl_op_wait(op, POLL_NS, NULL) == TRL_EAGAIN) {
            struct trl_pull_info info = TRL_INIT(trl_pull_info);
            trl_pull_describe(server->pull, &info);
            uint64_t done = info.bytes_from_ranks + info.bytes_from_pullers + info.bytes_kept;
            trl_progress_bar_show(progress, trl_cli_min(done, progress->total));
        }
        status = trl_op_finish(op, NULL);
    }
    if (!status)
        return 0;
    trl_server_read_failed(server, status, "the model");
    trl_server_seek_cause(server);
    return -1;
}

int trl_sharing_read(struct trl_sharing *share, struct trl_server *server,
                     const struct trl_layout *layout, struct trl_output *output, const char *device,
                     struct trl_progress_bar *progress)
{
    share->parts = trl_cli_alloc(layout->count, sizeof(*share->parts));
    if (!share->parts)
        return -1;
    share->part_count = layout->count;
    uint32_t flags = TRL_PULL_SHARE;
    for (size_t i = 0; i < layout->count; i++) {
        const struct trl_part *part = &layout->parts[i];
        struct trl_shared_part *shared = &share->parts[i];
        if (!part->data_size)
            continue;
        if (output ? map(shared, server->node, output, &output->files[i])
                   : allocate(shared, server->node, device, part->head_size + part->data_size))
            return -1;
        if (output && (output->files[i].right || output->partial.inherited))
            flags |= TRL_PULL_RESUME;
        if (add_slices(share, part, shared->region))
            return -1;
    }
    return share->slice_count ? run(share, server, flags, progress) : 0;
}

void trl_sharing_close(struct trl_sharing *share)
{
    for (size_t i = 0; i < share->part_count; i++) {
        trl_region_release(share->parts[i].region);
        if (share->parts[i].mapping)
            munmap(share->parts[i].mapping, share->parts[i].size);
    }
    free(share->parts);
    free(share->slices);
    *share = (struct trl_sharing){0};
}
