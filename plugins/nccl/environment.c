/* SPDX-License-Identifier: Apache-2.0 */
/* NCCL's variables, read as NCCL reads them, and set where the plugin has to. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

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

/* setenv frees the old list under any thread that is in getenv, so this makes a new one. */
bool variable_set(const char *name, const char *value)
{
    size_t count = 0, length = strlen(name), kept = 0;
    char **old = environ;
    while (old[count])
        count++;
    size_t size = (count + 2) * sizeof(char *) + length + strlen(value) + 2;
    char **list = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (list == MAP_FAILED)
        return false;
    for (size_t i = 0; i < count; i++)
        if (strncmp(old[i], name, length) != 0 || old[i][length] != '=')
            list[kept++] = old[i];
    list[kept] = (char *)&list[count + 2];
    sprintf(list[kept], "%s=%s", name, value);
    __atomic_store_n(&environ, list, __ATOMIC_RELEASE);
    inform("setting %s=%s", name, value);
    return true;
}

/* Steps over one ":NUMBER" of an entry. */
static int take_field(const char **at)
{
    if (**at != ':')
        return NCCL_UNDEFINED;
    const char *start = ++*at;
    *at += strcspn(start, ":,");
    return *at == start ? NCCL_UNDEFINED : (int)strtol(start, NULL, 10);
}

/* "^" excludes, and then "=" asks for whole names where prefixes would do. An entry is
 * NAME:PORT:RAIL:PLANE, or a start of that. */
bool list_admits(const char *list, const char *name, int port, struct wiring *wiring)
{
    bool excludes = *list == '^';
    list += excludes;
    bool exact = *list == '=';
    list += exact;
    bool found = !list[strspn(list, ",")];
    while (*list && !found) {
        size_t length = strcspn(list, ":,");
        found = length && !strncmp(name, list, length) && !(exact && name[length]);
        list += length;
        int its_port = take_field(&list), rail = take_field(&list), plane = take_field(&list);
        found &= its_port < 0 || port < 0 || its_port == port;
        if (found && wiring)
            *wiring = (struct wiring){rail, plane};
        list += strcspn(list, ",");
        list += *list == ',';
    }
    return found != excludes;
}

static bool has_wanted_family(const struct sockaddr *address)
{
    const char *family = variable("NCCL_SOCKET_FAMILY");
    return !family || strcmp(family, address->sa_family == AF_INET ? "AF_INET6" : "AF_INET") != 0;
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
        bool wanted = all->ifa_addr && all->ifa_flags & IFF_RUNNING &&
                      has_wanted_family(all->ifa_addr) &&
                      list_admits(list, all->ifa_name, -1, NULL);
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
    for (size_t i = 0; !list && !count && i < COUNT(preferences); i++)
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
