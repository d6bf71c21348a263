/* SPDX-License-Identifier: Apache-2.0 */
/* Reads the shards of a manifest, which may come from anyone, and measures boxes. */
#include <inttypes.h>
#include <stdio.h>

#include <openssl/sha.h>

#include "services/model/catalog.h"

uint64_t trl_manifest_id(struct trl_bytes bytes)
{
    unsigned char sum[SHA256_DIGEST_LENGTH] = {0};
    uint64_t id;
    SHA256(bytes.data, bytes.size, sum);
    memcpy(&id, sum, sizeof(id));
    return id;
}

struct trl_words trl_words_of_name(const char *name, size_t size)
{
    struct trl_words words;
    trl_text_copy(words.text, sizeof(words.text), name, size);
    return words;
}

struct trl_words trl_words_of_dims(const uint64_t *dims, unsigned ndim)
{
    struct trl_words words = {"["};
    size_t at = 1;
    for (unsigned i = 0; i < ndim && at < sizeof(words.text) - 32; i++)
        at += (size_t)snprintf(words.text + at, 32, "%s%" PRIu64, i ? ", " : "", dims[i]);
    words.text[at] = ']';
    return words;
}

bool trl_shard_is_flat(const struct trl_wire_shard *shard)
{
    return !shard->bits || !shard->ndim || shard->dims[shard->ndim - 1] * shard->bits % 8;
}

static int fail_box(const struct trl_wire_shard *weight, const struct trl_box *box, int status,
                    const char *fault)
{
    return trl_fail(status, "the box of %s at %s in '%s', whose shape is %s, %s",
                    trl_words_of_dims(box->extent, weight->ndim).text,
                    trl_words_of_dims(box->start, weight->ndim).text, trl_shard_quote(weight),
                    trl_words_of_dims(weight->dims, weight->ndim).text, fault);
}

int trl_box_from(const struct trl_wire_shard *weight, const uint64_t *start, const uint64_t *extent,
                 struct trl_box *box, uint64_t *bytes)
{
    bool inside = true, whole = true, empty = !weight->size;
    for (unsigned i = 0; i < weight->ndim; i++) {
        box->start[i] = start ? start[i] : 0;
        box->extent[i] = extent ? extent[i] : weight->dims[i] - box->start[i];
        inside &= trl_within(box->start[i], box->extent[i], weight->dims[i]);
        whole &= box->extent[i] == weight->dims[i];
        empty |= !box->extent[i];
    }
    if (!inside)
        return fail_box(weight, box, TRL_ERANGE, "lies outside it");
    *bytes = 0;
    if (empty)
        return TRL_OK;
    if (trl_shard_is_flat(weight)) {
        if (!whole)
            return fail_box(weight, box, TRL_EINVAL, "cannot be cut out; take all of it");
        box->start[0] = 0;
        *bytes = box->extent[0] = weight->size;
        return TRL_OK;
    }
    unsigned last = weight->ndim - 1U;
    if (box->start[last] * weight->bits % 8 || box->extent[last] * weight->bits % 8)
        return fail_box(weight, box, TRL_EINVAL, "begins or ends inside a byte");
    box->start[last] = box->start[last] * weight->bits / 8;
    box->extent[last] = box->extent[last] * weight->bits / 8;
    *bytes = 1;
    for (unsigned i = 0; i <= last; i++)
        *bytes *= box->extent[i];
    return TRL_OK;
}

int trl_shard_measure(const struct trl_wire_shard *shard, uint64_t *size)
{
    uint64_t bits = shard->bits;
    bool overflow = false;
    for (unsigned i = 0; i < shard->ndim; i++) {
        if (!shard->dims[i]) {
            *size = 0;
            return TRL_OK;
        }
        overflow |= __builtin_mul_overflow(bits, shard->dims[i], &bits);
    }
    if (overflow || bits % 8)
        return trl_fail(TRL_EINVAL, "'%s', with the shape %s and elements of %u bits, %s",
                        trl_shard_quote(shard), trl_words_of_dims(shard->dims, shard->ndim).text,
                        shard->bits, overflow ? "is too large" : "is not a whole number of bytes");
    *size = shard->bits ? bits / 8 : shard->size;
    return TRL_OK;
}

int trl_shard_read(struct trl_bytes manifest, size_t *at, const struct trl_wire_shard **out,
                   uint64_t *bytes)
{
    const struct trl_wire_shard *shard = (const void *)((const char *)manifest.data + *at);
    size_t left = manifest.size - *at;
    if (left < sizeof(*shard) || trl_shard_record_size(shard) > left)
        return trl_fail(TRL_EINVAL, "a shard is cut short");
    if (shard->ndim > TRL_DIMS_MAX || shard->kind > TRL_WEIGHT_FILE ||
        shard->region >= TRL_MODEL_REGIONS_MAX || trl_shard_name(shard)[shard->name_size] ||
        trl_shard_dtype(shard)[shard->dtype_size])
        return trl_fail(TRL_EINVAL, "a shard is malformed");
    uint64_t size;
    struct trl_box box;
    int status = trl_shard_measure(shard, &size);
    if (!status && size != shard->size)
        return trl_fail(TRL_EINVAL, "the size of '%s' is not its shape's", trl_shard_quote(shard));
    if (!status)
        status = trl_box_from(shard, trl_shard_start(shard), trl_shard_extent(shard), &box, bytes);
    if (!status && !trl_within(shard->offset, *bytes, INT64_MAX))
        return trl_fail(TRL_ERANGE, "'%s' lies outside any region", trl_shard_quote(shard));
    *at += trl_shard_record_size(shard);
    *out = shard;
    return status;
}
