/* SPDX-License-Identifier: Apache-2.0 */
/* The simulator's command line: parses the options, and runs the seeds or the cases. */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "node.h"

#define CPU_SECONDS_PER_SEED 20

static const char usage[] =
    "Usage: trl-sim [OPTION...]\n"
    "  --seed N             the first seed (1)\n"
    "  --seeds N            how many to run (1)\n"
    "  --verbose            print every event\n"
    "  --services           use the rendezvous and RPC too\n"
    "  --healthy            no faults, and so no link may be reset\n"
    "  --case NAME          run a scripted case\n"
    "  --twice              run each seed again, and compare\n"
    "  --each-allocation    run a short scenario once for each allocation, which then fails\n"
    "  --fail-allocation N  run that scenario for one of them\n"
    "  --without WHAT       take a safeguard away; docs/internals/simulator.md lists them\n";

static const char *const sabotage_names[] = {
    [SABOTAGE_NONE] = "nothing",
    [SABOTAGE_RESET] = "reset",
    [SABOTAGE_DISCONNECT] = "disconnect",
    [SABOTAGE_INVALIDATE] = "invalidate",
    [SABOTAGE_FLUSH] = "flush",
    [SABOTAGE_CREDIT] = "credit",
    [SABOTAGE_GAP] = "gap",
    [SABOTAGE_ERASE] = "erase",
    [SABOTAGE_PROOF] = "proof",
    [SABOTAGE_DETACH] = "detach",
    [SABOTAGE_DRAIN] = "drain",
    [SABOTAGE_WAKE] = "wake",
    [SABOTAGE_ASK] = "ask",
    [SABOTAGE_COUNTER] = "counter",
    [SABOTAGE_PACE] = "pace",
    [SABOTAGE_LAG] = "lag",
    [SABOTAGE_PROBE] = "probe",
    [SABOTAGE_SPARE] = "spare",
};

struct plan {
    uint64_t first, count;
    bool twice, each_allocation;
    struct options options;
};

static bool parse_number(const char *text, uint64_t *value)
{
    char *end;
    errno = 0;
    *value = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end && !errno;
}

static bool parse_sabotage(const char *text, enum sabotage *sabotage)
{
    for (*sabotage = 0; *sabotage < TRL_COUNT(sabotage_names); ++*sabotage)
        if (!strcmp(text, sabotage_names[*sabotage]))
            return true;
    return false;
}

static bool parse_option(int letter, struct plan *plan)
{
    switch (letter) {
    case 's':
        return parse_number(optarg, &plan->first);
    case 'n':
        return parse_number(optarg, &plan->count) && plan->count;
    case 'v':
        return plan->options.verbose = true;
    case 'r':
        return plan->options.services = true;
    case 'c':
        plan->options.script_name = optarg;
        return (plan->options.script = case_named(optarg));
    case 'h':
        return plan->options.healthy = true;
    case 't':
        return plan->twice = true;
    case 'e':
        return plan->options.brief = plan->each_allocation = true;
    case 'f':
        plan->options.brief = true;
        return parse_number(optarg, &plan->options.fail_allocation);
    case 'w':
        return parse_sabotage(optarg, &plan->options.sabotage);
    default:
        return false;
    }
}

static bool parse(int argc, char **argv, struct plan *plan)
{
    static const struct option table[] = {
        {"seed", required_argument, NULL, 's'},
        {"seeds", required_argument, NULL, 'n'},
        {"verbose", no_argument, NULL, 'v'},
        {"case", required_argument, NULL, 'c'},
        {"healthy", no_argument, NULL, 'h'},
        {"twice", no_argument, NULL, 't'},
        {"each-allocation", no_argument, NULL, 'e'},
        {"fail-allocation", required_argument, NULL, 'f'},
        {"without", required_argument, NULL, 'w'},
        {"services", no_argument, NULL, 'r'},
        {0},
    };
    for (int letter; (letter = getopt_long(argc, argv, "", table, NULL)) != -1;)
        if (!parse_option(letter, plan))
            return false;
    return optind == argc;
}

/* Every sanitizer's report ends in abort(), so that the seed is printed. */
const char *__asan_default_options(void);
const char *__ubsan_default_options(void);

__attribute__((visibility("default"))) const char *__asan_default_options(void)
{
    return "abort_on_error=1:quarantine_size_mb=16:malloc_context_size=6";
}

__attribute__((visibility("default"))) const char *__ubsan_default_options(void)
{
    return "abort_on_error=1:print_stacktrace=1";
}

/* NOLINTBEGIN(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): the process ends here */
static void on_signal(int number)
{
    signal(SIGABRT, SIG_DFL); /* printing aborts again if the heap is corrupt */
    fail("%s", number == SIGPROF ? "a call into the core never returned" : strsignal(number));
}
/* NOLINTEND(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c) */

static void catch_crashes(void)
{
    signal(SIGPROF, on_signal);
    signal(SIGABRT, on_signal);
#ifndef __SANITIZE_ADDRESS__
    signal(SIGSEGV, on_signal);
    signal(SIGBUS, on_signal);
#endif
}

static void take_log(void *user, int level, const char *line)
{
    (void)user;
    trace("node %u logs: %s", world.current->name, line);
    world.current->told_of_loss |= level <= TRL_LOG_WARN && strstr(line, "messages");
}

static uint64_t run(uint64_t seed, const struct options *options)
{
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = CPU_SECONDS_PER_SEED}, NULL);
    world_begin(seed, options);
    scenario_run();
    world_end();
    return world.digest ^ world.random;
}

static void run_seed(uint64_t seed, const struct plan *plan)
{
    struct options options = plan->options;
    uint64_t first = run(seed, &options), allocations = world.allocations;
    if (plan->twice)
        check(run(seed, &options) == first, "the seed ran differently the second time");
    while (plan->each_allocation && ++options.fail_allocation <= allocations)
        run(seed, &options);
}

int main(int argc, char **argv)
{
    struct plan plan = {.first = 1, .count = 1};
    if (!parse(argc, argv, &plan)) {
        fputs(usage, stderr);
        return 2;
    }
    memory_init();
    threads_init();
    catch_crashes();
    if (plan.options.verbose)
        setvbuf(stdout, NULL, _IOLBF, 0);
    /* Delivering a line drops the lock, so every run must log the same, printed or not. */
    trl_set_log(take_log, NULL, TRL_LOG_DEBUG);
    for (uint64_t i = 0; i < plan.count; i++)
        run_seed(plan.first + i, &plan);
    printf("%" PRIu64 " seeds passed: %" PRIu64 " steps, %" PRIu64 " ops succeeded and %" PRIu64
           " failed with cause, %" PRIu64 " MiB, %" PRIu64 " link ends, %" PRIu64
           " faults, %" PRIu64 " failed allocations\n",
           plan.count, totals.steps, totals.succeeded, totals.failed, totals.bytes / TRL_MIB,
           totals.links, totals.faults, totals.allocations_failed);
    return 0;
}
