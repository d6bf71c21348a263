/* SPDX-License-Identifier: Apache-2.0 */
/* The futex system calls. */
#include "base/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <tensorrail/tensorrail.h>

#include "base/os.h"

void trl_futex_wake(atomic_uint *word, int count)
{
    if (trl_os_hooks)
        trl_os_hooks->wake(word);
    else
        syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, count);
}

void trl_futex_wait(atomic_uint *word, unsigned value, int64_t until)
{
    struct timespec when = {until / TRL_SEC, until % TRL_SEC};
    if (trl_os_hooks)
        trl_os_hooks->sleep(word, until);
    else
        syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value,
                until == TRL_NEVER ? NULL : &when, NULL, FUTEX_BITSET_MATCH_ANY);
}
