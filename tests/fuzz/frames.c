/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The input plays a connected peer against a real core: raw bytes through the framer, packets and
 * records. It also plays the core's user and rails, so that the records meet ops in every state.
 * The peer may reach only what was granted, and whatever it says, all ops end and nothing leaks.
 */
#include <sys/socket.h>
#include <unistd.h>

#include "base/framer.h"
#include "base/hash.h"
#include "fuzz.h"

#define RAILS 2
#define PART UINT64_C(2048)
#define GRANTS 3
#define OPS_MAX 16
#define STEPS_MAX 64
#define RAIL_STEPS 5 /* the first of the steps are upcalls */
#define WORDS_MAX 24
#define FIRST_GRANT (UINT64_C(1) << 63 | 2) /* the incarnation is 1 */

/* The parts of the host's region. */
enum {
    WRITABLE,
    READABLE,
    PRIVATE,
    FOR_OPS,
    PARTS
};

static struct input input;
static struct trl_core core;
static struct trl_peer *peer;
static struct trl_channel *channel;
static struct trl_region *regions[2]; /* on the host and on the device */
static struct trl_grant *grants[GRANTS];
static struct trl_op *ops[OPS_MAX];
static unsigned op_count;
static uint64_t last_random;

static char host_bytes[PARTS * PART];
static struct trl_mem memories[2];

static struct {
    int fds[2];
    struct trl_framer framer;
    char scratch[TRL_FRAME_SCRATCH];
    char fed[STEPS_MAX * UINT8_MAX];
    size_t fed_size, parsed;
    bool broken;
} stream;

/* ---- The node ------------------------------------------------------------------------------- */

static int draw_random(struct trl_core *unused, uint64_t *value)
{
    (void)unused;
    *value = ++last_random;
    return TRL_OK;
}

static void ignore_peer(struct trl_peer *unused)
{
    (void)unused;
}

static const struct trl_core_hooks hooks = {
    .random = draw_random, .redial = ignore_peer, .parted = ignore_peer};

/* Staging buffers come from the heap, where the sanitizer guards them, and far faster. */
static int allocate(unsigned index, uint64_t size, int numa_node, struct trl_mem *mem)
{
    (void)index, (void)numa_node;
    size = trl_min(size, (uint64_t)core.ctx.settings.stage_limit);
    *mem = (struct trl_mem){.fd = -1, .addr = malloc(size), .size = size};
    return mem->addr ? TRL_OK : trl_fail_memory();
}

static void release(struct trl_mem *mem)
{
    free(mem->addr);
}

/* NULL if it has none now. */
static struct trl_link *link_of(unsigned index)
{
    return index < peer->conn.path_count ? peer->conn.paths[index].link : peer->conn.control.link;
}

/* ---- The peer ------------------------------------------------------------------------------- */

/* From a block of just that size, so that reading past it shows. */
static void deliver(struct trl_link *link, struct trl_packet head, const void *body, size_t size)
{
    char *packet = malloc(sizeof(head) + size);
    require(packet, "there is memory");
    memcpy(packet, &head, sizeof(head));
    memcpy(packet + sizeof(head), body, size);
    if (link)
        trl_core_upcalls.packet(link, packet, sizeof(head) + size);
    free(packet);
}

static void send_packet(struct trl_link *link, uint32_t kind, const void *body, size_t size)
{
    deliver(link, (struct trl_packet){peer->conn.rx.received, peer->conn.tx.seen, kind, 0}, body,
            size);
}

/* Most fields mean something only when they are small, or name something that exists. */
static uint64_t take_word(void)
{
    uint8_t code = take_byte(&input), low = code & 31;
    uint64_t word;
    switch (code >> 5) {
    case 0:
        return low;
    case 1:
        return low * UINT64_C(128);
    case 2:
        return FIRST_GRANT + low;
    case 3:
        return -(uint64_t)low;
    case 4:
        return (uint64_t)low << 32 | take_byte(&input);
    case 5:
        return (uint64_t)take_byte(&input) << 32 | (uint32_t)-low;
    case 6:
        return UINT64_C(1) << (2 * low + 1);
    default:
        take(&input, &word, sizeof(word));
        return word;
    }
}

static void send_record(struct trl_link *link)
{
    uint64_t words[1 + WORDS_MAX + UINT8_MAX] = {0};
    struct trl_record head = {.type = take_byte(&input) % TRL_RECORD_TYPES};
    head.flags = take_byte(&input);
    uint8_t shape = take_byte(&input);
    unsigned count = shape % 32 % WORDS_MAX, tail = shape & 32 ? take_byte(&input) : 0;
    head.size = (uint32_t)sizeof(head) + count * 8 + (shape & 64 ? tail * 8 : tail);
    memcpy(words, &head, sizeof(head));
    for (unsigned i = 0; i < count; i++)
        words[1 + i] = take_word();
    size_t size = trl_round_up(head.size, TRL_RECORD_ALIGN);
    size_t first = shape & 128 ? take_byte(&input) % size : size;
    send_packet(link, TRL_PACKET_DATA, words, first);
    send_packet(link, TRL_PACKET_DATA, (char *)words + first, size - first);
}

static void send_any_packet(struct trl_link *link)
{
    uint8_t body[UINT8_MAX], kind = take_byte(&input), size = take_byte(&input);
    struct trl_packet head = {.seq = peer->conn.rx.received + take_word(), .kind = kind % 16};
    head.ack = peer->conn.tx.acked + take_word();
    take(&input, body, size);
    if (kind & 16) {
        head.kind |= TRL_PACKET_SEALED;
        head.seal = (uint32_t)trl_hash(body, size, trl_hash(&head, sizeof(head), 0));
    }
    deliver(link, head, body, size);
}

static void send_any_signal(struct trl_link *link)
{
    uint8_t bytes[5];
    take(&input, bytes, sizeof(bytes));
    struct trl_signal signal = {(uint32_t)take_word(), bytes[1],       bytes[2], bytes[3],
                                bytes[3] >> 4,         {bytes[4], {0}}};
    send_packet(link, TRL_PACKET_OFFER + bytes[0] % 3U, &signal, sizeof(signal));
}

static void send_hello(bool honest)
{
    struct {
        struct trl_wire_hello hello;
        struct trl_wire_rail rails[RAILS];
    } body = {.hello = {core.ctx.incarnation, TRL_MIB, RAILS, 0}};
    for (unsigned i = 0; i < RAILS; i++)
        body.rails[i] = (struct trl_wire_rail){.type = core.ctx.slots[i].type, .usable = 1};
    for (unsigned changes = honest ? 0 : take_byte(&input) % 16; changes; changes--) {
        size_t at = take_byte(&input);
        at += 256 * (take_byte(&input) % 3U);
        ((uint8_t *)&body)[at % sizeof(body)] = take_byte(&input);
    }
    send_packet(peer->conn.control.link, TRL_PACKET_HELLO, &body, sizeof(body));
}

static void on_frame(void *unused, const void *packet, size_t size)
{
    uint32_t length;
    (void)unused;
    memcpy(&length, stream.fed + stream.parsed, sizeof(length));
    stream.parsed += sizeof(length) + size;
    require(length == size && stream.parsed <= stream.fed_size &&
                !memcmp(packet, stream.fed + stream.parsed - size, size),
            "the framer passes on each packet as it was sent");
    if (link_of(0))
        trl_core_upcalls.packet(link_of(0), packet, size);
}

static void send_bytes(struct trl_link *unused)
{
    char *bytes = stream.fed + stream.fed_size;
    uint8_t size = take_byte(&input);
    uint32_t length;
    (void)unused;
    take(&input, bytes, size);
    if (stream.broken)
        return;
    stream.fed_size += size;
    require(write(stream.fds[1], bytes, size) == size, "the socket has room");
    int status = trl_framer_receive(&stream.framer, stream.fds[0], stream.scratch, on_frame, NULL);
    size_t left = stream.fed_size - stream.parsed;
    memcpy(&length, stream.fed + stream.parsed, sizeof(length));
    stream.broken = left >= sizeof(length) && length > TRL_FRAME_MAX;
    require(status == (stream.broken ? TRL_EPROTO : size), "only an overlong packet is refused");
    require(left < sizeof(length) + (uint64_t)length, "no whole packet is held back");
}

/* ---- The rails and the user ----------------------------------------------------------------- */

static void rail_event(struct trl_link *link)
{
    static const int statuses[] = {TRL_OK, TRL_EREVOKED, TRL_EFAULT, TRL_ENOTSUP};
    uint8_t code = take_byte(&input) % 8;
    if (!link)
        return;
    if (code < TRL_COUNT(statuses)) {
        mock_complete(link, statuses[code]);
    } else if (code == 4) {
        trl_core_upcalls.failed(link, "the input says so");
    } else if (code == 5) {
        trl_container(link, struct mock_link, base)->full ^= true;
        trl_core_upcalls.writable(link);
    } else if (link != peer->conn.control.link) {
        uint32_t imm = (uint32_t)take_word();
        trl_core_upcalls.landed(link, imm, take_word());
    }
}

static int post_transfer(enum trl_op_type type, struct trl_region *region, uint64_t size,
                         const struct trl_op_opts *opts, struct trl_op **op)
{
    uint8_t shape = take_byte(&input);
    struct trl_block blocks[] = {{FOR_OPS * PART, 0, size / 2},
                                 {FOR_OPS * PART + size / 2, PART, size / 2}};
    struct trl_grant theirs = {.core = &core};
    struct trl_ticket ticket;
    theirs.id = FIRST_GRANT + (shape & 1);
    theirs.access = TRL_READ | TRL_WRITE;
    theirs.kind = (uint8_t)((shape >> 4) % TRL_MEM_KINDS);
    theirs.view.size = 2 * PART;
    struct trl_scatter scatter = {.size = 2 * PART};
    theirs.scatter = shape & 8 ? &scatter : NULL;
    trl_ticket_write(&theirs, &ticket);
    struct trl_transfer transfer =
        TRL_INIT(trl_transfer, .flags = TRL_TRANSFER_WHOLE, .region = region, .ticket = &ticket,
                 .ticket_size = sizeof(ticket), .blocks = blocks, .block_count = shape & 2 ? 2 : 1,
                 .notify = shape & 4 ? "" : NULL);
    struct trl_notice notice = {transfer.notify, 0, NULL};
    if (shape & 64 && type != TRL_OP_NOTIFY) {
        struct trl_op_opts own = *opts;
        own.flags |= shape & 128 && type == TRL_OP_WRITE ? TRL_OP_FENCED : 0;
        return trl_group_post(peer, type, (struct trl_transfer[]){transfer, transfer}, 2, &notice,
                              &own, op);
    }
    return trl_transfer_post(peer, type, &transfer, &notice, opts, op);
}

static void post_op(struct trl_link *unused)
{
    uint8_t code = take_byte(&input);
    uint64_t size = take_byte(&input) * UINT64_C(8);
    enum trl_op_type type = code % 8 % (TRL_OP_RECV + 1);
    struct trl_region *region = regions[code >> 3 & 1];
    char *data = region->view.addr + FOR_OPS * PART;
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .flags = code >> 4 & 6);
    (void)unused;
    if (op_count == OPS_MAX || !channel)
        return;
    if (type == TRL_OP_RECV && opts.flags & TRL_OP_CHECKSUM)
        opts.flags = TRL_OP_ADVERTISE;
    if (type == TRL_OP_RECV && size % 16) { /* as if in a flood of ops */
        core.flooded = true;
        core.untimed = OPS_MAX;
        trl_timer_set(&core.ctx.timers, &core.sweep, core.ctx.now + TRL_MSEC);
    }
    uint64_t tag = code >> 7 ? TRL_ANY_TAG : 0;
    if (type == TRL_OP_SEND)
        op_count +=
            trl_send_at_once(channel, 0, region, data, size, &opts, false, &ops[op_count]) ||
            !trl_send_post(channel, 0, region, data, size, &opts, &ops[op_count]);
    else if (type == TRL_OP_RECV)
        op_count += trl_recv_post_lazily(channel, tag, region, data, size, &opts, &ops[op_count]) ||
                    !trl_recv_post(channel, tag, region, data, size, &opts, &ops[op_count]);
    else
        op_count += !post_transfer(type, region, size, &opts, &ops[op_count]);
}

static void give_up(struct trl_link *unused)
{
    struct trl_kept *kept = trl_notification_first(&core, 0);
    uint8_t code = take_byte(&input) % 32;
    (void)unused;
    if (code < op_count) {
        trl_core_cancel(ops[code]);
    } else if (code >= OPS_MAX && code < OPS_MAX + GRANTS) {
        trl_grant_drain(grants[code - OPS_MAX]);
    } else if (code == 29 && channel) {
        trl_peer_close_channel(channel, false);
        channel = NULL;
        trl_peer_open_channel(peer, 0, &channel);
    } else if (code == 30) {
        trl_conn_leave(&peer->conn);
    } else if (kept) {
        trl_notification_take(&core, 0, kept);
        trl_freelist_discard(kept);
    }
}

static void pass_time(struct trl_link *unused)
{
    (void)unused;
    core.ctx.now += 10 * TRL_MSEC * take_byte(&input);
}

/* ---- One input ------------------------------------------------------------------------------ */

static void open_core(uint8_t shape)
{
    static const uint32_t flags[] = {TRL_RAIL_SOFT | TRL_RAIL_PULL_ONLY, TRL_RAIL_PINS,
                                     TRL_RAIL_SOFT};
    static const enum trl_rail_type types[] = {TRL_RAIL_SHM, TRL_RAIL_VERBS, TRL_RAIL_TCP};
    core = (struct trl_core){.ctx.now = TRL_SEC,
                             .ctx.settings = {.timeout = 5 * TRL_SEC,
                                              .peer_timeout = 10 * TRL_SEC,
                                              .link_timeout = 100 * TRL_MSEC,
                                              .linger = TRL_SEC,
                                              .stage_size = 64 * TRL_KIB,
                                              .stage_limit = 64 * TRL_KIB}};
    last_random = op_count = 0;
    require(!trl_core_init(&core, &hooks), "the core is made");
    for (unsigned i = 0, kind = shape % 4 % 3; i < RAILS; i++, kind = shape & 4 ? 2 : kind)
        trl_core_add_rail(&core, "mock", types[kind], false, mock_rail_open(flags[kind], shape & 8),
                          NULL);
    require(!trl_core_open(&core), "the core opens");
    for (size_t i = 0; i < TRL_COUNT(regions); i++) {
        struct trl_arena *arena;
        require(!trl_arena_create(&core.memory, &memories[i], false, true, &arena),
                "memory is registered");
        trl_arena_adopt(&core.memory, arena);
        require(
            !trl_region_create(&core.memory, arena, memories[i].addr, PARTS * PART, 0, &regions[i]),
            "a region is made");
        trl_arena_unref(&core.memory, arena);
    }
    for (unsigned i = 0; i < GRANTS; i++) {
        struct trl_grant_opts opts =
            TRL_INIT(trl_grant_opts, .access = i == READABLE ? TRL_READ : TRL_READ | TRL_WRITE,
                     .offset = i * PART, .size = PART);
        require(!trl_grant_make(regions[i == PRIVATE], &opts, &grants[i]), "a grant is made");
    }
}

static void connect_peer(bool dialled, bool honest_hello, bool bring_up)
{
    require(!trl_peer_create(&core, dialled, "the input", TRL_NEVER, &peer), "a peer is made");
    if (!dialled)
        trl_peer_hold(peer);
    require(!trl_peer_open_channel(peer, 0, &channel), "a channel opens");
    trl_conn_attach(&peer->conn, mock_link_open(core.ctx.slots[0].rail), &(struct trl_endpoint){0});
    send_hello(honest_hello);
    trl_core_run_deferred(&core);
    for (uint8_t i = 0; i < RAILS && bring_up; i++) {
        struct trl_signal signal = {.epoch = 1, .path = i, .rail = i};
        send_packet(peer->conn.control.link, dialled ? TRL_PACKET_ANSWER : TRL_PACKET_OFFER,
                    &signal, sizeof(signal));
        trl_core_run_deferred(&core);
        send_packet(link_of(i), TRL_PACKET_PING, "", 0);
        trl_core_run_deferred(&core);
    }
    require(!honest_hello || !bring_up || peer->conn.state == TRL_CONN_READY,
            "an honest peer connects");
}

static void close_core(void)
{
    static const char zeros[2 * PART];
    trl_core_stop(&core);
    for (unsigned i = 0; i < op_count; i++) {
        require(ops[i]->state == TRL_OP_ENDED && ops[i]->status <= 0 &&
                    ops[i]->status != TRL_EAGAIN,
                "every op ends, with a status that an op may have");
        trl_op_drop(ops[i]);
    }
    if (channel)
        trl_peer_close_channel(channel, false);
    trl_peer_drop(peer);
    for (unsigned i = 0; i < GRANTS; i++)
        trl_grant_free(grants[i], false);
    for (size_t i = 0; i < TRL_COUNT(regions); i++)
        trl_region_free(regions[i]);
    trl_core_close(&core);
    trl_core_free(&core);
    require(!memcmp(host_bytes + READABLE * PART, zeros, sizeof(zeros)),
            "memory that was not granted for writing is unchanged");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const steps[])(struct trl_link *) = {
        send_record, send_any_packet, send_any_signal, send_bytes,
        rail_event,  post_op,         give_up,         pass_time,
    };
    input = (struct input){data, size};
    uint8_t shape = take_byte(&input);
    open_core(shape);
    connect_peer(shape & 16, !(shape & 32), !(shape & 64));
    for (int i = 0; i < STEPS_MAX && input.size; i++) {
        uint8_t code = take_byte(&input);
        bool from_rail = code % TRL_COUNT(steps) < RAIL_STEPS;
        if (!from_rail && core.ctx.urgent)
            trl_core_run_deferred(&core);
        steps[code % TRL_COUNT(steps)](link_of(code >> 3 & 3));
        /* One poll may bring many events before the core runs its deferred work. */
        if (code & 32 && (from_rail || !core.ctx.urgent))
            continue;
        trl_core_poll(&core);
        trl_core_run_deferred(&core);
    }
    close_core();
    trl_framer_free(&stream.framer);
    stream.fed_size = stream.parsed = 0;
    stream.broken = false;
    return 0;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    static struct trl_mem_kind host;
    (void)argc, (void)argv;
    host = *trl_mem_kinds[TRL_MEM_HOST];
    host.alloc = allocate;
    host.free = release;
    trl_mem_kinds[TRL_MEM_HOST] = &host;

    memories[0] = (struct trl_mem){.fd = -1, .addr = host_bytes, .size = sizeof(host_bytes)};
    require(!trl_mem_kinds[TRL_MEM_EMULATED]->alloc(0, 2 * TRL_MIB, -1, &memories[1]),
            "the emulated device has memory");
    require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, stream.fds), "sockets are made");
    return 0;
}
