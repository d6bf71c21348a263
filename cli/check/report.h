/* SPDX-License-Identifier: Apache-2.0 */
/* The report of `tensorrail check`, for a bug. docs/reference/cli.md has its format. */
#pragma once

#include <stdio.h>

#include "session.h"

#define TRL_REPORT_VERSION 1

struct trl_report {
    FILE *file; /* NULL if none was asked for */
    json_t *rows, *warnings;
    json_t *here, *peer; /* from trl_report_describe */
};

/* Creates the file now, so that a bad path costs no run. */
int trl_report_open(struct trl_report *report, const struct trl_options *options);
/* Keeps a warning, unless it has the same one. */
void trl_report_warn(struct trl_report *report, const char *text);
/* Writes and frees the report, and passes the command's status on unless that fails. */
int trl_report_close(struct trl_report *report, const struct trl_options *options, int status);

/* This end as it is now. `node` and `peer` may be NULL. */
json_t *trl_report_describe(const struct trl_options *options, trl_node *node, trl_peer *peer);

/* From here on, the library's warnings are kept for trl_report_describe. */
void trl_report_keep_log(void);
/* Drops the warnings of a listener's earlier clients. */
void trl_report_next_client(void);
