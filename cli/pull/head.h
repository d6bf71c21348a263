/* SPDX-License-Identifier: Apache-2.0 */
/* Writes the head of a safetensors file in memory: the header's length, and then the header. */
#pragma once

#include <stdio.h>

#include "model/safetensors.h"

struct trl_head {
    FILE *to;
    bool has_members;
    char *bytes; /* after trl_head_close; the caller frees it, even if that fails */
    size_t size;
};

int trl_head_open(struct trl_head *head);
/* Writes `lead`, and then the text. */
void trl_head_put(FILE *to, const char *lead, struct trl_chars text);
/* Begins a member of the header, which the caller then writes to `to`. */
void trl_head_member(struct trl_head *head);
/* Writes a tensor's member. Its name, dtype and shape are given as JSON. */
void trl_head_tensor(struct trl_head *head, struct trl_chars name, struct trl_chars dtype,
                     struct trl_chars shape, uint64_t begin, uint64_t end);
/* `cure` ends the message for a header that is too long. */
int trl_head_close(struct trl_head *head, const char *cure);
