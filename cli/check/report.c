/* SPDX-License-Identifier: Apache-2.0 */
/* Gathers the report, takes secrets out of it, and writes it. */
#include "check/report.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <time.h>

#include "check/check.h"
#include "info.h"

#define LOG_LINES 128
#define LOG_LINE_MAX 512
#define GUID_DIGITS 16 /* the longest number that is no secret */
#define SECRET_MIN 8   /* a shorter one may be any word, and would show by where it is hidden */

/* ---- The library's log ---------------------------------------------------------------------- */

static struct {
    pthread_mutex_t lock;
    int shown; /* the level that TENSORRAIL_LOG asks for */
    size_t count, of_start;
    bool served;
    char lines[LOG_LINES][LOG_LINE_MAX];
} kept = {.lock = PTHREAD_MUTEX_INITIALIZER};

static const char *const levels[] = {"off", "error", "warn", "info", "debug"};

static void keep_line(void *user, int level, const char *line)
{
    (void)user;
    if (level <= kept.shown)
        fprintf(stderr, "tensorrail: %s: %s\n", levels[level], line);
    pthread_mutex_lock(&kept.lock);
    if (level <= TRL_LOG_WARN && kept.count++ < LOG_LINES)
        snprintf(kept.lines[kept.count - 1], LOG_LINE_MAX, "%s", line);
    pthread_mutex_unlock(&kept.lock);
}

void trl_report_keep_log(void)
{
    const char *name = getenv("TENSORRAIL_LOG");
    kept.shown = name && *name ? TRL_LOG_INFO : TRL_LOG_OFF;
    for (int level = 0; name && level < (int)COUNT(levels); level++)
        if (!strcasecmp(name, levels[level]))
            kept.shown = level;
    trl_set_log(keep_line, NULL, kept.shown > TRL_LOG_WARN ? kept.shown : TRL_LOG_WARN);
}

void trl_report_next_client(void)
{
    pthread_mutex_lock(&kept.lock);
    if (!kept.served)
        kept.of_start = kept.count;
    kept.served = true;
    kept.count = kept.of_start;
    pthread_mutex_unlock(&kept.lock);
}

static void add_log(json_t *end)
{
    json_t *lines = json_array();
    pthread_mutex_lock(&kept.lock);
    for (size_t i = 0; i < trl_cli_min(kept.count, LOG_LINES); i++)
        json_array_append_new(lines, trl_json_text(kept.lines[i]));
    trl_json_with(end, "log_lines_dropped", kept.count - json_array_size(lines));
    pthread_mutex_unlock(&kept.lock);
    json_object_set_new(end, "log", lines);
}

/* ---- Secrets -------------------------------------------------------------------------------- */

/* Nothing puts one in a report, but an error may quote a mistyped address or setting. */
static void mask(char *text)
{
    const char *secret = getenv("TENSORRAIL_SECRET");
    size_t length = secret ? strlen(secret) : 0;
    for (char *at = text; length >= SECRET_MIN && (at = strstr(at, secret)); at += length)
        memset(at, '*', length);
    for (char *at = text; *at; at += length ? length : 1) {
        length = strspn(at, "0123456789abcdefABCDEF");
        if (length > GUID_DIGITS)
            memset(at, '*', length);
    }
}

/* Returns false if memory ran out. Jansson's parser bounds the depth of what a peer sent. */
static bool mask_all(json_t *value) /* NOLINT(misc-no-recursion) */
{
    bool masked = true;
    for (size_t i = 0; i < json_array_size(value); i++)
        masked &= mask_all(json_array_get(value, i));
    for (void *it = json_object_iter(value); it; it = json_object_iter_next(value, it))
        masked &= mask_all(json_object_iter_value(it));
    if (!json_is_string(value))
        return masked;
    char *text = strdup(json_string_value(value));
    if (text)
        mask(text);
    masked = text && !json_string_set(value, text);
    free(text);
    return masked;
}

/* ---- The report ----------------------------------------------------------------------------- */

json_t *trl_report_describe(const struct trl_options *options, trl_node *node, trl_peer *peer)
{
    struct utsname system = {0};
    uname(&system);
    json_t *end = json_pack("{s:s, s:o, s:o, s:s, s:o, s:o, s:o}", "version", trl_version(),
                            "kernel", trl_json_text(system.release), "machine",
                            trl_json_text(system.machine), "device", options->device, "rail_list",
                            options->rails ? trl_json_text(options->rails) : json_null(), "info",
                            trl_info_json(node), "counters", trl_rails_count(node, peer));
    add_log(end);
    if (mask_all(end)) /* only this end knows its own secret */
        return end;
    json_decref(end);
    return NULL;
}

static int fail_to_write(const struct trl_options *options)
{
    return trl_cli_fail("cannot write the report to %s: %s", options->report, strerror(errno));
}

int trl_report_open(struct trl_report *report, const struct trl_options *options)
{
    *report = (struct trl_report){.file = options->report ? fopen(options->report, "we") : NULL};
    if (options->report && !report->file)
        return fail_to_write(options);
    report->rows = json_array();
    report->warnings = json_array();
    return 0;
}

void trl_report_warn(struct trl_report *report, const char *text)
{
    json_t *warning = trl_json_text(text);
    bool known = false;
    for (size_t i = 0; i < json_array_size(report->warnings); i++)
        known |= json_equal(json_array_get(report->warnings, i), warning);
    if (!known)
        json_array_append(report->warnings, warning);
    json_decref(warning);
}

static json_t *options_json(const struct trl_options *options)
{
    json_t *only = json_array();
    for (size_t i = 0; i < options->glob_count; i++)
        json_array_append_new(only, trl_json_text(options->globs[i]));
    double timeout = (double)options->timeout_ns / TRL_SEC;
    return json_pack("{s:o?, s:o?, s:o, s:b}", "size",
                     options->given & OPTION(SIZE) ? json_integer((json_int_t)options->size) : NULL,
                     "timeout", options->given & OPTION(TIMEOUT) ? json_real(timeout) : NULL,
                     "only", only, "own_peer", !options->operand);
}

static int write_out(const struct trl_report *report, const struct trl_options *options, int status)
{
    const char *error = trl_signals_caught() ? "interrupted" : trl_cli_error();
    char date[32];
    strftime(date, sizeof(date), "%FT%TZ", gmtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    json_t *all = json_pack("{s:s, s:i, s:s, s:o?, s:o, s:O, s:O, s:O?, s:O?}", "format",
                            "tensorrail check report", "format_version", TRL_REPORT_VERSION, "date",
                            date, "error", status ? trl_json_text(error) : NULL, "options",
                            options_json(options), "warnings", report->warnings, "rows",
                            report->rows, "here", report->here, "peer", report->peer);
    errno = ENOMEM;
    bool written = all && mask_all(all) &&
                   !json_dumpf(all, report->file, JSON_INDENT(2) | JSON_REAL_PRECISION(6)) &&
                   fputc('\n', report->file) != EOF;
    json_decref(all);
    if (!fclose(report->file) && written)
        return status ? trl_cli_fail("%s; to report a bug, attach %s", error, options->report) : 0;
    if (status)
        trl_cli_note("%s", error);
    return fail_to_write(options);
}

int trl_report_close(struct trl_report *report, const struct trl_options *options, int status)
{
    if (report->file)
        status = write_out(report, options, status);
    else if (status)
        trl_cli_set_error("%s; to report a bug, run it again with `--report FILE`, and attach that",
                          trl_cli_error());
    json_decref(report->rows);
    json_decref(report->warnings);
    json_decref(report->here);
    json_decref(report->peer);
    return status;
}
