/* SPDX-License-Identifier: Apache-2.0 */
/* The commands, and the options that they are given. */
#pragma once

#include "base.h"

#define TRL_CLI_GLOBS_MAX 256
#define TRL_CLI_HOST_MAX 255
#define TRL_CLI_DEPTH_MAX 65536
#define TRL_CLI_OP_BYTES_MAX (1024 * GIB)

/* What a command returns, besides 0 and -1, when its options do not go together. */
#define TRL_CLI_USAGE (-2)
#define trl_cli_misuse(...) (trl_cli_set_error(__VA_ARGS__), TRL_CLI_USAGE)

enum trl_option {
    TRL_OPT_HELP,
    TRL_OPT_JSON,
    TRL_OPT_VERIFY,
    TRL_OPT_NO_VERIFY,
    TRL_OPT_SHARE,
    TRL_OPT_RAILS,
    TRL_OPT_LISTEN,
    TRL_OPT_ADVERTISE,
    TRL_OPT_DEVICE,
    TRL_OPT_PEER_DEVICE,
    TRL_OPT_MEMORY,
    TRL_OPT_OUTPUT,
    TRL_OPT_REPORT,
    TRL_OPT_ONLY,
    TRL_OPT_INCLUDE,
    TRL_OPT_NAME,
    TRL_OPT_TIMEOUT,
    TRL_OPT_OP,
    TRL_OPT_SIZE,
    TRL_OPT_BLOCKS,
    TRL_OPT_DEPTH,
    TRL_OPT_SECONDS,
    TRL_OPTIONS
};
#define OPTION(name) (1U << TRL_OPT_##name)

struct trl_options {
    unsigned given;      /* OPTION bits */
    const char *operand; /* the path or address, if there is one */
    char address[1024];  /* the operand, for a command that takes an address */
    const char *rails, *listen, *advertise, *device, *peer_device, *memory, *output, *op, *name;
    const char *report;
    const char *globs[TRL_CLI_GLOBS_MAX], *includes[TRL_CLI_GLOBS_MAX];
    size_t glob_count, include_count;
    uint64_t size, blocks, depth;
    int64_t timeout_ns, duration_ns;
};

struct trl_command {
    const char *name;
    const char *summary;
    const char *operand; /* its name in messages; NULL if the command takes none */
    bool operand_optional, takes_address;
    bool listens;     /* even with no --listen */
    unsigned options; /* OPTION bits */
    const char *help;
    int (*run)(const struct trl_options *options);
};

extern const struct trl_command trl_info_command, trl_serve_command, trl_pull_command,
    trl_bench_command, trl_check_command;

/* argv[0] is the command's name. Returns 0 or TRL_CLI_USAGE. */
int trl_options_parse(const struct trl_command *command, int argc, char **argv,
                      struct trl_options *options);

/* Makes this argument the operand, and wipes its token from the command line. */
void trl_address_take(struct trl_options *options, char *argument);
/* Reads the operand "-" from stdin, and an absent one that is required from the environment. */
int trl_address_resolve(struct trl_options *options, bool required);
