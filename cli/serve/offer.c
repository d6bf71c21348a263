/* SPDX-License-Identifier: Apache-2.0 */
/* The same bytes are offered twice: as files for `pull`, and as tensors for tensorrail.weights. */
#include "serve/offer.h"

#include <stdio.h>
#include <stdlib.h>

struct listing {
    struct trl_shard *shards;
    size_t count;
    trl_region **regions;
    size_t region_count;
    void **owned; /* what the shards point to */
    size_t owned_count;
};

/* A tensor's dtype and shape, in the form that the library takes. */
static int describe(struct listing *listing, const struct trl_header_entry *tensor,
                    struct trl_shard *shard)
{
    uint64_t shape[TRL_DIMS_MAX];
    size_t rank = trl_header_entry_shape(tensor, shape, COUNT(shape));
    if (rank > COUNT(shape))
        rank = shard->bits = 0;
    char *memory = trl_cli_alloc(rank * sizeof(*shape) + tensor->dtype.text.size + 1, 1);
    if (!memory)
        return -1;
    listing->owned[listing->owned_count++] = memory;
    shard->ndim = (uint32_t)rank;
    shard->shape = memcpy(memory, shape, rank * sizeof(*shape));
    shard->dtype =
        memcpy(memory + rank * sizeof(*shape), tensor->dtype.text.at, tensor->dtype.text.size);
    return 0;
}

/* Of several copies of a tensor, the one that the index names counts, or else the last. */
static bool counts(const struct trl_model *model, size_t at, struct trl_chars name)
{
    const struct trl_index *index = &model->files[0].index;
    const struct trl_pair *claim =
        trl_names_find(index->weights, index->count, sizeof(*claim), name);
    if (claim)
        return trl_chars_is(claim->value.text, model->files[at].name);
    while (++at < model->weight_count) {
        const struct trl_header *later = &model->files[at].header;
        if (trl_names_find(later->tensors, later->count, sizeof(*later->tensors), name))
            return false;
    }
    return true;
}

static int list_tensors(struct listing *listing, const struct trl_model *model, size_t at)
{
    const struct trl_header *header = &model->files[at].header;
    uint64_t data = model->files[at].size;
    for (size_t i = 0; i < header->count; i++)
        data -= header->tensors[i].end - header->tensors[i].begin;
    for (size_t i = 0; i < header->count; i++) {
        const struct trl_header_entry *tensor = &header->tensors[i];
        struct trl_chars name = tensor->name.text;
        if (!counts(model, at, name))
            continue;
        struct trl_shard *shard = &listing->shards[listing->count++];
        *shard = TRL_INIT(trl_shard, .kind = TRL_WEIGHT_TENSOR, .name = name.size ? name.at : "",
                          .name_size = name.size, .bits = tensor->bits, .region = at,
                          .offset = data + tensor->begin);
        if (describe(listing, tensor, shard))
            return -1;
        if (!shard->bits)
            shard->size = tensor->end - tensor->begin;
    }
    return 0;
}

/* Weights come first and are never empty, so the number of such a file is that of its region. */
static int list(struct listing *listing, const struct trl_store *store, char *first_name)
{
    const struct trl_model *model = &store->model;
    listing->shards = trl_cli_alloc(model->count + model->tensors, sizeof(*listing->shards));
    listing->regions = trl_cli_alloc(model->count, sizeof(void *));
    listing->owned = trl_cli_alloc(model->tensors, sizeof(void *));
    if (!listing->shards || !listing->regions || !listing->owned)
        return -1;
    for (size_t i = 0; i < model->count; i++) {
        const struct trl_model_file *file = &model->files[i];
        listing->shards[listing->count++] =
            TRL_INIT(trl_shard, .kind = TRL_WEIGHT_FILE, .name = i ? file->name : first_name,
                     .size = file->size, .region = listing->region_count);
        if (file->size)
            listing->regions[listing->region_count++] = store->regions[i];
    }
    for (size_t i = 0; i < model->weight_count; i++)
        if (list_tensors(listing, model, i))
            return -1;
    return 0;
}

static int check(void *store, char *why, size_t capacity)
{
    if (!trl_store_check(store))
        return TRL_OK;
    snprintf(why, capacity, "%s", trl_cli_error());
    return TRL_EREMOTE;
}

static int publish(trl_models *models, struct trl_store *store, const char *device,
                   const struct listing *listing)
{
    json_t *json = json_pack("{s:b, s:I, s:s, s:o}", "folder", store->model.folder, "weights",
                             (json_int_t)store->model.weight_count, "device", device, "staging",
                             trl_json_text(store->staging));
    char *about = json_dumps(json, JSON_COMPACT);
    json_decref(json);
    if (!about)
        return trl_cli_fail("out of memory for the manifest");
    struct trl_offer offer =
        TRL_INIT(trl_offer, .regions = listing->regions, .region_count = listing->region_count,
                 .about = about, .about_size = strlen(about), .check = check, .user = store);
    int status = trl_manifest_create(listing->shards, listing->count, &offer.manifest);
    if (!status)
        status = trl_model_publish(models, &offer);
    status = trl_cli_try(status, "cannot offer the model");
    trl_manifest_release(offer.manifest);
    free(about);
    return status;
}

int trl_offer_store(trl_models *models, struct trl_store *store, const char *device)
{
    /* Only the file that the user named can have a name that `pull` would refuse. */
    char printable[4 * TRL_FILE_NAME_MAX + 8], *name = store->model.files[0].name;
    trl_cli_printable(printable, sizeof(printable), name);
    bool safe = trl_file_name_is_safe((struct trl_chars){name, strlen(name)});

    struct listing listing = {0};
    int status = list(&listing, store, safe ? name : printable);
    if (!status)
        status = publish(models, store, device, &listing);
    for (size_t i = 0; i < listing.owned_count; i++)
        free(listing.owned[i]);
    free(listing.owned);
    free(listing.regions);
    free(listing.shards);
    trl_model_drop_headers(&store->model);
    return status;
}
