/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What two nodes say to each other. Links carry packets. Data packets carry one stream of records,
 * which survives the loss of any link. All of it is little-endian and may lie unaligned.
 */
#pragma once

#include "rail/rail.h"

#define TRL_WIRE __attribute__((packed, may_alias))

enum trl_packet_kind {
    TRL_PACKET_DATA = 1,
    TRL_PACKET_PING,
    TRL_PACKET_PONG,
    TRL_PACKET_HELLO,
    TRL_PACKET_OFFER,
    TRL_PACKET_ANSWER,
    TRL_PACKET_CLOSED,
    TRL_PACKET_BYE,
};

/* Added to a kind. It spans two bytes, so that one damaged byte cannot unseal a packet. */
#define TRL_PACKET_SEALED UINT32_C(0xa5a50000)

struct TRL_WIRE trl_packet {
    uint64_t seq; /* of the body's first byte; in other packets than data, of the stream's end */
    uint64_t ack; /* bytes of the other stream that have arrived */
    uint32_t kind;
    uint32_t seal; /* checksum of the packet, taken with this field zero */
};

_Static_assert(sizeof(struct trl_packet) == TRL_PACKET_HEAD, "rails count on it");

struct trl_wire_rail {
    uint32_t type;
    uint16_t usable;
    uint16_t far; /* as in struct trl_slot */
    char name[56];
    struct trl_blob address; /* of an unusable rail, the reason */
};

/* The first packet on the control link. The sender's rails follow. */
struct TRL_WIRE trl_wire_hello {
    uint64_t incarnation;
    uint32_t stage_size;
    uint16_t rail_count;
    uint16_t checksum;
};

enum trl_signal_flags {
    TRL_SIGNAL_FAULT = 1U << 0, /* the link broke, as opposed to being reset on purpose */
    TRL_SIGNAL_REPLY = 1U << 1,
};

/* The body of an offer, an answer or a close. */
struct trl_signal {
    uint32_t epoch;
    uint8_t path; /* the dialler's rail */
    uint8_t rail; /* the other side's */
    uint8_t flags;
    uint8_t origin;       /* in an offer for the spare path, the dialler's rail */
    struct trl_blob blob; /* of a close, the reason */
};

/* Text follows. */
struct TRL_WIRE trl_wire_bye {
    int32_t status;
};

/* Asks for an acknowledgement at once. A record's other flags, and its type, are its layer's. */
#define TRL_WIRE_ACK_NOW (1U << 15)

#define TRL_RECORD_ALIGN 8
#define TRL_RECORD_MAX TRL_MIB

struct TRL_WIRE trl_record {
    uint16_t type;
    uint16_t flags;
    uint32_t size; /* with this header, and without the padding that follows */
};

/* One life of a path. A record that names a link that has closed is dropped. */
struct TRL_WIRE trl_wire_link {
    uint32_t epoch;
    uint32_t path;
};

/* What follows a record's fixed part. */
#define trl_wire_tail(record) ((const char *)((record) + 1))
#define trl_wire_tail_size(record) ((record)->head.size - sizeof(*(record)))

/* Calls the handler, if the record is large enough to be a `type`. Yields whether it was. */
#define trl_record_handle(handler, peer, record, type)                                             \
    (trl_likely((record)->size >= sizeof(type)) && (handler(peer, (const type *)(record)), true))

/* A peer's status, as one that an op may end with. */
static inline int trl_wire_status(int64_t status)
{
    return status > 0 || status == TRL_EAGAIN || status < TRL_EREMOTE ? TRL_EPROTO : (int)status;
}
