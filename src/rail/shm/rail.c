/* SPDX-License-Identifier: Apache-2.0 */
/* The same-host rail: its driver, its address and its table. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/os.h"
#include "rail/shm/shm.h"

/* A field that /proc does not give stays zero, and the connection attempt decides. */
static void locate(struct trl_blob *blob)
{
    struct trl_shm_address address = {0};
    address.network = trl_host_identity(address.boot_id);
    blob->size = sizeof(address);
    memcpy(blob->bytes, &address, sizeof(address));
}

static int reach(struct trl_rail *rail, const struct trl_route *route)
{
    struct trl_shm_address here, there;
    if (route->address->size != sizeof(there))
        return trl_fail(TRL_EPROTO, "the peer's shm address is malformed");
    memcpy(&here, rail->address.bytes, sizeof(here));
    memcpy(&there, route->address->bytes, sizeof(there));
    if (here.boot_id[0] && there.boot_id[0] &&
        memcmp(here.boot_id, there.boot_id, sizeof(here.boot_id)) != 0)
        return trl_fail(TRL_ECONNECT, "the peer is on another host");
    if (here.network && there.network && here.network != there.network)
        return trl_fail(TRL_ECONNECT, "the peer is in another network namespace; containers must "
                                      "share one to use shared memory");
    return 1;
}

/* The answering side has connected by now, and the rest of the set-up goes over the socket. */
static int join(struct trl_link *link, const struct trl_blob *answer)
{
    (void)link;
    (void)answer;
    return TRL_OK;
}

static int poll_rail(struct trl_rail *base)
{
    struct trl_shm_rail *rail = trl_shm_rail(base);
    int events = trl_shm_links_poll(rail);
    if (rail->backlog || !trl_list_empty(&rail->queued) || !trl_list_empty(&rail->copying))
        events += trl_shm_reads_poll(rail);
    if (trl_unlikely(atomic_load_explicit(&rail->retired, memory_order_relaxed)))
        trl_shm_drop_retired(rail);
    return events;
}

static enum trl_arm_result arm(struct trl_rail *base)
{
    struct trl_shm_rail *rail = trl_shm_rail(base);
    trl_shm_drop_retired(rail);
    if (!trl_list_empty(&rail->queued) || !trl_list_empty(&rail->copying) ||
        atomic_load(&rail->copy_pool.has_done))
        return TRL_RAIL_BUSY;
    return trl_shm_links_arm(rail);
}

static void close_rail(struct trl_rail *base)
{
    struct trl_shm_rail *rail = trl_shm_rail(base);
    trl_shm_drop_retired(rail);
    trl_shm_copy_pool_close(&rail->copy_pool);
    trl_shm_unmapper_wait(&rail->unmapper);
    pthread_mutex_destroy(&rail->unmapper.lock);
    if (rail->canary)
        munmap(rail->canary, sizeof(*rail->canary));
    free(rail);
}

static const struct trl_rail_ops ops = {
    .close = close_rail,
    .reach = reach,
    .offer = trl_shm_offer,
    .answer = trl_shm_answer,
    .join = join,
    .disconnect = trl_shm_disconnect,
    .reg = trl_shm_reg,
    .dereg = trl_shm_dereg,
    .key_export = trl_shm_key_export,
    .key_invalidate = trl_shm_key_invalidate,
    .obstacle = trl_shm_obstacle,
    .send = trl_shm_send,
    .post = trl_shm_post,
    .poll = poll_rail,
    .arm = arm,
};

static struct trl_rail_caps caps_for(const struct trl_settings *settings)
{
    uint32_t workers = (uint32_t)settings->workers;
    return (struct trl_rail_caps){
        .flags = TRL_RAIL_SOFT | TRL_RAIL_PULL_ONLY | TRL_RAIL_LEASES,
        .kinds = (1U << TRL_MEM_KINDS) - 1,
        .packet_max = TRL_SHM_PACKET_MAX,
        .eager_max = 4 * TRL_KIB,
        .plain_eager_max = 32 * TRL_KIB,
        .inline_max = 32 * TRL_KIB,
        .pool_write_max = TRL_KIB,
        .pool_read_max = 256,
        .host = {.frag_min = 512 * TRL_KIB,
                 .frag_max = 4 * TRL_MIB,
                 .window = 16 * TRL_MIB * trl_max(workers, 2),
                 .blocks = 2048,
                 .concurrency = workers},
        /* A launch costs microseconds and one kernel fills the GPU, so ops are left whole. */
        .device = {.frag_min = TRL_GIB,
                   .frag_max = TRL_GIB,
                   .window = 4 * TRL_GIB,
                   .blocks = 16384,
                   .concurrency = 4},
        .numa_node = -1,
    };
}

static int create_canary(struct trl_shm_rail *rail)
{
    size_t size = sizeof(*rail->canary);
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return trl_fail_errno(errno, "cannot map a page");
    rail->canary = page;
    if (madvise(page, size, MADV_WIPEONFORK) && madvise(page, size, MADV_DONTFORK))
        return trl_fail_errno(errno, "cannot keep a page from forked children");
    return trl_random(page, size);
}

static struct trl_rail *make_rail(const struct trl_rail_env *env, const char *selector)
{
    if (selector) {
        trl_error_set("the shm rail has no devices to choose from; write \"shm\", not \"shm:%s\"",
                      selector);
        return NULL;
    }
    struct trl_shm_rail *rail = aligned_alloc(alignof(struct trl_shm_rail), sizeof(*rail));
    if (!rail) {
        (void)trl_fail_memory();
        return NULL;
    }
    const struct trl_settings *settings = env->settings;
    memset(rail, 0, sizeof(*rail));
    rail->base = (struct trl_rail){.ops = &ops, .env = env, .caps = caps_for(settings)};
    trl_list_init(&rail->hot);
    trl_list_init(&rail->cold);
    trl_list_init(&rail->unarmed);
    trl_list_init(&rail->queued);
    trl_list_init(&rail->copying);
    trl_shm_copy_pool_init(&rail->copy_pool);
    pthread_mutex_init(&rail->unmapper.lock, NULL);
    if (settings->shm_ptrace && create_canary(rail)) {
        close_rail(&rail->base);
        return NULL;
    }
    locate(&rail->base.address);
    snprintf(rail->base.detail, sizeof(rail->base.detail),
             "same host; pools are mapped, other host memory is %s, GPU memory is %s",
             settings->shm_ptrace ? "read by process_vm_readv where allowed"
                                  : "staged (shm_ptrace=0)",
             settings->shm_device_ipc ? "mapped" : "staged (shm_device_ipc=0)");
    return &rail->base;
}

static void open_rail(const struct trl_rail_env *env, const char *selector,
                      trl_rail_found_fn *found, void *context)
{
    found(context, trl_rail_shm.name, make_rail(env, selector));
}

const struct trl_rail_driver trl_rail_shm = {"shm", TRL_RAIL_SHM, open_rail};
