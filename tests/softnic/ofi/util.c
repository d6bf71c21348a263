/* SPDX-License-Identifier: Apache-2.0 */
/* Reporting misuse, and small things that all objects share. */
#include <stdarg.h>
#include <strings.h>
#include <time.h>

#include "ofi.h"

void misused(const char *format, ...)
{
    struct sn_message message = {.op = SN_MISUSE};
    va_list args;
    va_start(args, format);
    vsnprintf(message.text, sizeof(message.text), format, args);
    va_end(args);
    sn_ask(&message, NULL);
    abort();
}

void absent(void)
{
    misused("a call that the stand-in for libfabric does not model; see docs/internals/softnic.md");
}

bool variable_is_on(const char *name, bool otherwise)
{
    const char *text = getenv(name);
    if (!text)
        return otherwise;
    return !strcmp(text, "1") || !strcasecmp(text, "true") || !strcasecmp(text, "yes") ||
           !strcasecmp(text, "on");
}

void nap(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 200 * TRL_USEC}, NULL);
}

int ask(struct domain *domain, struct sn_message *message)
{
    return -call(domain->context, message);
}

int no_bind(struct fid *fid, struct fid *other, uint64_t flags)
{
    (void)fid, (void)other, (void)flags;
    return -FI_ENOSYS;
}

int no_control(struct fid *fid, int command, void *argument)
{
    (void)fid, (void)command, (void)argument;
    return -FI_ENOSYS;
}

int no_ops(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context)
{
    (void)fid, (void)name, (void)flags, (void)ops, (void)context;
    return -FI_ENOSYS;
}
