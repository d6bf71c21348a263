/* SPDX-License-Identifier: Apache-2.0 */
/* Maps or loads a model's files. */
#include "serve/store.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "traffic.h"

#define LOAD_CHUNK (8 * MIB)

static const struct trl_store *_Atomic guarded;
static const struct trl_model_file *_Atomic unreadable;

static uint64_t size_of(const struct trl_store *store, size_t index)
{
    return store->model.files[index].size;
}

/* A copy from a mapped file faults once the file is truncated or its disk fails. Zeros take the
 * file's place, so the server lives to tell its clients, who ask before they trust any byte. */
static void on_bus_error(int number, siginfo_t *info, void *context)
{
    const struct trl_store *store = guarded;
    int saved = errno;
    (void)context;
    for (size_t i = 0; store && i < store->model.count; i++) {
        void *start = store->mappings[i];
        if (!start || (uintptr_t)info->si_addr - (uintptr_t)start >= size_of(store, i))
            continue;
        unreadable = &store->model.files[i];
        if (mmap(start, size_of(store, i), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                 0) == MAP_FAILED)
            break;
        errno = saved;
        return;
    }
    signal(number, SIG_DFL);
    raise(number);
}

/* The number after `key` at the start of a line, or UINT64_MAX. */
static uint64_t number_in(const char *path, const char *key)
{
    uint64_t number = UINT64_MAX;
    char line[128], *end;
    FILE *file = fopen(path, "re");
    while (file && number == UINT64_MAX && fgets(line, sizeof(line), file)) {
        if (strncmp(line, key, strlen(key)))
            continue;
        uint64_t value = strtoull(line + strlen(key), &end, 10);
        if (end > line + strlen(key))
            number = value * (strstr(end, "kB") ? KIB : 1);
    }
    if (file)
        fclose(file);
    return number;
}

/* Free memory, within the limits of this process's cgroup and of those above it. */
static uint64_t available_memory(void)
{
    uint64_t bytes = trl_cli_min(number_in("/proc/meminfo", "MemAvailable:"),
                                 number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes", ""));
    char line[PATH_MAX], path[PATH_MAX + 32];
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (file && fgets(line, sizeof(line), file)) {
        char *cut = strncmp(line, "0::", 3) ? NULL : strchr(line, '\n');
        for (; cut; cut = strrchr(line, '/')) {
            *cut = '\0';
            snprintf(path, sizeof(path), "/sys/fs/cgroup%s/memory.max", line + 3);
            bytes = trl_cli_min(bytes, number_in(path, ""));
        }
    }
    if (file)
        fclose(file);
    return bytes;
}

/* Where it fits, the NIC reads the page cache itself: no copy, and no second image in memory. */
static int map_file(struct trl_store *store, trl_node *node, size_t index)
{
    const struct trl_model_file *file = &store->model.files[index];
    uint64_t size = size_of(store, index);
    void *addr = file->copied
                     ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : mmap(NULL, size, PROT_READ, MAP_SHARED, file->fd, 0);
    if (addr == MAP_FAILED)
        return trl_cli_fail("cannot map %s: %s; --memory pool reads it into memory instead",
                            file->path, strerror(errno));
    store->mappings[index] = addr;
    if (file->copied && trl_model_read(file, 0, addr, size))
        return -1;
    if (store->oversized)
        madvise(addr, size, MADV_SEQUENTIAL);

    struct trl_region_opts opts =
        TRL_INIT(trl_region_opts, .flags = TRL_REGION_READ_ONLY, .device = "cpu");
    if (!store->oversized) {
        if (!trl_region_register(node, addr, size, &opts, &store->regions[index]))
            return 0;
        snprintf(store->staging, sizeof(store->staging), "%s", trl_last_error());
    }
    opts.flags |= TRL_REGION_NO_PIN;
    return trl_cli_try(trl_region_register(node, addr, size, &opts, &store->regions[index]),
                       file->path);
}

static int load_file(struct trl_store *store, trl_node *node, const char *device, size_t index)
{
    const struct trl_model_file *file = &store->model.files[index];
    uint64_t size = size_of(store, index);
    struct trl_region_opts opts = TRL_INIT(trl_region_opts, .device = device);
    if (trl_region_alloc(node, size, &opts, &store->regions[index]))
        return trl_cli_fail("cannot load %s (%s) onto %s: %s", file->path, trl_cli_size(size).text,
                            device, trl_last_error());
    char *chunk = trl_cli_alloc(trl_cli_min(size, LOAD_CHUNK), 1);
    int status = chunk ? 0 : -1;
    for (uint64_t at = 0; !status && at < size; at += LOAD_CHUNK) {
        uint64_t some = trl_cli_min(size - at, LOAD_CHUNK);
        status = trl_model_read(file, at, chunk, some);
        if (!status)
            status =
                trl_cli_try(trl_region_store(store->regions[index], at, chunk, some), file->path);
    }
    free(chunk);
    return status;
}

static int choose_placement(struct trl_store *store, const struct trl_options *options)
{
    bool host = !strcmp(options->device, "cpu");
    uint64_t bytes = store->model.file_bytes, available = available_memory();
    store->loaded = !host || (options->memory && !strcmp(options->memory, "pool"));
    if (store->loaded && host && bytes > available)
        return trl_cli_fail("the model takes %s, and %s of memory is available; leave out --memory "
                            "pool to serve it from its files",
                            trl_cli_size(bytes).text, trl_cli_size(available).text);
    if (store->loaded)
        return 0;
    /* Pinned pages cannot be reclaimed, so a quarter is left for everything else. */
    store->oversized = bytes > available / 4 * 3;
    guarded = store;
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, NULL);
    return 0;
}

int trl_store_open(struct trl_store *store, trl_node *node, const struct trl_options *options)
{
    size_t count = store->model.count;
    store->regions = trl_cli_alloc(count, sizeof(void *));
    store->mappings = trl_cli_alloc(count, sizeof(void *));
    if (!store->regions || !store->mappings || choose_placement(store, options) ||
        trl_file_watch_open(&store->watch, &store->model))
        return -1;
    for (size_t i = 0; i < count; i++) {
        if (!size_of(store, i))
            continue;
        if (store->loaded ? load_file(store, node, options->device, i) : map_file(store, node, i))
            return -1;
        const char *obstacle = trl_traffic_obstacle(store->regions[i]);
        if (*obstacle && !*store->staging)
            snprintf(store->staging, sizeof(store->staging), "%s%s",
                     store->oversized ? "the model is too large to pin: " : "", obstacle);
    }
    if (trl_file_watch_check(&store->watch, &store->model))
        return trl_cli_fail("%s; wait until it has been written", trl_cli_error());
    return 0;
}

void trl_store_close(struct trl_store *store)
{
    for (size_t i = 0; store->regions && i < store->model.count; i++)
        trl_region_release(store->regions[i]);
    guarded = NULL;
    for (size_t i = 0; store->mappings && i < store->model.count; i++)
        if (store->mappings[i])
            munmap(store->mappings[i], size_of(store, i));
    free(store->regions);
    free(store->mappings);
    trl_file_watch_close(&store->watch);
    trl_model_close(&store->model);
}

int trl_store_check(struct trl_store *store)
{
    if (!store->loaded && !*store->fault) {
        const struct trl_model_file *file = unreadable;
        if (!trl_file_watch_check(&store->watch, &store->model)) {
            if (!file)
                return 0;
            trl_cli_set_error("%s could not be read from its disk", file->name);
        }
        snprintf(store->fault, sizeof(store->fault), "%s; restart `tensorrail serve`",
                 trl_cli_error());
        trl_cli_note("%s", store->fault);
    }
    return *store->fault ? trl_cli_fail("%s", store->fault) : 0;
}

void trl_store_trim(struct trl_store *store)
{
    for (size_t i = 0; store->oversized && i < store->model.count; i++)
        if (store->mappings[i] && !store->model.files[i].copied)
            madvise(store->mappings[i], size_of(store, i), MADV_DONTNEED);
}
