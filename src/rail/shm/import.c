/* SPDX-License-Identifier: Apache-2.0 */
/* Imports the peer's key table and shares, and checks each read against them. */
#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/log.h"
#include "rail/shm/shm.h"

/* Further shares of one peer are ignored, and their memory is reached as if it had none. */
#define SHARES_MAX 32768

struct trl_shm_share {
    uint64_t number;
    struct trl_shm_unmapper *unmapper;
    uint64_t addr; /* in the peer */
    uint16_t kind;
    unsigned refs;
    struct trl_shm_view *views;
    struct trl_share *exported; /* kept until a read names the device to map it for */
};

static int compare_shares(const void *a, const void *b)
{
    uint64_t x = ((const struct trl_shm_share *)a)->number;
    uint64_t y = ((const struct trl_shm_share *)b)->number;
    return (x > y) - (x < y);
}

static struct trl_shm_share *find_share(struct trl_shm_link *link, uint64_t number)
{
    struct trl_shm_share wanted = {.number = number};
    void *found = tfind(&wanted, &link->imported.shares, compare_shares);
    return found ? *(struct trl_shm_share **)found : NULL;
}

static void drop_exported(struct trl_shm_share *share)
{
    if (share->exported)
        trl_shm_close_fds(share->exported);
    free(share->exported);
    share->exported = NULL;
}

void trl_shm_share_release(struct trl_shm_share *share)
{
    if (!share || --share->refs)
        return;
    for (struct trl_shm_view *view = share->views, *next; view; view = next) {
        next = view->next;
        if (view->usable)
            trl_shm_unmapper_submit(share->unmapper, view);
        else
            free(view);
    }
    drop_exported(share);
    free(share);
}

static int attach(struct trl_shm_share *share, unsigned index, struct trl_mem *mem)
{
    const struct trl_mem_kind *kind = trl_mem_kinds[share->kind];
    if (!share->exported) {
        const struct trl_shm_view *view = share->views;
        while (view && !view->usable)
            view = view->next;
        return view && kind->reattach ? kind->reattach(&view->mem, index, mem)
                                      : trl_fail(TRL_ENOTSUP, "its descriptors are closed");
    }
    /* CUDA may refuse an allocation while an earlier one at its address is still mapped. */
    if (share->kind != TRL_MEM_HOST)
        trl_shm_unmapper_wait(share->unmapper);
    int status = kind->attach(share->exported, index, mem);
    /* Descriptors are scarce, so they are kept only if another device may yet map them. */
    if (share->exported->fd_count && (!status || !kind->count || kind->count() < 2))
        drop_exported(share);
    return status;
}

/* The share as `device` sees it, or NULL. */
static const struct trl_mem *view_for(struct trl_shm_share *share, struct trl_device device)
{
    if (device.kind != share->kind)
        return NULL;
    struct trl_shm_view *view = share->views;
    while (view && view->index != device.index)
        view = view->next;
    if (!view) {
        view = malloc(sizeof(*view));
        if (!view)
            return NULL;
        *view = (struct trl_shm_view){.next = share->views, .index = device.index};
        view->usable = !attach(share, device.index, &view->mem);
        if (!view->usable)
            trl_log(TRL_LOG_INFO, "shm: cannot map a peer's region: %s", trl_last_error());
        share->views = view;
    }
    return view->usable ? &view->mem : NULL;
}

static int take_share(struct trl_shm_link *link, const struct trl_shm_ctrl_msg *msg,
                      struct trl_share *exported)
{
    if (msg->share.number != ++link->imported.last_share || msg->share.kind >= TRL_MEM_KINDS)
        return trl_fail(TRL_EPROTO, "the peer shared memory out of order, or of an unknown kind");
    trl_list_splice(&trl_shm_rail_of(link)->queued, &link->imported.waiting);
    bool host = msg->share.kind == TRL_MEM_HOST;
    if (!host && !trl_shm_env(link)->settings->shm_device_ipc)
        return TRL_OK;
    /* With no other way to that memory, only a new link can bring its descriptor again. */
    if (exported->fd_count != msg->fd_count && host &&
        atomic_load(&link->own->refusals) & TRL_SHM_NO_PTRACE)
        return trl_fail_errno(EMFILE, "cannot receive the peer's shared memory");
    if (exported->fd_count != msg->fd_count || link->imported.share_count == SHARES_MAX) {
        trl_log(TRL_LOG_WARN, "shm: cannot map a peer's region: %s",
                exported->fd_count != msg->fd_count
                    ? "out of file descriptors; raise `ulimit -n`"
                    : "it has shared too many; register them as arenas");
        return TRL_OK;
    }
    exported->kind = (uint16_t)msg->share.kind;
    exported->size = msg->share.size;

    struct trl_shm_share *share = malloc(sizeof(*share));
    if (!share)
        return trl_fail_memory();
    *share = (struct trl_shm_share){.number = msg->share.number,
                                    .unmapper = &trl_shm_rail_of(link)->unmapper,
                                    .addr = msg->share.addr,
                                    .kind = exported->kind,
                                    .refs = 1,
                                    .exported = malloc(sizeof(*exported))};
    if (!share->exported || !tsearch(share, &link->imported.shares, compare_shares)) {
        free(share->exported);
        free(share);
        return trl_fail_memory();
    }
    *share->exported = *exported;
    exported->fd_count = 0;
    link->imported.share_count++;
    if (host)
        view_for(share, (struct trl_device){TRL_MEM_HOST, 0});
    return TRL_OK;
}

static void take_drop(struct trl_shm_link *link, uint64_t number)
{
    struct trl_shm_share *share = find_share(link, number);
    if (!share)
        return;
    tdelete(share, &link->imported.shares, compare_shares);
    link->imported.share_count--;
    trl_shm_share_release(share);
}

static int take_extent(struct trl_shm_link *link, const struct trl_share *exported)
{
    unsigned extent = link->imported.extent_count;
    if (extent == TRL_SHM_EXTENTS)
        return trl_fail(TRL_EPROTO, "the peer's key table is too large");
    void *slots = NULL;
    size_t size = trl_shm_extent_slots(extent) * sizeof(struct trl_shm_slot);
    int status = trl_shm_map_memory(exported, size, &slots);
    if (status)
        return status;
    link->imported.extents[link->imported.extent_count++] = slots;
    trl_list_splice(&trl_shm_rail_of(link)->queued, &link->imported.waiting);
    return TRL_OK;
}

int trl_shm_import(struct trl_shm_link *link, const struct trl_shm_ctrl_msg *msg,
                   struct trl_share *share)
{
    switch (msg->type) {
    case TRL_SHM_EXTENT:
        return take_extent(link, share);
    case TRL_SHM_SHARE:
        return take_share(link, msg, share);
    case TRL_SHM_DROP:
        take_drop(link, msg->share.number);
        return TRL_OK;
    default:
        return trl_fail(TRL_EPROTO, "the peer sent an unknown message on its local socket");
    }
}

static int check_key(const struct trl_shm_link *link, struct trl_shm_slot *slot, uint64_t key)
{
    /* A closed link says nothing about the grant, which the core may reach by another. */
    if (trl_unlikely(atomic_load(&link->peer->closed)))
        return TRL_EPEERLOST;
    return atomic_load(&slot->key) == key ? TRL_OK : TRL_EREVOKED;
}

int trl_shm_recheck_key(struct trl_work *work)
{
    const struct trl_shm_read *read = trl_shm_read_of(work);
#ifndef __SANITIZE_THREAD__ /* which has no fences, and cannot see the other process anyway */
    atomic_thread_fence(memory_order_acquire); /* the copy's loads come first */
#endif
    return check_key(read->link, read->source.slot, work->key.id);
}

static bool covers(const struct trl_work *work, uint64_t size)
{
    if (work->list && work->reach <= size)
        return true;
    bool outside = false;
    for (uint32_t i = 0; i < work->count; i++)
        outside |= !trl_within(work->blocks[i].remote, work->blocks[i].size, size);
    return !outside;
}

int trl_shm_find_source(struct trl_shm_link *link, const struct trl_work *work,
                        struct trl_shm_source *source)
{
    uint64_t key = work->key.id;
    unsigned extent = (key >> TRL_SHM_INDEX_BITS) % (1U << TRL_SHM_EXTENT_BITS);
    size_t index = key % (1U << TRL_SHM_INDEX_BITS);
    if (!key || extent >= TRL_SHM_EXTENTS || index >= trl_shm_extent_slots(extent))
        return TRL_EREVOKED;
    if (extent >= link->imported.extent_count)
        return TRL_EAGAIN;

    /* The key was in the slot before this side learned it, so the fields are its own if it is
     * still there afterwards. */
    struct trl_shm_slot *slot = &link->imported.extents[extent][index];
    uint64_t addr = atomic_load(&slot->addr), size = atomic_load(&slot->size);
    uint64_t number = atomic_load(&slot->share);
    int status = check_key(link, slot, key);
    if (status)
        return status;
    uint64_t skipped = work->key.base - addr;
    if (skipped > size || !covers(work, size - skipped))
        return TRL_EREVOKED;
    if (number > link->imported.last_share)
        return TRL_EAGAIN;

    struct trl_shm_share *share = number ? find_share(link, number) : NULL;
    const struct trl_mem *view = share ? view_for(share, work->local.mem->device) : NULL;
    if (view) {
        if (!trl_within(addr - share->addr, size, view->size))
            return TRL_EREVOKED;
        share->refs++;
        *source = (struct trl_shm_source){slot, share, view->addr + (work->key.base - share->addr)};
        return TRL_OK;
    }
    if (!trl_mem_is_host(work->local.mem) || atomic_load(&link->own->refusals) & TRL_SHM_NO_PTRACE)
        return TRL_ENOTSUP;
    *source = (struct trl_shm_source){slot, NULL, trl_shm_remote_ptr(work->key.base)};
    return TRL_OK;
}

static void release_node(void *share)
{
    trl_shm_share_release(share);
}

void trl_shm_imports_free(struct trl_shm_link *link)
{
    tdestroy(link->imported.shares, release_node);
    for (unsigned i = 1; i < link->imported.extent_count; i++)
        munmap(link->imported.extents[i], trl_shm_extent_slots(i) * sizeof(struct trl_shm_slot));
}
