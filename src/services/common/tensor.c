/* SPDX-License-Identifier: Apache-2.0 */
/* Checks the tensors and names that users and peers give, and holds the memory of tensors. */
#include <inttypes.h>

#include "services/common/tensor.h"

#define TENSOR_FLAGS (TRL_TENSOR_DEAD | TRL_TENSOR_OWNED | TRL_TENSOR_RECEIVED)

int trl_tensor_import(const struct trl_tensor *array, size_t index, struct trl_tensor *tensor)
{
    if (!array)
        return trl_fail(TRL_EINVAL, "the tensor must not be NULL");
    int status = trl_array_import(tensor, sizeof(*tensor), array, index, "trl_tensor");
    if (status)
        return status;
    tensor->struct_size = sizeof(*tensor);
    if (tensor->flags & ~(uint32_t)TENSOR_FLAGS)
        return trl_fail(TRL_EINVAL, "tensor %zu has unknown flags %#x", index, tensor->flags);
    return TRL_OK;
}

int trl_tensor_check_shape(struct trl_tensor *tensor, bool fill)
{
    if (tensor->ndim > TRL_DIMS_MAX)
        return trl_fail(TRL_ELIMIT, "a tensor has at most %d dimensions, not %u", TRL_DIMS_MAX,
                        tensor->ndim);
    if (!tensor->dtype.bits && tensor->ndim)
        return trl_fail(TRL_EINVAL, "the tensor has a shape but no dtype; set dtype.bits");
    uint64_t bits = tensor->dtype.bits * trl_max(tensor->dtype.lanes, 1);
    bool huge = false, empty = false;
    for (uint32_t i = 0; i < tensor->ndim; i++) {
        if (tensor->shape[i] < 0)
            return trl_fail(TRL_EINVAL, "dimension %u of the tensor's shape is negative", i);
        empty |= !tensor->shape[i];
        huge |= __builtin_mul_overflow(bits, (uint64_t)tensor->shape[i], &bits);
    }
    if (huge && !empty)
        return trl_fail(TRL_EINVAL, "the tensor's shape is larger than any memory");
    uint64_t size = bits / 8 + (bits % 8 != 0);
    if (tensor->flags & TRL_TENSOR_DEAD)
        tensor->size = 0;
    else if (fill && !tensor->size)
        tensor->size = size;
    else if (tensor->dtype.bits && tensor->size != size)
        return trl_fail(TRL_EINVAL,
                        "the tensor has %" PRIu64 " bytes, but its dtype and shape make %" PRIu64,
                        tensor->size, size);
    return TRL_OK;
}

int trl_name_check(const char *name, const char *what)
{
    size_t length = name ? strnlen(name, TRL_NAME_MAX + 1) : 0;
    if (!length)
        return trl_fail(TRL_EINVAL, "the %s is NULL or empty", what);
    if (length > TRL_NAME_MAX)
        return trl_fail(TRL_ELIMIT, "a %s has at most %d bytes", what, TRL_NAME_MAX);
    return TRL_OK;
}

int trl_name_compare(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

int trl_buf_ref_get(struct trl_service *service, struct trl_tensor *tensor, bool write,
                    struct trl_buf_ref *buf)
{
    trl_region *region = tensor->region;
    *buf = (struct trl_buf_ref){.temporary = !region};
    if (!region && !tensor->size)
        return TRL_OK;
    if (!region) {
        uint32_t flags = TRL_REGION_NO_PIN | (write ? 0 : TRL_REGION_READ_ONLY);
        return trl_region_register(service->node, tensor->data, tensor->size,
                                   &TRL_INIT(trl_region_opts, .flags = flags), &buf->region);
    }
    if (!tensor->data)
        tensor->data = trl_region_addr(region);
    buf->offset = (uintptr_t)tensor->data - (uintptr_t)trl_region_addr(region);
    if (!trl_within(buf->offset, tensor->size, trl_region_size(region)))
        return trl_fail(TRL_ERANGE, "the tensor's %" PRIu64 " bytes at %p lie outside its region",
                        tensor->size, tensor->data);
    /* The reference keeps the handle valid past its release, after which every use of it fails. */
    trl_lock(service->node);
    int status = trl_region_check(region, &service->node->core.memory, write);
    if (!status) {
        region->refs++;
        buf->region = region;
    }
    return trl_leave_with_handle(service->node, status);
}

void trl_buf_ref_put(struct trl_buf_ref *buf)
{
    if (buf->region && buf->temporary) {
        trl_region_release(buf->region);
    } else if (buf->region) {
        struct trl_node *node = trl_node_of(trl_core_of(buf->region));
        trl_lock(node);
        trl_region_unref(buf->region);
        trl_leave_released(node);
    }
    buf->region = NULL;
}

trl_region *trl_stream_region(trl_region *region, const struct trl_buf_ref *buf)
{
    bool better = buf->region && (!region || (region->device.kind == TRL_MEM_HOST &&
                                              buf->region->device.kind != TRL_MEM_HOST));
    return better ? buf->region : region;
}
