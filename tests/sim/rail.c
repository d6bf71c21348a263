/* SPDX-License-Identifier: Apache-2.0 */
/* The slots that set up links and keys. */
#include <stdio.h>
#include <string.h>

#include "net.h"

struct address {
    unsigned machine, network;
};

static struct rail *rail_of(struct trl_rail *base)
{
    return trl_container(base, struct rail, base);
}

static struct link *link_of(struct trl_link *base)
{
    struct link *link = trl_container(base, struct link, base);
    check(!link->closed, "the core used link %u after it had closed it", link->name);
    return link;
}

static void close_rail(struct trl_rail *base)
{
    struct rail *rail = rail_of(base);
    check(trl_list_empty(&rail->links) && !rail->registrations,
          "a rail was closed with links or registrations left");
}

static int reach(struct trl_rail *base, const struct trl_route *route)
{
    struct rail *rail = rail_of(base);
    struct address theirs;
    memcpy(&theirs, route->address->bytes, sizeof(theirs));
    if (rail->model->type == TRL_RAIL_SHM && theirs.machine != rail->node->host->machine)
        return trl_fail(TRL_ECONNECT, "the peer is on another host");
    return theirs.network == rail->network ? 2 : 1;
}

static struct link *link_named(const struct trl_blob *blob)
{
    unsigned name;
    memcpy(&name, blob->bytes, sizeof(name));
    trl_list_each (link, &world.links, struct link, entry)
        if (link->name == name)
            return link;
    fail("the core made up an offer or an answer");
}

static int offer(struct trl_rail *base, const struct trl_route *route, struct trl_blob *blob,
                 struct trl_link **out)
{
    (void)route;
    if (allocation_fails())
        return TRL_ENOMEM;
    struct link *link = link_open(rail_of(base));
    blob->size = sizeof(link->name);
    memcpy(blob->bytes, &link->name, sizeof(link->name));
    *out = &link->base;
    return TRL_OK;
}

static int answer(struct trl_rail *base, const struct trl_route *route,
                  const struct trl_blob *theirs, struct trl_blob *ours, struct trl_link **out)
{
    struct link *far = link_named(theirs);
    int status = offer(base, route, ours, out);
    if (!status)
        link_of(*out)->far = far;
    return status;
}

static int join(struct trl_link *base, const struct trl_blob *theirs)
{
    struct link *link = link_of(base), *far = link_named(theirs);
    check(far->far == link && !link->far, "link %u was joined to another's answer", link->name);
    if (allocation_fails())
        return TRL_ENOMEM;
    link_join(link, far);
    return TRL_OK;
}

/* The link's work goes on landing until the core closes it. */
static void stop(struct trl_link *base)
{
    struct link *link = link_of(base);
    check(!link->stopping && !link->rail->node->in_upcall,
          "link %u was stopped twice, or during an upcall", link->name);
    link->stopping = true;
    link_complete(link, (struct event){.stopped = true,
                                       .due = world.now + TRL_USEC * (int64_t)any_scale(2000)});
}

static int reg(struct trl_rail *base, const struct trl_mem *mem, void **out)
{
    if (allocation_fails())
        return TRL_ENOMEM;
    const struct rail *rail = rail_of(base);
    if (!trl_mem_is_host(mem) &&
        (world.scripted ? rail->node->host->refusing & 1U << rail->network : one_in(8)))
        return trl_fail(TRL_ENOTSUP, "the rail cannot reach this device's memory");
    struct registration *registration = *out = keep(sizeof(*registration));
    *registration = (struct registration){mem, true, !trl_mem_is_host(mem) && one_in(4)};
    rail_of(base)->registrations++;
    return TRL_OK;
}

static void dereg(struct trl_rail *base, void *handle)
{
    struct rail *rail = rail_of(base);
    struct registration *registration = handle;
    check(registration->live, "memory was deregistered twice");
    trl_list_each (link, &rail->links, struct link, rail_entry)
        for (struct key *key = link->keys; key; key = key->next)
            check(key->registration != registration || key->invalidated,
                  "memory was deregistered while a key to it was exported");
    registration->live = false;
    rail->registrations--;
}

static void change_window(struct link *link, struct key *key)
{
    if (!key->changing)
        link_complete(link, (struct event){.window = key,
                                           .due = world.now + TRL_USEC * (int64_t)any_scale(200)});
    key->changing = true;
}

static int key_export(struct trl_link *base, const struct trl_span *span, unsigned access,
                      bool lasting, struct trl_key *out, void **handle)
{
    struct link *link = link_of(base);
    struct rail *rail = link->rail;
    struct registration *registration = span->reg;
    bool pins = rail->base.caps.flags & TRL_RAIL_PINS;
    check(span->size && rail->base.caps.kinds & 1U << span->mem->device.kind &&
              (registration ? registration->live : !pins),
          "the core exported memory that the rail cannot reach");
    if (allocation_fails())
        return TRL_ENOMEM;
    if (!pins && registration && registration->unmappable && one_in(2))
        return trl_fail(TRL_ENOTSUP, "this memory cannot be shared");
    struct key *key = *handle = keep(sizeof(*key));
    *key = (struct key){.next = link->keys,
                        .id = ++world.serial,
                        .addr = span->addr,
                        .size = span->size,
                        .access = access,
                        .kind = span->mem->device.kind,
                        .registration = registration,
                        .revocable = !pins || (lasting && rail->windows)};
    link->keys = key;
    if (!pins || !key->revocable) {
        *out = (struct trl_key){key->id, key->id << 32};
        return TRL_OK;
    }
    key->owner = out;
    key->revocable = world.options.healthy || !one_in(16); /* a bind can fail */
    change_window(link, key);
    return TRL_KEY_PENDING;
}

void rail_window_changed(struct key *key)
{
    key->changing = false;
    key->dead = key->invalidated && key->revocable && world.options.sabotage != SABOTAGE_INVALIDATE;
    if (key->invalidated) {
        trl_core_upcalls.key_invalidated(key->owner, key->revocable);
    } else {
        *key->owner = (struct trl_key){key->id, key->id << 32};
        trl_core_upcalls.key_exported(key->owner);
    }
}

static bool key_invalidate(struct trl_link *base, void *handle)
{
    struct key *key = handle;
    check(!key->invalidated, "a key of link %u was invalidated twice", link_of(base)->name);
    key->invalidated = true;
    if (key->owner) {
        change_window(link_of(base), key);
        return false;
    }
    key->dead = key->revocable && world.options.sabotage != SABOTAGE_INVALIDATE;
    return key->revocable;
}

void rail_flush(struct rail *rail, const struct registration *registration)
{
    const struct trl_mem *mem = registration ? registration->mem : NULL;
    trl_list_each (region, &rail->node->regions, struct region, entry)
        for (struct slot *slot = region->slots; slot != region->slots + region->slot_count; slot++)
            if (!mem || (uintptr_t)slot->addr - (uintptr_t)mem->addr < mem->size)
                slot->unflushed &= ~(1U << rail->network);
}

static enum trl_arm_result arm(struct trl_rail *base)
{
    (void)base;
    return TRL_RAIL_ASLEEP;
}

/* The time that a link has spent on bytes stands for their number. */
static struct trl_progress progress(struct trl_link *base)
{
    const struct link *link = link_of(base);
    int64_t work = trl_sooner(world.now, link->busy_until);
    if (link->far && link->far->far == link)
        work += trl_sooner(world.now, link->far->busy_until);
    bool counts = link->rail->model->type == TRL_RAIL_TCP;
    return (struct trl_progress){
        .work = counts && world.options.sabotage != SABOTAGE_COUNTER ? (uint64_t)work : 0};
}

static bool no_port(struct trl_rail *base, const struct trl_route *route, struct trl_endpoint *port)
{
    (void)base, (void)route, (void)port;
    return false;
}

struct rail *rail_open(struct node *node, unsigned network)
{
    struct rail *rail = keep(sizeof(*rail));
    struct trl_rail_ops *ops = keep(sizeof(*ops));
    const struct model *model = &world.models[network];
    bool registers = model->type != TRL_RAIL_TCP;
    *ops = (struct trl_rail_ops){
        .close = close_rail,
        .reach = reach,
        .offer = offer,
        .answer = answer,
        .join = join,
        .stop = model->type == TRL_RAIL_VERBS ? stop : NULL,
        .disconnect = link_close,
        .reg = registers ? reg : NULL,
        .dereg = registers ? dereg : NULL,
        .key_export = key_export,
        .key_invalidate = key_invalidate,
        .send = link_send,
        .post = work_post,
        .detach = work_detach,
        /* The core relies on a rail that has these slots, even if they tell it nothing. */
        .progress = !registers || world.options.sabotage == SABOTAGE_PACE ? progress : NULL,
        .port = world.options.sabotage == SABOTAGE_SPARE ? no_port : NULL,
        .poll = links_poll,
        .arm = arm,
    };
    struct address address = {node->host->machine, network};
    *rail =
        (struct rail){.base = {.ops = ops, .caps = model->caps, .address.size = sizeof(address)},
                      .node = node,
                      .model = model,
                      .network = network,
                      .windows = one_in(2)};
    memcpy(rail->base.address.bytes, &address, sizeof(address));
    if (registers && (world.scripted || !one_in(4)))
        rail->base.caps.kinds |= 1U << TRL_MEM_EMULATED;
    if (model->caps.flags & TRL_RAIL_PINS)
        rail->base.nic.flags = TRL_RAIL_NATIVE_RDMA;
    if (world.scripted)
        snprintf(rail->base.nic.pci_path, sizeof(rail->base.nic.pci_path), "0000:%02x:%02x.0",
                 1 + network / 2, 1 + network % 2);
    trl_list_init(&rail->links);
    return rail;
}
