/* SPDX-License-Identifier: Apache-2.0 */
/* Text of any length, printed into memory that the caller will free(). */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

struct trl_text {
    FILE *file;
    char *data;
    size_t size;
};

static inline int trl_text_open(struct trl_text *text)
{
    *text = (struct trl_text){0};
    text->file = open_memstream(&text->data, &text->size);
    return text->file ? TRL_OK : trl_fail_memory();
}

static inline int trl_text_close(struct trl_text *text, char **out)
{
    bool failed = ferror(text->file);
    if (fclose(text->file) || failed || !text->data) {
        free(text->data);
        return trl_fail_memory();
    }
    *out = text->data;
    return TRL_OK;
}
