/* SPDX-License-Identifier: Apache-2.0 */
/* NCCL's variables, read as NCCL reads them. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

/* NCCL's defaults, for all eight steps of a connection. */
#define LL_BUFFER_SIZE 524288
#define LL128_BUFFER_SIZE 4915200

const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

long long variable_number(const char *name, long long standard)
{
    const char *text = variable(name);
    char *end;
    if (!text)
        return standard;
    long long value = strtoll(text, &end, 0);
    return end == text ? standard : value;
}

/* "^" excludes, and then "=" asks for whole names where prefixes would do. */
bool list_admits(const char *list, const char *name, int port)
{
    bool excludes = *list == '^';
    list += excludes;
    bool exact = *list == '=';
    list += exact;
    bool found = !list[strspn(list, ",")];
    while (*list && !found) {
        size_t length = strcspn(list, ":,");
        found = length && !strncmp(name, list, length) && !(exact && name[length]) &&
                (list[length] != ':' || port < 0 || strtol(list + length + 1, NULL, 10) == port);
        list += strcspn(list, ",");
        list += *list == ',';
    }
    return found != excludes;
}

static bool endpoint_of(const struct sockaddr *address, char endpoint[ENDPOINT_MAX])
{
    char text[INET6_ADDRSTRLEN];
    if (address->sa_family == AF_INET) {
        inet_ntop(AF_INET, &((const struct sockaddr_in *)address)->sin_addr, text, sizeof(text));
        snprintf(endpoint, ENDPOINT_MAX, "%s:0", text);
        return true;
    }
    const struct in6_addr *ip = &((const struct sockaddr_in6 *)address)->sin6_addr;
    if (address->sa_family != AF_INET6 || IN6_IS_ADDR_LINKLOCAL(ip))
        return false;
    snprintf(endpoint, ENDPOINT_MAX, "[%s]:0", inet_ntop(AF_INET6, ip, text, sizeof(text)));
    return true;
}

/* The system lists IPv4 addresses first, so an interface that has both kinds gets that one. */
static int collect(const struct ifaddrs *all, const char *list, struct interface *found)
{
    int count = 0;
    for (; all && count < TRL_RAILS_MAX; all = all->ifa_next) {
        bool wanted =
            all->ifa_addr && all->ifa_flags & IFF_RUNNING && list_admits(list, all->ifa_name, -1);
        for (int i = 0; wanted && i < count; i++)
            wanted = strcmp(found[i].name, all->ifa_name) != 0;
        if (wanted && endpoint_of(all->ifa_addr, found[count].endpoint))
            snprintf(found[count++].name, sizeof(found->name), "%s", all->ifa_name);
    }
    return count;
}

int find_interfaces(const char *list, struct interface found[TRL_RAILS_MAX])
{
    static const char *const preferences[] = {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"};
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return 0;
    int count = list ? collect(all, list, found) : 0;
    for (size_t i = 0; !list && !count && i < sizeof(preferences) / sizeof(*preferences); i++)
        count = collect(all, preferences[i], found);
    freeifaddrs(all);
    return count;
}

/* A choice for each collective is taken to allow it. */
bool may_use_ll128(void)
{
    const char *protocols = variable("NCCL_PROTO");
    if (!protocols || strpbrk(protocols, ":;"))
        return true;
    return (strcasestr(protocols, "LL128") != NULL) != (*protocols == '^');
}

bool is_flag_buffer_size(size_t size)
{
    return (long long)size == variable_number("NCCL_LL_BUFFSIZE", LL_BUFFER_SIZE) ||
           (long long)size == variable_number("NCCL_LL128_BUFFSIZE", LL128_BUFFER_SIZE);
}
