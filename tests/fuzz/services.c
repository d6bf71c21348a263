/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The input plays a connected peer against a node's rendezvous and RPC: frames that are well formed
 * but for a few bytes, or just bytes. It also plays their user, so that the frames meet values,
 * receives and calls in every state. Whatever it says, all ops end and nothing leaks.
 */
#include "peer.h"
#include "services/rendezvous/rendezvous.h"
#include "services/rpc/rpc.h"

#define STEPS_MAX 32
#define OPS_MAX 8
#define TENSOR_SIZE_MAX 8192

static struct input input;
static trl_rendezvous *rendezvous;
static trl_rpc *rpc;
static char source[TENSOR_SIZE_MAX], destination[TENSOR_SIZE_MAX];
static unsigned handled;

static struct {
    trl_op *handle;
    struct trl_tensor tensor;
    trl_parcel *reply;
} ops[OPS_MAX];
static trl_call *deferred[STEPS_MAX];
static unsigned op_count, deferred_count;

/* ---- The peer ------------------------------------------------------------------------------- */

static void put_input(struct frame *frame, size_t size)
{
    take(&input, frame->bytes + frame->size, size);
    frame->size += size;
}

/* The forms of services/common/source.c: described, dead, inline or by ticket. */
static void put_tensor(struct frame *frame)
{
    uint8_t shape = take_byte(&input), encoding = shape & 3, ndim = shape >> 2 & 1;
    uint64_t size = encoding < 2 ? 0 : take_byte(&input) * (encoding == 3 ? UINT64_C(32) : 1);
    struct trl_ticket ticket = peer_ticket(size);
    put(frame, (uint8_t[]){TRL_UINT, 8 * ndim, 0, 0, ndim, encoding, shape >> 6, sizeof(ticket)},
        8);
    put_word(frame, size);
    if (ndim)
        put_word(frame, size);
    if (encoding == 2)
        frame->size += size;
    else if (encoding == 3)
        put(frame, &ticket, sizeof(ticket));
}

static void put_payload(struct frame *frame)
{
    uint8_t shape = take_byte(&input), count = shape & 3;
    put_word(frame, (uint64_t)count << 32 | shape >> 4);
    put_word(frame, shape & 4);
    put_input(frame, shape >> 4);
    while (count--)
        put_tensor(frame);
}

static void put_body(struct frame *frame, bool to_rpc, uint32_t kind)
{
    if (to_rpc && kind == TRL_FRAME_CALL) {
        put_word(frame, (uint64_t)(take_byte(&input) * 10 * TRL_MSEC - 1));
        put_word(frame, 1);
        put(frame, &"abc"[take_byte(&input) % 3], 1);
    }
    if (to_rpc && kind <= TRL_FRAME_REPLY) {
        put_payload(frame);
    } else if (!to_rpc && kind == TRL_FRAME_REQUEST) {
        put_word(frame, take_byte(&input) % 4);
        put_word(frame, take_byte(&input) * UINT64_C(64));
        put_word(frame, (uint64_t)(int8_t)take_byte(&input) * TRL_SEC);
        put(frame, "k", 1);
    } else if (!to_rpc && kind == TRL_FRAME_OFFER) {
        put_tensor(frame);
    }
}

/* That of one of the node's own exchanges, or a small number. */
static uint64_t take_id(bool to_rpc)
{
    uint8_t code = take_byte(&input);
    if (code % 16 >= op_count)
        return code >> 4;
    return trl_container(ops[code % 16].handle, struct trl_dispatcher_op, op)->id *
           (to_rpc ? 1 : TRL_TENSORS_MAX);
}

static void send_frame(uint8_t code)
{
    static struct frame frame;
    bool to_rpc = code & 1;
    uint8_t kind = take_byte(&input);
    struct trl_frame_head head = {.kind = kind % 8U | (kind >> 6U) * TRL_FRAME_STAGED};
    head.status = kind & 8 ? -(take_byte(&input) % 32) : TRL_OK;
    head.id = take_id(to_rpc);
    memset(&frame, 0, sizeof(frame));
    put(&frame, &head, sizeof(head));
    if (code & 2)
        put_input(&frame, take_byte(&input));
    else
        put_body(&frame, to_rpc, kind % 8U);
    for (unsigned changes = code >> 2 & 3; changes; changes--) {
        size_t at = take_byte(&input) % frame.size;
        frame.bytes[at] = (char)take_byte(&input);
    }
    frame.size -= kind & 16 ? take_byte(&input) % (frame.size + 1) : 0;
    deliver(&frame, to_rpc ? TRL_SERVICE_RPC : TRL_SERVICE_RENDEZVOUS);
}

/* ---- The user ------------------------------------------------------------------------------- */

/* Reads all that the parcel says it has. */
static void inspect(const trl_parcel *parcel)
{
    size_t size, count;
    const char *body = trl_parcel_body(parcel, &size);
    const struct trl_tensor *tensors = trl_parcel_attachments(parcel, &count);
    require(!body[size], "a NUL follows the body");
    for (size_t i = 0; i < count; i++)
        require(tensors[i].ndim <= TRL_DIMS_MAX &&
                    (!tensors[i].size || tensors[i].size <= trl_region_size(tensors[i].region)),
                "an attachment fits its room");
}

static void echo(trl_call *call)
{
    struct trl_payload payload = TRL_INIT(trl_payload, .flags = 0);
    payload.body = trl_parcel_body(trl_call_request(call), &payload.body_size);
    payload.attachments = trl_parcel_attachments(trl_call_request(call), &payload.attachment_count);
    trl_call_reply(call, &payload, NULL, NULL);
}

static void handle(void *defers, trl_call *call)
{
    inspect(trl_call_request(call));
    handled++;
    if (defers)
        deferred[deferred_count++] = call;
    else
        echo(call);
}

/* A peer must not make the target ask the system for all that it claims. */
static int place(void *user, const char *name, size_t index, struct trl_tensor *tensor)
{
    (void)user, (void)name, (void)index;
    return tensor->size > TENSOR_SIZE_MAX ? TRL_ENOMEM : TRL_OK;
}

static const struct trl_placement placement = {.struct_size = sizeof(placement), .place = place};

static void post(uint8_t code)
{
    uint64_t size = take_byte(&input) * UINT64_C(32), step = code >> 2 & 3;
    struct trl_tensor tensor = TRL_INIT(trl_tensor, .data = source, .size = size);
    struct trl_payload payload =
        TRL_INIT(trl_payload, .attachments = &tensor, .attachment_count = 1);
    if (op_count == OPS_MAX)
        return;
    trl_op **op = &ops[op_count].handle;
    ops[op_count].reply = NULL;
    ops[op_count].tensor = TRL_INIT(
        trl_tensor, .data = size ? destination + sizeof(destination) - size : NULL, .size = size);
    if (code % 4 == 0)
        op_count += !trl_rendezvous_send(rendezvous, step, "k", &tensor, NULL, op);
    else if (code % 4 == 1)
        op_count += !trl_rendezvous_recv(
            rendezvous,
            &TRL_INIT(trl_receive, .peer = peer, .step = step, .keys = (const char *[]){"k"},
                      .count = 1, .tensors = &ops[op_count].tensor, .placement = &placement),
            NULL, op);
    else
        op_count +=
            !trl_rpc_call(rpc,
                          &TRL_INIT(trl_request, .peer = peer, .method = "a", .payload = &payload,
                                    .placement = &placement, .reply = &ops[op_count].reply),
                          NULL, op);
}

static void meddle(uint8_t code)
{
    if (code < op_count)
        trl_op_cancel(ops[code].handle);
    else if (code == OPS_MAX && deferred_count)
        echo(deferred[--deferred_count]);
    else if (code == OPS_MAX + 1)
        trl_rendezvous_abort(rendezvous, take_byte(&input) % 4, "the input says so");
    else if (code == OPS_MAX + 2)
        trl_rendezvous_end(rendezvous, take_byte(&input) % 4);
    else if (code == OPS_MAX + 3)
        trl_rpc_start(rpc);
    else
        mock_now += 10 * TRL_MSEC * take_byte(&input);
}

static void open_services(bool start)
{
    require(
        !trl_rendezvous_open(node, &TRL_INIT(trl_rendezvous_opts, .max_requests = 4),
                             &rendezvous) &&
            !trl_rpc_open(node, &TRL_INIT(trl_rpc_opts, .max_calls = 4, .max_bytes = 16384), &rpc),
        "the services open");
    for (int i = 0; i < 2; i++)
        require(
            !trl_rpc_serve(rpc, &TRL_INIT(trl_method, .flags = TRL_METHOD_INLINE,
                                          .name = i ? "b" : "a", .handler = handle,
                                          .user = i ? deferred : NULL, .placement = &placement)),
            "a method is served");
    require(!start || !trl_rpc_start(rpc), "the server starts");
}

static void close_all(void)
{
    trl_rendezvous_close(rendezvous);
    trl_rpc_close(rpc);
    while (deferred_count)
        trl_call_fail(deferred[--deferred_count], 1, "too late");
    for (; op_count; op_count--) {
        require(ops[op_count - 1].handle->state == TRL_OP_ENDED, "every op ends");
        trl_op_release(ops[op_count - 1].handle);
        inspect(ops[op_count - 1].reply);
        trl_parcel_release(ops[op_count - 1].reply);
        if (ops[op_count - 1].tensor.flags & TRL_TENSOR_OWNED)
            trl_region_release(ops[op_count - 1].tensor.region);
    }
    lose_peer();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const steps[])(uint8_t) = {send_frame, serve_reads, post, meddle};
    input = (struct input){data, size};
    open_services(take_byte(&input) % 8 != 1);
    connect_peer();
    for (int i = 0; i < STEPS_MAX && input.size; i++) {
        uint8_t code = take_byte(&input);
        steps[code % 4](code >> 2 & 15);
        mock_poll();
    }
    close_all();
    return 0;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    /* Were this file's idea of the wire wrong, no frame would get past its first check. */
    static const uint8_t honest_call[] = {0, 4, TRL_FRAME_CALL, 0, 100, 0, 2, 6, 9, 3, 9, 1};
    (void)argc, (void)argv;
    open_node();
    LLVMFuzzerTestOneInput(honest_call, sizeof(honest_call));
    require(handled == 1, "an honest call reaches its handler");
    return 0;
}
