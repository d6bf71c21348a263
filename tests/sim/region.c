/* SPDX-License-Identifier: Apache-2.0 */
/* The user's memory: regions, the slots that they are cut into, and grants of slots. */
#include <inttypes.h>
#include <string.h>

#include "node.h"

#define POOLED_MAX (64 * TRL_KIB)

static int obtain(struct region *region)
{
    trl_node *node = &region->node->base;
    struct trl_region_opts opts =
        TRL_INIT(trl_region_opts, .flags = !world.scripted && one_in(6) ? TRL_REGION_NO_PIN : 0,
                 .device = region->device ? "emulated" : "cpu");
    if (region->size <= POOLED_MAX && one_in(8))
        return trl_region_alloc(node, region->size, &opts, &region->handle);
    char *addr = memory_address(keep(region->size), region->device);
    region->hooked = one_in(3) && !trl_arena_add(node, addr, region->size, &opts);
    return trl_region_register(node, addr, region->size, &opts, &region->handle);
}

static struct region *region_create(struct node *node, uint64_t least)
{
    struct region *region = keep(sizeof(*region));
    uint64_t size = trl_round_up(trl_max(least, world.slot_max >> below(4)), 8);
    region->node = node;
    region->device = world.scripted ? node->host->gpu >= 0 : one_in(3);
    region->slot_count = 1 + (unsigned)below(SLOTS_MAX);
    region->size = size * region->slot_count;
    enter(node);
    int status = obtain(region);
    check(!status || (status == TRL_ENOMEM && world.excuses.starved) || !node->alive,
          "no region: %s", trl_last_error());
    leave(node);
    if (status)
        return NULL;
    region->addr = region->handle->view.addr;
    char *expected = keep(region->size);
    for (unsigned i = 0; i < region->slot_count; i++) {
        struct slot *slot = &region->slots[i];
        *slot = (struct slot){.region = region, .offset = i * size, .size = size};
        slot->addr = region->addr + slot->offset;
        slot->bytes = memory_bytes(slot->addr);
        slot->expected = expected + slot->offset;
        memory_permit(slot);
        slot_give(slot);
    }
    trl_list_append(&node->regions, &region->entry);
    return region;
}

void slot_verify(const struct slot *slot, const char *what)
{
    if (!memcmp(slot->bytes, slot->expected, slot->size))
        return;
    uint64_t at = 0;
    while (slot->bytes[at] == slot->expected[at])
        at++;
    fail("%s: byte %" PRIu64 " of a buffer of node %u is wrong", what, at,
         slot->region->node->name);
}

void slot_give(struct slot *slot)
{
    slot->op = slot->visitor = NULL;
    slot->grant = NULL;
    slot->job = NULL;
    slot->taint = NULL;
    slot->ready_at = 0;
    const char *bytes = any_bytes();
    memcpy(slot->bytes, bytes, slot->size);
    memcpy(slot->expected, bytes, slot->size);
    slot->fill = bytes;
    memory_forbid(slot);
}

static void reclaim(struct slot *slot)
{
    memory_permit(slot);
    slot_verify(slot, "a returned or revoked buffer was touched");
    slot->unflushed = 0;
}

static bool is_idle(const struct slot *slot)
{
    return !slot->op && !slot->grant && !slot->job;
}

static struct slot *idle_slot(struct node *node, uint64_t size)
{
    struct slot *chosen = NULL;
    unsigned seen = 0;
    trl_list_each (region, &node->regions, struct region, entry)
        for (struct slot *slot = region->slots; slot != region->slots + region->slot_count; slot++)
            if (!region->releasing && is_idle(slot) && slot->size >= size && one_in(++seen))
                chosen = slot;
    return chosen;
}

struct slot *slot_take(struct node *node, uint64_t size)
{
    struct slot *slot = idle_slot(node, size);
    if (!slot) {
        struct region *region = region_create(node, size);
        slot = region ? region->slots : NULL;
    }
    if (slot)
        reclaim(slot);
    return slot;
}

struct grant *grant_create(struct node *node, uint64_t size, unsigned access, struct end *bound,
                           int64_t lifetime)
{
    struct slot *first = slot_take(node, size), *last = first;
    if (!first)
        return NULL;
    struct region *region = first->region;
    while (last + 1 != region->slots + region->slot_count && is_idle(last + 1) && !one_in(3))
        reclaim(++last);
    struct grant *grant = keep(sizeof(*grant));
    *grant = (struct grant){.node = node,
                            .bound = bound,
                            .slots = first,
                            .slot_count = (unsigned)(last - first) + 1,
                            .revoked_at = TRL_NEVER};
    struct trl_grant_opts opts =
        TRL_INIT(trl_grant_opts, .access = access, .offset = first->offset,
                 .size = first->size * grant->slot_count, .lifetime_ns = lifetime,
                 .peer = bound ? bound->peer : NULL);
    grant->pivot = !world.scripted && one_in(4) ? below(opts.size) : 0;
    const struct trl_range ranges[] = {{opts.offset + grant->pivot, opts.size - grant->pivot},
                                       {opts.offset, grant->pivot}};
    if (grant->pivot)
        opts.offset = opts.size = 0;
    enter(node);
    int status = grant->pivot
                     ? trl_grant_create_ranges(region->handle, ranges, 2, &opts, &grant->handle)
                     : trl_grant_create(region->handle, &opts, &grant->handle);
    for (struct slot *slot = first; slot <= last; slot++) {
        slot->grant = grant;
        if (status)
            slot_give(slot);
    }
    if (status) {
        check((status == TRL_ENOMEM && world.excuses.starved) ||
                  (bound && trl_conn_check(&opts.peer->conn)),
              "no grant: %s", trl_last_error());
    } else {
        grant->expires_at = lifetime ? grant->handle->expires : TRL_NEVER;
        grant->name = ++world.serial;
        trace("node %u makes grant %u of %s memory", node->name, grant->name,
              region->device ? "device" : "host");
        trl_ticket_write(grant->handle, &grant->ticket);
        trl_list_prepend(&world.grants, &grant->entry);
        trl_list_append(&node->grants, &grant->node_entry);
    }
    leave(node);
    return status ? NULL : grant;
}

static void take_back(struct grant *grant)
{
    trace("grant %u has ended", grant->name);
    grant->ended = true;
    for (struct slot *slot = grant->slots; slot != grant->slots + grant->slot_count; slot++) {
        struct op *visitor = slot->visitor;
        if (visitor) {
            visitor->moved = visitor->type == TRL_OP_READ || has_landed(visitor);
            visitor->remote = NULL;
        }
        if (!slot->taint && !(visitor && visitor->type == TRL_OP_WRITE))
            slot_verify(slot, "a grant changed with no write to account for it");
        slot_give(slot);
    }
}

static bool has_ended(const struct grant *grant)
{
    if (grant->revoke)
        return grant->revoke->state == TRL_OP_ENDED;
    return !grant->handle || grant->handle->state == TRL_GRANT_ENDED;
}

void grants_observe(struct node *node)
{
    trl_list_each (grant, &node->grants, struct grant, node_entry) {
        int64_t asked_at =
            later(trl_sooner(grant->revoked_at, grant->expires_at), node->paused_until);
        check(grant->ended || world.now - asked_at <= FORCED_WITHIN,
              "grant %u outlived its revoke or expiry", grant->name);
        if (!grant->ended && has_ended(grant))
            take_back(grant);
        check(grant->ended || !grant->bound || !grant->bound->parted, "grant %u outlived its peer",
              grant->name);
        if (grant->ended && grant->revoke) {
            check(!trl_op_finish(grant->revoke, NULL), "a revoke failed: %s", trl_last_error());
            grant->revoke = NULL;
        }
        if (grant->ended && !grant->handle)
            trl_list_remove(&grant->node_entry);
    }
}

static void expect_revoked(struct grant *grant)
{
    grant->revoked_at = trl_sooner(grant->revoked_at, world.now);
}

void revoke_grant(struct grant *grant, bool waits)
{
    trace("node %u %s grant %u", grant->node->name, waits ? "revokes" : "starts to revoke",
          grant->name);
    enter(grant->node);
    if (waits) {
        expect_revoked(grant);
        trl_grant_revoke(grant->handle);
        grant->handle = NULL;
    } else if (!trl_grant_revoke_start(grant->handle, NULL, &grant->revoke)) {
        expect_revoked(grant);
        grant->handle = NULL;
    } else {
        check(world.excuses.starved || !grant->node->alive, "no revoke: %s", trl_last_error());
    }
    leave(grant->node);
}

static void release(struct region *region)
{
    struct node *node = region->node;
    bool pooled = region->handle->extent; /* and so the library's to use again */
    trace("node %u releases a region", node->name);
    for (unsigned i = 0; i < region->slot_count; i++) {
        struct op *op = region->slots[i].op;
        if (op && (op->many || op->fenced))
            op->lost_region = true;
        else if (op)
            expect_cancelled(op);
        if (region->slots[i].grant)
            expect_revoked(region->slots[i].grant);
        world.excuses.released |= region->slots[i].job != NULL;
    }
    int64_t began = world.now;
    region->releasing = true;
    enter(node);
    if (region->hooked)
        check(!trl_arena_remove(&node->base, region->addr), "%s", trl_last_error());
    trl_region_release(region->handle);
    check(world.now <= later(began, node->paused_until) + FORCED_WITHIN, "a release was slow");
    leave(node);
    for (struct slot *slot = region->slots; slot != region->slots + region->slot_count; slot++) {
        if (slot->job && !slot->pinned)
            job_lose_slot(slot);
        if (slot->op && slot->op->lost_region) {
            if (slot->op->type == TRL_OP_READ) {
                memory_permit(slot);
                memcpy(slot->expected, slot->bytes, slot->size);
            }
            slot->op->local = NULL;
            slot->op = NULL;
        }
        check(is_idle(slot), "an op, a grant or a placement outlived its region");
        reclaim(slot);
        if (!pooled)
            memory_forbid(slot);
    }
    trl_list_move(&node->released, &region->entry);
}

void regions_release(struct node *node)
{
    trl_list_each (region, &node->regions, struct region, entry)
        release(region);
    trl_list_each (grant, &node->grants, struct grant, node_entry)
        if (grant->handle)
            revoke_grant(grant, true);
}

void act_grant(void)
{
    struct end *end = one_in(4) ? any_end() : NULL;
    struct node *node = end ? end->node : any_node();
    unsigned access = one_in(8) ? 1 + (unsigned)below(2) : TRL_READ | TRL_WRITE;
    if (node)
        grant_create(node, 0, access, end, one_in(3) ? any_duration() : 0);
}

/* Mostly one that a peer is using. */
void act_revoke(void)
{
    struct node *node = any_node();
    struct grant *chosen = NULL;
    unsigned weight = 0;
    if (!node)
        return;
    trl_list_each (grant, &node->grants, struct grant, node_entry) {
        unsigned own = 1;
        for (unsigned i = 0; i < grant->slot_count && !grant->ended; i++)
            own += grant->slots[i].visitor ? 8 : 0;
        if (grant->handle && below(weight += own) < own)
            chosen = grant;
    }
    if (chosen)
        revoke_grant(chosen, one_in(4));
}

void act_release_region(void)
{
    struct node *node = any_node();
    struct region *chosen = NULL;
    unsigned seen = 0;
    if (!node)
        return;
    trl_list_each (region, &node->regions, struct region, entry) {
        bool plain = false;
        for (unsigned i = 0; i < region->slot_count; i++)
            plain |= (region->slots[i].op && region->slots[i].op->plain) ||
                     (region->slots[i].job && region->slots[i].pinned);
        if (!plain && one_in(++seen))
            chosen = region;
    }
    if (chosen)
        release(chosen);
}
