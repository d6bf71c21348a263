/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Host memory that maps a file. Whoever truncates the file takes its pages away, and the next touch
 * raises SIGBUS. The library has no signal handler, so it leaves such copies to the kernel.
 */
#pragma once

#include "base/util.h"

/* A descriptor for the next two, or -1, which serves too. */
int trl_maps_open(void);
/* Whether the kernel can say at once that the range is all readable, and in no such file. */
bool trl_maps_are_plain(int maps, const void *addr, uint64_t size);
/* Whether part of the range may be in a file that can shrink. If the memory is `brief`, the answer
 * is yes wherever finding out would cost more than the kernel's copies. */
bool trl_maps_have_file(int maps, const void *addr, uint64_t size, bool brief);

/* Either side may be such memory, and they may overlap. TRL_EFAULT if a page has gone. */
int trl_mapped_load(void *to, const char *mapped, uint64_t size);
int trl_mapped_store(char *mapped, const void *from, uint64_t size);
/* A store into any host memory, which `from` does not overlap, under a lease that ends at `until`,
 * or under none if that is 0. A signal stops a process only between its system calls, and none is
 * made after the lease: that gives TRL_EDEADLINE. */
int trl_mapped_store_until(char *to, const void *from, uint64_t size, int64_t until);
