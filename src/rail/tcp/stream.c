/* SPDX-License-Identifier: Apache-2.0 */
/* Encodes and decodes a stream's frames as I/O vectors, and serves the peer's reads and writes. */
#include "rail/tcp/stream.h"

#include <stdlib.h>

#include "base/error.h"

#define SPARE_REQUESTS_MAX (16 * TRL_TCP_DEPTH)

/* A peer's request. Its frame first takes the request in, and then carries the answer. */
struct trl_tcp_request {
    struct trl_tcp_frame frame;
    struct trl_tcp_request *next_spare;
    struct trl_block blocks[TRL_TCP_BLOCKS];
};

_Static_assert(sizeof(struct trl_tcp_frame) <= sizeof(((struct trl_work *)0)->scratch),
               "a work has room for its frame");

static char zeros[sizeof(((struct trl_tcp_io_scratch *)0)->sink)]; /* not const, so it is in .bss */

/* ---- Frames --------------------------------------------------------------------------------- */

static bool is_request(const struct trl_tcp_header *header)
{
    return header->type >= TRL_TCP_WRITE && header->type <= TRL_TCP_READ;
}

static bool is_answer(const struct trl_tcp_header *header)
{
    return header->type == TRL_TCP_DATA || header->type == TRL_TCP_ACK;
}

static bool has_payload(const struct trl_tcp_header *header)
{
    return header->type == TRL_TCP_WRITE || header->type == TRL_TCP_WRITE_IMM ||
           header->type == TRL_TCP_DATA;
}

static uint64_t list_size(const struct trl_tcp_header *header)
{
    return header->count > 1 ? header->count * sizeof(struct trl_block) : 0;
}

static uint64_t frame_size(const struct trl_tcp_header *header)
{
    return sizeof(*header) + list_size(header) + (has_payload(header) ? header->size + 1 : 0);
}

static struct trl_tcp_frame *first_frame(struct trl_list *list)
{
    return trl_list_first(list, struct trl_tcp_frame, entry);
}

struct trl_tcp_frame *trl_tcp_frame_of(struct trl_work *work)
{
    static const uint8_t types[] = {[TRL_WORK_READ] = TRL_TCP_READ,
                                    [TRL_WORK_WRITE] = TRL_TCP_WRITE,
                                    [TRL_WORK_WRITE_IMM] = TRL_TCP_WRITE_IMM};
    struct trl_tcp_frame *frame = (void *)work->scratch;
    *frame = (struct trl_tcp_frame){
        .header = {.type = types[work->opcode],
                   .count = (uint16_t)work->count,
                   .imm = work->opcode == TRL_WORK_WRITE_IMM ? work->imm : 0,
                   .key = work->key.id,
                   .offset = work->key.base + (work->count == 1 ? work->blocks[0].remote : 0),
                   .size = work->bytes},
        .memory = work->local.addr,
        .blocks = work->blocks,
        .until = work->until,
        .count = work->count,
    };
    return frame;
}

static struct trl_tcp_request *request_of(struct trl_tcp_frame *frame)
{
    return trl_container(frame, struct trl_tcp_request, frame);
}

static struct trl_tcp_request *request_alloc(struct trl_tcp_stream *stream)
{
    struct trl_tcp_io_scratch *io = stream->io;
    struct trl_tcp_request *request = io->spare;
    if (request) {
        io->spare = request->next_spare;
        io->spare_count--;
    } else {
        request = malloc(sizeof(*request));
    }
    stream->requests += request != NULL;
    return request;
}

static void request_free(struct trl_tcp_stream *stream, struct trl_tcp_request *request)
{
    struct trl_tcp_io_scratch *io = stream->io;
    stream->requests--;
    if (io->spare_count == SPARE_REQUESTS_MAX) {
        free(request);
        return;
    }
    request->next_spare = io->spare;
    io->spare = request;
    io->spare_count++;
}

void trl_tcp_io_scratch_free(struct trl_tcp_io_scratch *io)
{
    while (io->spare) {
        struct trl_tcp_request *request = io->spare;
        io->spare = request->next_spare;
        free(request);
    }
}

void trl_tcp_stream_init(struct trl_tcp_stream *stream, struct trl_tcp_keys *keys,
                         struct trl_tcp_io_scratch *io)
{
    *stream = (struct trl_tcp_stream){.keys = keys, .io = io};
    trl_list_init(&stream->outgoing);
    trl_list_init(&stream->awaiting);
    trl_list_init(&stream->done);
}

void trl_tcp_stream_free(struct trl_tcp_stream *stream)
{
    trl_list_each (frame, &stream->outgoing, struct trl_tcp_frame, entry)
        if (is_answer(&frame->header))
            free(request_of(frame));
    if (stream->incoming && stream->incoming != first_frame(&stream->awaiting))
        free(request_of(stream->incoming));
    trl_tcp_stream_init(stream, NULL, NULL);
}

void trl_tcp_stream_detach(struct trl_tcp_stream *stream, struct trl_tcp_frame *frame)
{
    if (!frame->status)
        frame->status = TRL_EREVOKED;
    trl_list_each (each, &stream->outgoing, struct trl_tcp_frame, entry)
        if (each == frame && !(stream->sent && frame == first_frame(&stream->outgoing)))
            trl_list_move(&stream->done, &frame->entry);
}

/* ---- Vectors -------------------------------------------------------------------------------- */

/* A vector is always laid out from the start of a frame or phase, less what has already moved.
 * That is cheap beside the copy, and leaves a byte count as the only cursor. */
static void vector_start(struct trl_tcp_io_scratch *io, uint64_t skip, uint64_t limit)
{
    io->iov_count = io->frames = 0;
    io->skip = skip;
    io->room = limit;
}

static bool vector_full(const struct trl_tcp_io_scratch *io)
{
    return !io->room || io->iov_count == TRL_COUNT(io->iov);
}

static void vector_add(struct trl_tcp_io_scratch *io, const void *bytes, uint64_t size)
{
    uint64_t skip = trl_min(io->skip, size);
    io->skip -= skip;
    if (skip == size || vector_full(io))
        return;
    size = trl_min(size - skip, io->room);
    io->iov[io->iov_count++] = (struct iovec){(char *)bytes + skip, size};
    io->room -= size;
}

/* A frame that has failed uses `filler` in place of its memory. */
static void vector_add_payload(struct trl_tcp_io_scratch *io, const struct trl_tcp_frame *frame,
                               const char *filler)
{
    if (trl_likely(!frame->status)) {
        for (uint32_t i = 0; i < frame->count && !vector_full(io); i++)
            vector_add(io, frame->memory + frame->blocks[i].local, frame->blocks[i].size);
        return;
    }
    for (uint64_t at = 0; at < frame->header.size && !vector_full(io); at += sizeof(zeros))
        vector_add(io, filler, trl_min(frame->header.size - at, sizeof(zeros)));
}

/* Holds the frame's memory until `unpin`, or fails the frame. */
static void pin(struct trl_tcp_stream *stream, struct trl_tcp_frame *frame)
{
    if (!frame->key || frame->status)
        return;
    struct trl_tcp_key *key = trl_tcp_key_pin(stream->keys, frame->key);
    if (key)
        stream->io->pins[stream->io->pin_count++] = key;
    else
        frame->status = TRL_EREVOKED;
}

static void unpin(struct trl_tcp_stream *stream)
{
    struct trl_tcp_io_scratch *io = stream->io;
    while (io->pin_count)
        trl_tcp_key_unpin(stream->keys, io->pins[--io->pin_count]);
}

/* ---- Sending -------------------------------------------------------------------------------- */

static void make_ack(struct trl_tcp_frame *frame)
{
    frame->header = (struct trl_tcp_header){.type = TRL_TCP_ACK, .status = frame->status};
    frame->key = 0;
}

void trl_tcp_stream_gather(struct trl_tcp_stream *stream, uint64_t limit)
{
    struct trl_tcp_io_scratch *io = stream->io;
    vector_start(io, stream->sent, limit);
    trl_list_each (frame, &stream->outgoing, struct trl_tcp_frame, entry) {
        /* The trailer is sent under the pin too, so a read that ends after a revoke fails. */
        pin(stream, frame);
        if (frame->status && frame->header.type == TRL_TCP_DATA && !io->skip)
            make_ack(frame);
        vector_add(io, &frame->header, sizeof(frame->header));
        vector_add(io, frame->blocks, list_size(&frame->header));
        if (has_payload(&frame->header)) {
            vector_add_payload(io, frame, zeros);
            vector_add(io, &frame->status, 1);
        }
        io->frames++;
        if (vector_full(io) || stream->one_at_a_time)
            break;
    }
}

/* The kernel copies across the vector's entries, so a fault may be any frame's. */
static void send_faulted(struct trl_tcp_stream *stream, struct trl_tcp_frame *frame)
{
    stream->one_at_a_time = stream->io->frames > 1;
    if (stream->one_at_a_time)
        return;
    frame->status = TRL_EFAULT;
    if (!stream->sent && is_request(&frame->header))
        trl_list_move(&stream->done, &frame->entry);
}

void trl_tcp_stream_sent(struct trl_tcp_stream *stream, int64_t result)
{
    unpin(stream);
    if (trl_unlikely(result < 0)) {
        send_faulted(stream, first_frame(&stream->outgoing));
        return;
    }
    stream->sent += (uint64_t)result;
    trl_list_each (frame, &stream->outgoing, struct trl_tcp_frame, entry) {
        uint64_t size = frame_size(&frame->header);
        if (stream->sent < size)
            break;
        stream->sent -= size;
        stream->one_at_a_time = false;
        trl_list_remove(&frame->entry);
        if (is_request(&frame->header))
            trl_list_append(&stream->awaiting, &frame->entry);
        else if (is_answer(&frame->header))
            request_free(stream, request_of(frame));
    }
}

/* ---- Receiving ------------------------------------------------------------------------------ */

static int malformed(const char *what)
{
    return trl_fail(TRL_EPROTO, "the peer sent %s on a TCP stream", what);
}

static bool is_wire_status(int status)
{
    return status == TRL_OK || status == TRL_EREVOKED || status == TRL_EFAULT;
}

static void expect(struct trl_tcp_stream *stream, enum trl_tcp_phase phase,
                   struct trl_tcp_frame *frame)
{
    stream->phase = phase;
    stream->incoming = frame;
}

static void queue_answer(struct trl_tcp_stream *stream, struct trl_tcp_frame *frame)
{
    trl_list_append(&stream->outgoing, &frame->entry);
    expect(stream, TRL_TCP_AT_HEADER, NULL);
}

static void end_work(struct trl_tcp_stream *stream, struct trl_tcp_frame *frame, int8_t status)
{
    if (!frame->status)
        frame->status = status;
    trl_list_move(&stream->done, &frame->entry);
    expect(stream, TRL_TCP_AT_HEADER, NULL);
}

/* Checks that the key is alive and allows the request, and if so points the frame at its memory. */
static bool admit(struct trl_tcp_keys *keys, struct trl_tcp_frame *frame)
{
    struct trl_tcp_key *key = trl_tcp_key_pin(keys, frame->header.key);
    if (!key)
        return false;
    bool allowed = key->access & (frame->header.type == TRL_TCP_READ ? TRL_READ : TRL_WRITE);
    for (uint32_t i = 0; allowed && i < frame->count; i++)
        allowed = trl_reaches(key->set, key->size, frame->blocks[i].local, frame->blocks[i].size);
    if (allowed) {
        frame->key = frame->header.key;
        frame->memory = key->addr;
    }
    trl_tcp_key_unpin(keys, key);
    return allowed;
}

static int on_list(struct trl_tcp_stream *stream)
{
    struct trl_tcp_frame *frame = stream->incoming;
    struct trl_block *blocks = request_of(frame)->blocks;
    uint64_t left = frame->header.size;
    for (uint32_t i = 0; i < frame->count; i++) {
        if (!blocks[i].size || blocks[i].size > left)
            return malformed("a block of a bad size");
        left -= blocks[i].size;
        blocks[i].local = frame->header.offset + blocks[i].remote;
    }
    if (left)
        return malformed("blocks that do not add up");
    if (!admit(stream->keys, frame))
        frame->status = TRL_EREVOKED;

    if (frame->header.type == TRL_TCP_READ) {
        frame->header = (struct trl_tcp_header){.type = TRL_TCP_DATA, .size = frame->header.size};
        queue_answer(stream, frame);
    } else {
        expect(stream, TRL_TCP_AT_PAYLOAD, frame);
    }
    return TRL_OK;
}

static int on_request(struct trl_tcp_stream *stream, const struct trl_tcp_header *header)
{
    if (!header->count || header->count > TRL_TCP_BLOCKS || header->size > TRL_TCP_REQUEST_MAX)
        return malformed("a request of a bad size");
    if (stream->requests == TRL_TCP_DEPTH)
        return malformed("too many requests");
    struct trl_tcp_request *request = request_alloc(stream);
    if (!request)
        return trl_fail_memory();
    request->frame = (struct trl_tcp_frame){
        .header = *header, .blocks = request->blocks, .count = header->count};
    expect(stream, TRL_TCP_AT_LIST, &request->frame);
    if (header->count > 1)
        return TRL_OK;
    request->blocks[0] = (struct trl_block){.size = header->size};
    return on_list(stream);
}

static int on_answer(struct trl_tcp_stream *stream, const struct trl_tcp_header *header)
{
    struct trl_tcp_frame *frame = first_frame(&stream->awaiting);
    if (!frame)
        return malformed("an answer to no request");
    bool read = frame->header.type == TRL_TCP_READ;
    if (header->type == TRL_TCP_DATA && read && header->size == frame->header.size)
        expect(stream, TRL_TCP_AT_PAYLOAD, frame);
    else if (header->type == TRL_TCP_ACK && is_wire_status(header->status) &&
             (header->status || !read))
        end_work(stream, frame, header->status);
    else
        return malformed("an answer that does not fit its request");
    return TRL_OK;
}

static int on_header(struct trl_tcp_stream *stream)
{
    const struct trl_tcp_header *header = &stream->header;
    if (is_request(header))
        return on_request(stream, header);
    if (is_answer(header))
        return on_answer(stream, header);
    if (header->type != TRL_TCP_OPEN || header->imm >= TRL_TCP_BULK_MAX)
        return malformed("an unknown frame");
    stream->requested |= UINT64_C(1) << header->imm;
    return TRL_OK;
}

static int on_payload(struct trl_tcp_stream *stream)
{
    struct trl_tcp_frame *frame = stream->incoming;
    if (!is_wire_status(stream->trailer))
        return malformed("an unknown status");
    if (frame->header.type == TRL_TCP_READ) {
        end_work(stream, frame, stream->trailer);
        return TRL_OK;
    }
    if (!frame->status)
        frame->status = stream->trailer;
    if (!frame->status && frame->header.type == TRL_TCP_WRITE_IMM)
        stream->imm_ring[stream->landed++ % TRL_TCP_IMM_RING] =
            (struct trl_tcp_imm){frame->header.imm, (uint32_t)frame->header.size};
    make_ack(frame);
    queue_answer(stream, frame);
    return TRL_OK;
}

uint64_t trl_tcp_stream_scatter(struct trl_tcp_stream *stream, uint64_t limit)
{
    struct trl_tcp_io_scratch *io = stream->io;
    struct trl_tcp_frame *frame = stream->incoming;
    vector_start(io, stream->received, limit);
    if (stream->phase == TRL_TCP_AT_LIST) {
        vector_add(io, frame->blocks, list_size(&frame->header));
        return limit - io->room;
    }
    if (stream->phase == TRL_TCP_AT_PAYLOAD) {
        pin(stream, frame);
        vector_add_payload(io, frame, io->sink);
        /* Checked last, so that a pause is least likely to fall between this and the call. */
        if (!frame->status && trl_has_lapsed(frame->until)) {
            frame->status = TRL_EDEADLINE;
            vector_start(io, stream->received, limit);
            vector_add_payload(io, frame, io->sink);
        }
        vector_add(io, &stream->trailer, 1);
    }
    /* The next header comes with this payload, and nothing past it: that may be payload too. */
    vector_add(io, &stream->header, sizeof(stream->header));
    return limit - io->room;
}

/* Whether the phase, which has `size` bytes, is over. */
static bool completed(struct trl_tcp_stream *stream, uint64_t size)
{
    if (stream->received < size)
        return false;
    stream->received -= size;
    return true;
}

int trl_tcp_stream_received(struct trl_tcp_stream *stream, int64_t result)
{
    struct trl_tcp_frame *frame = stream->incoming;
    int status = TRL_OK;
    unpin(stream);
    if (trl_unlikely(result < 0)) {
        if (stream->phase != TRL_TCP_AT_PAYLOAD || frame->status)
            return trl_fail(TRL_ESYSTEM, "the kernel refused a TCP stream's own buffer");
        frame->status = TRL_EFAULT; /* the kernel has kept the bytes */
        return TRL_OK;
    }
    stream->received += (uint64_t)result;
    if (stream->phase == TRL_TCP_AT_LIST)
        return completed(stream, list_size(&frame->header)) ? on_list(stream) : TRL_OK;
    if (stream->phase == TRL_TCP_AT_PAYLOAD && completed(stream, frame->header.size + 1))
        status = on_payload(stream);
    if (!status && stream->phase == TRL_TCP_AT_HEADER && completed(stream, sizeof(stream->header)))
        status = on_header(stream);
    return status;
}
