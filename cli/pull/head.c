/* SPDX-License-Identifier: Apache-2.0 */
/* Writes the head of a safetensors file. */
#include "pull/head.h"

#include <inttypes.h>

int trl_head_open(struct trl_head *head)
{
    *head = (struct trl_head){0};
    head->to = open_memstream(&head->bytes, &head->size);
    if (!head->to)
        return trl_cli_fail("out of memory for a header");
    fprintf(head->to, "%*s{", TRL_HEADER_PREFIX, "");
    return 0;
}

void trl_head_put(FILE *to, const char *lead, struct trl_chars text)
{
    fputs(lead, to);
    fwrite(text.at, 1, text.size, to);
}

void trl_head_member(struct trl_head *head)
{
    if (head->has_members)
        fputc(',', head->to);
    head->has_members = true;
}

void trl_head_tensor(struct trl_head *head, struct trl_chars name, struct trl_chars dtype,
                     struct trl_chars shape, uint64_t begin, uint64_t end)
{
    trl_head_member(head);
    trl_head_put(head->to, "", name);
    trl_head_put(head->to, ":{\"dtype\":", dtype);
    trl_head_put(head->to, ",\"shape\":", shape);
    fprintf(head->to, ",\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", begin, end);
}

int trl_head_close(struct trl_head *head, const char *cure)
{
    fputc('}', head->to);
    fprintf(head->to, "%*s", (int)(-ftell(head->to) & 7), ""); /* so that the data is aligned */
    bool broken = ferror(head->to);
    if (fclose(head->to) || broken)
        return trl_cli_fail("out of memory for a header");
    uint64_t length = head->size - TRL_HEADER_PREFIX;
    if (length > TRL_HEADER_MAX)
        return trl_cli_fail("these tensors need a header of %" PRIu64 " bytes, and the format's "
                            "limit is %d; %s",
                            length, TRL_HEADER_MAX, cure);
    memcpy(head->bytes, &length, TRL_HEADER_PREFIX);
    return 0;
}
