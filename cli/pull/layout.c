/* SPDX-License-Identifier: Apache-2.0 */
/* Lays out a pull's output files, and maps their bytes to the served files. */
#include "pull/layout.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

#include "pull/head.h"

struct pick {
    const struct trl_header_entry *tensor; /* first, for trl_header_entry_by_offset */
    const struct trl_served_file *source;
};

struct picks {
    struct pick *items;
    size_t count;
};

/* Marks each glob that matches. A name matches itself too, whatever characters it has. */
static int match(const struct trl_options *options, struct trl_chars name, bool *used)
{
    char *text = trl_cli_alloc(name.size + 1, 1);
    if (!text)
        return -1;
    memcpy(text, name.at, name.size);
    for (size_t i = 0; i < name.size; i++)
        if (!text[i])
            text[i] = '\x01'; /* NUL is one character, not the end */
    int matched = 0;
    for (size_t i = 0; i < options->glob_count; i++)
        if (trl_chars_is(name, options->globs[i]) || !fnmatch(options->globs[i], text, 0))
            matched = used[i] = true;
    free(text);
    return matched;
}

/* A shard that was reused from an earlier checkpoint may keep the old copy of a tensor. The index
 * says which copy counts. */
static int list_tensors(const struct trl_served_file *shards, size_t count,
                        const struct trl_index *index, struct picks *picks)
{
    size_t total = 0, listed = 0;
    for (size_t i = 0; i < count; i++)
        total += shards[i].header.count;
    picks->items = trl_cli_alloc(total, sizeof(*picks->items));
    if (!picks->items)
        return -1;
    for (const struct trl_served_file *shard = shards; shard < shards + count; shard++) {
        for (size_t i = 0; i < shard->header.count; i++) {
            const struct trl_header_entry *tensor = &shard->header.tensors[i];
            const struct trl_pair *claim =
                trl_names_find(index->weights, index->count, sizeof(*claim), tensor->name.text);
            if (claim && !trl_chars_is(claim->value.text, shard->name))
                continue;
            listed += claim != NULL;
            picks->items[picks->count++] = (struct pick){tensor, shard};
        }
    }
    if (listed < index->count)
        return trl_cli_fail("the served shards lack %zu of the tensors that their index puts there",
                            index->count - listed);
    return 0;
}

static int select_tensors(const struct trl_options *options, struct picks *picks)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* so that ? is one character */
    bool used[TRL_CLI_GLOBS_MAX] = {false};
    struct trl_chars example = {"none", 4};
    size_t total = picks->count;
    picks->count = 0;
    for (size_t i = 0; i < total; i++) {
        struct pick pick = picks->items[i];
        int wanted = match(options, pick.tensor->name.text, used);
        if (wanted < 0)
            return -1;
        if (wanted)
            picks->items[picks->count++] = pick;
        example = pick.tensor->name.raw;
    }
    for (size_t i = 0; i < options->glob_count; i++)
        if (!used[i])
            return trl_cli_fail("--only '%s' matches no tensor of the %zu served (for example "
                                "%.*s); a glob must match the whole name",
                                options->globs[i], total, TEXT_ARGS(example));
    return 0;
}

static int by_name(const void *left, const void *right)
{
    const struct pick *a = left, *b = right;
    int order = trl_chars_compare(a->tensor->name.text, b->tensor->name.text);
    return order ? order : (a->source > b->source) - (a->source < b->source);
}

static unsigned alignment(const struct trl_header_entry *tensor)
{
    uint64_t size = (tensor->end - tensor->begin) | 8;
    return tensor->bits ? (unsigned)trl_cli_max(tensor->bits / 8, 1) : (unsigned)(size & -size);
}

/* The widest elements come first, as the library has it, so that every tensor is aligned. */
static int by_place(const void *left, const void *right)
{
    const struct pick *a = left, *b = right;
    if (alignment(a->tensor) != alignment(b->tensor))
        return alignment(a->tensor) > alignment(b->tensor) ? -1 : 1;
    if (a->source != b->source)
        return a->source < b->source ? -1 : 1;
    return trl_header_entry_by_offset(a, b);
}

static int add_extent(struct trl_part *part, const struct trl_served_file *source, uint64_t begin,
                      uint64_t end)
{
    struct trl_file_extent next = {source, source->head_size + begin, end - begin};
    struct trl_file_extent *last =
        part->extent_count ? &part->extents[part->extent_count - 1] : NULL;
    part->data_size += next.size;
    if (!next.size)
        return 0;
    if (last && last->source == source && last->offset + last->size == next.offset) {
        last->size += next.size;
        return 0;
    }
    struct trl_file_extent *extents = trl_cli_grow(part->extents, part->extent_count, sizeof(next));
    if (!extents)
        return -1;
    part->extents = extents;
    extents[part->extent_count++] = next;
    return 0;
}

static const struct trl_pair *find_pair(const struct trl_served_file *source, struct trl_chars key)
{
    return trl_names_find(source->header.metadata, source->header.metadata_count,
                          sizeof(struct trl_pair), key);
}

/* Shards usually repeat the same metadata. Where they disagree, the first one's value is kept. */
static void put_metadata(struct trl_head *head, const struct trl_served_file *sources, size_t count)
{
    FILE *to = head->to;
    bool any = false;
    const char *lead = "";
    for (const struct trl_served_file *source = sources; source < sources + count; source++) {
        if (source->header.has_metadata && !any) {
            trl_head_member(head);
            fputs("\"__metadata__\":{", to);
            any = true;
        }
        for (size_t i = 0; i < source->header.metadata_count; i++) {
            const struct trl_pair *pair = &source->header.metadata[i], *first = NULL;
            for (const struct trl_served_file *earlier = sources; !first && earlier < source;
                 earlier++)
                first = find_pair(earlier, pair->key.text);
            if (!first) {
                trl_head_put(to, lead, pair->key.raw);
                trl_head_put(to, ":", pair->value.raw);
                lead = ",";
            } else if (trl_chars_compare(first->value.text, pair->value.text)) {
                trl_cli_note("%s has another value for the metadata %.*s; keeping the first",
                             source->name, TEXT_ARGS(pair->key.raw));
            }
        }
    }
    fputs(any ? "}" : "", to);
}

/* Names, dtypes and shapes are copied as they were written, so nothing is lost in translation. */
static int build_part(struct trl_part *part, struct picks picks,
                      const struct trl_served_file *sources, size_t count)
{
    struct trl_head head;
    if (trl_head_open(&head))
        return -1;
    qsort(picks.items, picks.count, sizeof(*picks.items), by_place);
    put_metadata(&head, sources, count);
    int status = 0;
    for (size_t i = 0; !status && i < picks.count; i++) {
        const struct trl_header_entry *tensor = picks.items[i].tensor;
        trl_head_tensor(&head, tensor->name.raw, tensor->dtype.raw, tensor->shape, part->data_size,
                        part->data_size + tensor->end - tensor->begin);
        status = add_extent(part, picks.items[i].source, tensor->begin, tensor->end);
    }
    status |= trl_head_close(&head, "pull fewer, or into a folder");
    part->head = part->built = head.bytes;
    part->head_size = head.size;
    return status;
}

static int copy_part(struct trl_part *part, const struct trl_served_file *source)
{
    part->head = source->head;
    part->head_size = source->head_size;
    return add_extent(part, source, 0, source->size - source->head_size);
}

static struct trl_part *next_part(struct trl_layout *layout, const struct trl_served_file *source)
{
    layout->parts[layout->count].name = source->name;
    return &layout->parts[layout->count++];
}

static int merge_shards(struct trl_layout *layout, struct picks picks,
                        const struct trl_served_file *shards, size_t count)
{
    qsort(picks.items, picks.count, sizeof(*picks.items), by_name);
    for (size_t i = 1; i < picks.count; i++) {
        const struct pick *a = &picks.items[i - 1], *b = &picks.items[i];
        if (!trl_chars_compare(a->tensor->name.text, b->tensor->name.text))
            return trl_cli_fail("tensor %.*s is in both %s and %s, so they cannot become one file; "
                                "give -o a folder",
                                TEXT_ARGS(a->tensor->name.raw), a->source->name, b->source->name);
    }
    return build_part(next_part(layout, shards), picks, shards, count);
}

/* A shard that loses nothing to --only is copied. One that loses everything is left out. */
static int keep_shards(struct trl_layout *layout, struct picks picks,
                       const struct trl_served_file *shards, size_t count)
{
    size_t next = 0;
    for (const struct trl_served_file *shard = shards; shard < shards + count; shard++) {
        struct picks own = {picks.items + next, 0};
        for (; next < picks.count && picks.items[next].source == shard; next++)
            own.count++;
        if (!layout->subset || own.count == shard->header.count
                ? copy_part(next_part(layout, shard), shard)
                : own.count && build_part(next_part(layout, shard), own, shard, 1))
            return -1;
    }
    return 0;
}

static void put_index(FILE *to, const struct trl_index *old, struct picks picks, uint64_t bytes)
{
    fprintf(to, "{\n  \"metadata\": {\n    \"total_size\": %" PRIu64, bytes);
    for (size_t i = 0; i < old->metadata_count; i++) {
        const struct trl_pair *pair = &old->metadata[i];
        if (trl_chars_is(pair->key.text, "total_size") ||
            trl_chars_is(pair->key.text, "total_parameters"))
            continue;
        trl_head_put(to, ",\n    ", pair->key.raw);
        trl_head_put(to, ": ", pair->value.raw);
    }
    fputs("\n  },\n  \"weight_map\": {", to);
    for (size_t i = 0; i < picks.count; i++) {
        json_t *name = json_string(picks.items[i].source->name);
        trl_head_put(to, i ? ",\n    " : "\n    ", picks.items[i].tensor->name.raw);
        fputs(": ", to);
        json_dumpf(name, to, JSON_ENCODE_ANY);
        json_decref(name);
    }
    fputs("\n  }\n}\n", to);
}

static int build_index(struct trl_part *part, const struct trl_index *old, struct picks picks,
                       uint64_t bytes)
{
    FILE *to = open_memstream(&part->built, &part->head_size);
    qsort(picks.items, picks.count, sizeof(*picks.items), by_name);
    if (to)
        put_index(to, old, picks, bytes);
    bool broken = !to || ferror(to);
    if ((to && fclose(to)) || broken)
        return trl_cli_fail("out of memory for %s", part->name);
    part->head = part->built;
    return 0;
}

static int by_text(const void *left, const void *right)
{
    return trl_chars_compare(*(const struct trl_chars *)left, *(const struct trl_chars *)right);
}

static int keep_names(struct trl_layout *layout, struct picks picks)
{
    layout->names = trl_cli_alloc(picks.count, sizeof(*layout->names));
    if (!layout->names)
        return -1;
    for (; layout->tensors < picks.count; layout->tensors++)
        layout->names[layout->tensors] = picks.items[layout->tensors].tensor->name.text;
    qsort(layout->names, layout->tensors, sizeof(*layout->names), by_text);
    return 0;
}

bool trl_layout_has(const struct trl_layout *layout, struct trl_chars name)
{
    return layout->tensors &&
           bsearch(&name, layout->names, layout->tensors, sizeof(name), by_text) != NULL;
}

static int lay_out_weights(struct trl_layout *layout, const struct trl_served_file *sources,
                           size_t count, const struct trl_options *options, bool merge,
                           struct picks *picks)
{
    bool indexed = sources[0].is_index;
    const struct trl_served_file *shards = sources + indexed;
    size_t shard_count = count - indexed;
    if (list_tensors(shards, shard_count, &sources[0].index, picks))
        return -1;
    size_t total = picks->count;
    if ((options->glob_count && select_tensors(options, picks)) || keep_names(layout, *picks))
        return -1;
    layout->subset = picks->count < total;
    if (merge && shard_count > 1 ? merge_shards(layout, *picks, shards, shard_count)
                                 : keep_shards(layout, *picks, shards, shard_count))
        return -1;
    for (size_t i = 0; i < layout->count; i++)
        layout->bytes += layout->parts[i].data_size;
    if (!indexed || merge)
        return 0;
    struct trl_part *part = next_part(layout, sources);
    return layout->subset ? build_index(part, &sources[0].index, *picks, layout->bytes)
                          : copy_part(part, sources);
}

/* A server may name only a model's files: never .git/hooks/x or sitecustomize.py. */
static bool is_taken(const struct trl_options *options, const char *name)
{
    return !trl_name_is_hidden(name) &&
           (trl_name_is_config(name) || (trl_name_is_weights(name) && !options->glob_count));
}

static int lay_out_others(struct trl_layout *layout, const struct trl_file_catalog *catalog,
                          const struct trl_options *options, bool merge)
{
    bool used[TRL_CLI_GLOBS_MAX] = {false};
    for (size_t i = catalog->weight_count; i < catalog->count; i++) {
        const struct trl_served_file *source = &catalog->sources[i];
        bool included = trl_name_is_included(options, source->name, used);
        if (merge || (!included && !is_taken(options, source->name))) {
            trl_name_list_add(&layout->left_out, source->name, "");
            continue;
        }
        if (copy_part(next_part(layout, source), source))
            return -1;
        layout->bytes += source->size;
    }
    for (size_t i = 0; i < options->include_count; i++)
        if (!used[i])
            return trl_cli_fail("--include '%s' matches none of the server's other files; give it "
                                "to `tensorrail serve` too",
                                options->includes[i]);
    if (!layout->count)
        return trl_cli_fail("the server has only %s; give -o a folder, and name what is no model's "
                            "file with --include GLOB",
                            trl_name_list_text(&layout->left_out));
    return 0;
}

int trl_layout_make(struct trl_layout *layout, const struct trl_file_catalog *catalog,
                    const struct trl_options *options, bool merge)
{
    *layout = (struct trl_layout){.parts = trl_cli_alloc(catalog->count, sizeof(*layout->parts))};
    if (!layout->parts)
        return -1;
    if (!catalog->weight_count && options->glob_count)
        return trl_cli_fail("--only chooses among the tensors at the top of the served folder, "
                            "which has none; serve the subfolder that has them");
    struct picks picks = {0};
    int status = catalog->weight_count
                     ? lay_out_weights(layout, catalog->sources, catalog->weight_count, options,
                                       merge, &picks)
                     : 0;
    free(picks.items);
    layout->weight_count = layout->count;
    return status ? -1 : lay_out_others(layout, catalog, options, merge);
}

void trl_layout_free(struct trl_layout *layout)
{
    for (size_t i = 0; i < layout->count; i++) {
        free(layout->parts[i].built);
        free(layout->parts[i].extents);
    }
    free(layout->parts);
    free(layout->names);
}
