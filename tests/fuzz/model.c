/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The input plays a connected peer against the model exchange, as a puller, a rank, a leader and a
 * follower, with manifests and frames that are well formed but for a few bytes. It also plays the
 * user, and the service's thread. Whatever it says, all ops end and nothing leaks.
 */
#include "peer.h"
#include "services/model/publisher.h"
#include "services/model/puller.h"

#define STEPS_MAX 48
#define OPS_MAX 8
#define MEMORY 4096

static struct input input;
static trl_models *models;
static trl_region *region;
static trl_pull *pull;
static trl_op *ops[OPS_MAX];
static unsigned op_count, opened;
static struct frame manifest; /* that the peer offers */
static char refusal[TRL_ERROR_MAX];

/* NOLINTBEGIN(misc-use-internal-linkage): the linker calls them */
int __wrap_trl_connect_start(trl_node *, const char *, int64_t, trl_peer **);
void __wrap_trl_frame_send_control(struct trl_session *, uint32_t, uint64_t, struct trl_error);
void __real_trl_frame_send_control(struct trl_session *, uint32_t, uint64_t, struct trl_error);
/* NOLINTEND(misc-use-internal-linkage) */

/* Every leader is the one peer, so no address of the input's is ever dialled. */
int __wrap_trl_connect_start(trl_node *from, const char *address, int64_t timeout, trl_peer **out)
{
    (void)address, (void)timeout;
    return trl_peer_find(from, trl_peer_id(peer), out);
}

void __wrap_trl_frame_send_control(struct trl_session *session, uint32_t kind, uint64_t id,
                                   struct trl_error error)
{
    if (error.status == TRL_EPROTO)
        snprintf(refusal, sizeof(refusal), "%s", error.message);
    __real_trl_frame_send_control(session, kind, id, error);
}

/* ---- The peer ------------------------------------------------------------------------------- */

static uint64_t take_number(void)
{
    uint8_t byte = take_byte(&input);
    if (byte < 128)
        return 0;
    return byte < 224 ? byte % 8U : (UINT64_C(1) << byte % 64) - (byte & 1);
}

static void damage(struct frame *frame, unsigned changes)
{
    while (changes-- && frame->size) {
        size_t at = take_byte(&input) % frame->size;
        frame->bytes[at] = (char)take_byte(&input);
    }
}

static void invent_manifest(uint8_t code)
{
    manifest.size = 0;
    for (unsigned count = (code + 1U) % 8; count--;) {
        uint8_t form = take_byte(&input), ndim = form % 4;
        uint64_t dims[9], size = form & 4 ? 2 : 1;
        for (unsigned i = 0; i < ndim; i++) {
            size *= dims[i] = 4 + 2 * i;
            dims[ndim + i] = take_byte(&input) % dims[i];
            dims[2 * ndim + i] = (dims[i] - dims[ndim + i]) / (1 + (form >> 7));
        }
        struct trl_wire_shard head = {.name_size = 1,
                                      .bits = form & 8   ? 0
                                              : form & 4 ? 16
                                                         : 8,
                                      .ndim = ndim,
                                      .kind = form >> 4 & 1,
                                      .size = size};
        put(&manifest, &head, sizeof(head));
        put(&manifest, dims, 3 * sizeof(dims[0]) * ndim);
        put_word(&manifest, 'a' + form % 16U);
    }
    damage(&manifest, code < 128 ? 0 : code >> 3 & 3);
}

static struct trl_feed *last_feed(void)
{
    struct trl_feed *last = NULL;
    if (pull)
        trl_list_each (reading, &pull->readings, struct trl_reading, entry)
            trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
                last = feed;
    return last;
}

static void put_request(struct frame *frame, uint32_t kind, const struct trl_feed *feed)
{
    if (kind == TRL_MODEL_OPEN) {
        uint8_t flags = take_byte(&input);
        struct trl_wire_open open = {.protocol = TRL_MODEL_PROTOCOL + (flags == 255),
                                     .flags = flags,
                                     .least = take_number()};
        put(frame, &open, sizeof(open));
    } else if (kind == TRL_MODEL_JOIN) {
        put(frame,
            &(struct trl_wire_join){
                take_number(), {.address = {(char)take_number()}}, take_number()},
            sizeof(struct trl_wire_join));
        for (unsigned i = 0, words = 5 * ((take_byte(&input) + 1U) % 3); i < words; i++)
            put_word(frame, take_number() + (i % 5 >= 3));
    } else if (kind == TRL_MODEL_FOLLOW) {
        put(frame, feed ? feed->self.key : (uint8_t[16]){0}, 16);
    } else if (kind == TRL_MODEL_CONFIRM) {
        put_word(frame, take_number());
    }
}

static void put_answer(struct frame *frame, uint32_t kind, const struct trl_feed *feed)
{
    struct trl_ticket ticket = peer_ticket(MEMORY);
    if (kind == TRL_MODEL_OFFER) {
        uint8_t run = take_byte(&input);
        uint64_t id = trl_manifest_id((struct trl_bytes){manifest.bytes, manifest.size});
        put(frame,
            &(struct trl_wire_offer){take_number(), 1 + take_number() / 7, id, manifest.size, 1,
                                     run & 3, run >> 2 & 1},
            sizeof(struct trl_wire_offer));
        put(frame, &ticket, sizeof(ticket));
    } else if (kind == TRL_MODEL_MANIFEST) {
        put(frame, manifest.bytes, manifest.size);
    } else if (kind == TRL_MODEL_LEADERS) {
        frame->size += (take_byte(&input) + 1U) % 3 * sizeof(struct trl_wire_sharer);
    } else if (kind == TRL_MODEL_DIGESTS) {
        put_word(frame, feed ? feed->window[0].digest : 0);
    } else if (kind == TRL_MODEL_LAYOUT) {
        for (size_t words = feed ? 3 * trl_min(feed->runs.count, 64) : 0; words--;)
            put_word(frame, take_number());
        put(frame, &ticket, sizeof(ticket));
    } else if (kind == TRL_MODEL_HAVE) {
        put_word(frame, take_number() ^ 1);
    }
}

/* That of the node's own exchange which expects this kind, or a small number. */
static uint64_t take_id(uint32_t kind, const struct trl_feed *feed)
{
    uint8_t code = take_byte(&input);
    if (kind <= TRL_MODEL_CLOSE || !pull || code >= 240)
        return code % 4 + (kind == TRL_MODEL_JOIN) + 2 * (kind == TRL_MODEL_FOLLOW);
    const struct trl_talk *talk = &pull->ranks[code % pull->rank_count].talk;
    if (!feed && (kind == TRL_MODEL_DIGESTS || code & 128))
        talk = &pull->ranks[code % pull->rank_count].replicas.talk;
    if (feed && (kind >= TRL_MODEL_LEADERS || code & 128))
        talk = kind >= TRL_MODEL_LAYOUT || code & 64 ? &feed->leader.talk : &feed->talk;
    return talk->exchange.id;
}

static void send_frame(uint8_t code)
{
    static struct frame frame;
    const struct trl_feed *feed = last_feed();
    struct trl_frame_head head = {.kind = code % 32U};
    if (head.kind == TRL_MODEL_END)
        head.status = -(take_byte(&input) % 32);
    head.id = take_id(head.kind, feed);
    memset(&frame, 0, sizeof(frame));
    put(&frame, &head, sizeof(head));
    (head.kind <= TRL_MODEL_CLOSE ? put_request : put_answer)(&frame, head.kind, feed);
    if (code >= 32) {
        damage(&frame, 1);
        frame.size -= take_byte(&input) % 8;
    }
    if (peer->conn.state == TRL_CONN_READY)
        deliver(&frame, TRL_SERVICE_MODEL);
}

/* ---- The user ------------------------------------------------------------------------------- */

static void run_jobs(unsigned count)
{
    trl_service_lock(&models->service);
    while (count-- && trl_job_run_next(models))
        continue;
    trl_service_unlock(&models->service, TRL_OK);
}

static int check(void *verdict, char *why, size_t capacity)
{
    snprintf(why, capacity, "the input says so");
    return -(int)(uintptr_t)verdict;
}

static void publish(uint8_t code)
{
    struct trl_offer offer =
        TRL_INIT(trl_offer, .name = "m", .version = code % 8, .regions = &region, .region_count = 1,
                 .check = code & 8 ? check : NULL, .user = (void *)(uintptr_t)(code >> 4 & 3));
    require(!trl_manifest_create(&TRL_INIT(trl_shard, .name = "w", .size = 64), 1, &offer.manifest),
            "a manifest is made");
    trl_model_publish(models, &offer);
    trl_manifest_release(offer.manifest);
}

static int open_pull(uint8_t code, trl_op **op)
{
    struct trl_session *session;
    run_jobs(UINT32_MAX);
    trl_pull_close(pull);
    pull = NULL;
    trl_service_lock(&models->service);
    if (!trl_session_get(&models->service, trl_peer_id(peer), &session))
        trl_contact_of(session, true)->serves = true; /* as if it had answered a probe */
    trl_service_unlock(&models->service, TRL_OK);
    return trl_pull_open(models,
                         &TRL_INIT(trl_pull_opts, .flags = code >> 7,
                                   .peers = (trl_peer *[]){peer, peer}, .peer_count = 1 + code % 2,
                                   .wait_ns = code & 2 ? 0 : TRL_FOREVER),
                         NULL, &pull, op);
}

static int read_slice(uint8_t code, trl_op **op)
{
    struct trl_weight weight = TRL_INIT(trl_weight);
    uint64_t numbers[3][TRL_DIMS_MAX];
    int status = trl_pull_weight(pull, take_number(), &weight);
    if (status)
        return status;
    opened++;
    require(trl_pull_find(pull, weight.kind, weight.name, weight.name_size) >= 0,
            "a weight is found");
    for (unsigned i = 0; i < 3 * weight.ndim; i++)
        numbers[i % 3][i / 3] = code & 4 << i % 3 ? take_number() : 0;
    struct trl_slice slice = TRL_INIT(trl_slice, .flags = code >> 5 & 1, .weight = weight.same_as,
                                      .start = numbers[0], .extent = code & 8 ? numbers[1] : NULL,
                                      .strides = code & 16 ? numbers[2] : NULL, .region = region);
    slice.begin = slice.flags ? take_number() : 0;
    slice.size = slice.flags ? take_byte(&input) : 0;
    return code >= 192 ? trl_pull_compare(pull, &slice, 1, NULL, op)
                       : trl_pull_read(pull, &slice, 1, code % 8, NULL, op);
}

static void post(uint8_t code)
{
    uint8_t detail = take_byte(&input);
    trl_op **op = &ops[op_count];
    if (op_count == OPS_MAX)
        return;
    if (code % 4 == 0)
        op_count += !open_pull(detail, op);
    else if (code % 4 == 1)
        op_count += !read_slice(detail, op);
    else if (code % 4 == 2)
        op_count += !trl_pull_confirm(pull, detail % 4, NULL, op);
    else if (detail & 8)
        trl_model_cut_off(models, "m", detail % 8);
    else
        op_count +=
            !trl_model_retire(models, "m", 0, detail & 16 ? UINT64_MAX : detail % 8, NULL, op);
}

static void meddle(uint8_t code)
{
    if (code < op_count)
        trl_op_cancel(ops[code]);
    else if (code < 16)
        mock_now += 20 * TRL_MSEC * take_byte(&input);
    else if (code < 24)
        publish(take_byte(&input));
    else if (code < 32)
        invent_manifest(take_byte(&input));
    else if (code < 48)
        serve_reads(code % 16);
    else
        run_jobs(1);
}

/* Takes steps that chance would seldom put in this order. Each still takes its details from the
 * input, and with zeros is honest. */
static void hurry(uint8_t code)
{
    static const uint8_t of_a_sharer[] = {TRL_MODEL_LEADERS, TRL_MODEL_LAYOUT, TRL_MODEL_HAVE,
                                          TRL_MODEL_FOLLOW};
    if (code % 4 == 1) {
        publish(take_byte(&input));
        send_frame(TRL_MODEL_OPEN);
        send_frame(TRL_MODEL_JOIN);
        return;
    }
    invent_manifest(take_byte(&input));
    post(0);
    send_frame(TRL_MODEL_OFFER);
    send_frame(TRL_MODEL_MANIFEST);
    run_jobs(1);
    if (op_count < OPS_MAX)
        op_count += !read_slice(code % 4 ? TRL_PULL_SHARE : take_byte(&input), &ops[op_count]);
    for (size_t i = 0; code % 4 && i < TRL_COUNT(of_a_sharer); i++) {
        send_frame(of_a_sharer[i]);
        run_jobs(1);
    }
}

static void close_all(void)
{
    /* Closing waits for jobs, which only this thread runs. */
    trl_service_lock(&models->service);
    models->service.closing = true;
    trl_service_unlock(&models->service, TRL_OK);
    run_jobs(UINT32_MAX);
    models->has_thread = false;
    trl_models_close(models);
    trl_pull_close(pull);
    for (pull = NULL; op_count; op_count--) {
        require(ops[op_count - 1]->state == TRL_OP_ENDED, "every op ends");
        trl_op_release(ops[op_count - 1]);
    }
    require(region->refs == 1, "the region is let go");
    trl_region_release(region);
    lose_peer();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const steps[])(uint8_t) = {send_frame, post, meddle, hurry};
    static char memory[MEMORY];
    input = (struct input){data, size};
    require(!trl_models_open(node, &models) &&
                !trl_region_register(node, memory, MEMORY, NULL, &region),
            "the service opens");
    models->has_thread = true;
    connect_peer();
    for (int i = 0; i < STEPS_MAX && input.size; i++) {
        uint8_t code = take_byte(&input);
        steps[code % 4](code >> 2);
        mock_poll();
    }
    close_all();
    return 0;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    static const uint8_t honest_rank[] = {3}, later_release[] = {TRL_MODEL_OPEN << 2, 1, 255};
    (void)argc, (void)argv;
    open_node();
    LLVMFuzzerTestOneInput(honest_rank, sizeof(honest_rank));
    require(opened == 1, "a pull from an honest rank opens");
    LLVMFuzzerTestOneInput(later_release, sizeof(later_release));
    for (int protocol = TRL_MODEL_PROTOCOL; protocol <= TRL_MODEL_PROTOCOL + 1; protocol++) {
        char words[32];
        snprintf(words, sizeof(words), "version %d", protocol);
        require(strstr(refusal, words),
                "a puller of another protocol is refused, and told both versions");
    }
    return 0;
}
