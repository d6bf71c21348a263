/* SPDX-License-Identifier: Apache-2.0 */
/* Helpers for the cases that run on the Soft-RoCE devices of tests/rdma-vm. */
#include "lab.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t warnings_lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[16 * KIB];

void need_guest(void)
{
    if (access("/run/bin/rail", X_OK))
        skip_case("this case runs only under tests/rdma-vm");
}

void connect_by_rails(struct side *s, int count, bool tcp)
{
    static char list[64];
    int first = s->client ? 0 : 2, size = 0;
    for (int i = 0; i < count; i++)
        size += sprintf(list + size, "%sverbs:rxe%d", i ? "," : "", first + i);
    sprintf(list + size, "%s", tcp ? ",tcp" : "");
    s->rails = list;
    side_connect(s);
}

uint64_t carried(const struct side *s, int rail)
{
    struct trl_rail_info info = rail_of(s->peer, rail);
    return info.bytes_sent + info.bytes_received;
}

static void keep(void *user, int level, const char *line)
{
    (void)user;
    (void)level;
    pthread_mutex_lock(&warnings_lock);
    size_t used = strlen(warnings);
    snprintf(warnings + used, sizeof(warnings) - used, "%s\n", line);
    pthread_mutex_unlock(&warnings_lock);
}

void keep_warnings(void)
{
    pthread_mutex_lock(&warnings_lock);
    warnings[0] = '\0';
    pthread_mutex_unlock(&warnings_lock);
    trl_set_log(keep, NULL, TRL_LOG_WARN);
}

bool warned(const char *text)
{
    pthread_mutex_lock(&warnings_lock);
    bool found = strstr(warnings, text);
    pthread_mutex_unlock(&warnings_lock);
    return found;
}
