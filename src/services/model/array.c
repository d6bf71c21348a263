/* SPDX-License-Identifier: Apache-2.0 */
/* Arrays that grow. */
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
