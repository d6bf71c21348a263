/* SPDX-License-Identifier: Apache-2.0 */
/* Structs that begin with their size, so that programs and libraries of different releases can pass
 * them to each other. */
#pragma once

#include <string.h>

#include "base/error.h"

int trl_import_slowly(void *to, size_t size, const void *from, const char *name);
/* Element `index` of a caller's array, whose first struct_size is its stride. */
int trl_array_import(void *to, size_t size, const void *array, size_t index, const char *name);
int trl_export_check(const void *to, const char *name);
void trl_export(void *to, uint32_t to_size, const void *from, size_t size);

static inline int trl_import_sized(void *to, size_t size, const void *from, const char *name)
{
    if (!from)
        memset(to, 0, size);
    else if (trl_likely(*(const uint32_t *)from == size))
        memcpy(to, from, size);
    else
        return trl_import_slowly(to, size, from, name);
    return TRL_OK;
}

/* Fills a full-size struct from the caller's, which may be NULL, older or newer. */
#define trl_import(type, to, from) trl_import_sized(to, sizeof(struct type), from, #type)
#define trl_fail_null(what) trl_fail(TRL_EINVAL, "%s: %s must not be NULL", __func__, what)
