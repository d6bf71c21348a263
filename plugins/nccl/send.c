/* SPDX-License-Identifier: Apache-2.0 */
/* The sending side of a comm, which matches each message with an advertised buffer. */
#include <limits.h>
#include <string.h>

#include "plugin.h"

static struct advert *oldest_advert(struct sender *sender)
{
    return &sender->adverts[sender->oldest % NCCL_REQUESTS];
}

/* A tag only chooses among the buffers of the oldest group. */
static int find_offer(struct sender *sender, int tag)
{
    const struct advert *advert = oldest_advert(sender);
    for (int i = 0; i < (int)advert->count; i++)
        if (advert->offers[i].tag == tag && !(sender->taken & 1U << i))
            return i;
    return -1;
}

static void take_offer(struct sender *sender, int index)
{
    struct advert *advert = oldest_advert(sender);
    sender->taken |= 1U << index;
    if (sender->taken == (1U << advert->count) - 1) {
        advert->count = sender->taken = 0;
        sender->oldest++;
    }
}

/* The receiver fills these buffers from its spool. */
static void skip_spooled(struct sender *sender)
{
    struct spool_lease *lease = &sender->lease;
    for (int index; lease->ahead && (index = find_offer(sender, lease->offer.tag)) >= 0;) {
        take_offer(sender, index);
        lease->ahead--;
    }
}

static bool on_advert(struct sender *sender, const struct advert *advert, size_t size)
{
    if (size < advert_size(1) || advert->count > GROUP_MAX || size != advert_size(advert->count) ||
        advert->sequence - sender->oldest >= NCCL_REQUESTS)
        return false;
    for (uint32_t i = 0; i < advert->count; i++)
        if (advert->offers[i].ticket_size > TRL_TICKET_MAX)
            return false;
    sender->comm.remote = advert->head.from;
    memcpy(&sender->adverts[advert->sequence % NCCL_REQUESTS], advert, size);
    spool_on_advert(&sender->lease, advert);
    skip_spooled(sender);
    return true;
}

bool sender_on_note(struct sender *sender, const union note *note, size_t size)
{
    if (note->head.type == NOTE_ROOM)
        return spool_on_room(&sender->lease, &note->room, size);
    return note->head.type == NOTE_ADVERT && on_advert(sender, &note->advert, size);
}

/* `note` follows the bytes to the receiver. */
static nccl_result post_write(struct send *send, const char *data, const struct offer *offer,
                              uint64_t offset, const void *note, size_t note_size)
{
    struct comm *comm = send->base.comm;
    int status;
    if (send->memory) {
        trl_region *region = send->memory->region;
        struct trl_block block = {(uint64_t)(data - (char *)trl_region_addr(region)), offset,
                                  (uint64_t)send->size};
        struct trl_transfer transfer =
            TRL_INIT(trl_transfer, .region = region, .ticket = offer->ticket,
                     .ticket_size = offer->ticket_size, .blocks = &block, .block_count = 1,
                     .notify = note, .notify_size = note_size);
        status = trl_write(comm->peer, &transfer, NULL, &send->base.op);
    } else {
        status = trl_notify(comm->peer, note, note_size, NULL, &send->base.op);
    }
    return status ? fail_call(status, "cannot send") : NCCL_OK;
}

static nccl_result write_to_buffer(struct sender *sender, struct send *send, const char *data,
                                   int index)
{
    const struct advert *advert = oldest_advert(sender);
    const struct offer *offer = &advert->offers[index];
    struct landed landed = {
        .head = {sender->comm.remote, sender->comm.id, NOTE_LANDED, advert->head.request},
        .buffer = (uint32_t)index,
        .size = (uint32_t)send->size};
    if (landed.size > offer->capacity)
        return fail_oversized(landed.size, offer->capacity);
    nccl_result result = post_write(send, data, offer, offer->offset, &landed, sizeof(landed));
    take_offer(sender, index);
    skip_spooled(sender);
    return result;
}

/* Without an op, the send has to wait. */
static nccl_result write_to_spool(struct sender *sender, struct send *send, const char *data,
                                  int tag)
{
    struct spool_lease *lease = &sender->lease;
    struct spooled spooled = {.head = {sender->comm.remote, sender->comm.id, NOTE_SPOOLED, 0},
                              .number = lease->sent,
                              .size = (uint32_t)send->size};
    if (oldest_advert(sender)->count || !spool_reserve(lease, tag, spooled.size, &spooled.offset))
        return NCCL_OK;
    lease->ahead++;
    return post_write(send, data, &lease->offer, spooled.offset, &spooled, sizeof(spooled));
}

static nccl_result start(struct sender *sender, struct send wanted, const char *data, int tag,
                         void **request)
{
    struct comm *comm = &sender->comm;
    struct send *send = sender->sends, *end = send + SENDS_MAX;
    while (send < end && send->base.comm)
        send++;
    bool stuck = send == end || find_offer(sender, tag) < 0;
    if ((stuck && comm_read_until_end(comm)) || comm->error || comm->deserted)
        return comm_fail_ended(comm);
    if (send == end)
        return NCCL_OK;

    int index = find_offer(sender, tag);
    nccl_result result = index >= 0 ? write_to_buffer(sender, &wanted, data, index)
                                    : write_to_spool(sender, &wanted, data, tag);
    if (result)
        return comm_halt(comm, result);
    if (!wanted.base.op)
        return NCCL_OK;
    sender->lease.sent += tag == sender->lease.offer.tag;
    if (wanted.memory)
        wanted.memory->users++;
    *send = wanted;
    *request = send;
    return NCCL_OK;
}

nccl_result send_post(void *handle, void *data, size_t size, int tag, void *memory, void **request)
{
    struct comm *comm = handle;
    *request = NULL;
    if (size > INT_MAX)
        return fail(NCCL_INVALID_ARGUMENT, "a message has at most %d bytes, not %zu", INT_MAX,
                    size);
    /* An empty message may point anywhere. */
    if (size && size > room_at(comm, memory, data))
        return fail_outside(data, size);
    struct send wanted = {.base.comm = comm, .memory = size ? memory : NULL, .size = (int)size};
    device_lock(comm->device);
    nccl_result result = start(handle, wanted, data, tag, request);
    device_unlock(comm->device);
    return result;
}

nccl_result send_test(struct send *send, int *done, int *sizes)
{
    int status = trl_op_wait(send->base.op, 0, NULL);
    if (status == TRL_EAGAIN)
        return NCCL_OK;
    if (status)
        return comm_halt(send->base.comm, fail_call(status, "a send failed"));
    if (sizes)
        *sizes = send->size;
    request_let_go(&send->memory);
    *done = 1;
    return NCCL_OK;
}

/* A cancelled op ends within a tenth of a second, whatever the peer does. */
void sender_stop(struct sender *sender)
{
    for (int i = 0; i < SENDS_MAX; i++)
        trl_op_cancel(sender->sends[i].base.op);
    for (struct send *send = sender->sends; send < sender->sends + SENDS_MAX; send++) {
        if (send->base.op)
            trl_op_wait(send->base.op, TRL_FOREVER, NULL);
        request_end_op(&send->base);
        request_let_go(&send->memory);
    }
}
