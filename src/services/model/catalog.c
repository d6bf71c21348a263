/* SPDX-License-Identifier: Apache-2.0 */
/* Merges the ranks' manifests into one list of weights, each with the boxes that the ranks hold. */
#include "services/model/catalog.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/os.h"

struct trl_catalog *trl_catalog_new(size_t rank_count)
{
    struct trl_catalog *catalog =
        calloc(1, sizeof(*catalog) + rank_count * sizeof(catalog->ranks[0]));
    if (catalog) {
        trl_list_init(&catalog->entry);
        catalog->rank_count = rank_count;
    }
    return catalog;
}

void trl_catalog_free(struct trl_catalog *catalog)
{
    for (size_t i = 0; i < catalog->rank_count; i++) {
        free(catalog->ranks[i].manifest.data);
        free(catalog->ranks[i].replicas);
    }
    trl_list_remove(&catalog->entry);
    free(catalog->weights);
    free(catalog->holdings);
    free(catalog->overlaps);
    free(catalog->table);
    free(catalog);
}

/* The table's slot that has this name, or the free one where it belongs. */
static uint32_t *slot_of(const struct trl_catalog *catalog, uint32_t kind, const char *name,
                         size_t size)
{
    for (uint64_t at = trl_hash(name, size, catalog->seed + kind);; at++) {
        uint32_t *slot = &catalog->table[at & catalog->mask];
        const struct trl_wire_shard *shard = *slot ? catalog->weights[*slot - 1].shard : NULL;
        if (!shard || (shard->kind == kind && shard->name_size == size &&
                       !memcmp(trl_shard_name(shard), name, size)))
            return slot;
    }
}

int trl_catalog_find(const struct trl_catalog *catalog, uint32_t kind, const char *name,
                     size_t size)
{
    return (int)*slot_of(catalog, kind, name, size) - 1;
}

static void clear_table(struct trl_catalog *catalog)
{
    memset(catalog->table, 0, (catalog->mask + 1) * sizeof(*catalog->table));
}

/* Checks every shard, and makes room for them. */
static int prepare(struct trl_catalog *catalog)
{
    size_t count = 0;
    for (size_t i = 0; i < catalog->rank_count; i++) {
        struct trl_catalog_rank *rank = &catalog->ranks[i];
        for (size_t at = 0; at < rank->manifest.size; count++) {
            const struct trl_wire_shard *shard;
            uint64_t bytes;
            int status = trl_shard_read(rank->manifest, &at, &shard, &bytes);
            if (status)
                return status;
            if (bytes)
                rank->region_count = trl_max(rank->region_count, shard->region + 1);
        }
        catalog->bytes += rank->manifest.size;
        catalog->id = trl_hash(&rank->id, sizeof(rank->id), catalog->id);
    }
    while (catalog->mask < 2 * count + 1)
        catalog->mask = 2 * catalog->mask + 1;
    catalog->table = calloc(catalog->mask + 1, sizeof(*catalog->table));
    catalog->weights = calloc(count + 1, sizeof(*catalog->weights));
    catalog->holdings = calloc(count + 1, sizeof(*catalog->holdings));
    if (!catalog->table || !catalog->weights || !catalog->holdings)
        return trl_fail_memory();
    return trl_random(&catalog->seed, sizeof(catalog->seed));
}

static bool are_alike(const struct trl_wire_shard *a, const struct trl_wire_shard *b)
{
    return a->bits == b->bits && a->size == b->size && a->ndim == b->ndim &&
           !memcmp(a->dims, b->dims, a->ndim * sizeof(uint64_t)) &&
           !strcmp(trl_shard_dtype(a), trl_shard_dtype(b));
}

static bool is_empty(const struct trl_wire_shard *shard)
{
    for (unsigned i = 0; i < shard->ndim; i++)
        if (!trl_shard_extent(shard)[i])
            return true;
    return !shard->size;
}

static int add(struct trl_catalog *catalog, const struct trl_wire_shard *shard, uint32_t rank)
{
    uint32_t *slot = slot_of(catalog, shard->kind, trl_shard_name(shard), shard->name_size);
    if (!*slot) {
        catalog->weights[catalog->weight_count++].shard = shard;
        *slot = (uint32_t)catalog->weight_count;
    }
    struct trl_entry *weight = &catalog->weights[*slot - 1];
    const struct trl_wire_shard *first = weight->shard;
    weight->disputed |= !are_alike(first, shard);
    /* A buffer may be a cache of each rank's own. */
    if (weight->disputed && shard->kind != TRL_WEIGHT_BUFFER)
        return trl_fail(
            TRL_EINVAL,
            "'%s' is %.24s %s in one shard and %.24s %s in another, on rank %u; give every "
            "shard the shape of the whole tensor",
            trl_shard_quote(shard), trl_words_of_name(trl_shard_dtype(first), 24).text,
            trl_words_of_dims(first->dims, first->ndim).text,
            trl_words_of_name(trl_shard_dtype(shard), 24).text,
            trl_words_of_dims(shard->dims, shard->ndim).text, rank);
    if (!is_empty(shard)) {
        catalog->holdings[catalog->holding_count++] = (struct trl_holding){shard, rank, *slot - 1};
        weight->count++;
    }
    return TRL_OK;
}

static int compare_boxes(const struct trl_holding *a, const struct trl_holding *b)
{
    const uint64_t *x = trl_shard_start(a->shard), *y = trl_shard_start(b->shard);
    for (unsigned i = 0; i < 2U * a->shard->ndim; i++)
        if (x[i] != y[i])
            return x[i] < y[i] ? -1 : 1;
    return 0;
}

bool trl_holdings_are_replicas(const struct trl_holding *a, const struct trl_holding *b)
{
    return !compare_boxes(a, b);
}

static int by_box(const void *left, const void *right)
{
    const struct trl_holding *a = left, *b = right;
    int order = compare_boxes(a, b);
    return order ? order : (a->rank > b->rank) - (a->rank < b->rank);
}

/* Puts each weight's holdings together, and drops the weights that are disputed. */
static int sort_holdings(struct trl_catalog *catalog)
{
    struct trl_holding *sorted = calloc(catalog->holding_count + 1, sizeof(*sorted));
    if (!sorted)
        return trl_fail_memory();
    uint32_t next = 0;
    for (size_t i = 0; i < catalog->weight_count; i++) {
        catalog->weights[i].first = next;
        next += catalog->weights[i].count;
        catalog->weights[i].count = 0;
    }
    for (size_t i = 0; i < catalog->holding_count; i++) {
        struct trl_entry *weight = &catalog->weights[catalog->holdings[i].weight];
        sorted[weight->first + weight->count++] = catalog->holdings[i];
    }
    free(catalog->holdings);
    catalog->holdings = sorted;
    size_t kept = 0;
    for (size_t i = 0; i < catalog->weight_count; i++) {
        struct trl_entry weight = catalog->weights[i];
        if (weight.disputed)
            continue;
        qsort(sorted + weight.first, weight.count, sizeof(*sorted), by_box);
        catalog->weights[kept++] = weight;
    }
    catalog->weight_count = kept;
    return TRL_OK;
}

static bool are_tied(const struct trl_catalog *catalog, const struct trl_entry *a,
                     const struct trl_entry *b)
{
    if (a->count != b->count || !are_alike(a->shard, b->shard))
        return false;
    for (uint32_t i = 0; i < a->count; i++) {
        const struct trl_holding *x = &catalog->holdings[a->first + i];
        const struct trl_holding *y = &catalog->holdings[b->first + i];
        if (x->rank != y->rank || x->shard->region != y->shard->region ||
            x->shard->offset != y->shard->offset || compare_boxes(x, y))
            return false;
    }
    return true;
}

/* Of all that are_tied compares, so that no manifest can fill one chain of the table. */
static uint64_t hash_memory(const struct trl_catalog *catalog, const struct trl_entry *weight)
{
    const struct trl_wire_shard *first = weight->shard;
    uint64_t hash = trl_hash(trl_shard_dtype(first), first->dtype_size, catalog->seed);
    for (uint32_t i = 0; i < weight->count; i++) {
        const struct trl_holding *holding = &catalog->holdings[weight->first + i];
        const struct trl_wire_shard *shard = holding->shard;
        uint64_t place[] = {holding->rank, shard->region, shard->offset, shard->size, shard->bits};
        hash = trl_hash(place, sizeof(place), hash);
        hash = trl_hash(shard->dims, 3 * sizeof(uint64_t) * shard->ndim, hash);
    }
    return hash;
}

/* Borrows the table, and then fills it with the names again. */
static void find_ties(struct trl_catalog *catalog)
{
    clear_table(catalog);
    for (uint32_t i = 0; i < catalog->weight_count; i++) {
        struct trl_entry *weight = &catalog->weights[i];
        weight->same_as = i;
        for (uint64_t at = hash_memory(catalog, weight); weight->count; at++) {
            uint32_t *slot = &catalog->table[at & catalog->mask];
            *slot = *slot ? *slot : i + 1;
            weight->same_as = *slot - 1;
            if (are_tied(catalog, weight, &catalog->weights[weight->same_as]))
                break;
        }
    }
    clear_table(catalog);
    for (uint32_t i = 0; i < catalog->weight_count; i++) {
        const struct trl_wire_shard *shard = catalog->weights[i].shard;
        *slot_of(catalog, shard->kind, trl_shard_name(shard), shard->name_size) = i + 1;
    }
}

int trl_catalog_merge(struct trl_catalog *catalog)
{
    int status = prepare(catalog);
    for (uint32_t i = 0; !status && i < catalog->rank_count; i++) {
        struct trl_bytes manifest = catalog->ranks[i].manifest;
        for (size_t at = 0; !status && at < manifest.size;) {
            const struct trl_wire_shard *shard = (const void *)((const char *)manifest.data + at);
            status = add(catalog, shard, i);
            at += trl_shard_record_size(shard);
        }
    }
    if (!status)
        status = sort_holdings(catalog);
    if (status)
        return status;
    find_ties(catalog);
    return trl_overlaps_list(catalog);
}
