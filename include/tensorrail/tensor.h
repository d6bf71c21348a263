/* SPDX-License-Identifier: Apache-2.0 */
/* Tensors, as the rendezvous and RPC services pass them.
 * The rules of tensorrail.h hold here too. */
#ifndef TENSORRAIL_TENSOR_H
#define TENSORRAIL_TENSOR_H

#include <tensorrail/tensorrail.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TRL_DIMS_MAX 32
#define TRL_TENSORS_MAX 65536 /* in one batch, call or reply */
#define TRL_NAME_MAX 1024     /* bytes in a key or a method's name */

/* DLPack's codes. Any other travels unchanged. */
enum trl_dtype_code {
    TRL_INT = 0,
    TRL_UINT = 1,
    TRL_FLOAT = 2,
    TRL_BFLOAT = 4,
    TRL_COMPLEX = 5,
    TRL_BOOL = 6,
    TRL_FLOAT8_E4M3FN = 10,
    TRL_FLOAT8_E5M2 = 12,
};

/* Laid out as DLPack's DLDataType. */
struct trl_dtype {
    uint8_t code;
    uint8_t bits;   /* 0: plain bytes, with no shape */
    uint16_t lanes; /* 0 counts as 1 */
};

enum trl_tensor_flags {
    TRL_TENSOR_DEAD = 1U << 0, /* it has no value, as on a branch that was not taken */
    /* The region goes with the tensor. If a post with such a source succeeds, the library releases
     * the region when it has finished. A receiver that is given one releases it itself. */
    TRL_TENSOR_OWNED = 1U << 1,
    TRL_TENSOR_RECEIVED = 1U << 2, /* set by a receive: this one arrived, and was consumed */
};

/* A contiguous tensor. In an array, only the first struct_size need be set; it is the stride. */
struct trl_tensor {
    uint32_t struct_size;
    uint32_t flags;
    struct trl_dtype dtype;
    uint32_t ndim;
    trl_region *region; /* that holds the data; NULL for memory that was never registered */
    void *data;         /* default: the start of the region */
    uint64_t size;      /* bytes; in a source with a dtype, 0 means what the shape gives */
    int64_t shape[TRL_DIMS_MAX];
};

/*
 * Chooses where arriving tensors land. Its functions run with no lock held, on whichever thread is
 * driving the node, which may be one of yours inside a wait. They must not wait for the node.
 */
struct trl_placement {
    uint32_t struct_size;
    uint32_t flags; /* none yet */
    /* Sees the dtype, shape and size, and sets `data`, `region` or both, or neither for the pool.
     * `name` is the key or method, and `index` counts the batch's or the call's tensors. Any result
     * but 0 refuses the tensor. Not called for one that is dead or empty. */
    int (*place)(void *user, const char *name, size_t index, struct trl_tensor *tensor);
    /* Gives back what `place` chose, if no receiver or handler then gets it, before the op ends. */
    void (*unplace)(void *user, const struct trl_tensor *tensor);
    void *user;
    const char *device; /* of the node's pool, which serves the rest; default "cpu" */
};

#ifdef __cplusplus
}
#endif

#endif
