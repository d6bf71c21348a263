/* SPDX-License-Identifier: Apache-2.0 */
/* Runs a command on the software NIC. docs/internals/softnic.md is the manual. */
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "fabric.h"
#include "softnic.h"

#define USAGE                                                                                      \
    "usage: softnic [--seed N] [--network] [--PROPERTY VALUE]...\n"                                \
    "               [--nics COUNT[,PROPERTY=VALUE]...]... -- COMMAND...\n"                         \
    "       softnic ctl COMMAND..."

static char folder[] = "/tmp/softnic.XXXXXX";

static int control(char **words)
{
    char line[SN_TEXT_MAX] = "";
    for (size_t at = 0; *words && at < sizeof(line); words++)
        at += (size_t)snprintf(line + at, sizeof(line) - at, "%s%s", at ? " " : "", *words);
    int64_t value = softnic("%s", line);
    if (!strncmp(line, "get ", 4))
        printf("%" PRId64 "\n", value);
    return 0;
}

static void assign(struct spec *spec, const char *assignment)
{
    const char *wrong = spec_assign(spec, assignment, false);
    if (wrong)
        die("%s: %s", assignment, wrong);
}

static void add_nics(const struct machine *machine, struct spec spec, char *text)
{
    char *rest;
    unsigned long count = strtoul(text, &rest, 10);
    if (!count || (*rest && *rest != ','))
        die("--nics %s: give COUNT[,PROPERTY=VALUE]...", text);
    for (const char *word; (word = strtok_r(NULL, ",", &rest));)
        assign(&spec, word);
    if (machine)
        machine_install(machine, &spec, count);
    while (!machine && count--)
        inventory_add(&spec);
}

struct option {
    const char *name;
    char *value;
};

/* A machine's properties come first, so that options override them wherever they stand. */
static void build_inventory(const struct option *options, size_t count)
{
    const struct machine *machine = NULL;
    struct spec spec = default_spec;
    for (const struct option *at = options; at < options + count; at++)
        if (!strcmp(at->name, "profile"))
            machine = machine_named(at->value);
    if (machine)
        machine_defaults(machine, &spec);
    for (const struct option *at = options; at < options + count; at++) {
        char assignment[SN_TEXT_MAX];
        snprintf(assignment, sizeof(assignment), "%s=%s", at->name, at->value);
        if (!strcmp(at->name, "seed"))
            seed_random(strtoull(at->value, NULL, 0));
        else if (strcmp(at->name, "nics") != 0 && !(machine && !strcmp(at->name, "profile")))
            assign(&spec, assignment);
    }
    for (const struct option *at = options; at < options + count; at++) {
        if (!strcmp(at->name, "nics")) {
            add_nics(machine, spec, at->value);
            machine = NULL;
        }
    }
    if (machine)
        machine_install(machine, &spec, NICS_MAX);
    else if (!nic_count)
        inventory_add(&spec);
}

/* Returns the command. */
static char **parse(char **words)
{
    struct option options[2 * NICS_MAX];
    size_t count = 0;
    seed_random(1);
    for (; *words && strcmp(*words, "--") != 0; words++) {
        if (!strcmp(*words, "--network")) {
            enter_own_network();
            continue;
        }
        char *equals = strchr(*words, '='), *value = equals ? equals + 1 : words[1];
        if (strncmp(*words, "--", 2) != 0 || !value || count == TRL_COUNT(options))
            die(USAGE);
        options[count++] = (struct option){*words + 2, value};
        if (equals)
            *equals = '\0';
        else
            words++;
    }
    if (!words[0] || !words[1])
        die(USAGE);
    build_inventory(options, count);
    return words + 1;
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about, (void)type, (void)place;
    return remove(path);
}

static void remove_folder(void)
{
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* A path reaches across network namespaces. A test that changes its user may connect too, and
 * only those who are told the name can find it. */
static int listen_in_folder(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t secret;
    if (getrandom(&secret, sizeof(secret), 0) < 0 || !mkdtemp(folder) || atexit(remove_folder))
        die("cannot make a folder in /tmp: %m");
    snprintf(address.sun_path, sizeof(address.sun_path), "%s/%016" PRIx64, folder, secret);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, SOMAXCONN) ||
        chmod(address.sun_path, 0666) || chmod(folder, 0711))
        die("cannot listen in %s: %m", folder);
    setenv(SN_SOCKET_VARIABLE, address.sun_path, 1);
    return fd;
}

static void prepend_libraries(const char *suffix)
{
    char program[PATH_MAX] = "", *paths;
    const char *others = getenv("LD_LIBRARY_PATH");
    if (readlink("/proc/self/exe", program, sizeof(program) - 1) < 0 ||
        asprintf(&paths, "%s%s%s%s", program, suffix, others ? ":" : "", others ? others : "") < 0)
        die("cannot find the stand-in libraries: %m");
    setenv("LD_LIBRARY_PATH", paths, 1);
    free(paths);
}

/* With only verbs NICs, a command finds the real libfabric. */
static void set_environment(void)
{
    bool libfabric = false;
    for (uint32_t i = 0; i < nic_count; i++)
        libfabric |= profile_of(&inventory[i])->provider != SN_VERBS;
    prepend_libraries("-lib");
    if (libfabric)
        prepend_libraries("-lib/ofi");
    setenv("SYSFS_PATH", sysfs_root, 1);
    setenv("TRL_EMULATED_DMA_BUF", "1", 1);
}

static pid_t start(char **command, const sigset_t *mask)
{
    pid_t child = fork();
    if (child < 0)
        die("cannot fork: %m");
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, mask, NULL);
    execvp(command[0], command);
    fprintf(stderr, "softnic: cannot run %s: %m\n", command[0]);
    _exit(127);
}

int main(int argc, char **argv)
{
    if (argc > 1 && !strcmp(argv[1], "ctl"))
        return control(argv + 2);
    char **command = parse(argv + 1);
    sigset_t caught, before;
    sigemptyset(&caught);
    sigaddset(&caught, SIGCHLD);
    sigaddset(&caught, SIGINT);
    sigaddset(&caught, SIGTERM);
    sigaddset(&caught, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &caught, &before);

    int listener = listen_in_folder();
    arena_open();
    sysfs_write(folder);
    machine_describe(folder);
    set_environment();
    pid_t child = start(command, &before);

    struct rlimit limit;
    inherited_memlock = getrlimit(RLIMIT_MEMLOCK, &limit) ? 0 : limit.rlim_cur;
    if (!getrlimit(RLIMIT_NOFILE, &limit))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    signal(SIGPIPE, SIG_IGN);
    int status = serve(listener, signalfd(-1, &caught, SFD_CLOEXEC), child);
    if (counted.misuse)
        fprintf(stderr, "softnic: failing, since a NIC was misused\n");
    /* The fabric is not taken apart, so a leak check would have nothing to tell. */
    remove_folder();
    _exit(counted.misuse ? EXIT_FAILURE : status);
}
