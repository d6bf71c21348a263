/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One end of a stream: it encodes work, decodes and serves the peer's requests, and touches no
 * socket. In each direction it lays out a vector, the caller makes one system call with it, and
 * the stream is told the result. Payload is only ever touched by the kernel, so memory that is not
 * mapped is an error and not a crash.
 *
 * Receiving never waits for sending: the peer may have only TRL_TCP_DEPTH requests unanswered, and
 * there is room to queue that many answers. One thread at a time uses a stream.
 */
#pragma once

#include <sys/uio.h>

#include "rail/rail.h"
#include "rail/tcp/keys.h"
#include "rail/tcp/wire.h"

#define TRL_TCP_IMM_RING (2 * TRL_TCP_DEPTH)

/* A frame and the memory behind its payload. A work keeps its own in `scratch`. */
struct trl_tcp_frame {
    struct trl_list entry;
    struct trl_tcp_header header;
    char *memory; /* block.local counts from here */
    const struct trl_block *blocks;
    uint64_t key;  /* to pin while `memory` is in use; 0 for this side's own work */
    int64_t until; /* of a work */
    uint32_t count;
    int8_t status;
    uint8_t sock_id; /* of a work */
};

/* Scratch space for one system call, shared by the streams of a thread. It starts zeroed. */
struct trl_tcp_io_scratch {
    struct iovec iov[1024];
    unsigned iov_count;
    uint64_t skip; /* bytes to leave out before the vector starts */
    uint64_t room; /* bytes that it may still take */
    unsigned frames;
    struct trl_tcp_key *pins[TRL_TCP_DEPTH];
    unsigned pin_count;
    struct trl_tcp_request *spare;
    unsigned spare_count;
    char sink[64 * TRL_KIB]; /* where refused payload goes */
};

struct trl_tcp_imm {
    uint32_t imm, size;
};

enum trl_tcp_phase {
    TRL_TCP_AT_HEADER,
    TRL_TCP_AT_LIST,
    TRL_TCP_AT_PAYLOAD
};

struct trl_tcp_stream {
    struct trl_tcp_keys *keys;
    struct trl_tcp_io_scratch *io;
    unsigned requests; /* the peer's requests that are not yet answered in full */

    struct trl_list outgoing; /* frames; only the first can be partly sent */
    uint64_t sent;            /* of the first */
    bool one_at_a_time;       /* send one frame at a time, to find whose memory is at fault */
    struct trl_list awaiting; /* works that have been sent, oldest first */

    enum trl_tcp_phase phase;
    uint64_t received; /* in this phase */
    struct trl_tcp_header header;
    struct trl_tcp_frame *incoming;
    int8_t trailer;

    /* The results, for the caller to take. */
    struct trl_list done; /* the frames of works that have ended */
    uint64_t requested;   /* bit n: the peer asks for bulk stream n */
    uint32_t landed;      /* writes with an immediate so far; `imm_ring` has the latest */
    struct trl_tcp_imm imm_ring[TRL_TCP_IMM_RING];
};

void trl_tcp_io_scratch_free(struct trl_tcp_io_scratch *io);

/* The work has at most TRL_TCP_BLOCKS blocks. Append the frame to a stream's `outgoing`. */
struct trl_tcp_frame *trl_tcp_frame_of(struct trl_work *work);

static inline struct trl_work *trl_tcp_work_of(struct trl_tcp_frame *frame)
{
    return trl_container(frame, struct trl_work, scratch);
}

void trl_tcp_stream_init(struct trl_tcp_stream *stream, struct trl_tcp_keys *keys,
                         struct trl_tcp_io_scratch *io);
/* Forgets all work and frees what the stream holds, but not the shared scratch space. */
void trl_tcp_stream_free(struct trl_tcp_stream *stream);

/* Stops the stream from touching a work's memory. A frame that is wholly unsent ends at once. */
void trl_tcp_stream_detach(struct trl_tcp_stream *stream, struct trl_tcp_frame *frame);

/*
 * `gather` and `scatter` lay out up to `limit` bytes in the scratch vector, and pin the keys
 * involved. `sent` or `received` must follow, with the bytes moved (0 if none) or TRL_EFAULT.
 * Sending needs a frame in `outgoing`, and receiving needs a free entry in `imm_ring`.
 */
void trl_tcp_stream_gather(struct trl_tcp_stream *stream, uint64_t limit);
void trl_tcp_stream_sent(struct trl_tcp_stream *stream, int64_t result);
/* Returns how many bytes it laid out. */
uint64_t trl_tcp_stream_scatter(struct trl_tcp_stream *stream, uint64_t limit);
/* A failure ends the stream. */
int trl_tcp_stream_received(struct trl_tcp_stream *stream, int64_t result);
