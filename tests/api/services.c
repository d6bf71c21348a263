/* SPDX-License-Identifier: Apache-2.0 */
/* The rendezvous and RPC, given bad input and taken to their stated limits. */
#include "services.h"

#define FLAG 0x80

static char *name_of(size_t length)
{
    return memset(scratch(length + 1), 'k', length);
}

CASE(services_open_with_bad_arguments, .start = ALONE)
{
    trl_node *node = node_new(s);
    trl_rendezvous *rendezvous = NULL;
    trl_rpc *rpc = NULL;
    expect_error(trl_rendezvous_open(NULL, NULL, &rendezvous), TRL_EINVAL, "NULL");
    expect_error(trl_rendezvous_open(node, NULL, NULL), TRL_EINVAL, "NULL");
    expect_error(trl_rendezvous_open(node, &(struct trl_rendezvous_opts){0}, &rendezvous),
                 TRL_EINVAL, "struct_size");
    expect_error(
        trl_rendezvous_open(node, &TRL_INIT(trl_rendezvous_opts, .flags = FLAG), &rendezvous),
        TRL_EINVAL, "flags");
    expect_error(trl_rpc_open(NULL, NULL, &rpc), TRL_EINVAL, "NULL");
    expect_error(trl_rpc_open(node, NULL, NULL), TRL_EINVAL, "NULL");
    expect_error(trl_rpc_open(node, &TRL_INIT(trl_rpc_opts, .flags = FLAG), &rpc), TRL_EINVAL,
                 "flags");
    expect_error(trl_rpc_open(node, &TRL_INIT(trl_rpc_opts, .workers = 4097), &rpc), TRL_ELIMIT,
                 "4096");

    s->node = node;
    rendezvous_new(node);
    service_new(s, NULL);
    expect_error(trl_rendezvous_open(node, NULL, &rendezvous), TRL_EINVAL, "already");
    expect_error(trl_rpc_open(node, NULL, &rpc), TRL_EINVAL, "already");
    node = node_new(s);
    trl_node_stop(node);
    expect_error(trl_rendezvous_open(node, NULL, &rendezvous), TRL_ESTOPPED, "stopped");
    expect_error(trl_rpc_open(node, NULL, &rpc), TRL_ESTOPPED, "stopped");
    expect(!rendezvous && !rpc);
}

CASE(services_given_null, .start = ALONE)
{
    size_t count = 1;
    trl_rendezvous_close(NULL);
    trl_rpc_close(NULL);
    trl_parcel_release(trl_parcel_keep(trl_call_request(NULL)));
    expect_error(trl_rendezvous_send(NULL, 1, "x", blanks(1), NULL, NULL), TRL_EINVAL, "NULL");
    expect_error(fetch(NULL, NULL, 1, "x", blanks(1)), TRL_EINVAL, "NULL");
    expect_error(trl_rendezvous_abort(NULL, 1, ""), TRL_EINVAL, "NULL");
    expect_error(trl_rendezvous_end(NULL, 1), TRL_EINVAL, "NULL");
    expect_error(trl_rpc_invoke(NULL, NULL, NULL), TRL_EINVAL, "NULL");
    expect_error(trl_rpc_serve(NULL, NULL), TRL_EINVAL, "NULL");
    expect_error(trl_rpc_start(NULL), TRL_EINVAL, "NULL");
    expect_error(trl_rpc_drain(NULL, 0), TRL_EINVAL, "NULL");
    expect_error(trl_call_wait(NULL, 0), TRL_EINVAL, "NULL");
    expect_error(trl_call_reply(NULL, NULL, NULL, NULL), TRL_EINVAL, "NULL");
    expect_error(trl_call_fail(NULL, 1, ""), TRL_EINVAL, "NULL");
    expect(!trl_parcel_attachments(NULL, &count) && !count && !trl_parcel_code(NULL));
    expect(!*(const char *)trl_parcel_body(NULL, NULL) && !trl_call_peer_id(NULL));
}

/* A post that fails leaves an owned region with its owner. */
CASE(services_refuse_bad_tensors, .start = ALONE)
{
    connect_to_itself(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct echo_service *service = service_new(s, NULL);
    struct trl_tensor good = seeded(s, 100, CLIENT_SEED);
    const struct trl_dtype byte = {TRL_UINT, 8, 1};
    trl_region *region = good.region, *foreign = NULL;
    expect_ok(trl_region_alloc(node_new(s), 100, NULL, &foreign));
    const struct {
        struct trl_tensor tensor;
        int status;
        const char *words;
    } bad[] = {
        {{.flags = FLAG}, TRL_EINVAL, "flags"},
        {{.size = 1}, TRL_EINVAL, "no memory"},
        {{.ndim = 1}, TRL_EINVAL, "no dtype"},
        {{.dtype = byte, .ndim = TRL_DIMS_MAX + 1}, TRL_ELIMIT, "32 dimensions"},
        {{.dtype = byte, .ndim = 2, .shape = {1, -1}}, TRL_EINVAL, "negative"},
        {{.dtype = byte, .ndim = 2, .shape = {INT64_MAX, 3}}, TRL_EINVAL, "larger"},
        {{.dtype = byte, .ndim = 1, .shape = {9}, .size = 8}, TRL_EINVAL, "make 9"},
        {{.flags = TRL_TENSOR_OWNED, .region = region, .size = 101}, TRL_ERANGE, "outside"},
        {{.region = region, .data = (char *)good.data - 1, .size = 1}, TRL_ERANGE, "outside"},
        {{.region = region, .size = UINT64_MAX}, TRL_ERANGE, "outside"},
        {{.region = foreign, .size = 1}, TRL_EINVAL, "another node"},
    };
    for (size_t i = 0; i < COUNT(bad); i++) {
        struct trl_tensor pair[] = {good, bad[i].tensor};
        note("tensor %zu", i);
        pair[0].flags = TRL_TENSOR_OWNED;
        expect_error(invoke(service, s->peer, "echo", attached(pair, 2), NULL), bad[i].status,
                     bad[i].words);
        expect_error(trl_rendezvous_send(rendezvous, 1, "x", &pair[1], NULL, NULL), TRL_EINVAL,
                     "struct_size");
        pair[1].struct_size = sizeof(pair[1]);
        expect_error(trl_rendezvous_send(rendezvous, 1, "x", &pair[1], NULL, NULL), bad[i].status,
                     bad[i].words);
        if (pair[1].region)
            expect_error(fetch(rendezvous, NULL, 1, "x", &pair[1]), bad[i].status, bad[i].words);
    }
    trl_region_release(foreign);
    expect_echo(service, s->peer, good, CLIENT_SEED);
}

CASE(services_refuse_bad_receives, .start = ALONE)
{
    connect_to_itself(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node), *other = rendezvous_new(node_new(s));
    struct trl_tensor *one = blanks(1), fixed = bytes_of(buffer_new(s, 9, READ_ONLY));
    const char *keys[] = {"x"};
    const struct {
        struct trl_receive receive;
        int status;
        const char *words;
    } bad[] = {
        {{.keys = keys, .tensors = one}, TRL_EINVAL, "count"},
        {{.keys = keys, .count = 1}, TRL_EINVAL, "tensors"},
        {{.tensors = one, .count = 1}, TRL_EINVAL, "keys"},
        {{.keys = keys, .tensors = one, .count = TRL_TENSORS_MAX + 1}, TRL_ELIMIT, "65536"},
        {{.keys = keys, .tensors = one, .count = 1, .flags = FLAG}, TRL_EINVAL, "flags"},
        {{.keys = keys, .tensors = &fixed, .count = 1}, TRL_EACCESS, "read-only"},
        {{.keys = keys, .tensors = scratch(sizeof(*one)), .count = 1}, TRL_EINVAL, "struct_size"},
        {{.keys = keys,
          .tensors = one,
          .count = 1,
          .placement = &TRL_INIT(trl_placement, .device = "gpu")},
         TRL_EINVAL,
         "gpu"},
        {{.keys = keys,
          .tensors = one,
          .count = 1,
          .placement = &TRL_INIT(trl_placement, .flags = FLAG)},
         TRL_EINVAL,
         "flags"},
    };
    for (size_t i = 0; i < COUNT(bad); i++) {
        struct trl_receive receive = bad[i].receive;
        receive.struct_size = sizeof(receive);
        expect_error(trl_rendezvous_recv(rendezvous, &receive, NULL, NULL), bad[i].status,
                     bad[i].words);
    }
    expect_error(fetch(other, s->peer, 1, "x", one), TRL_EINVAL, "another node");
    expect_error(ask(rendezvous, NULL, 1, "x", one, WITHIN(-2), NULL), TRL_EINVAL, "negative");
    expect_error(
        trl_rendezvous_send(rendezvous, 1, "x", one, &TRL_INIT(trl_op_opts, .flags = FLAG), NULL),
        TRL_EINVAL, "flags");
    expect_error(trl_rendezvous_send(
                     rendezvous, 1, "x", &fixed,
                     &TRL_INIT(trl_op_opts, .flags = TRL_OP_AFTER_STREAM, .stream = one), NULL),
                 TRL_EINVAL, "stream");
    trl_peer_disconnect(s->peer);
    expect_error(fetch(rendezvous, s->peer, 1, "x", one), TRL_EPEERLOST, "");
}

CASE(services_refuse_bad_calls_and_methods, .start = ALONE)
{
    connect_to_itself(s);
    struct echo_service *service = service_new(s, NULL);
    const struct {
        struct trl_payload payload;
        int status;
        const char *words;
    } bad[] = {
        {{0}, TRL_EINVAL, "struct_size"},
        {TRL_INIT(trl_payload, .flags = FLAG), TRL_EINVAL, "flags"},
        {TRL_INIT(trl_payload, .body_size = 1), TRL_EINVAL, "NULL"},
        {TRL_INIT(trl_payload, .body = "", .body_size = TRL_BODY_MAX + 1), TRL_ELIMIT, "16777216"},
        {attached(NULL, 1), TRL_EINVAL, "NULL"},
        {attached(blanks(1), TRL_TENSORS_MAX + 1), TRL_ELIMIT, "65536"},
    };
    for (size_t i = 0; i < COUNT(bad); i++)
        expect_error(invoke(service, s->peer, "echo", bad[i].payload, NULL), bad[i].status,
                     bad[i].words);
    expect_error(invoke(service, NULL, "echo", text_of(""), NULL), TRL_EINVAL, "peer");
    expect_error(
        trl_rpc_invoke(service->rpc,
                       &TRL_INIT(trl_request, .peer = s->peer, .method = "echo", .flags = FLAG),
                       NULL),
        TRL_EINVAL, "flags");
    expect_error(trl_rpc_drain(service->rpc, -2), TRL_EINVAL, "negative");

    struct trl_method method = TRL_INIT(trl_method, .name = "echo");
    expect_error(trl_rpc_serve(service->rpc, &method), TRL_EINVAL, "handler");
    method.handler = echo;
    expect_error(trl_rpc_serve(service->rpc, &method), TRL_EINVAL, "already");
    method.flags = FLAG;
    expect_error(trl_rpc_serve(service->rpc, &method), TRL_EINVAL, "flags");
    expect_ok(invoke(service, s->peer, "echo", text_of(""), NULL));
    expect_eq(service->echoes, 1);
}

CASE(services_names, .start = ALONE)
{
    connect_to_itself(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct echo_service *service = service_new(s, NULL);
    const char *names[] = {name_of(TRL_NAME_MAX), "%s\n;/\xff \xe2\x82\xac",
                           name_of(TRL_NAME_MAX + 1), "", NULL};
    const int statuses[] = {TRL_OK, TRL_OK, TRL_ELIMIT, TRL_EINVAL, TRL_EINVAL};
    for (size_t i = 0; i < COUNT(names); i++) {
        struct trl_method method =
            TRL_INIT(trl_method, .name = names[i], .handler = echo, .user = service);
        expect_status(trl_rpc_serve(service->rpc, &method), statuses[i]);
        expect_status(invoke(service, s->peer, names[i], text_of(""), NULL), statuses[i]);
        expect_status(trl_rendezvous_send(rendezvous, 1, names[i], blanks(1), NULL, NULL),
                      statuses[i]);
        expect_status(fetch(rendezvous, s->peer, 1, names[i], blanks(1)), statuses[i]);
    }
    expect_ok(trl_rendezvous_abort(rendezvous, 1, name_of(MIB)));
    expect_error(fetch(rendezvous, NULL, 1, "x", blanks(1)), TRL_EABORTED, name_of(399));
}

/* As a program built against a later header would pass them. */
CASE(services_step_by_the_callers_stride, .start = ALONE)
{
    connect_to_itself(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct {
        struct trl_tensor tensor;
        uint64_t future;
    } wide[2] = {{.tensor.struct_size = sizeof(wide[0])}};
    struct trl_receive receive =
        TRL_INIT(trl_receive, .peer = s->peer, .count = 2, .keys = (const char *[]){"x", "x"},
                 .tensors = &wide[0].tensor);
    trl_op *op = NULL;
    wide[1].future = 1;
    expect_error(trl_rendezvous_recv(rendezvous, &receive, NULL, &op), TRL_EINVAL, "newer");
    wide[1].future = 0;
    for (uint64_t i = 0; i < 2; i++)
        trl_op_release(offer(rendezvous, 0, "x", seeded(s, 10 + i, i)));
    expect_ok(trl_rendezvous_recv(rendezvous, &receive, NULL, &op));
    expect_ok(trl_op_finish(op, NULL));
    for (uint64_t i = 0; i < 2; i++) {
        expect_tensor(&wide[i].tensor, 10 + i, i);
        trl_region_release(wide[i].tensor.region);
    }
}

/* The receiver closes at once, while its last receipts still wait for credit. */
CASE(services_most_keys, .least = SCALE_FULL, .settings = "linger=60s")
{
    const char **keys = (const char **)scratch(TRL_TENSORS_MAX * sizeof(*keys));
    struct trl_tensor *tensors = blanks(TRL_TENSORS_MAX);
    trl_rendezvous *rendezvous = NULL;
    trl_queue *queue = queue_new(s);
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .queue = queue, .timeout_ns = PATIENCE);
    expect_ok(trl_rendezvous_open(s->node, NULL, &rendezvous));
    for (size_t i = 0; i < TRL_TENSORS_MAX; i++) {
        keys[i] = "x";
        if (s->client)
            expect_ok(trl_rendezvous_send(rendezvous, 0, "x", tensors, &opts, NULL));
    }
    if (!s->client)
        expect_ok(trl_rendezvous_recv(rendezvous,
                                      &TRL_INIT(trl_receive, .peer = s->peer, .keys = keys,
                                                .count = TRL_TENSORS_MAX, .tensors = tensors),
                                      &opts, NULL));
    for (size_t i = 0; i < (s->client ? TRL_TENSORS_MAX : 1); i++)
        expect_ok(queue_next(queue).status);
    trl_rendezvous_close(rendezvous);
    expect_eq(tensors[TRL_TENSORS_MAX - 1].flags, s->client ? 0 : TRL_TENSOR_RECEIVED);
}

CASE(services_largest_payload, .start = ALONE, .least = SCALE_FULL)
{
    connect_to_itself(s);
    struct echo_service *service = service_new(s, NULL);
    struct trl_tensor *tensors = blanks(TRL_TENSORS_MAX);
    struct trl_payload payload = attached(tensors, TRL_TENSORS_MAX);
    trl_parcel *reply = NULL;
    payload.body = name_of(TRL_BODY_MAX);
    payload.body_size = TRL_BODY_MAX;
    tensors[TRL_TENSORS_MAX - 1] = seeded(s, BY_REF_SIZE, CLIENT_SEED);
    expect_ok(invoke(service, s->peer, "echo", payload, &reply));
    expect(!strcmp(trl_parcel_body(reply, NULL), payload.body));
    expect_tensor(trl_parcel_attachment(reply, TRL_TENSORS_MAX - 1), BY_REF_SIZE, CLIENT_SEED);
    trl_parcel_release(reply);
}

CASE(services_bound_calls_that_wait_to_be_sent, .least = SCALE_FULL)
{
    struct trl_payload payload = text_of(name_of(TRL_BODY_MAX));
    trl_op *ops[8];
    if (!s->client) {
        meet();
        service_new(s, NULL);
        return;
    }
    struct echo_service *service = service_new(s, NULL);
    for (size_t i = 0; i < COUNT(ops); i++)
        ops[i] = call(service, s->peer, "unknown", payload, NULL);
    expect_error(invoke(service, s->peer, "echo", text_of(""), NULL), TRL_EOVERLOADED, "128 MiB");
    meet();
    for (size_t i = 0; i < COUNT(ops); i++)
        expect_status(trl_op_finish(ops[i], NULL), TRL_ENOMETHOD);
    expect_ok(invoke(service, s->peer, "echo", text_of(""), NULL));
}

static int send_empty(trl_rendezvous *rendezvous, uint64_t step)
{
    return trl_rendezvous_send(rendezvous, step, "x", &TRL_INIT(trl_tensor, .size = 0), NULL, NULL);
}

/* A peer that has no rendezvous never reads of them, and is none the worse. */
CASE(services_remember_4096_aborted_steps, .settings = "linger=10ms")
{
    trl_rendezvous *rendezvous = s->client ? rendezvous_new(s->node) : NULL;
    for (uint64_t step = 0; s->client && step <= 4096; step++)
        expect_ok(trl_rendezvous_abort(rendezvous, step, name_of(300)));
    if (s->client) {
        expect_error(send_empty(rendezvous, 0), TRL_EABORTED, "has ended");
        expect_error(send_empty(rendezvous, 1), TRL_EABORTED, "kkk");
    }
    expect_healthy(s);
}

CASE(services_remember_ended_steps, .start = ALONE)
{
    const uint64_t ends[] = {UINT64_MAX, 5, 0, 3, 4, 1, UINT64_MAX - 1, 7};
    const uint64_t live[] = {2, 6, 8, UINT64_MAX - 2}, first = 100, count = 70000;
    trl_rendezvous *rendezvous = rendezvous_new(node_new(s));
    for (size_t i = 0; i < COUNT(ends); i++)
        expect_ok(trl_rendezvous_end(rendezvous, ends[i]));
    for (size_t i = 0; i < COUNT(ends); i++)
        expect_status(send_empty(rendezvous, ends[i]), TRL_EABORTED);
    for (size_t i = 0; i < COUNT(live); i++)
        expect_ok(send_empty(rendezvous, live[i]));

    for (uint64_t i = 0; i < count; i++)
        expect_ok(trl_rendezvous_end(rendezvous, first + i));
    expect_status(send_empty(rendezvous, first), TRL_EABORTED);
    for (uint64_t i = 0; i < count; i++)
        expect_ok(trl_rendezvous_end(rendezvous, MIB + 2 * i));
    for (uint64_t i = count - 32768; i < count; i += 97) {
        expect_status(send_empty(rendezvous, MIB + 2 * i), TRL_EABORTED);
        expect_ok(send_empty(rendezvous, MIB + 2 * i + 1));
    }
}

/* Each handle is released once, before or after its node is closed. */
CASE(services_outlive_their_node, .start = ALONE)
{
    struct trl_tensor *plain = blanks(1);
    trl_parcel *reply = NULL;
    *plain = TRL_INIT(trl_tensor, .data = scratch(BY_REF_SIZE), .size = BY_REF_SIZE);
    expect_ok(trl_node_open(&TRL_INIT(trl_node_opts, .rails = s->rails), &s->node));
    expect_ok(trl_connect(s->node, trl_node_address(s->node), PATIENCE, &s->peer));
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct echo_service *service = service_new(s, NULL);
    expect_ok(invoke(service, s->peer, "echo", attached(plain, 1), &reply));
    trl_op *ops[] = {offer(rendezvous, 1, "x", *plain),
                     request(rendezvous, NULL, 1, "y", blanks(1)),
                     request(rendezvous, s->peer, 1, "y", blanks(1)),
                     call(service, s->peer, "hold", attached(plain, 1), NULL)};
    trl_call *held = service_take(service);
    trl_node_close(s->node);
    for (size_t i = 0; i < COUNT(ops); i++) {
        note("op %zu", i);
        int status = trl_op_wait(ops[i], 0, NULL); /* the node is its own peer */
        expect_status(status, i >= 2 && status == TRL_EPEERLOST ? status : TRL_ESTOPPED);
        trl_op_release(ops[i]);
    }
    expect(trl_call_wait(held, 0) != TRL_EAGAIN);
    expect_status(
        trl_call_reply(held, &TRL_INIT(trl_payload, .attachments = plain, .attachment_count = 1),
                       NULL, NULL),
        TRL_ESTOPPED);
    expect_status(send_empty(rendezvous, 1), TRL_ESTOPPED);
    expect_status(fetch(rendezvous, NULL, 1, "x", blanks(1)), TRL_ESTOPPED);
    expect_status(invoke(service, s->peer, "echo", text_of(""), NULL), TRL_ESTOPPED);
    expect_ok(trl_rendezvous_abort(rendezvous, 1, "nobody is left to hear"));
    expect_ok(trl_rpc_drain(service->rpc, PATIENCE));
    trl_parcel_release(reply);
    trl_peer_release(s->peer);
}

/* The second connection has a wrong token. */
CASE(services_used_while_connecting, .start = ALONE)
{
    s->node = node_new(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct echo_service *service = service_new(s, NULL);
    char *address = strdup(trl_node_address(s->node)), *token = strchr(address, '/') + 1;
    defer(free, address);
    expect_ok(send_empty(rendezvous, 1));
    for (int wrong = 0; wrong < 2; wrong++) {
        trl_peer *peer = NULL;
        expect_ok(trl_connect_start(s->node, address, PATIENCE, &peer));
        expect_status(fetch(rendezvous, peer, 1, "x", blanks(1)), wrong ? TRL_EAUTH : TRL_OK);
        trl_peer_release(peer);
        expect_ok(trl_connect_start(s->node, address, PATIENCE, &peer));
        expect_status(invoke(service, peer, "echo", text_of(""), NULL), wrong ? TRL_EAUTH : TRL_OK);
        trl_peer_release(peer);
        *token = *token == '0' ? '1' : '0';
    }
}

static void leave_for_later(void *count, trl_call *call)
{
    expect_status(trl_call_wait(call, 0), TRL_EAGAIN);
    ++*(atomic_uint *)count;
}

static void answer_twice(void *count, trl_call *call)
{
    expect_ok(trl_call_fail(call, 1, "given up"));
    expect_error(trl_call_reply(call, NULL, NULL, NULL), TRL_EINVAL, "already");
    ++*(atomic_uint *)count;
}

CASE(services_call_is_answered_when_it_is_cancelled, .start = ALONE)
{
    connect_to_itself(s);
    atomic_uint *count = scratch(sizeof(*count));
    struct echo_service *service = service_new(s, NULL);
    expect_ok(trl_rpc_serve(service->rpc,
                            &TRL_INIT(trl_method, .name = "later", .handler = leave_for_later,
                                      .cancelled = answer_twice, .user = count)));
    trl_op *op = call(service, s->peer, "later", text_of(""), NULL);
    eventually(*count == 1);
    trl_op_cancel(op);
    expect_status(trl_op_finish(op, NULL), TRL_ECANCELLED);
    expect_ok(trl_rpc_drain(service->rpc, PATIENCE));
    expect_eq(*count, 2);
}
