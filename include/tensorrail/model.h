/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The model exchange: ranks publish versions of their shards, and workers pull the slices that they
 * want of one version, from the ranks or from each other. The rules of tensorrail.h hold here too.
 * The ops here have no deadline unless they are given one, and take no stream.
 */
#ifndef TENSORRAIL_MODEL_H
#define TENSORRAIL_MODEL_H

#include <tensorrail/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TRL_SHARDS_MAX (1U << 22)        /* in a manifest, which takes up to 1 GiB */
#define TRL_MODEL_REGIONS_MAX (1U << 17) /* in a version */
#define TRL_MODEL_RANKS_MAX 4096         /* in a pull */
#define TRL_MODEL_ABOUT_MAX (1U << 20)   /* bytes in an offer's `about` */

typedef struct trl_models trl_models;
typedef struct trl_manifest trl_manifest;
typedef struct trl_pull trl_pull;

/* A node has at most one, for publishing and pulling. It starts the node. A node that has none
 * counts as one that has published nothing. */
TRL_API int trl_models_open(trl_node *node, trl_models **models);
/* Ends its ops, revokes all that it lends, and releases the handle. Pulls must still be closed,
 * before or after. */
TRL_API void trl_models_close(trl_models *models);

/* ---- Manifests ------------------------------------------------------------------------------ */

enum trl_weight_kind {
    TRL_WEIGHT_TENSOR,
    TRL_WEIGHT_BUFFER, /* a tensor that is no part of a checkpoint */
    TRL_WEIGHT_FILE,   /* its name is the publisher's word: check it before you create it */
};

/* A box of a tensor, or a file, that this rank holds. Repeat the name for several boxes. Tied
 * tensors name the same memory. In an array, only the first struct_size need be set. */
struct trl_shard {
    uint32_t struct_size;
    uint32_t kind;          /* enum trl_weight_kind; each kind has its own names */
    const char *name;       /* any bytes */
    size_t name_size;       /* default: up to its NUL */
    const char *dtype;      /* as in safetensors, "BF16"; it is only compared; default "" */
    uint32_t bits;          /* of an element. 0: `size` opaque bytes, which have no boxes */
    uint32_t ndim;          /* up to TRL_DIMS_MAX */
    const uint64_t *shape;  /* of the whole tensor */
    const uint64_t *start;  /* of the box; default: the origin */
    const uint64_t *extent; /* of the box, which may be empty; default: the rest of the tensor */
    uint64_t size;          /* with `bits` 0 */
    uint64_t region;        /* an index into the offer's regions; ignored if the box is empty */
    uint64_t offset;        /* where the box lies there, in row-major order */
};

/* Checks and encodes the shards once, for any number of versions. Pullers keep the last manifest
 * that they saw, so an unchanged one does not travel again. It may be released while on offer. */
TRL_API int trl_manifest_create(const struct trl_shard *shards, size_t count,
                                trl_manifest **manifest);
TRL_API void trl_manifest_release(trl_manifest *manifest);

/* ---- Publishing ----------------------------------------------------------------------------- */

struct trl_offer {
    uint32_t struct_size;
    uint32_t flags;   /* none yet */
    const char *name; /* default: the model answers to any name */
    /* Below 2^63, and above any that is on offer. One that the name has passed begins a new run. */
    uint64_t version;
    trl_manifest *manifest;
    /* Lent whole, for reading. Their bytes must not change until the version has been retired or
     * cut off. */
    trl_region *const *regions;
    size_t region_count;
    const void *about; /* copied, and given to pullers as it is */
    size_t about_size;
    /* Optional: whether the bytes are still the version's. If not, it writes why, and returns
     * TRL_EAGAIN if a later version may come, or else TRL_EREMOTE. It runs on the service's thread
     * with no lock held, as a pull opens and as it confirms, and never after the version has been
     * retired. */
    int (*check)(void *user, char *why, size_t capacity);
    void *user;
    /* A number that all the trainer's ranks give, and that is new whenever any of them restarts. A
     * pull never takes a version from two jobs. With 0, this rank can only be pulled alone. */
    uint64_t job;
};

/* Offers a version, beside the earlier ones that have not been retired. It does not wait. */
TRL_API int trl_model_publish(trl_models *models, const struct trl_offer *offer);
/* Stops offering the versions from `first` to `last`, and lets their readers finish. The op ends,
 * always as a success, once no peer can read them. A deadline or a cancel only cuts the readers off
 * sooner.
 * With UINT64_MAX as `last`, it is a withdrawal. A pull combines only versions that follow equally
 * many, so a trainer that goes back must withdraw on every rank, whatever each has published. */
TRL_API int trl_model_retire(trl_models *models, const char *name, uint64_t first, uint64_t last,
                             const struct trl_op_opts *opts, trl_op **op);
/* Stops offering the version and fails the pulls that hold it, with no wait. None can confirm it
 * any more, so its bytes may change at once. Releasing its regions waits unless it is retired.
 * If it was the newest, pulls that may wait do so until the next, rather than take an older one. */
TRL_API int trl_model_cut_off(trl_models *models, const char *name, uint64_t version);
/* How many pulls hold the version, less those that have been silent for a second. */
TRL_API int trl_model_readers(trl_models *models, const char *name, uint64_t version);

struct trl_worker {
    uint32_t struct_size;
    uint32_t reserved;
    uint64_t peer_id;
    int64_t version; /* the last of this run that it confirmed with TRL_PULL_APPLIED, or -1 */
    char label[128]; /* its own word for itself */
};

/* The connected workers that have opened the model, one for each connection and label. Fills up
 * to `capacity`, and returns how many there are. workers[0].struct_size is the array's stride. */
TRL_API int trl_model_workers(trl_models *models, const char *name, struct trl_worker *workers,
                              size_t capacity);
/* An op that ends once `count` workers have this version or a later one. */
TRL_API int trl_model_await(trl_models *models, const char *name, uint64_t version, size_t count,
                            const struct trl_op_opts *opts, trl_op **op);

/* ---- Pulling -------------------------------------------------------------------------------- */

enum trl_pull_open_flags {
    TRL_PULL_EXACT = 1U << 0, /* only `min_version` will do */
};

struct trl_pull_opts {
    uint32_t struct_size;
    uint32_t flags;
    trl_peer *const *peers; /* the ranks; they may still be connecting */
    size_t peer_count;
    const char *name; /* default: each rank's only model */
    uint64_t min_version;
    /* Optional, one for each peer: the run that `min_version` counts in. If every rank is in
     * another by now, any version will do. */
    const uint64_t *runs;
    int64_t wait_ns;   /* for a version that fits: 0, a duration or TRL_FOREVER */
    const char *label; /* for trl_model_workers */
};

/*
 * The op ends once every rank holds one and the same version for this pull: the newest that all
 * have. While some are of another job, or have withdrawn more often than others, it waits. Close
 * the pull however it ends.
 *   TRL_EDEADLINE  no version that fits came in time; the message says what the ranks offer
 *   TRL_EREVOKED   with TRL_PULL_EXACT, a rank has passed that version
 *   TRL_EREMOTE    a rank refuses: it has several models, its check failed, or the model answers
 *                  to any name and so will never have the version
 *   TRL_EINVAL     one of several ranks gives no job, or two disagree about a tensor's dtype or
 *                  shape; a buffer that they disagree about is left out
 */
TRL_API int trl_pull_open(trl_models *models, const struct trl_pull_opts *pull_opts,
                          const struct trl_op_opts *opts, trl_pull **pull, trl_op **op);
/* Cancels its ops, lets go of the version and releases the handle. When it returns, nothing
 * touches the destinations. */
TRL_API void trl_pull_close(trl_pull *pull);

struct trl_pull_info {
    uint32_t struct_size;
    uint32_t reserved;
    uint64_t version;
    uint64_t manifest_id; /* pulls with equal ids have the same weights, at the same indexes */
    uint64_t weight_count;
    /* Of all its reads so far, running ones included. */
    uint64_t bytes_from_ranks, bytes_from_pullers;
    uint64_t bytes_kept;     /* were in place already */
    uint64_t bytes_rejected; /* arrived, differed from their digest, and were read again */
};

struct trl_rank_info {
    uint32_t struct_size;
    uint32_t reserved;
    uint64_t run; /* never 0; changes when the rank restarts, or its versions go back */
    const void *about;
    size_t about_size;
};

/* A tensor or file of the ranks' merged manifests. They are in the order of first mention. */
struct trl_weight {
    uint32_t struct_size;
    uint32_t kind;
    const char *name; /* followed by a NUL */
    size_t name_size;
    const char *dtype;
    uint32_t bits, ndim;
    const uint64_t *shape;
    uint64_t size;    /* bytes in the whole of it */
    uint64_t same_as; /* the first weight that is the same memory on every rank; often itself */
};

/* These four need an open pull. What they point to lives as long as it. */
TRL_API int trl_pull_describe(trl_pull *pull, struct trl_pull_info *info);
TRL_API int trl_pull_rank(trl_pull *pull, size_t index, struct trl_rank_info *info);
TRL_API int trl_pull_weight(trl_pull *pull, size_t index, struct trl_weight *weight);
/* The weight's index, or TRL_ERANGE. */
TRL_API int trl_pull_find(trl_pull *pull, uint32_t kind, const char *name, size_t name_size);

enum trl_slice_flags {
    TRL_SLICE_BYTES = 1U << 0, /* `begin` and `size` choose bytes of it, in row-major order */
};

/* A box of a weight, and where it goes. In an array, only the first struct_size need be set. */
struct trl_slice {
    uint32_t struct_size;
    uint32_t flags;
    uint64_t weight;        /* its index */
    const uint64_t *start;  /* default: the origin */
    const uint64_t *extent; /* default: the rest of the tensor */
    uint64_t begin, size;   /* with TRL_SLICE_BYTES, in place of those two */
    trl_region *region;
    uint64_t offset; /* of the box's first element */
    /* Bytes between neighbours in each dimension; the last is ignored, for rows are contiguous.
     * Default: row-major with no gaps. */
    const uint64_t *strides;
};

enum trl_pull_read_flags {
    /* Pullers that read the same slices of a rank pass them on to each other, and check each piece
     * against the rank's digest. The rank gives them this node's address, which they must be able
     * to reach. The regions that it reads into are lent to them whole, until the pull lets go of
     * the version. */
    TRL_PULL_SHARE = 1U << 0,
    /* Keep the pieces of the destination that match the rank's digests, and read the others in
     * place. */
    TRL_PULL_RESUME = 1U << 1,
    /* Take no second copy, and read into the destinations. A failure may leave them half new. */
    TRL_PULL_IN_PLACE = 1U << 2,
};

/* TRL_OK if the ranks hold all of these, TRL_ERANGE with a box that none does, or TRL_EINVAL with a
 * weight of which two hold the same elements, with different bytes. Ignores the destinations. */
TRL_API int trl_pull_covers(trl_pull *pull, const struct trl_slice *slices, size_t count);
/* Reads each byte once, from a rank that has it, into a second copy from the node's pools. The
 * destinations change only in trl_pull_confirm. The call fails where trl_pull_covers would. Several
 * may run at once. The op takes TRL_OP_CHECKSUM, fails once a rank has sent nothing for the node's
 * timeout, and ends with TRL_EREVOKED if the version was retired. */
TRL_API int trl_pull_read(trl_pull *pull, const struct trl_slice *slices, size_t count,
                          uint32_t flags, const struct trl_op_opts *opts, trl_op **op);
/* Moves only digests, and writes nothing. The op ends with TRL_OK if the destinations hold these
 * slices already, and with TRL_ECHECKSUM at the first piece that differs. */
TRL_API int trl_pull_compare(trl_pull *pull, const struct trl_slice *slices, size_t count,
                             const struct trl_op_opts *opts, trl_op **op);

enum trl_pull_confirm_flags {
    TRL_PULL_APPLIED = 1U << 0, /* tell the ranks that this worker now has the version */
    TRL_PULL_KEEP = 1U << 1,    /* go on holding it, for further reads */
};

/*
 * Once the reads have succeeded, asks the ranks whether the version has stood. If so, it copies all
 * that was read to the destinations, and lets go of the version. If the op fails they are as they
 * were, but for reads in place. A cancel or a deadline does not stop the copy once it has begun.
 * The op ends with TRL_EREVOKED if the version did not stand and another may, or with TRL_EREMOTE.
 * A pull that shares first gives those who read from it up to a second to finish.
 */
TRL_API int trl_pull_confirm(trl_pull *pull, uint32_t flags, const struct trl_op_opts *opts,
                             trl_op **op);

#ifdef __cplusplus
}
#endif

#endif
