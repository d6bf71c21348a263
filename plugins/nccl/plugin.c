/* SPDX-License-Identifier: Apache-2.0 */
/* The plugin's life. Its devices keep their numbers until it is unloaded, as NCCL expects. */
#include "plugin.h"

/* atexit as the C++ ABI has it, which sanitizers too tie to this library. */
int __cxa_atexit(void (*handler)(void *), void *argument, void *library);
extern void *__dso_handle;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool discovered;
static uintptr_t last_context;
static unsigned contexts;
static atomic_bool exiting;

/* On exit this runs before the destructor, and on dlclose after it. */
static void note_exit(void *unused)
{
    (void)unused;
    exiting = true;
}

/* On exit NCCL's threads may still be at work, so the devices stay. The library's threads must
 * stop logging in any case, since a later exit handler may be what unloads this code. */
__attribute__((destructor)) static void unload(void)
{
    if (!exiting)
        devices_free();
    log_stop();
}

nccl_result plugin_init(nccl_logger *logger, void **context)
{
    nccl_result result = NCCL_OK;
    pthread_mutex_lock(&mutex);
    log_start(logger);
    if (!discovered) {
        __cxa_atexit(note_exit, NULL, &__dso_handle);
        result = discover();
    }
    discovered = !result;
    if (result)
        devices_free();
    /* NCCL finalizes after a failed init too. */
    if (context)
        *context = result ? NULL : (void *)++last_context;
    contexts += context && !result;
    pthread_mutex_unlock(&mutex);
    return result;
}

nccl_result plugin_finalize(void *context)
{
    pthread_mutex_lock(&mutex);
    if (context && contexts)
        devices_finalize(context, !--contexts);
    pthread_mutex_unlock(&mutex);
    return NCCL_OK;
}
