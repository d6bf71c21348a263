/* SPDX-License-Identifier: Apache-2.0 */
/* Tensors, a rendezvous and an RPC server for cases to use. */
#include "run.h"

#include "services.h"

#define FLUSH_STEP UINT64_C(0xF1F1F1F1F1)

struct trl_tensor bytes_of(const struct buffer *buffer)
{
    return TRL_INIT(trl_tensor, .region = buffer->region, .data = buffer->addr,
                    .size = buffer->size);
}

struct trl_tensor seeded(struct side *s, uint64_t size, uint64_t seed)
{
    struct buffer *buffer = buffer_new(s, size, POOL);
    fill(buffer, seed);
    return bytes_of(buffer);
}

struct trl_tensor *blanks(size_t count)
{
    struct trl_tensor *tensors = scratch(count * sizeof(*tensors));
    tensors->struct_size = sizeof(*tensors);
    return tensors;
}

void check_tensor(const char *file, int line, const struct trl_tensor *tensor, uint64_t size,
                  uint64_t seed)
{
    if (!tensor)
        fail_at(file, line, "there is no tensor");
    check_eq(file, line, "the tensor's size", (int64_t)tensor->size, (int64_t)size);
    struct buffer view = {.region = tensor->region, .size = size};
    if (tensor->region)
        view.guard = (uint64_t)((char *)tensor->data - (char *)trl_region_addr(tensor->region));
    else
        view.mapping = tensor->data;
    check_range(file, line, &view, 0, size, seed, 0);
}

struct trl_placement *pool_of(struct side *s)
{
    struct trl_placement *placement = scratch(sizeof(*placement));
    *placement = TRL_INIT(trl_placement, .device = s->device);
    return placement;
}

void expect_on_device(trl_region *region, const char *device)
{
    struct trl_region_info info = TRL_INIT(trl_region_info);
    expect_ok(trl_region_describe(region, &info));
    expect_text(info.device, device);
}

static int place(void *user, const char *name, size_t index, struct trl_tensor *tensor)
{
    struct counting_allocator *allocator = user;
    struct side *s = allocator->side;
    if (allocator->inspect)
        allocator->inspect(name, index, tensor);
    if (allocator->refusal && index >= allocator->refuse_from)
        return allocator->refusal;
    expect_ok(trl_region_alloc(s->node, tensor->size + 1,
                               &TRL_INIT(trl_region_opts, .device = s->device), &tensor->region));
    tensor->data = (char *)trl_region_addr(tensor->region) + 1;
    allocator->placed++;
    return TRL_OK;
}

static void unplace(void *user, const struct trl_tensor *tensor)
{
    struct counting_allocator *allocator = user;
    nap(TRL_MSEC); /* an op that did not wait for this would end first */
    trl_region_release(tensor->region);
    allocator->unplaced++;
}

struct counting_allocator *allocator_new(struct side *s)
{
    struct counting_allocator *allocator = scratch(sizeof(*allocator));
    allocator->side = s;
    allocator->placement =
        TRL_INIT(trl_placement, .place = place, .unplace = unplace, .user = allocator);
    return allocator;
}

static void close_rendezvous(void *rendezvous)
{
    trl_rendezvous_close(rendezvous);
}

trl_rendezvous *rendezvous_new(trl_node *node)
{
    trl_rendezvous *rendezvous = NULL;
    expect_ok(trl_rendezvous_open(node, NULL, &rendezvous));
    defer(close_rendezvous, rendezvous);
    return rendezvous;
}

trl_op *offer(trl_rendezvous *rendezvous, uint64_t step, const char *key, struct trl_tensor tensor)
{
    trl_op *op = NULL;
    expect_ok(trl_rendezvous_send(rendezvous, step, key, &tensor, WITHIN(PATIENCE), &op));
    return op;
}

int ask(trl_rendezvous *rendezvous, trl_peer *peer, uint64_t step, const char *key,
        struct trl_tensor *tensor, const struct trl_op_opts *opts, trl_op **op)
{
    return trl_rendezvous_recv(rendezvous,
                               &TRL_INIT(trl_receive, .peer = peer, .step = step, .keys = &key,
                                         .count = 1, .tensors = tensor),
                               opts, op);
}

trl_op *request(trl_rendezvous *rendezvous, trl_peer *peer, uint64_t step, const char *key,
                struct trl_tensor *tensor)
{
    trl_op *op = NULL;
    expect_ok(ask(rendezvous, peer, step, key, tensor, WITHIN(PATIENCE), &op));
    return op;
}

int fetch(trl_rendezvous *rendezvous, trl_peer *peer, uint64_t step, const char *key,
          struct trl_tensor *tensor)
{
    trl_op *op = NULL;
    int status = ask(rendezvous, peer, step, key, tensor, WITHIN(PATIENCE), &op);
    return status ? status : trl_op_finish(op, NULL);
}

void expect_value(trl_rendezvous *rendezvous, trl_peer *peer, uint64_t step, const char *key,
                  uint64_t size, uint64_t seed)
{
    struct trl_tensor got = TRL_INIT(trl_tensor, .flags = 0);
    expect_ok(fetch(rendezvous, peer, step, key, &got));
    expect_tensor(&got, size, seed);
    trl_region_release(got.region);
}

void flush_frames(struct side *s, trl_rendezvous *rendezvous)
{
    trl_op *op = offer(rendezvous, FLUSH_STEP, "flush", TRL_INIT(trl_tensor, .size = 0));
    expect_value(rendezvous, s->peer, FLUSH_STEP, "flush", 0, 0);
    expect_ok(trl_op_finish(op, NULL));
    meet();
}

struct trl_payload payload_of(const trl_parcel *parcel)
{
    struct trl_payload payload = TRL_INIT(trl_payload, .flags = 0);
    payload.body = trl_parcel_body(parcel, &payload.body_size);
    payload.attachments = trl_parcel_attachments(parcel, &payload.attachment_count);
    return payload;
}

struct trl_payload text_of(const char *text)
{
    return TRL_INIT(trl_payload, .body = text, .body_size = strlen(text));
}

struct trl_payload attached(const struct trl_tensor *tensors, size_t count)
{
    return TRL_INIT(trl_payload, .attachments = tensors, .attachment_count = count);
}

void echo(void *service, trl_call *call)
{
    struct trl_payload payload = payload_of(trl_call_request(call));
    ((struct echo_service *)service)->echoes++;
    int status = trl_call_reply(call, &payload, NULL, NULL);
    expect(!status || status == TRL_ESTOPPED);
}

static void hold(void *user, trl_call *call)
{
    struct echo_service *service = user;
    expect(!atomic_exchange(&service->calls[service->held++ % SERVICE_MAX], call));
}

static void count_cancelled(void *service, trl_call *call)
{
    expect(trl_call_request(call));
    ((struct echo_service *)service)->cancelled++;
}

void service_close(struct echo_service *service)
{
    trl_rpc_close(service->rpc);
    service->rpc = NULL;
}

static void close_service(void *service)
{
    service_close(service);
}

struct echo_service *service_open(struct side *s, const struct trl_rpc_opts *opts)
{
    struct echo_service *service = scratch(sizeof(*service));
    const struct trl_method methods[] = {
        {.name = "echo", .handler = echo},
        {.name = "echo_inline", .handler = echo, .flags = TRL_METHOD_INLINE},
        {.name = "hold", .handler = hold, .cancelled = count_cancelled, .flags = TRL_METHOD_INLINE},
    };
    expect_ok(trl_rpc_open(s->node, opts, &service->rpc));
    defer(close_service, service);
    for (size_t i = 0; i < COUNT(methods); i++) {
        struct trl_placement pool = TRL_INIT(trl_placement, .device = s->device);
        struct trl_method method = methods[i];
        method.struct_size = sizeof(method);
        method.user = service;
        method.placement = &pool;
        expect_ok(trl_rpc_serve(service->rpc, &method));
    }
    return service;
}

struct echo_service *service_new(struct side *s, const struct trl_rpc_opts *opts)
{
    struct echo_service *service = service_open(s, opts);
    expect_ok(trl_rpc_start(service->rpc));
    return service;
}

trl_call *service_take(struct echo_service *service)
{
    _Atomic(trl_call *) *slot = &service->calls[service->taken++ % SERVICE_MAX];
    eventually(*slot);
    return atomic_exchange(slot, NULL);
}

trl_op *call(struct echo_service *service, trl_peer *peer, const char *method,
             struct trl_payload payload, trl_parcel **reply)
{
    trl_op *op = NULL;
    expect_ok(trl_rpc_call(
        service->rpc,
        &TRL_INIT(trl_request, .peer = peer, .method = method, .payload = &payload, .reply = reply),
        WITHIN(PATIENCE), &op));
    return op;
}

int invoke(struct echo_service *service, trl_peer *peer, const char *method,
           struct trl_payload payload, trl_parcel **reply)
{
    return trl_rpc_invoke(
        service->rpc,
        &TRL_INIT(trl_request, .peer = peer, .method = method, .payload = &payload, .reply = reply),
        WITHIN(PATIENCE));
}

void expect_echo(struct echo_service *service, trl_peer *peer, struct trl_tensor tensor,
                 uint64_t seed)
{
    trl_parcel *reply = NULL;
    expect_ok(invoke(service, peer, "echo", attached(&tensor, 1), &reply));
    expect_tensor(trl_parcel_attachment(reply, 0), tensor.size, seed);
    trl_parcel_release(reply);
}
