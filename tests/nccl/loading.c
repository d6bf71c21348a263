/* SPDX-License-Identifier: Apache-2.0 */
/* Symbols, init and finalize, unloading, and exit. */
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

#include "proxy.h"

CASE(every_version_is_a_data_symbol, .start = ALONE)
{
    for (int wanted = OLDEST; wanted <= NEWEST; wanted++) {
        void *library = net_open(wanted);
        const struct nccl_net_v12 *newest = (const void *)net();
        const ElfW(Sym) * symbol;
        Dl_info info;
        expect(dladdr1(net(), &info, (void **)&symbol, RTLD_DL_SYMENT));
        expect_eq(ELF64_ST_TYPE(symbol->st_info), STT_OBJECT);
        expect(!strcasecmp(net()->name, "tensorrail"));
        expect(net()->register_dmabuf && net()->flush);
        /* irecvConsumed would be given requests that test has retired. */
        expect(version < 7 || !newest->consumed);
        expect(version < 9 || newest->fuse);
        expect(version < 11 || newest->finalize);
        /* NCCL would use a tuner here without being asked to. */
        for (int tuner = 1; tuner <= 6; tuner++) {
            char name[32];
            snprintf(name, sizeof(name), "ncclTunerPlugin_v%d", tuner);
            expect(!dlsym(library, name));
        }
        net_close();
    }
}

static void expect_failed_init(const char *name, const char *value, const char *words)
{
    const char *set = getenv(name);
    char *old = strdup(set ? set : "");
    setenv(name, value, 1);
    expect(net_init() != NCCL_OK);
    expect(logged(NCCL_WARN, words));
    expect_eq(net_devices(), 0);
    net_finalize();
    setenv(name, old, 1);
    free(old);
}

/* NCCL itself falls back with no more than an INFO line. */
CASE(a_failed_init_warns_of_its_cause, .start = ALONE)
{
    net_configure(s);
    for (int wanted = OLDEST; wanted <= NEWEST; wanted += s->scale == SCALE_TINY ? 6 : 1) {
        net_open(wanted);
        expect_failed_init("TENSORRAIL_RAILS", "pigeon%s%n", "unknown rail \"pigeon%s%n\"");
        expect_failed_init("TENSORRAIL_RAILS", "shm", "network rail");
        expect_failed_init("NCCL_SOCKET_IFNAME", "absent", "NCCL_SOCKET_IFNAME=absent");
        expect_failed_init("TENSORRAIL_TIMEOUT", "soon", "soon");
        expect_eq(net_init(), NCCL_OK);
        expect(logged(NCCL_INFO, "device 0"));
        net_unload();
    }
}

/* A ring of one rank. Both links are left open. */
static void talk_to_self(struct side *s, struct link **from, struct link **to)
{
    char handle[NCCL_HANDLE_SIZE];
    void *listener;
    *from = link_new(s, scaled(s, 8 * MIB));
    *to = link_new(s, scaled(s, 8 * MIB));
    (*from)->sends = true;
    (*to)->sends = false;
    expect_eq(net_listen(0, handle, &listener), NCCL_OK);
    for (int64_t limit = now() + PATIENCE; !(*from)->comm || !(*to)->comm; sched_yield()) {
        expect((*from)->comm || !net_connect(0, handle, &(*from)->comm));
        expect((*to)->comm || !net_accept(listener, &(*to)->comm));
        expect(now() < limit);
    }
    expect_eq(net()->close_listener(listener), NCCL_OK);
    link_register(*from);
    link_register(*to);
    struct flow out = {.link = *from, .count = 10}, in = {.link = *to, .count = 10};
    spin_until(flow_runs(&out) + flow_runs(&in) == 0);
}

CASE(one_thread_connects_to_itself, .start = ALONE)
{
    EACH_VERSION_FROM (OLDEST) {
        struct link *from, *to;
        talk_to_self(s, &from, &to);
        link_close(from);
        link_close(to);
    }
}

static void use_and_close(struct side *s)
{
    struct link *from, *to;
    talk_to_self(s, &from, &to);
    post_receive(to, 0, 64);
    link_close(to);
    link_close(from);
}

CASE(unloading_leaves_nothing_behind, .start = ALONE)
{
    /* The first use of a rail may load libraries that keep descriptors of their own. */
    net_load(s, OLDEST);
    use_and_close(s);
    net_unload();
    nap(MOMENT);
    int threads = census("task"), descriptors = census("fd");
    EACH_VERSION_FROM (OLDEST)
        use_and_close(s);
    expect(!net_is_mapped());
    eventually(census("task") <= threads);
    expect_eq(census("fd"), descriptors);
}

/* An abort can leave comms open. To end their threads under the loader's lock could deadlock. */
CASE(unloading_waits_for_what_is_left_open, .start = ALONE)
{
    struct link *from, *to;
    net_load(s, NEWEST);
    talk_to_self(s, &from, &to);
    net_unload();
    expect(net_is_mapped());
    net_load(s, NEWEST);
    struct flow out = {.link = from, .count = 10}, in = {.link = to, .count = 10};
    spin_until(flow_runs(&out) + flow_runs(&in) == 0);
    link_close(to);
    link_close(from);
    net_unload();
    expect(!net_is_mapped());
}

/* Opens and closes a node, which warns of this variable. */
static void draw_a_warning(const char *variable)
{
    trl_node *node = NULL;
    setenv(variable, "1", 1);
    expect_ok(trl_node_open(&TRL_INIT(trl_node_opts, .rails = "tcp"), &node));
    trl_node_close(node);
    unsetenv(variable);
}

/* A trainer in Python takes the log, and then NCCL loads the plugin. */
CASE(the_program_keeps_its_log, .start = ALONE)
{
    struct link *from, *to;
    warnings_keep();
    net_load(s, NEWEST);
    talk_to_self(s, &from, &to);
    draw_a_warning("TENSORRAIL_WHILE_LOADED");
    link_close(to);
    link_close(from);
    net_unload();
    draw_a_warning("TENSORRAIL_ONCE_UNLOADED");
    eventually(warnings_with("WHILE_LOADED") == 1 && warnings_with("ONCE_UNLOADED") == 1);
}

CASE(the_plugin_answers_to_the_names_of_aws, .start = ALONE)
{
    static const char *const names[][2] = {
        {"aws libfabric", "AWS Libfabric"}, {"OFI", "OFI"}, {"IB", "Tensorrail"}};
    for (size_t i = 0; i < COUNT(names); i++) {
        setenv("NCCL_NET", names[i][0], 1);
        net_open(NEWEST);
        expect(!strcmp(net()->name, names[i][1]));
        net_close();
    }
}

CASE(finalize_ends_only_its_own_communicator, .start = APART)
{
    EACH_VERSION_FROM (11) {
        void *first = context;
        expect_eq(net_init(), NCCL_OK);
        void *second = context;
        struct link *link = link_open(s, 64 * KIB);
        context = first;
        net_finalize();
        flow_through(link, 10);
        meet();

        /* With the last comm the threads end, and a later init finds the same devices. */
        int devices = net_devices(), threads = census("task");
        link_close(link);
        context = second;
        net_finalize();
        eventually(census("task") < threads);
        expect_eq(net_init(), NCCL_OK);
        expect_eq(net_devices(), devices);
        link_connect(link);
        flow_through(link, 10);
        link_close(link);
    }
}

/* The C library flushes its streams last of all, after every destructor. */
static ssize_t test_at_exit(void *request, const char *data, size_t size)
{
    bool done;
    (void)data;
    expect_eq(net_test(request, &done, NULL), NCCL_OK);
    return (ssize_t)size;
}

/* Most jobs exit with their communicators open, and NCCL's threads still calling. */
CASE(exit_leaves_comms_usable, .start = ALONE)
{
    struct link *from, *to;
    net_load(s, NEWEST);
    talk_to_self(s, &from, &to);
    FILE *last =
        fopencookie(post_receive(to, 0, 0), "w", (cookie_io_functions_t){.write = test_at_exit});
    expect(last && fputc('x', last) == 'x');
}
