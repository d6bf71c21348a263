/* SPDX-License-Identifier: Apache-2.0 */
/* Connects, sends and receives through the plugin, as NCCL's proxy threads do. */
#include "proxy.h"

#include <dirent.h>
#include <stdio.h>

#define FLOW_SEED 100

struct link *link_new(struct side *s, uint64_t size)
{
    struct link *link = scratch(sizeof(*link));
    link->sends = s->client;
    link->type = strcmp(s->device, "cpu") ? NCCL_CUDA : NCCL_HOST;
    link->buffer = buffer_new(s, size, PLAIN);
    fill(link->buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    return link;
}

static bool has_connected(int device, void *handle, void **comm)
{
    expect_eq(net_connect(device, handle, comm), NCCL_OK);
    return *comm;
}

void *connect_to(int device, void *handle)
{
    void *comm;
    spin_until(has_connected(device, handle, &comm));
    return comm;
}

static bool has_accepted(void *listener, void **comm)
{
    expect_eq(net_accept(listener, comm), NCCL_OK);
    return *comm;
}

void *accept_from(void *listener)
{
    void *comm;
    spin_until(has_accepted(listener, &comm));
    return comm;
}

void link_register(struct link *link)
{
    struct buffer *buffer = link->buffer;
    expect_eq(net_register(link->comm, buffer->addr, buffer->size, link->type, &link->memory),
              NCCL_OK);
}

struct service {
    struct link *link;
    void *context;
};

static void serve(void *argument, unsigned index)
{
    struct service *service = argument;
    struct link *link = service->link;
    char handle[NCCL_HANDLE_SIZE];
    void *listener;
    (void)index;
    context = service->context;
    if (link->sends) {
        hear(handle, sizeof(handle));
        link->comm = connect_to(link->device, handle);
    } else {
        expect_eq(net_listen(link->device, handle, &listener), NCCL_OK);
        tell(handle, sizeof(handle));
        link->comm = accept_from(listener);
        expect_eq(net()->close_listener(listener), NCCL_OK);
    }
    link_register(link);
}

void link_connect(struct link *link)
{
    in_threads(1, serve, &(struct service){link, context});
    meet();
}

struct link *link_open(struct side *s, uint64_t size)
{
    struct link *link = link_new(s, size);
    link_connect(link);
    return link;
}

void connect_both_ways(struct side *s, struct link *out, struct link *in)
{
    char own[NCCL_HANDLE_SIZE], theirs[NCCL_HANDLE_SIZE];
    void *listener;
    expect_eq(net_listen(in->device, own, &listener), NCCL_OK);
    tell(own, sizeof(own));
    hear(theirs, sizeof(theirs));
    out->sends = true;
    in->sends = false;
    for (int64_t limit = now() + PATIENCE; !out->comm || !in->comm; sched_yield()) {
        expect(out->comm || !net_connect(out->device, theirs, &out->comm));
        expect(in->comm || !net_accept(listener, &in->comm));
        expect(now() < limit);
        if (!draw(&(uint64_t){(uint64_t)now()}, s->client ? 3 : 5))
            nap(TRL_MSEC);
    }
    expect_eq(net()->close_listener(listener), NCCL_OK);
    link_register(out);
    link_register(in);
}

void link_close(struct link *link)
{
    if (link->memory)
        expect_eq(net()->deregister(link->comm, link->memory), NCCL_OK);
    expect_eq((link->sends ? net()->close_sender : net()->close_receiver)(link->comm), NCCL_OK);
    link->comm = link->memory = NULL;
}

static bool has_sent(struct link *link, uint64_t offset, size_t size, int tag, void **request)
{
    expect_eq(net_send(link->comm, link->buffer->addr + offset, size, tag, link->memory, request),
              NCCL_OK);
    return *request;
}

void *post_send(struct link *link, uint64_t offset, size_t size, int tag)
{
    void *request;
    spin_until(has_sent(link, offset, size, tag, &request));
    return request;
}

void group_add(struct group *group, struct link *link, uint64_t offset, size_t size, int tag)
{
    int at = group->count++;
    group->data[at] = link->buffer->addr + offset;
    group->sizes[at] = size;
    group->tags[at] = tag;
    group->memories[at] = link->memory;
}

void *post_group(struct link *link, struct group *group)
{
    void *request;
    expect_eq(net_receive(link->comm, group, &request), NCCL_OK);
    expect(request);
    return request;
}

void *post_receive(struct link *link, uint64_t offset, size_t size)
{
    struct group group = {0};
    group_add(&group, link, offset, size, RANK);
    return post_group(link, &group);
}

nccl_result outcome(void *request, int *sizes)
{
    nccl_result result;
    bool done;
    spin_until((result = net_test(request, &done, sizes)) || done);
    return result;
}

int finish(void *request)
{
    int size = -1;
    expect_eq(outcome(request, &size), NCCL_OK);
    return size;
}

/* Whole slots, odd parts of one, a few bytes and none. */
static size_t size_of_step(uint64_t slot, uint64_t step)
{
    uint64_t state = step + 1;
    const uint64_t sizes[] = {slot, draw(&state, slot), slot, 1 + draw(&state, 64), 0};
    return sizes[step % COUNT(sizes)];
}

static nccl_result flow_post(struct flow *flow, uint64_t slot)
{
    struct link *link = flow->link;
    uint64_t step = flow->posted, offset = step % STEPS * slot;
    void **request = &flow->requests[step % STEPS];
    struct group group = {.polled = step % 3 == 2};
    nccl_result result;
    if (link->sends) {
        size_t size = size_of_step(slot, step);
        if (flow->filled == step)
            fill_range(link->buffer, offset, size, FLOW_SEED + flow->filled++);
        result =
            net_send(link->comm, link->buffer->addr + offset, size, RANK, link->memory, request);
    } else {
        group_add(&group, link, offset, slot, RANK);
        result = net_receive(link->comm, &group, request);
    }
    flow->posted += *request != NULL;
    return result;
}

static nccl_result flow_test(struct flow *flow, uint64_t slot)
{
    struct link *link = flow->link;
    uint64_t step = flow->done, offset = step % STEPS * slot;
    void *data = link->buffer->addr + offset, *flush = POISON;
    int size = -1;
    bool done;
    nccl_result result = net_test(flow->requests[step % STEPS], &done, &size);
    if (!done)
        return result;
    flow->done++;
    expect_eq(size, size_of_step(slot, step));
    if (link->sends)
        return NCCL_OK;
    /* A later receive may fail the comm, and the flush with it. */
    result = net()->flush(link->comm, 1, &data, &size, &link->memory, &flush);
    if (result)
        return result;
    expect(flush != POISON);
    result = flush ? outcome(flush, NULL) : NCCL_OK;
    if (result)
        return result;
    expect_range(link->buffer, offset, (uint64_t)size, FLOW_SEED + step, offset);
    return NCCL_OK;
}

nccl_result flow_turn(struct flow *flow)
{
    uint64_t slot = flow->link->buffer->size / STEPS;
    nccl_result result = NCCL_OK;
    if (flow->posted < flow->count && flow->posted < flow->done + STEPS)
        result = flow_post(flow, slot);
    return !result && flow->done < flow->posted ? flow_test(flow, slot) : result;
}

bool flow_runs(struct flow *flow)
{
    expect_eq(flow_turn(flow), NCCL_OK);
    return flow->done < flow->count;
}

void flow_through(struct link *link, uint64_t count)
{
    struct flow flow = {.link = link, .count = count};
    spin_until(!flow_runs(&flow));
}

int census(const char *folder)
{
    char path[64];
    int count = 0;
    snprintf(path, sizeof(path), "/proc/self/%s", folder);
    DIR *entries = opendir(path);
    expect(entries);
    while (readdir(entries))
        count++;
    closedir(entries);
    return count;
}
