/* SPDX-License-Identifier: Apache-2.0 */
/* A hash table from 64-bit keys to pointers. A zeroed map is empty. */
#pragma once

#include "base/util.h"

struct trl_map_slot {
    uint64_t key;
    void *value; /* NULL in a free slot */
};

struct trl_map {
    struct trl_map_slot *slots;
    size_t mask, count;
};

static inline size_t trl_map_home(const struct trl_map *map, uint64_t key)
{
    return (size_t)(key * UINT64_C(0x9e3779b97f4a7c15) >> 32) & map->mask;
}

static inline void *trl_map_get(const struct trl_map *map, uint64_t key)
{
    if (!map->count)
        return NULL;
    size_t at = trl_map_home(map, key);
    while (map->slots[at].value && map->slots[at].key != key)
        at = (at + 1) & map->mask;
    return map->slots[at].value;
}

/* The key must be absent. */
int trl_map_put(struct trl_map *map, uint64_t key, void *value);
/* The key must be present. */
void trl_map_remove(struct trl_map *map, uint64_t key);
void trl_map_free(struct trl_map *map);
