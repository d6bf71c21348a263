/* SPDX-License-Identifier: Apache-2.0 */
/* Encodes a publisher's shards. */
#include <inttypes.h>
#include <stdlib.h>

#include "services/model/catalog.h"

static int import(const struct trl_shard *shards, size_t index, struct trl_shard *shard,
                  struct trl_wire_shard *head)
{
    int status = trl_array_import(shard, sizeof(*shard), shards, index, "trl_shard");
    if (status)
        return status;
    if (!shard->name || (shard->ndim && !shard->shape))
        return trl_fail(TRL_EINVAL, "shard %zu has no name, or no shape", index);
    shard->name_size = shard->name_size ? shard->name_size : strlen(shard->name);
    shard->dtype = shard->dtype ? shard->dtype : "";
    if (shard->kind > TRL_WEIGHT_FILE)
        return trl_fail(TRL_EINVAL, "shard %zu has the unknown kind %u", index, shard->kind);
    if (shard->ndim > TRL_DIMS_MAX || shard->bits > UINT16_MAX ||
        strlen(shard->dtype) > UINT8_MAX || shard->name_size > TRL_MANIFEST_MAX)
        return trl_fail(TRL_ELIMIT,
                        "'%s' passes a limit: %d dimensions, 65,535 bits in an element, or 255 "
                        "bytes in a dtype",
                        trl_words_of_name(shard->name, shard->name_size).text, TRL_DIMS_MAX);
    *head = (struct trl_wire_shard){.name_size = (uint32_t)shard->name_size,
                                    .bits = (uint16_t)shard->bits,
                                    .ndim = (uint8_t)shard->ndim,
                                    .dtype_size = (uint8_t)strlen(shard->dtype),
                                    .kind = shard->kind,
                                    .size = shard->size};
    return TRL_OK;
}

/* `to` has the head, and zeros after it. */
static int encode(const struct trl_shard *shard, struct trl_wire_shard *to)
{
    for (unsigned i = 0; i < shard->ndim; i++) {
        uint64_t start = shard->start ? shard->start[i] : 0;
        to->dims[i] = shard->shape[i];
        to->dims[shard->ndim + i] = start;
        to->dims[2 * shard->ndim + i] = shard->extent ? shard->extent[i] : shard->shape[i] - start;
    }
    memcpy((char *)trl_shard_name(to), shard->name, to->name_size);
    memcpy((char *)trl_shard_dtype(to), shard->dtype, to->dtype_size);
    struct trl_box box;
    uint64_t bytes = 0;
    int status = trl_shard_measure(to, &to->size);
    if (!status)
        status = trl_box_from(to, trl_shard_start(to), trl_shard_extent(to), &box, &bytes);
    if (status || !bytes)
        return status;
    if (shard->region >= TRL_MODEL_REGIONS_MAX)
        return trl_fail(TRL_ELIMIT, "a version has at most %u regions; put tensors together",
                        TRL_MODEL_REGIONS_MAX);
    to->region = (uint32_t)shard->region;
    to->offset = shard->offset;
    return TRL_OK;
}

static int encode_all(const struct trl_shard *shards, size_t count, struct trl_bytes *bytes)
{
    struct trl_shard shard;
    struct trl_wire_shard head;
    for (size_t i = 0; i < count; i++) {
        int status = import(shards, i, &shard, &head);
        if (status)
            return status;
        bytes->size += trl_shard_record_size(&head);
    }
    if (bytes->size > TRL_MANIFEST_MAX)
        return trl_fail(TRL_ELIMIT, "a manifest takes at most 1 GiB; publish the model in parts");
    char *at = bytes->data = calloc(1, bytes->size + 1);
    int status = at ? TRL_OK : trl_fail_memory();
    for (size_t i = 0; !status && i < count; i++) {
        status = import(shards, i, &shard, &head);
        if (!status)
            status = encode(&shard, memcpy(at, &head, sizeof(head)));
        at += trl_shard_record_size(&head);
    }
    return status;
}

/* Reads it as a puller will, so that the publisher is the one to hear of a fault. */
static int survey(struct trl_manifest *manifest)
{
    struct trl_catalog *catalog = trl_catalog_new(1);
    if (!catalog)
        return trl_fail_memory();
    catalog->ranks[0].manifest = manifest->bytes;
    int status = trl_catalog_merge(catalog);
    manifest->region_count = catalog->ranks[0].region_count;
    if (!status && !(manifest->ends = calloc(manifest->region_count + 1, sizeof(uint64_t))))
        status = trl_fail_memory();
    for (size_t at = 0; !status && at < manifest->bytes.size;) {
        const struct trl_wire_shard *shard;
        uint64_t bytes;
        status = trl_shard_read(manifest->bytes, &at, &shard, &bytes);
        if (!status && bytes)
            manifest->ends[shard->region] =
                trl_max(manifest->ends[shard->region], shard->offset + bytes);
    }
    catalog->ranks[0].manifest.data = NULL;
    trl_catalog_free(catalog);
    return status;
}

int trl_manifest_create(const struct trl_shard *shards, size_t count, trl_manifest **out)
{
    if (!out || (count && !shards))
        return trl_fail_null("the shards and the result");
    if (count > TRL_SHARDS_MAX)
        return trl_fail(TRL_ELIMIT,
                        "a manifest has at most %u shards, not %zu; publish the model "
                        "in parts",
                        TRL_SHARDS_MAX, count);
    struct trl_manifest *manifest = calloc(1, sizeof(*manifest));
    if (!manifest)
        return trl_fail_memory();
    atomic_init(&manifest->refs, 1);
    int status = encode_all(shards, count, &manifest->bytes);
    if (!status)
        status = survey(manifest);
    if (status) {
        trl_manifest_release(manifest);
        return status;
    }
    manifest->id = trl_manifest_id(manifest->bytes);
    *out = manifest;
    return TRL_OK;
}

void trl_manifest_release(trl_manifest *manifest)
{
    if (!manifest || atomic_fetch_sub(&manifest->refs, 1) != 1)
        return;
    free(manifest->bytes.data);
    free(manifest->ends);
    free(manifest);
}
