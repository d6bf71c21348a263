/* SPDX-License-Identifier: Apache-2.0 */
/* The stand-in for libibverbs. Each object starts with the struct that the caller sees. */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "abi.h"

/* These name inline wrappers in verbs.h, and are defined here as the functions behind them. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

struct device {
    struct ibv_device base;
    struct sn_device about;
    atomic_uint users;
};

struct context {
    struct verbs_context verbs;
    struct sn_status *status;
    uint32_t async_handle;
    int copier_fd; /* -1 until CUDA memory is registered */
    pthread_t copier;
    pid_t copier_pid;
};

struct channel {
    struct ibv_comp_channel base;
    uint32_t handle;
};

struct queue {
    struct sn_ring *ring;
    pthread_mutex_t lock;
    _Atomic uint64_t retired; /* entries whose completion, or a later one, has been polled */
    uint32_t sge_max;
};

struct cq {
    struct ibv_cq base;
    struct queue queue;
    struct sn_ring *discarded; /* the completions that discard.c makes; NULL on other NICs */
    atomic_uint acked;
};

struct srq {
    struct ibv_srq base;
    struct queue queue;
    atomic_uint acked;
};

struct qp {
    struct ibv_qp base;
    struct queue send, recv;
    struct ibv_qp_cap cap;
    uint32_t bell;
    bool signal_all, discards;
    atomic_bool may_send, may_receive;
    atomic_uint acked;
};

static inline struct context *context_of(struct ibv_context *context)
{
    return trl_container(context, struct context, verbs.context);
}

static inline const struct sn_device *about(const struct ibv_context *context)
{
    return &((const struct device *)context->device)->about;
}

/* For the verbs that return a pointer: frees what was begun, and sets errno. */
static inline void *refuse(void *object, int error)
{
    free(object);
    errno = error;
    return NULL;
}

/* device.c. A call returns 0 or an errno. */
extern char *arena;
struct ibv_context *open_nic(uint32_t host, uint32_t index);
void ring_bell(struct ibv_context *context, uint32_t bell);
int call_with(struct ibv_context *context, struct sn_message *message, int fd, int *answer_fd);
int call(struct ibv_context *context, struct sn_message *message);
TRL_PRINTF(2) _Noreturn void misuse(struct ibv_context *context, const char *format, ...);
void abort_if_misused(struct ibv_context *context);
void await_copies(struct ibv_context *context, uint64_t count);

/* query.c */
void add_queries(struct verbs_context *verbs);

/* events.c. `acked` counts the object's acknowledged events, if it can have any. */
int open_channel(struct ibv_context *context, uint32_t *handle, int *fd);
int destroy(struct ibv_context *context, uint32_t handle, const atomic_uint *acked);

/* memory.c. The first two fill in a request that has its access, or return an errno. */
int describe_range(struct sn_reg *request, void *addr, size_t length, uint64_t iova);
int describe_dmabuf(struct sn_reg *request, int fd, uint64_t offset, size_t length, uint64_t iova);
struct ibv_mr *register_memory(struct ibv_pd *pd, const struct sn_reg *request, void *addr);
struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_mw(struct ibv_mw *mw);

/* cuda.c */
bool cuda_identify(uint64_t addr, uint32_t *gpu);
int cuda_serve(struct ibv_context *context, uint32_t gpu);
void cuda_stop(struct context *context);

/* post.c */
void add_data_path(struct ibv_context_ops *ops);
void forget_completions(struct ibv_cq *cq, struct qp *qp);

/* discard.c */
struct sn_ring *private_ring_like(const struct sn_ring *model);
void discard_requests(struct qp *qp, uint64_t first, uint64_t end);

/* For the stand-in for libmlx5. */
struct ibv_qp *sn_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init, bool no_scatter);
struct ibv_mr *sn_reg_dmabuf(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                             int fd, int access, bool data_direct);
