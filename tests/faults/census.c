/* SPDX-License-Identifier: Apache-2.0 */
/* Counting what this process holds. */
#include <malloc.h>
#include <stdio.h>
#include <sys/resource.h>

#include "faults.h"

size_t __sanitizer_get_current_allocated_bytes(void);

/* The sum of the numbers that follow `label` in a file, or the number of lines that have it. */
static int64_t scan(const char *path, const char *label, bool sum)
{
    int64_t total = 0;
    FILE *file = fopen(path, "re");
    expect(file);
    for (char line[512]; fgets(line, sizeof(line), file);) {
        const char *at = strstr(line, label);
        if (at)
            total += sum ? strtoll(at + strlen(label), NULL, 10) : 1;
    }
    fclose(file);
    return total;
}

static int64_t private_bytes(void)
{
#if SANITIZED
    return (int64_t)__sanitizer_get_current_allocated_bytes(); /* its own pages would swamp ours */
#else
    malloc_trim(0);
    return 1024 * (scan("/proc/self/status", "RssAnon:", true) +
                   scan("/proc/self/status", "VmPTE:", true));
#endif
}

struct census census_take(void)
{
    int64_t bytes = private_bytes();
    return (struct census){
        .descriptors = (int64_t)count_paths("/proc/self/fd/*"),
        .threads = (int64_t)count_paths("/proc/self/task/*"),
        .shared_mappings = scan("/proc/self/maps", "/memfd:", false),
        .bytes = bytes,
        .all_bytes = bytes + 1024 * scan("/proc/self/smaps_rollup", "Pss_Shmem:", true),
    };
}

void expect_growth_within(const char *when, struct census before, struct census allowed)
{
    char text[256];
    for (int64_t limit = now() + PATIENCE / 4;; nap(MOMENT / 5)) {
        struct census after = census_take();
        struct census grown = {after.descriptors - before.descriptors,
                               after.threads - before.threads,
                               after.shared_mappings - before.shared_mappings,
                               after.bytes - before.bytes, after.all_bytes - before.all_bytes};
        snprintf(text, sizeof(text),
                 "%s: %+" PRId64 " descriptors, %+" PRId64 " threads, %+" PRId64
                 " shared mappings, %+" PRId64 " KiB, %+" PRId64 " KiB with shared pages",
                 when, grown.descriptors, grown.threads, grown.shared_mappings, grown.bytes / 1024,
                 grown.all_bytes / 1024);
        if (grown.descriptors <= allowed.descriptors && grown.threads <= allowed.threads &&
            grown.shared_mappings <= allowed.shared_mappings && grown.bytes <= allowed.bytes &&
            grown.all_bytes <= allowed.all_bytes)
            break;
        if (now() > limit)
            fail_case("too much growth %s", text);
    }
    figure("%s", text);
}

void need_descriptors(unsigned count)
{
    struct rlimit limit;
    expect(!getrlimit(RLIMIT_NOFILE, &limit));
    if (limit.rlim_max < count)
        skip_case("it needs %u descriptors; raise `ulimit -Hn`", count);
    limit.rlim_cur = limit.rlim_cur < count ? count : limit.rlim_cur;
    expect(!setrlimit(RLIMIT_NOFILE, &limit));
}
