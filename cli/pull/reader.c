/* SPDX-License-Identifier: Apache-2.0 */
/* Reads ranges of the served files through a ring of buffers. */
#include "pull/reader.h"

#include <stdlib.h>
#include <unistd.h>

#define SLOT_MAX (8 * MIB)
#define SLOT_UNIT (64 * KIB)

int trl_ring_reader_open(struct trl_ring_reader *reader, trl_node *node, const char *device,
                         uint64_t bytes)
{
    struct trl_region_opts opts = TRL_INIT(trl_region_opts, .device = device);
    uint64_t size = trl_cli_min((bytes / TRL_READER_SLOTS / SLOT_UNIT + 1) * SLOT_UNIT, SLOT_MAX);
    int status;
    /* Under a low memlock limit, a small ring beats none. */
    while ((status = trl_region_alloc(node, TRL_READER_SLOTS * size, &opts, &reader->ring)) ==
               TRL_ELIMIT &&
           size >= 2 * SLOT_UNIT)
        size = size / SLOT_UNIT / 2 * SLOT_UNIT;
    if (status)
        return trl_cli_fail("cannot get buffers on %s: %s", device, trl_last_error());
    reader->slot_size = size;
    if (!strcmp(device, "cpu"))
        return 0;
    reader->bounce = trl_cli_alloc(size, 1);
    return reader->bounce ? 0 : -1;
}

/* Ends the ops in flight, whose results no longer matter. */
static void drain(struct trl_ring_reader *reader)
{
    for (uint64_t i = reader->taken; i < reader->posted; i++)
        trl_op_cancel(reader->slots[i % TRL_READER_SLOTS].op);
    while (reader->taken < reader->posted)
        trl_op_finish(reader->slots[reader->taken++ % TRL_READER_SLOTS].op, NULL);
}

void trl_ring_reader_close(struct trl_ring_reader *reader)
{
    drain(reader);
    trl_region_release(reader->ring);
    free(reader->bounce);
}

void trl_ring_reader_start(struct trl_ring_reader *reader, const struct trl_part *parts,
                           size_t count)
{
    reader->next = trl_position_at(parts, parts->kept);
    reader->end = parts + count;
}

static bool more_to_post(struct trl_ring_reader *reader)
{
    struct trl_position *next = &reader->next;
    while (next->passed == next->part->data_size && next->part + 1 < reader->end)
        *next = trl_position_at(next->part + 1, next->part[1].kept);
    return next->passed < next->part->data_size;
}

static uint64_t offset_of(const struct trl_ring_reader *reader, const struct trl_ring_slot *slot)
{
    return (uint64_t)(slot - reader->slots) * reader->slot_size;
}

/* Where the CPU has the slot's bytes. */
static char *bytes_of(const struct trl_ring_reader *reader, const struct trl_ring_slot *slot)
{
    return reader->bounce ? reader->bounce
                          : (char *)trl_region_addr(reader->ring) + offset_of(reader, slot);
}

/* Gives the next slot the data that comes next, up to `end` in its part. */
static struct trl_ring_slot *plan(struct trl_ring_reader *reader, uint64_t end, size_t *count)
{
    struct trl_position *next = &reader->next;
    struct trl_ring_slot *slot = &reader->slots[reader->posted % TRL_READER_SLOTS];
    *slot = (struct trl_ring_slot){.chunk = {.part = next->part, .offset = next->passed},
                                   .name = next->part->extents[next->extent].source->name};
    end = trl_cli_min(end, next->passed + reader->slot_size);
    for (*count = 0; *count < TRL_READER_SLICES && next->passed < end; ++*count) {
        struct trl_slice *slice = &reader->slices[*count];
        *slice = trl_position_take(next, end - next->passed);
        slice->region = reader->ring;
        slice->offset = offset_of(reader, slot) + slot->chunk.size;
        slot->chunk.size += slice->size;
    }
    return slot;
}

static int failed(struct trl_ring_reader *reader, const struct trl_ring_slot *slot, int status)
{
    trl_server_read_failed(reader->server, status, slot->name);
    drain(reader);
    trl_server_seek_cause(reader->server);
    return -1;
}

/* Waits for the oldest op in flight. Gives 1 with its slot, 0 if there is none, or -1. When
 * `comparing`, bytes that differ give 0 too, and end the other ops. */
static int take(struct trl_ring_reader *reader, bool comparing, const struct trl_ring_slot **slot)
{
    if (reader->taken == reader->posted)
        return 0;
    *slot = &reader->slots[reader->taken++ % TRL_READER_SLOTS];
    int status = trl_op_finish((*slot)->op, NULL);
    if (comparing && status == TRL_ECHECKSUM) {
        drain(reader);
        return 0;
    }
    return status ? failed(reader, *slot, status) : 1;
}

int trl_ring_reader_next(struct trl_ring_reader *reader, bool want_bytes, struct trl_chunk *chunk)
{
    /* A slow link is not a fault, and the node's timeout counts only while no byte arrives. */
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .flags = reader->op_flags);
    for (; reader->posted - reader->taken < TRL_READER_SLOTS && more_to_post(reader);
         reader->posted++) {
        size_t count;
        struct trl_ring_slot *slot = plan(reader, reader->next.part->data_size, &count);
        int status = trl_pull_read(reader->server->pull, reader->slices, count, TRL_PULL_IN_PLACE,
                                   &opts, &slot->op);
        if (status)
            return failed(reader, slot, status);
    }
    const struct trl_ring_slot *slot;
    int more = take(reader, false, &slot);
    if (more <= 0)
        return more;
    *chunk = slot->chunk;
    if (!want_bytes)
        return 1;
    chunk->bytes = bytes_of(reader, slot);
    if (reader->bounce &&
        trl_region_load(reader->ring, offset_of(reader, slot), reader->bounce, chunk->size))
        return trl_cli_fail("cannot copy from the device: %s", trl_last_error());
    return 1;
}

int trl_ring_reader_fetch(struct trl_ring_reader *reader, struct trl_file_extent extent, void *to)
{
    struct trl_part part = {.extents = &extent, .extent_count = 1, .data_size = extent.size};
    struct trl_chunk chunk;
    int more;
    trl_ring_reader_start(reader, &part, 1);
    while ((more = trl_ring_reader_next(reader, true, &chunk)) > 0)
        to = mempcpy(to, chunk.bytes, chunk.size);
    reader->next.part = reader->end = NULL;
    return more;
}

static bool fill_from(const struct trl_ring_reader *reader, const struct trl_ring_slot *slot,
                      int fd)
{
    const struct trl_chunk *chunk = &slot->chunk;
    off_t at = (off_t)(chunk->part->head_size + chunk->offset);
    return pread(fd, bytes_of(reader, slot), chunk->size, at) == (ssize_t)chunk->size &&
           (!reader->bounce ||
            !trl_region_store(reader->ring, offset_of(reader, slot), reader->bounce, chunk->size));
}

int trl_ring_reader_compare(struct trl_ring_reader *reader, const struct trl_part *part, int fd,
                            uint64_t most, uint64_t *right)
{
    reader->next = trl_position_at(part, 0);
    *right = 0;
    /* Most files that differ do so at once, so the window opens only as bytes prove right. */
    for (uint64_t window = 1;; window += window < TRL_READER_SLOTS) {
        for (; reader->posted - reader->taken < window && reader->next.passed < most;
             reader->posted++) {
            size_t count;
            struct trl_ring_slot *slot = plan(reader, most, &count);
            if (!fill_from(reader, slot, fd)) {
                most = 0; /* what cannot be read is not right */
                break;
            }
            int status =
                trl_pull_compare(reader->server->pull, reader->slices, count, NULL, &slot->op);
            if (status)
                return failed(reader, slot, status);
        }
        const struct trl_ring_slot *slot;
        int more = take(reader, true, &slot);
        if (more <= 0)
            return more;
        *right += slot->chunk.size;
    }
}
