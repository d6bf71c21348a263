/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the command line, with its sizes, durations and devices. */
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <tensorrail/tensorrail.h>

#include "command.h"

#define LONG_BASE 256 /* above every short option */

static const struct option table[TRL_OPTIONS + 1] = {
#define ROW(id, name, argument) [TRL_OPT_##id] = {name, argument, NULL, LONG_BASE + TRL_OPT_##id}
    ROW(HELP, "help", no_argument),
    ROW(JSON, "json", no_argument),
    ROW(VERIFY, "verify", no_argument),
    ROW(NO_VERIFY, "no-verify", no_argument),
    ROW(SHARE, "share", no_argument),
    ROW(RAILS, "rails", required_argument),
    ROW(LISTEN, "listen", required_argument),
    ROW(ADVERTISE, "advertise", required_argument),
    ROW(DEVICE, "device", required_argument),
    ROW(PEER_DEVICE, "peer-device", required_argument),
    ROW(MEMORY, "memory", required_argument),
    ROW(OUTPUT, "output", required_argument),
    ROW(REPORT, "report", required_argument),
    ROW(ONLY, "only", required_argument),
    ROW(INCLUDE, "include", required_argument),
    ROW(NAME, "name", required_argument),
    ROW(TIMEOUT, "timeout", required_argument),
    ROW(OP, "op", required_argument),
    ROW(SIZE, "size", required_argument),
    ROW(BLOCKS, "blocks", required_argument),
    ROW(DEPTH, "depth", required_argument),
    ROW(SECONDS, "seconds", required_argument),
#undef ROW
};

/* What follows the digits: nothing, or K, M or G with an optional "iB" or "B". 0 if neither. */
static uint64_t scale_of(const char *suffix)
{
    static const char letters[] = "KMG";
    if (!*suffix || !strcasecmp(suffix, "B"))
        return 1;
    const char *letter = strchr(letters, toupper((unsigned char)*suffix));
    if (!letter || (suffix[1] && strcasecmp(suffix + 1, "iB") && strcasecmp(suffix + 1, "B")))
        return 0;
    return KIB << (10 * (letter - letters));
}

static int parse_number(const char *name, const char *text, uint64_t least, uint64_t most,
                        uint64_t *value)
{
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10), scale = scale_of(end);
    if (!isdigit((unsigned char)*text) || errno || !scale || number > most / scale ||
        number * scale < least)
        return trl_cli_misuse("--%s is \"%s\"; give a whole number from %" PRIu64 " to %" PRIu64
                              ", which may end in K, M or G",
                              name, text, least, most);
    *value = number * scale;
    return 0;
}

/* Takes the same units as the library's settings. */
static int parse_seconds(const char *name, const char *text, int64_t *ns)
{
    char *unit;
    double number = strtod(text, &unit);
    number *= !*unit || !strcasecmp(unit, "s") ? 1e9
              : !strcasecmp(unit, "ms")        ? 1e6
              : !strcasecmp(unit, "us")        ? 1e3
                                               : 0;
    if (!(number >= 1e6 && number <= 1e15))
        return trl_cli_misuse("--%s is \"%s\"; give seconds, from 0.001 to 1000000", name, text);
    *ns = (int64_t)number;
    return 0;
}

static int parse_device(const char *name, const char *text, const char **device)
{
    *device = text;
    if (!strcmp(text, "cpu") || !strcmp(text, "cuda") || !strcmp(text, "emulated"))
        return 0;
    if (!strncmp(text, "cuda:", 5) && text[5] && !text[5 + strspn(text + 5, "0123456789")])
        return 0;
    return trl_cli_misuse("--%s is \"%s\"; give cpu, cuda:N or emulated", name, text);
}

static int parse_text(const char *name, const char *text, const char **value)
{
    *value = text;
    return *text ? 0 : trl_cli_misuse("--%s is empty; give a value, or leave it out", name);
}

static int assign(struct trl_options *options, enum trl_option id, const char *text)
{
    const char *name = table[id].name;
    switch (id) {
    case TRL_OPT_RAILS:
        return parse_text(name, text, &options->rails);
    case TRL_OPT_LISTEN:
        return parse_text(name, text, &options->listen);
    case TRL_OPT_ADVERTISE:
        if (strlen(text) > TRL_CLI_HOST_MAX || strpbrk(text, " \t\r\n,"))
            return trl_cli_misuse("--advertise is \"%.80s\"; give one HOST or HOST:PORT", text);
        return parse_text(name, text, &options->advertise);
    case TRL_OPT_OUTPUT:
        return parse_text(name, text, &options->output);
    case TRL_OPT_REPORT:
        return parse_text(name, text, &options->report);
    case TRL_OPT_NAME:
        return parse_text(name, text, &options->name);
    case TRL_OPT_OP:
        return parse_text(name, text, &options->op);
    case TRL_OPT_DEVICE:
        return parse_device(name, text, &options->device);
    case TRL_OPT_PEER_DEVICE:
        return parse_device(name, text, &options->peer_device);
    case TRL_OPT_MEMORY:
        options->memory = text;
        if (strcmp(text, "pool") && strcmp(text, "plain"))
            return trl_cli_misuse("--memory is \"%s\"; give pool or plain", text);
        return 0;
    case TRL_OPT_ONLY:
        if (options->glob_count == TRL_CLI_GLOBS_MAX)
            return trl_cli_misuse("--only may be given at most %d times", TRL_CLI_GLOBS_MAX);
        options->globs[options->glob_count++] = text;
        return 0;
    case TRL_OPT_INCLUDE:
        if (options->include_count == TRL_CLI_GLOBS_MAX)
            return trl_cli_misuse("--include may be given at most %d times", TRL_CLI_GLOBS_MAX);
        return parse_text(name, strncmp(text, "./", 2) ? text : text + 2,
                          &options->includes[options->include_count++]);
    case TRL_OPT_TIMEOUT:
        return parse_seconds(name, text, &options->timeout_ns);
    case TRL_OPT_SECONDS:
        return parse_seconds(name, text, &options->duration_ns);
    case TRL_OPT_SIZE:
        return parse_number(name, text, 0, TRL_CLI_OP_BYTES_MAX, &options->size);
    case TRL_OPT_BLOCKS:
        return parse_number(name, text, 1, TRL_BLOCKS_MAX, &options->blocks);
    case TRL_OPT_DEPTH:
        return parse_number(name, text, 1, TRL_CLI_DEPTH_MAX, &options->depth);
    default:
        return 0;
    }
}

static int take_operand(const struct trl_command *command, char *text, struct trl_options *options)
{
    /* The text is not repeated, since it may be an address with its token. */
    if (!command->operand)
        return trl_cli_misuse("%s takes only options", command->name);
    if (options->operand)
        return trl_cli_misuse("%s takes one %s, and got more; quote what holds spaces or a *",
                              command->name, command->operand);
    options->operand = text;
    if (command->takes_address)
        trl_address_take(options, text);
    return 0;
}

static int take_option(const struct trl_command *command, int code, const char *word,
                       struct trl_options *options)
{
    if (code == ':')
        return trl_cli_misuse("%s needs a value", word);
    if (code == '?' && optopt && optopt < LONG_BASE)
        return trl_cli_misuse("%s has no option -%c", command->name, optopt);
    if (code == '?')
        return trl_cli_misuse("%s has no option %s", command->name, word);
    if (code < LONG_BASE)
        code = LONG_BASE + (code == 'o' ? TRL_OPT_OUTPUT : TRL_OPT_HELP);
    enum trl_option id = (enum trl_option)(code - LONG_BASE);
    if (!((command->options | OPTION(HELP)) & 1U << id))
        return trl_cli_misuse("%s has no option --%s", command->name, table[id].name);
    options->given |= 1U << id;
    return assign(options, id, optarg);
}

int trl_options_parse(const struct trl_command *command, int argc, char **argv,
                      struct trl_options *options)
{
    *options = (struct trl_options){.device = "cpu", .timeout_ns = 30 * TRL_SEC};
    const char *variable = getenv("TENSORRAIL_TIMEOUT");
    if (variable) /* if it is malformed, opening the node says so */
        parse_seconds("timeout", variable, &options->timeout_ns);
    int status = 0;
    for (int code; !status && (code = getopt_long(argc, argv, "-:ho:", table, NULL)) != -1;)
        status = code == 1 ? take_operand(command, optarg, options)
                           : take_option(command, code, argv[optind - 1], options);
    while (!status && optind < argc)
        status = take_operand(command, argv[optind++], options);
    if (status || options->given & OPTION(HELP))
        return status;
    if (!options->listen && !command->listens && !(options->given & OPTION(SHARE))) {
        if (options->advertise)
            return trl_cli_misuse("--advertise goes with %s",
                                  command->options & OPTION(SHARE) ? "--share" : "--listen");
        options->advertise = ""; /* the variable would open a port that nobody is to dial */
    }
    if (command->operand_optional && options->listen && options->operand)
        return trl_cli_misuse("give an address or --listen, not both");
    bool needed = command->operand && !command->operand_optional;
    if (command->takes_address)
        return trl_address_resolve(options, needed);
    if (needed && !options->operand)
        return trl_cli_misuse("%s needs its %s", command->name, command->operand);
    return 0;
}
