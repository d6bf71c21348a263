/* SPDX-License-Identifier: Apache-2.0 */
/* Loads the CUDA driver at run time, and turns its results into errors. */
#include "mem/cuda/driver.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "base/error.h"

#define LIBRARY "libcuda.so.1"

struct trl_cuda_driver trl_cu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool bound;

static bool bind_call(void *library, const char *name, void *slot)
{
    void *symbol = dlsym(library, name);
    memcpy(slot, (void *)&symbol, sizeof(symbol));
    return symbol;
}

/* The driver stays loaded for good: it has threads and exit handlers of its own. */
static int bind_calls(void *library)
{
#define ROW(name, version, ...) {#name #version, offsetof(struct trl_cuda_driver, name)},
    static const struct {
        const char *name;
        size_t offset;
    } calls[] = {TRL_CUDA_CALLS(ROW)};

    int status = TRL_OK;
    pthread_mutex_lock(&lock);
    if (!atomic_load(&bound)) {
        for (size_t i = 0; !status && i < TRL_COUNT(calls); i++)
            if (!bind_call(library, calls[i].name, (char *)&trl_cu + calls[i].offset))
                status = trl_fail(TRL_ENOTSUP, "the NVIDIA driver lacks %s; install 470 or later",
                                  calls[i].name);
        bind_call(library, "cuMemGetHandleForAddressRange",
                  (void *)&trl_cu.cuMemGetHandleForAddressRange);
        bind_call(library, "cuCtxSetFlags", (void *)&trl_cu.cuCtxSetFlags);
        bind_call(library, "cuMemcpyBatchAsync", (void *)&trl_cu.cuMemcpyBatchAsync);
        atomic_store(&bound, !status);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(uint64_t *)loads = info->dlpi_adds;
    return 1;
}

bool trl_cuda_present(void)
{
    if (atomic_load(&bound))
        return true;
    /* Even RTLD_NOLOAD searches the disk, so ask again only after the process has loaded more. */
    static _Atomic uint64_t absent_at;
    uint64_t loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == atomic_load(&absent_at))
        return false;
    void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    if (library && !bind_calls(library))
        return true;
    atomic_store(&absent_at, loads);
    return false;
}

static const char *cure_for(int result)
{
    switch (result) {
    case CU_NO_DEVICE:
        return "check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists a GPU";
    case CU_NOT_INITIALIZED:
        return "a process cannot use CUDA if it was forked from one that already did";
    case CU_STUB_LIBRARY:
        return "take the toolkit's stubs folder out of LD_LIBRARY_PATH";
    case CU_DRIVER_MISMATCH:
        return "reload the NVIDIA kernel module, or reboot";
    default:
        return "check that nvidia-smi works";
    }
}

int trl_cuda_start(void)
{
    if (!atomic_load(&bound)) {
        void *library = dlopen(LIBRARY, RTLD_LAZY);
        if (!library)
            return trl_fail(TRL_ENOTSUP,
                            "no CUDA driver (%s); install NVIDIA's driver, or start the container "
                            "with access to a GPU",
                            dlerror()); /* NOLINT(concurrency-mt-unsafe): it is per thread */
        int status = bind_calls(library);
        if (status)
            return status;
    }
    int count = 0, result = trl_cu.cuInit(0);
    if (!result)
        result = trl_cu.cuDeviceGetCount(&count);
    if (!result && count < 1)
        result = CU_NO_DEVICE;
    if (result)
        return trl_fail(TRL_ENOTSUP, "CUDA cannot start: %s; %s", trl_cuda_text(result),
                        cure_for(result));
    return count;
}

const char *trl_cuda_text(int result)
{
    const char *text = NULL;
    if (!trl_cu.cuGetErrorString(result, &text) && text)
        return text;
    return result == CU_STUB_LIBRARY ? LIBRARY " is a stub" : "unknown error";
}

int trl_cuda_check(int result, const char *what)
{
    if (trl_likely(!result))
        return TRL_OK;
    return trl_fail(result == CU_OUT_OF_MEMORY ? TRL_ENOMEM : TRL_ESYSTEM, "%s: %s (CUDA error %d)",
                    what, trl_cuda_text(result), result);
}
