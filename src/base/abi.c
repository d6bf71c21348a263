/* SPDX-License-Identifier: Apache-2.0 */
/* Copies versioned structs in and out, and checks their sizes. */
#include "base/abi.h"

/* Far above any real struct, so that an uninitialised size is refused before it is followed. */
#define STRUCT_SIZE_MAX 4096

static int check_size(uint32_t size, const char *name)
{
    if (size >= sizeof(size) && size <= STRUCT_SIZE_MAX)
        return TRL_OK;
    return trl_fail(TRL_EINVAL, "the struct_size of a %s is %u; make it with TRL_INIT(%s, ...)",
                    name, size, name);
}

static int import(void *to, size_t size, const char *from, uint32_t given, const char *name)
{
    int status = check_size(given, name);
    if (status)
        return status;
    for (size_t i = size; i < given; i++)
        if (from[i])
            return trl_fail(TRL_EINVAL,
                            "the %s sets a field that Tensorrail %s does not know, past a "
                            "struct_size of %zu; load a newer library",
                            name, trl_version(), size);
    memset(to, 0, size);
    memcpy(to, from, trl_min(given, size));
    return TRL_OK;
}

int trl_import_slowly(void *to, size_t size, const void *from, const char *name)
{
    return import(to, size, from, *(const uint32_t *)from, name);
}

int trl_array_import(void *to, size_t size, const void *array, size_t index, const char *name)
{
    uint32_t stride = *(const uint32_t *)array;
    const char *from = (const char *)array + index * stride;
    if (trl_unlikely(stride != size))
        return import(to, size, from, stride, name);
    memcpy(to, from, size);
    return TRL_OK;
}

TRL_HOT int trl_export_check(const void *to, const char *name)
{
    if (!to)
        return trl_fail(TRL_EINVAL, "the %s to fill must not be NULL", name);
    return check_size(*(const uint32_t *)to, name);
}

TRL_HOT void trl_export(void *to, uint32_t to_size, const void *from, size_t size)
{
    if (trl_likely(to_size == size))
        memcpy(to, from, size);
    else
        memcpy(to, from, trl_min(to_size, size));
    if (to_size > size)
        memset((char *)to + size, 0, to_size - size);
    memcpy(to, &to_size, sizeof(to_size));
}

#define TEXT(number) #number
#define VERSION(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *trl_version(void)
{
    return VERSION(TRL_VERSION_MAJOR, TRL_VERSION_MINOR, TRL_VERSION_PATCH);
}
