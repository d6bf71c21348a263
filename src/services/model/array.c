/* SPDX-License-Identifier: Apache-2.0 */
/* Arrays that grow, and callers' arrays of structs. */
#include <stdlib.h>

#include "services/model/catalog.h"

int trl_array_grow(void *array, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity)
        return TRL_OK;
    size_t larger = trl_max(2 * count, 16);
    void *moved = reallocarray(*(void **)array, larger, size);
    if (!moved)
        return trl_fail_memory();
    *(void **)array = moved;
    *capacity = larger;
    return TRL_OK;
}

int trl_array_import(void *to, size_t size, const void *array, size_t index, const char *type)
{
    uint32_t stride = *(const uint32_t *)array;
    const char *from = (const char *)array + index * stride;
    if (trl_likely(stride == size)) {
        memcpy(to, from, size);
        return TRL_OK;
    }
    if (!index)
        return trl_import_slowly(to, size, array, type);
    memset(to, 0, size);
    memcpy(to, from, trl_min(stride, size));
    for (size_t at = size; at < stride; at++)
        if (from[at])
            return trl_fail(TRL_EINVAL, "a %s sets a field that this library is too old for", type);
    return TRL_OK;
}
