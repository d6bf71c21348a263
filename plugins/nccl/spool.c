/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Lets a sender run ahead of a receiver that has stalled, as a socket's buffer would. The spool is
 * a ring at the receiver. The sender decides where each message goes in it.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "plugin.h"

#define SPOOL_SIZE (UINT32_C(8) << 20)
/* With larger ones, NCCL's own buffers hold more than a spool, whose copy would only delay them. */
#define MESSAGE_MAX (SPOOL_SIZE / 4)
#define EARNED_AFTER (UINT64_C(4) << 20) /* bytes that a comm has carried */
#define ALIGNMENT 128
#define HUGE_PAGE (UINT32_C(2) << 20)
/* Spooling costs a copy, so the sender first waits this long for a receiver that keeps up. */
#define STALL_NS 100000

/* ---- The receiver --------------------------------------------------------------------------- */

static int open_spool(struct comm *comm, struct spool *spool)
{
    struct room room = {.head = {comm->remote, comm->id, NOTE_ROOM, 0},
                        .offer = {.capacity = SPOOL_SIZE, .tag = spool->tag}};
    int status =
        trl_region_register(comm->device->node, spool->bytes, SPOOL_SIZE, NULL, &spool->region);
    if (!status)
        status = trl_grant_create(spool->region, &TRL_INIT(trl_grant_opts, .access = TRL_WRITE),
                                  &spool->grant);
    if (status)
        return status;
    room.offer.ticket_size =
        (uint32_t)trl_grant_ticket(spool->grant, room.offer.ticket, sizeof(room.offer.ticket));
    return trl_notify(comm->peer, &room, sizeof(room), NULL, NULL);
}

/* A comm works without one, so a failure only puts it off. */
void spool_consider(struct comm *comm, struct spool *spool, size_t size)
{
    struct device *device = comm->device;
    spool->carried += size <= MESSAGE_MAX ? size : 0;
    if (spool->bytes || spool->carried < EARNED_AFTER ||
        device->spool_bytes + SPOOL_SIZE > device->spool_limit)
        return;
    spool->carried = 0;
    spool->bytes = aligned_alloc(HUGE_PAGE, SPOOL_SIZE);
    if (!spool->bytes)
        return;
    madvise(spool->bytes, SPOOL_SIZE, MADV_HUGEPAGE); /* the copy out of it sets the pace */
    device->spool_bytes += SPOOL_SIZE;
    if (open_spool(comm, spool))
        spool_close(device, spool);
}

bool spool_keep(struct spool *spool, const struct spooled *note, size_t size)
{
    if (size != sizeof(*note) || !spool->bytes || note->offset > SPOOL_SIZE ||
        note->size > SPOOL_SIZE - note->offset)
        return false;
    struct spool_entry *entry = &spool->entries[note->number % SPOOL_MESSAGES];
    bool vacant = !entry->present;
    *entry = (struct spool_entry){note->number, note->offset, note->size, true};
    return vacant;
}

const char *spool_take(struct spool *spool, uint32_t number, size_t *size)
{
    struct spool_entry *entry = &spool->entries[number % SPOOL_MESSAGES];
    if (!entry->present || entry->number != number)
        return NULL;
    entry->present = false;
    *size = entry->size;
    return spool->bytes + entry->offset;
}

void spool_close(struct device *device, struct spool *spool)
{
    trl_grant_revoke(spool->grant);
    trl_region_release(spool->region);
    device->spool_bytes -= spool->bytes ? SPOOL_SIZE : 0;
    free(spool->bytes);
    spool->grant = NULL;
    spool->region = NULL;
    spool->bytes = NULL;
}

/* ---- The sender ----------------------------------------------------------------------------- */

static struct spool_entry *queued(struct spool_lease *lease, uint32_t place)
{
    return &lease->entries[(lease->first + place) % SPOOL_MESSAGES];
}

void spool_on_advert(struct spool_lease *lease, const struct advert *advert)
{
    lease->offer.tag = advert->spool_tag;
    lease->waiting_since = 0;
    if ((int32_t)(advert->delivered - lease->delivered) > 0)
        lease->delivered = advert->delivered;
    while (lease->count && (int32_t)(queued(lease, 0)->number - lease->delivered) < 0) {
        lease->first++;
        lease->count--;
    }
}

bool spool_on_room(struct spool_lease *lease, const struct room *room, size_t size)
{
    if (size != sizeof(*room) || room->offer.capacity != SPOOL_SIZE ||
        room->offer.ticket_size > TRL_TICKET_MAX)
        return false;
    lease->offer = room->offer;
    return true;
}

static bool has_stalled(struct spool_lease *lease)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * TRL_SEC + time.tv_nsec;
    if (!lease->waiting_since)
        lease->waiting_since = now;
    return now - lease->waiting_since >= STALL_NS;
}

/* Every entry has some size, so the ring has wrapped if its end is not past its start. */
static bool find_place(struct spool_lease *lease, uint32_t size, uint32_t *offset)
{
    *offset = 0;
    if (!lease->count)
        return true;
    const struct spool_entry *last = queued(lease, lease->count - 1);
    uint32_t start = queued(lease, 0)->offset, end = last->offset + last->size;
    if (end > start && size > SPOOL_SIZE - end)
        return size <= start;
    *offset = end;
    return end > start || size <= start - end;
}

bool spool_reserve(struct spool_lease *lease, int tag, size_t size, uint32_t *offset)
{
    size_t padded = size ? (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : ALIGNMENT;
    if (tag != lease->offer.tag || !lease->offer.capacity || size > MESSAGE_MAX ||
        lease->sent - lease->delivered >= SPOOL_MESSAGES || !has_stalled(lease) ||
        !find_place(lease, (uint32_t)padded, offset))
        return false;
    *queued(lease, lease->count++) =
        (struct spool_entry){.number = lease->sent, .offset = *offset, .size = (uint32_t)padded};
    return true;
}
