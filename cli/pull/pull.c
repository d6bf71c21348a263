/* SPDX-License-Identifier: Apache-2.0 */
/* `tensorrail pull`: reads a served model into a file, a folder or nothing. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "pull/edits.h"
#include "pull/existing.h"
#include "pull/reader.h"
#include "pull/share.h"
#include "traffic.h"

struct pull {
    const struct trl_options *options;
    struct trl_server server;
    struct trl_file_catalog catalog;
    struct trl_layout layout;
    struct trl_output output;
    struct trl_existing existing;
    bool writing; /* `output` has been opened */
    bool stored;  /* it may have bytes that another try could use */
    struct trl_traffic traffic;
    struct trl_ring_reader reader;
    struct trl_sharing share;
    uint64_t kept, from_pullers, rejected;
    double seconds;
};

static bool shares(const struct pull *pull)
{
    return pull->options->given & OPTION(SHARE);
}

/* The wait for other pulls comes first, so that it holds up no publisher. */
static int survey(struct pull *pull)
{
    const struct trl_options *options = pull->options;
    pull->writing = options->output != NULL;
    pull->reader.server = &pull->server;
    pull->reader.op_flags = options->given & OPTION(NO_VERIFY) ? 0 : TRL_OP_CHECKSUM;
    if ((pull->writing && trl_output_open(&pull->output, options->output)) ||
        trl_server_open(&pull->server, options->name) ||
        trl_file_catalog_make(&pull->catalog, pull->server.pull) ||
        (pull->writing && trl_output_choose(&pull->output, pull->catalog.folder)) ||
        trl_ring_reader_open(&pull->reader, pull->server.node, options->device,
                             pull->catalog.bytes) ||
        trl_file_catalog_read_heads(&pull->catalog, &pull->reader))
        return -1;
    bool merge = pull->writing && pull->output.kind == TRL_OUTPUT_FILE;
    if (trl_layout_make(&pull->layout, &pull->catalog, options, merge))
        return -1;
    if (pull->layout.left_out.count)
        trl_cli_note("leaving out %s; %s", trl_name_list_text(&pull->layout.left_out),
                     merge ? "give -o a folder for those" : "--include GLOB takes such files");
    return 0;
}

static bool begins_with_head(int fd, const struct trl_part *part)
{
    char some[16 * KIB];
    for (size_t at = 0; at < part->head_size; at += sizeof(some)) {
        size_t size = trl_cli_min(part->head_size - at, sizeof(some));
        if (pread(fd, some, size, (off_t)at) != (ssize_t)size ||
            memcmp(some, part->head + at, size))
            return false;
    }
    return true;
}

static int find_right_files(struct pull *pull)
{
    for (size_t i = 0; i < pull->layout.count; i++) {
        struct trl_part *part = &pull->layout.parts[i];
        struct trl_output_file *file = &pull->output.files[i];
        uint64_t right;
        if (file->fd < 0 || !begins_with_head(file->fd, part))
            continue;
        if (trl_ring_reader_compare(&pull->reader, part, file->fd, part->data_size, &right))
            return -1;
        file->right = right == part->data_size;
        part->kept = file->right ? right : 0;
    }
    return 0;
}

/* A shared read finds out by itself what it can keep. */
static int begin_file(struct pull *pull, size_t index)
{
    struct trl_part *part = &pull->layout.parts[index];
    const struct trl_output_file *file = &pull->output.files[index];
    if (file->right)
        return 0;
    if (!shares(pull) && file->filled > part->head_size &&
        trl_ring_reader_compare(&pull->reader, part, file->fd, file->filled - part->head_size,
                                &part->kept))
        return -1;
    return trl_output_write(&pull->output, index, 0, part->head, part->head_size);
}

static int prepare_output(struct pull *pull)
{
    const struct trl_layout *layout = &pull->layout;
    for (size_t i = 0; i < layout->count; i++) {
        const struct trl_part *part = &layout->parts[i];
        if (pull->output.kind != TRL_OUTPUT_FILE && i < layout->weight_count &&
            (trl_name_is_hidden(part->name) || !trl_name_is_safetensors(part->name)))
            return trl_cli_fail("the server calls a file \"%s\", which is not a model's name; give "
                                "-o a file's name that ends in .safetensors",
                                part->name);
        if (trl_output_add(&pull->output, part->name, part->head_size + part->data_size))
            return -1;
    }
    if (trl_existing_survey(&pull->existing, &pull->output, layout) || find_right_files(pull) ||
        trl_output_stage(&pull->output))
        return -1;
    for (size_t i = 0; i < layout->count; i++) {
        if (begin_file(pull, i))
            return -1;
        pull->kept += layout->parts[i].kept;
    }
    return 0;
}

static int read_alone(struct pull *pull, struct trl_progress_bar *progress)
{
    struct trl_chunk chunk;
    uint64_t done = 0;
    int more;
    trl_ring_reader_start(&pull->reader, pull->layout.parts, pull->layout.count);
    while ((more = trl_ring_reader_next(&pull->reader, pull->writing, &chunk)) > 0) {
        if (pull->writing &&
            trl_output_write(&pull->output, (size_t)(chunk.part - pull->layout.parts),
                             chunk.part->head_size + chunk.offset, chunk.bytes, chunk.size))
            return -1;
        pull->stored = true;
        done += chunk.size;
        trl_progress_bar_show(progress, done);
    }
    return more;
}

static int read_with_others(struct pull *pull, struct trl_progress_bar *progress)
{
    struct trl_pull_info before = TRL_INIT(trl_pull_info), after = before;
    trl_pull_describe(pull->server.pull, &before);
    int status =
        trl_sharing_read(&pull->share, &pull->server, &pull->layout,
                         pull->writing ? &pull->output : NULL, pull->options->device, progress);
    pull->stored = pull->share.slice_count;
    trl_pull_describe(pull->server.pull, &after);
    pull->kept = after.bytes_kept - before.bytes_kept;
    pull->from_pullers = after.bytes_from_pullers;
    pull->rejected = after.bytes_rejected;
    /* Syncing now, before the confirm, lets other pullers go on reading meanwhile. */
    return status || (pull->writing && trl_output_sync(&pull->output)) ? -1 : 0;
}

static int commit(struct pull *pull)
{
    struct trl_existing *existing = &pull->existing;
    /* The user may have changed the destination meanwhile. */
    if (trl_output_sync(&pull->output) ||
        trl_existing_survey(existing, &pull->output, &pull->layout) ||
        trl_edits_keep(&pull->output) || trl_output_sync(&pull->output) || trl_signals_caught() ||
        trl_output_commit(&pull->output, existing->leftovers, existing->count))
        return -1;
    for (size_t i = 0; i < existing->count; i++)
        trl_cli_note("removed %s, which was part of the old model", existing->leftovers[i]);
    for (size_t i = pull->layout.count; i < pull->output.count; i++)
        trl_cli_note("the server's file replaced one of yours, which is now %s",
                     pull->output.files[i].name);
    if (existing->strays.count)
        trl_cli_note("kept %s, which the served model lacks and a loader will still read",
                     trl_name_list_text(&existing->strays));
    return 0;
}

static int transfer(struct pull *pull)
{
    struct trl_progress_bar progress;
    trl_traffic_start_reads(&pull->traffic, pull->server.node, pull->server.peer, shares(pull));
    trl_progress_bar_start(&progress, pull->layout.bytes - (shares(pull) ? 0 : pull->kept));
    int status = shares(pull) ? read_with_others(pull, &progress) : read_alone(pull, &progress);
    trl_progress_bar_clear(&progress);
    trl_traffic_update(&pull->traffic);
    trl_traffic_explain(&pull->traffic, pull->catalog.about);
    if (!status)
        status = trl_server_confirm(&pull->server);
    trl_sharing_close(&pull->share);
    if (!status && pull->writing)
        status = commit(pull);
    pull->seconds = (double)(trl_cli_now() - progress.started) / 1e9;
    return status;
}

static double rate(const struct pull *pull)
{
    return (double)(pull->layout.bytes - pull->kept) / pull->seconds / 1e9;
}

static int report_json(const struct pull *pull)
{
    const struct trl_options *options = pull->options;
    json_t *line = json_pack(
        "{s:I, s:I, s:f, s:f, s:s, s:b, s:o?}", "tensors", (json_int_t)pull->layout.tensors,
        "bytes", (json_int_t)pull->layout.bytes, "seconds", pull->seconds, "gbytes_per_s",
        rate(pull), "device", options->device, "verified", !(options->given & OPTION(NO_VERIFY)),
        "output", pull->writing ? trl_json_text(options->output) : NULL);
    trl_json_with(line, "model_version", pull->catalog.version);
    trl_json_with(line, "files", pull->layout.count);
    trl_json_with(line, "kept_bytes", pull->kept);
    trl_json_with(line, "shared_bytes", pull->from_pullers);
    trl_json_with(line, "rejected_bytes", pull->rejected);
    trl_traffic_to_json(&pull->traffic, line);
    return trl_json_print(line);
}

static void print_contents(const struct trl_layout *layout)
{
    size_t others = layout->count - layout->weight_count;
    if (layout->weight_count)
        printf("%" PRIu64 " tensor%s%s", layout->tensors, layout->tensors == 1 ? "" : "s",
               others ? " and " : "");
    if (others)
        printf("%zu %sfile%s", others, layout->weight_count ? "other " : "",
               others == 1 ? "" : "s");
    printf(", %s", trl_cli_size(layout->bytes).text);
}

static int report(const struct pull *pull)
{
    const struct trl_options *options = pull->options;
    char path[PATH_MAX];
    if (options->given & OPTION(JSON))
        return report_json(pull);
    trl_cli_printable(path, sizeof(path), pull->writing ? options->output : "");
    if (pull->kept && pull->kept == pull->layout.bytes) {
        printf("%s is up to date: ", path);
        print_contents(&pull->layout);
        putchar('\n');
        return 0;
    }
    fputs("Pulled ", stdout);
    print_contents(&pull->layout);
    printf(", in %.3f s: %.2f GB/s over ", pull->seconds, rate(pull));
    trl_traffic_print_rails(&pull->traffic, stdout);
    if (options->given & OPTION(DEVICE))
        printf(" into %s memory%s", options->device, pull->traffic.staged ? "" : ", not staged");
    putchar('\n');
    trl_traffic_print_notes(&pull->traffic);
    if (pull->catalog.version)
        printf("  version %" PRIu64 "\n", pull->catalog.version);
    if (pull->kept)
        printf("  %s was there already\n", trl_cli_size(pull->kept).text);
    if (shares(pull))
        printf("  %s came from other pullers\n", trl_cli_size(pull->from_pullers).text);
    if (pull->rejected)
        printf("  %s differed from the server's digests, and was read again\n",
               trl_cli_size(pull->rejected).text);
    if (!(options->given & OPTION(NO_VERIFY)))
        puts("  verified: the checksums of every read matched");
    if (pull->writing)
        printf("  wrote %s\n", path);
    else
        puts("  nothing was saved; -o PATH keeps the model");
    return 0;
}

static void release(struct pull *pull, bool done)
{
    trl_ring_reader_close(&pull->reader);
    if (pull->writing) {
        const struct trl_partial *partial = &pull->output.partial;
        bool useful = pull->stored && !pull->output.broken && !pull->server.refused;
        bool keep = !done && (useful || partial->inherited);
        if (keep)
            trl_cli_note("what has arrived is in %s; the same command resumes", partial->path);
        trl_output_close(&pull->output, keep);
    }
    trl_existing_free(&pull->existing);
    trl_layout_free(&pull->layout);
    trl_file_catalog_free(&pull->catalog);
    trl_server_close(&pull->server);
    free(pull);
}

static int check_usage(const struct trl_options *options)
{
    bool share = options->given & OPTION(SHARE);
    if (options->output && !strcmp(options->output, "-"))
        return trl_cli_misuse("-o takes a file or a folder, not standard output");
    if (options->given & OPTION(VERIFY) && options->given & OPTION(NO_VERIFY))
        return trl_cli_misuse("give --verify or --no-verify, not both");
    if (options->listen && !share)
        return trl_cli_misuse("--listen goes with --share");
    if (share && options->given & OPTION(NO_VERIFY))
        return trl_cli_misuse("--share verifies every piece; leave out --no-verify");
    if (share && options->output && strcmp(options->device, "cpu"))
        return trl_cli_misuse("with -o, --share reads straight into the files; leave out --device");
    return 0;
}

static int run(const struct trl_options *options)
{
    if (check_usage(options))
        return TRL_CLI_USAGE;
    struct pull *pull = trl_cli_alloc(1, sizeof(*pull));
    if (!pull)
        return -1;
    pull->options = options;
    bool done = !trl_server_connect(&pull->server, options) && !survey(pull) &&
                !(pull->writing && prepare_output(pull)) && !transfer(pull);
    int status = done ? report(pull) : -1;
    release(pull, done);
    return status;
}

const struct trl_command trl_pull_command = {
    .name = "pull",
    .summary = "read the model that `tensorrail serve` offers",
    .operand = "ADDRESS",
    .takes_address = true,
    .options = OPTION(OUTPUT) | OPTION(ONLY) | OPTION(DEVICE) | OPTION(RAILS) | OPTION(TIMEOUT) |
               OPTION(VERIFY) | OPTION(NO_VERIFY) | OPTION(JSON) | OPTION(NAME) | OPTION(INCLUDE) |
               OPTION(SHARE) | OPTION(LISTEN) | OPTION(ADVERTISE),
    .help = "Usage: tensorrail pull [ADDRESS | -] [OPTION]...\n"
            "Reads the model at the address that `tensorrail serve` printed, or at that of a\n"
            "node that publishes with tensorrail.weights. With -, the address is the first\n"
            "line of standard input. With neither, it is TENSORRAIL_ADDRESS.\n"
            "It resumes an interrupted pull, and skips the files that are right already.\n\n"
            "  -o, --output PATH  a file or a folder, which appears only when complete; a name\n"
            "                     that ends in .safetensors merges shards; default: discard\n"
            "  --only GLOB        only the tensors whose names match; may be repeated\n"
            "  --include GLOB     also these served files, which are no weights or configs\n"
            "  --share            fetch from other pullers that share, and serve them in turn\n"
            "  --listen HOST:PORT for --share; default: this host's address towards the server\n"
            "  --advertise HOST   for --share, if other pullers know this host by that\n"
            "  --name NAME        which model, if a Python program publishes several\n"
            "  --device D         where the bytes land: cpu (the default), cuda:N or emulated\n"
            "  --rails LIST       auto, or some of shm, tcp[:NIC], verbs[:NIC], ofi[:PROVIDER]\n"
            "  --verify           compare checksums of every read, made at both ends (default)\n"
            "  --no-verify        skip that\n"
            "  --timeout S        seconds to wait for the server, and of any silence; default 30\n"
            "  --json             print the summary as one JSON object\n",
    .run = run,
};
