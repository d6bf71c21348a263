/* SPDX-License-Identifier: Apache-2.0 */
/* Values by key and step: their order, their types, and where they land. */
#include <stdio.h>

#include "services.h"

#define THREADS 4

/* The sides take turns to come first. */
CASE(rendezvous_sizes)
{
    const uint64_t sizes[] = {0, 1, INLINE_SIZE, INLINE_SIZE + 1, BY_REF_SIZE, bulk_size(s)};
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    for (uint64_t i = 0; i < 2 * COUNT(sizes) - 1; i++) {
        struct trl_result result = TRL_INIT(trl_result, .status = 0);
        uint64_t size = sizes[i / 2];
        struct buffer *buffer = buffer_new(s, size, i % 3 ? POOL : PLAIN);
        struct trl_tensor tensor = bytes_of(buffer);
        note("%" PRIu64 " bytes", size);
        if (s->client)
            fill(buffer, i);
        if (s->client == i % 2)
            flush_frames(s, rendezvous);
        trl_op *op = s->client ? offer(rendezvous, i, "x", tensor)
                               : request(rendezvous, s->peer, i, "x", &tensor);
        if (s->client != i % 2) {
            expect_status(trl_op_wait(op, 0, NULL), TRL_EAGAIN);
            flush_frames(s, rendezvous);
        }
        expect_ok(trl_op_finish(op, &result));
        expect_eq(result.size, size);
        expect_eq(tensor.flags, s->client ? 0 : TRL_TENSOR_RECEIVED);
        expect(s->client || !size || result.rails);
        expect_tensor(&tensor, size, i);
        expect_ok(trl_rendezvous_end(rendezvous, i));
    }
}

CASE(rendezvous_dtypes_and_shapes)
{
    static const struct trl_tensor kinds[] = {
        {.dtype = {TRL_BFLOAT, 16, 1}, .ndim = 2, .shape = {64, 65}, .size = 8320},
        {.dtype = {TRL_FLOAT8_E4M3FN, 8, 0}, .ndim = 3, .shape = {2, 3, 5}, .size = 30},
        {.dtype = {TRL_FLOAT8_E5M2, 8, 1}, .ndim = 1, .shape = {5000}, .size = 5000},
        {.dtype = {TRL_FLOAT, 32, 4}, .size = 16},
        {.dtype = {TRL_INT, 4, 1}, .ndim = 1, .shape = {7}, .size = 4},
        {.dtype = {TRL_COMPLEX, 128, 1}, .ndim = 3, .shape = {INT64_MAX, 9, 0}},
        {.dtype = {200, 8, 1}, .ndim = TRL_DIMS_MAX, .shape = {[TRL_DIMS_MAX - 1] = 3}},
        {.flags = TRL_TENSOR_DEAD, .dtype = {TRL_BOOL, 8, 1}, .ndim = 1, .shape = {100}},
        {.flags = TRL_TENSOR_DEAD},
    };
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    trl_region *region = seeded(s, BY_REF_SIZE, CLIENT_SEED).region;
    for (size_t i = 0; i < 2 * COUNT(kinds); i++) {
        const struct trl_tensor *kind = &kinds[i / 2];
        struct trl_tensor sent = *kind, got = TRL_INIT(trl_tensor, .flags = 0);
        sent.struct_size = sizeof(sent);
        sent.size = 0;
        sent.region = kind->size ? region : NULL;
        trl_op *op = offer(rendezvous, i, "x", sent);
        expect_ok(fetch(rendezvous, i % 2 ? s->peer : NULL, i, "x", &got));
        expect_ok(trl_op_finish(op, NULL));
        expect_eq(got.flags,
                  kind->flags | TRL_TENSOR_RECEIVED | (kind->size ? TRL_TENSOR_OWNED : 0));
        expect(!memcmp(&got.dtype, &kind->dtype, sizeof(got.dtype)) && got.ndim == kind->ndim);
        expect(!memcmp(got.shape, kind->shape, sizeof(got.shape)));
        expect_tensor(&got, kind->size, CLIENT_SEED);
        trl_region_release(got.region);
    }
}

/* A large value holds up none behind it, yet each goes to the receive that is next in line. */
CASE(rendezvous_key_is_a_fifo)
{
    enum {
        VALUES = 8
    };
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_tensor got[VALUES];
    trl_op *ops[VALUES];
    for (uint64_t i = 0; i < VALUES; i++) {
        got[i] = TRL_INIT(trl_tensor, .flags = 0);
        ops[i] = s->client ? offer(rendezvous, 1, "x", seeded(s, i % 2 ? 9 : BY_REF_SIZE, i))
                           : request(rendezvous, s->peer, 1, "x", &got[i]);
    }
    for (uint64_t i = 0; i < VALUES; i++) {
        expect_ok(trl_op_finish(ops[i], NULL));
        if (!s->client)
            expect_tensor(&got[i], i % 2 ? 9 : BY_REF_SIZE, i);
        trl_region_release(got[i].region);
    }

    /* Nothing is left, and no other step or key stands in. */
    if (s->client) {
        trl_op_release(offer(rendezvous, 2, "x", seeded(s, 1, 0)));
        trl_op_release(offer(rendezvous, 1, "xx", seeded(s, 1, 0)));
    } else {
        expect_ok(ask(rendezvous, s->peer, 1, "x", blanks(1), WITHIN(MOMENT), &ops[0]));
        expect_error(trl_op_finish(ops[0], NULL), TRL_EDEADLINE, "\"x\" of step 1");
    }
}

CASE(rendezvous_small_destination_leaves_the_value)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    for (uint64_t i = 0; i < 4; i++) {
        trl_peer *peer = i % 2 ? s->peer : NULL;
        uint64_t size = i / 2 ? 2 * BY_REF_SIZE : 100;
        struct buffer *small = buffer_new(s, size - 1, PLAIN);
        struct trl_tensor sent = seeded(s, size, i), got = bytes_of(small);
        sent.dtype = (struct trl_dtype){TRL_FLOAT, 16, 1};
        sent.ndim = 1;
        sent.shape[0] = (int64_t)size / 2;
        fill(small, MARKER_SEED);
        trl_op *op = offer(rendezvous, i, "x", sent);
        expect_error(fetch(rendezvous, peer, i, "x", &got), TRL_ETOOBIG, "stays");
        expect(got.size == size && got.shape[0] == sent.shape[0] && !got.flags);
        expect_pattern(small, MARKER_SEED);
        expect_status(trl_op_wait(op, 0, NULL), TRL_EAGAIN);
        meet();

        got.region = buffer_new(s, size + 5, PLAIN)->region;
        got.size = 0;
        expect_ok(fetch(rendezvous, peer, i, "x", &got));
        expect_tensor(&got, size, i);
        expect_ok(trl_op_finish(op, NULL));
    }
}

CASE(rendezvous_typed_destination)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    for (uint64_t i = 0; i < 4; i++) {
        int64_t width = i / 2 ? BY_REF_SIZE : 10;
        struct trl_tensor sent = seeded(s, 4 * (uint64_t)width, i);
        sent.dtype = (struct trl_dtype){TRL_FLOAT, 16, 1};
        sent.ndim = 2;
        sent.shape[0] = 2;
        sent.shape[1] = width;
        struct buffer *room = buffer_new(s, sent.size, PLAIN);
        fill(room, MARKER_SEED);
        struct trl_tensor got = TRL_INIT(trl_tensor, .region = room->region, .dtype = sent.dtype,
                                         .ndim = 2, .shape = {width, 2});
        struct trl_receive receive =
            TRL_INIT(trl_receive, .flags = TRL_RECEIVE_TYPED, .peer = i % 2 ? s->peer : NULL,
                     .step = i, .count = 1, .keys = (const char *[]){"x"}, .tensors = &got);
        trl_op *send = offer(rendezvous, i, "x", sent), *op = NULL;
        expect_ok(trl_rendezvous_recv(rendezvous, &receive, NULL, &op));
        expect_error(trl_op_finish(op, NULL), TRL_EINVAL, "is float16 [2, ");
        expect_pattern(room, MARKER_SEED);

        memcpy(got.shape, sent.shape, sizeof(got.shape));
        expect_ok(trl_rendezvous_recv(rendezvous, &receive, NULL, &op));
        expect_ok(trl_op_finish(op, NULL));
        expect_pattern(room, i);
        expect_ok(trl_op_finish(send, NULL));
    }
}

static void inspect(const char *name, size_t index, const struct trl_tensor *tensor)
{
    expect(!strcmp(name, "weights") && !index && tensor->dtype.code == TRL_UINT);
    expect(tensor->ndim == 1 && (uint64_t)tensor->shape[0] == tensor->size);
}

CASE(rendezvous_placement)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct counting_allocator *allocator = allocator_new(s);
    allocator->inspect = inspect;
    for (uint64_t i = 0; i < 8; i++) {
        struct trl_tensor sent = seeded(s, i & 2 ? BY_REF_SIZE : 10, i), *got = blanks(1);
        struct trl_receive receive =
            TRL_INIT(trl_receive, .peer = i & 1 ? s->peer : NULL, .step = i, .count = 1,
                     .keys = (const char *[]){"weights"}, .tensors = got,
                     .placement = &allocator->placement);
        sent.dtype = (struct trl_dtype){TRL_UINT, 8, 1};
        sent.ndim = 1;
        sent.shape[0] = (int64_t)sent.size;
        trl_op *send = offer(rendezvous, i, "weights", sent), *op = NULL;
        allocator->refusal = 1;
        expect_ok(trl_rendezvous_recv(rendezvous, &receive, NULL, &op));
        expect_error(trl_op_finish(op, NULL), TRL_ENOMEM, "refused");

        allocator->refusal = 0;
        receive.placement = i & 4 ? pool_of(s) : receive.placement;
        expect_ok(trl_rendezvous_recv(rendezvous, &receive, NULL, &op));
        expect_ok(trl_op_finish(op, NULL));
        expect_eq(got->flags, TRL_TENSOR_RECEIVED | (i & 4 ? TRL_TENSOR_OWNED : 0));
        expect_tensor(got, sent.size, i);
        expect_on_device(got->region, s->device);
        trl_region_release(got->region);
        expect_ok(trl_op_finish(send, NULL));
    }
    expect(allocator->placed == 4 && !allocator->unplaced);
}

CASE(rendezvous_unregistered_memory)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_region_info unpinned = TRL_INIT(trl_region_info);
    expect_ok(trl_region_describe(buffer_new(s, MIB, NO_PIN)->region, &unpinned));
    for (uint64_t i = 0; i < 3; i++) {
        struct trl_result mine = TRL_INIT(trl_result, .status = 0), theirs;
        uint64_t size = i ? MIB + 1 : 10;
        struct trl_tensor tensor = TRL_INIT(trl_tensor, .data = scratch(size), .size = size);
        bool on_device = i == 2 && !s->client;
        if (on_device)
            tensor = TRL_INIT(trl_tensor, .data = buffer_new(s, size, PLAIN)->addr, .size = size);
        if (s->client)
            pattern(tensor.data, i, 0, size);
        expect_ok(trl_op_finish(s->client ? offer(rendezvous, i, "x", tensor)
                                          : request(rendezvous, s->peer, i, "x", &tensor),
                                &mine));
        expect(!tensor.region);
        expect_ok(trl_region_register(s->node, tensor.data, size, NULL, &tensor.region));
        expect_tensor(&tensor, size, i);
        trl_region_release(tensor.region);

        tell(&mine, sizeof(mine));
        hear(&theirs, sizeof(theirs));
        expect_eq(mine.flags, theirs.flags);
        expect(!i || !(mine.rails & ~unpinned.direct_rails) || mine.flags & TRL_RESULT_STAGED);
    }
}

/* The first key's arrival must not take the batch's claim on its memory with it. */
CASE(rendezvous_batch_into_unregistered_memory, .start = ALONE)
{
    s->node = node_new(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    const char *keys[] = {"a", "b"};
    struct trl_tensor got[] = {TRL_INIT(trl_tensor, .data = scratch(9), .size = 9),
                               TRL_INIT(trl_tensor, .data = scratch(9), .size = 9)};
    trl_op *op = NULL;
    expect_ok(trl_rendezvous_recv(
        rendezvous, &TRL_INIT(trl_receive, .keys = keys, .count = 2, .tensors = got), NULL, &op));
    for (uint64_t i = 0; i < 2; i++) {
        expect_status(trl_op_wait(op, TRL_MSEC, NULL), TRL_EAGAIN);
        expect_ok(trl_op_finish(offer(rendezvous, 0, keys[i], seeded(s, 9, i)), NULL));
    }
    expect_ok(trl_op_finish(op, NULL));
    expect_tensor(&got[0], 9, 0);
    expect_tensor(&got[1], 9, 1);
}

/* Both ops say so when a tensor, even a small one, left a device through the host. */
CASE(rendezvous_reports_staging)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    struct trl_tensor tensor = seeded(s, 10, 0);
    bool mine = strcmp(s->device, "cpu"), theirs;
    tell(&mine, sizeof(mine));
    hear(&theirs, sizeof(theirs));
    expect_ok(trl_op_finish(s->client ? offer(rendezvous, 1, "x", tensor)
                                      : request(rendezvous, s->peer, 1, "x", &tensor),
                            &result));
    expect_eq(result.flags, mine || theirs ? TRL_RESULT_STAGED : 0);
}

static uint64_t batch_size(size_t index)
{
    return index % 16 ? index % 100 : INLINE_SIZE + index;
}

CASE(rendezvous_batch)
{
    size_t count = scaled(s, 2048);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_tensor source = seeded(s, INLINE_SIZE + count, CLIENT_SEED), *got = blanks(count);
    const char **keys = (const char **)scratch(count * sizeof(*keys));
    trl_queue *queue = queue_new(s);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        char *key = scratch(32);
        snprintf(key, 32, "layer %zu", i / 2);
        keys[i] = key;
        total += source.size = batch_size(i);
        if (s->client)
            expect_ok(trl_rendezvous_send(rendezvous, 7, key, &source,
                                          &TRL_INIT(trl_op_opts, .queue = queue), NULL));
    }
    for (size_t i = 0; s->client && i < count; i++)
        expect_ok(queue_next(queue).status);
    if (s->client)
        return;
    expect_ok(
        trl_rendezvous_recv(rendezvous,
                            &TRL_INIT(trl_receive, .peer = s->peer, .step = 7, .keys = keys,
                                      .count = count, .tensors = got, .placement = pool_of(s)),
                            &TRL_INIT(trl_op_opts, .queue = queue, .user = got), NULL));
    struct trl_result result = queue_next(queue);
    expect(!result.status && result.user == got && result.size == total);
    for (size_t i = 0; i < count; i++) {
        expect(got[i].flags & TRL_TENSOR_RECEIVED);
        expect_tensor(&got[i], batch_size(i), CLIENT_SEED);
        trl_region_release(got[i].region);
    }
}

CASE(rendezvous_batch_that_fails_in_part)
{
    const char *keys[] = {"fits", "too large", "late"};
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_tensor value = seeded(s, BY_REF_SIZE, CLIENT_SEED), *got = blanks(COUNT(keys));
    trl_op *fits = offer(rendezvous, 1, keys[0], value), *op = NULL;
    trl_op *large = offer(rendezvous, 1, keys[1], value);
    got[1] = bytes_of(buffer_new(s, 1, PLAIN));
    got[2].flags = TRL_TENSOR_RECEIVED;
    meet();
    expect_ok(trl_rendezvous_recv(rendezvous,
                                  &TRL_INIT(trl_receive, .peer = s->peer, .step = 1, .keys = keys,
                                            .count = COUNT(keys), .tensors = got),
                                  NULL, &op));
    expect_ok(trl_op_finish(fits, NULL));
    flush_frames(s, rendezvous);
    expect_status(trl_op_wait(op, 0, NULL), TRL_EAGAIN);
    trl_op_cancel(op);
    expect_error(trl_op_finish(op, NULL), TRL_ETOOBIG, "too large");
    expect(got[0].flags & TRL_TENSOR_RECEIVED && !got[1].flags && !got[2].flags);
    expect_tensor(&got[0], BY_REF_SIZE, CLIENT_SEED);
    trl_region_release(got[0].region);
    meet();

    trl_op *late = offer(rendezvous, 1, keys[2], value);
    expect_value(rendezvous, s->peer, 1, keys[1], BY_REF_SIZE, CLIENT_SEED);
    expect_value(rendezvous, s->peer, 1, keys[2], BY_REF_SIZE, CLIENT_SEED);
    expect_ok(trl_op_finish(large, NULL));
    expect_ok(trl_op_finish(late, NULL));
}

/* Between the side's device and the host, each way, and within each. */
CASE(rendezvous_within_a_node, .start = ALONE)
{
    s->node = node_new(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    for (uint64_t i = 0; i < 4; i++) {
        struct trl_result result = TRL_INIT(trl_result, .status = 0);
        uint64_t size = i ? BY_REF_SIZE : bulk_size(s);
        struct buffer *from = buffer_new(s, size, i & 1 ? NO_PIN : PLAIN);
        struct trl_tensor got = bytes_of(buffer_new(s, size, i & 2 ? NO_PIN : PLAIN));
        fill(from, i);
        trl_op *op = request(rendezvous, NULL, 1, "x", &got);
        expect_ok(trl_op_finish(offer(rendezvous, 1, "x", bytes_of(from)), NULL));
        fill(from, MARKER_SEED + 1);
        expect_ok(trl_op_finish(op, &result));
        expect(result.size == size && !result.rails);
        expect_tensor(&got, size, i);
    }
}

/* The pool's tensor goes back with its region, and nobody releases it by hand. */
CASE(rendezvous_passes_an_owned_tensor_on)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_tensor *got = blanks(1);
    if (s->client) {
        trl_op_release(offer(rendezvous, 1, "there", seeded(s, BY_REF_SIZE, CLIENT_SEED)));
        expect_value(rendezvous, s->peer, 1, "back", BY_REF_SIZE, CLIENT_SEED);
        return;
    }
    expect_ok(fetch(rendezvous, s->peer, 1, "there", got));
    expect_ok(trl_op_finish(offer(rendezvous, 1, "back", *got), NULL));
}

struct crowd {
    struct side *side;
    trl_rendezvous *rendezvous;
    struct trl_tensor source;
    uint64_t rounds;
    atomic_uint *seen;
};

/* A value's size names it. Receives give up at random, and must lose nothing by that. */
static void share_a_key(void *context, unsigned index)
{
    struct crowd *crowd = context;
    uint64_t state = index;
    for (uint64_t i = 0; i < crowd->rounds; i++) {
        struct trl_tensor sent = crowd->source, got = TRL_INIT(trl_tensor, .flags = 0);
        uint64_t first = INLINE_SIZE - crowd->rounds * THREADS / 2;
        sent.size = first + i * THREADS + index;
        trl_op_release(offer(crowd->rendezvous, 1, "x", sent));
        trl_op *op = request(crowd->rendezvous, crowd->side->peer, 1, "x", &got);
        if (trl_op_wait(op, (int64_t)draw(&state, 100000), NULL) == TRL_EAGAIN)
            trl_op_cancel(op);
        int status = trl_op_finish(op, NULL);
        if (status == TRL_ECANCELLED)
            status = fetch(crowd->rendezvous, crowd->side->peer, 1, "x", &got);
        expect_ok(status);
        expect_tensor(&got, got.size, CLIENT_SEED);
        expect(!crowd->seen[got.size - first]++);
        trl_region_release(got.region);
    }
}

CASE(rendezvous_from_many_threads)
{
    struct crowd crowd = {s, rendezvous_new(s->node), seeded(s, 2 * INLINE_SIZE, CLIENT_SEED),
                          scaled(s, 512), scratch(INLINE_SIZE * sizeof(atomic_uint))};
    in_threads(THREADS, share_a_key, &crowd);
}
