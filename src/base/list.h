/* SPDX-License-Identifier: Apache-2.0 */
/* An intrusive, circular, doubly linked list. An entry on no list points at itself. */
#pragma once

#include "base/util.h"

struct trl_list {
    struct trl_list *next, *prev;
};

static inline void trl_list_init(struct trl_list *list)
{
    list->next = list->prev = list;
}

/* For a head: it has no entries. For an entry: it is on no list. */
static inline bool trl_list_empty(const struct trl_list *list)
{
    return list->next == list;
}

static inline void trl_list_append(struct trl_list *head, struct trl_list *entry)
{
    struct trl_list *last = head->prev;
    entry->next = head;
    entry->prev = last;
    last->next = entry;
    head->prev = entry;
}

static inline void trl_list_prepend(struct trl_list *head, struct trl_list *entry)
{
    trl_list_append(head->next, entry);
}

/* Leaves the entry fit only to be added to a list, or freed. */
static inline void trl_list_unlink(const struct trl_list *entry)
{
    struct trl_list *next = entry->next, *prev = entry->prev;
    prev->next = next;
    next->prev = prev;
}

/* Harmless on an entry that is on no list. */
static inline void trl_list_remove(struct trl_list *entry)
{
    trl_list_unlink(entry);
    trl_list_init(entry);
}

static inline void trl_list_move(struct trl_list *head, struct trl_list *entry)
{
    trl_list_unlink(entry);
    trl_list_append(head, entry);
}

/* Moves every entry of `from` to the end of `head`. */
static inline void trl_list_splice(struct trl_list *head, struct trl_list *from)
{
    if (trl_list_empty(from))
        return;
    from->next->prev = head->prev;
    head->prev->next = from->next;
    from->prev->next = head;
    head->prev = from->prev;
    trl_list_init(from);
}

#ifdef __clang_analyzer__
/* The analyser cannot see that removing an entry changes the head, and reports a use after free. */
void *trl_list_entry(const struct trl_list *head, struct trl_list *at, size_t offset);
#else
static inline void *trl_list_entry(const struct trl_list *head, struct trl_list *at, size_t offset)
{
    return at == head ? NULL : (char *)at - offset;
}
#endif

/* The first entry, or NULL. */
#define trl_list_first(head, type, member)                                                         \
    ((type *)trl_list_entry(head, (head)->next, offsetof(type, member)))

/* Declares `it` and visits each entry. The body may remove `it`, and no other entry. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `type` and `it` are declared here */
#define trl_list_each(it, head, type, member)                                                      \
    for (type *it = trl_list_first(head, type, member), *it##_next = NULL;                         \
         it && (it##_next = trl_list_entry(head, it->member.next, offsetof(type, member)), true);  \
         it = it##_next)
/* NOLINTEND(bugprone-macro-parentheses) */
