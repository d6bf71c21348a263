/* SPDX-License-Identifier: Apache-2.0 */
/* Memory files that another process can map without trusting their owner, and the reverse. */
#pragma once

#include "mem/mem.h"

/* Returns the file's descriptor and the only writable mapping that it will ever have. */
int trl_memfd_create(const char *name, uint64_t size, char **addr);
/* Maps the file from its start. Any offset that is a multiple of a huge page is aligned like
 * one. */
int trl_memfd_map(int fd, uint64_t size, int protection, char **addr);

/* Shares `mem`, which begins `offset` bytes into the file. */
int trl_memfd_share(int fd, uint64_t offset, const struct trl_mem *mem, struct trl_share *share);
/* Checks that a peer's share holds all that it claims, for good, and finds where that begins. */
int trl_memfd_check(const struct trl_share *share, enum trl_mem_id kind, uint64_t *offset);
