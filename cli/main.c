/* SPDX-License-Identifier: Apache-2.0 */
/* The entry point, which picks the subcommand and turns its result into an exit status. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include <tensorrail/observe.h>

#include "session.h"

enum {
    EXIT_OK,
    EXIT_FAILED,
    EXIT_USAGE
};

static const struct trl_command *const commands[] = {
    &trl_info_command,  &trl_serve_command, &trl_pull_command,
    &trl_bench_command, &trl_check_command,
};

static void print_overview(FILE *to)
{
    fputs("Usage: tensorrail COMMAND [OPTION]...\n"
          "Moves tensors between GPUs and hosts over RDMA, TCP and shared memory.\n\n",
          to);
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(to, "  %-7s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`tensorrail COMMAND --help` lists a command's options.\n", to);
}

static const struct trl_command *find_command(const char *name)
{
    for (size_t i = 0; i < COUNT(commands); i++)
        if (!strcmp(name, commands[i]->name))
            return commands[i];
    return NULL;
}

static void warn_of_unknown_variables(void)
{
    char *text = NULL, *rest = NULL;
    if (trl_setting_warnings(&text))
        return;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        trl_cli_note("%s", line);
    free(text);
}

static int prepare_process(void)
{
    /* With a standard descriptor closed, messages would land in the next file to be opened. */
    int fd;
    do
        fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);

    /* Shards and clients take descriptors, and RDMA takes locked memory. */
    static const int resources[] = {RLIMIT_NOFILE, RLIMIT_MEMLOCK};
    for (size_t i = 0; i < COUNT(resources); i++) {
        struct rlimit limit;
        if (!getrlimit(resources[i], &limit))
            setrlimit(resources[i], &(struct rlimit){limit.rlim_max, limit.rlim_max});
    }
    warn_of_unknown_variables();
    return trl_signals_start();
}

static int run(const struct trl_command *command, int argc, char **argv)
{
    struct trl_options options;
    int status = trl_options_parse(command, argc, argv, &options);
    if (!status && options.given & OPTION(HELP))
        fputs(command->help, stdout);
    else if (!status)
        status = prepare_process() ? -1 : command->run(&options);
    if (!status && !trl_cli_flush())
        return EXIT_OK;
    if (trl_signals_caught()) {
        trl_cli_note("interrupted");
        trl_signals_die(trl_signals_caught());
    }
    trl_cli_note("%s", trl_cli_error());
    if (status != TRL_CLI_USAGE)
        return EXIT_FAILED;
    fprintf(stderr, "See `tensorrail %s --help`.\n", command->name);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    const struct trl_command *command = find_command(argv[1]);
    if (command)
        return run(command, argc - 1, argv + 1);
    if (!strcmp(argv[1], "--version")) {
        printf("tensorrail %s\n", trl_version());
    } else if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        command = argc > 2 ? find_command(argv[2]) : NULL;
        if (command)
            fputs(command->help, stdout);
        else
            print_overview(stdout);
    } else {
        trl_cli_note("there is no command \"%s\"", argv[1]);
        print_overview(stderr);
        return EXIT_USAGE;
    }
    return trl_cli_flush() ? EXIT_FAILED : EXIT_OK;
}
