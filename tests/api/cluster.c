/* SPDX-License-Identifier: Apache-2.0 */
/* Cluster specs: reading them, and tasks that find each other. Cases that open a node have a
 * network of their own, so their ports are free. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tensorrail/cluster.h>

#include "cables.h"

#define JOBS "{\"worker\": [\"127.0.0.1:7001\", \"localhost:7002\"], \"ps\": [\"127.0.0.2:7000\"]}"

static void cluster_close(void *cluster)
{
    trl_cluster_close(cluster);
}

/* Leaves only these variables: "NAME=value NAME=value". */
static void environment(const char *variables)
{
    char *copy = strcpy(scratch(strlen(variables) + 1), variables), *rest; /* NOLINT: it fits */
    clearenv();
    for (char *word = strtok_r(copy, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        char *value = strchr(word, '=');
        *value++ = '\0';
        setenv(word, value, 1);
    }
}

/* So that a table of JSON needs no backslashes. */
static const char *quoted(const char *text)
{
    char *copy = scratch(strlen(text) + 1);
    for (size_t i = 0; text[i]; i++)
        copy[i] = text[i] == '\'' ? '"' : text[i];
    return copy;
}

static const char *file_of(const void *bytes, size_t size)
{
    int fd = memfd_create("spec", MFD_CLOEXEC);
    expect_eq(write(fd, bytes, size), size);
    char *path = scratch(32);
    snprintf(path, 32, "/proc/self/fd/%d", fd);
    return path;
}

static int try_read(struct trl_cluster_opts opts)
{
    trl_cluster *cluster = NULL;
    int status = trl_cluster_read(&opts, &cluster);
    expect(!cluster == (status != TRL_OK));
    trl_cluster_close(cluster);
    return status;
}

static trl_cluster *read_spec(struct trl_cluster_opts opts)
{
    trl_cluster *cluster = NULL;
    expect_ok(trl_cluster_read(&opts, &cluster));
    defer(cluster_close, cluster);
    return cluster;
}

#define TRY(...) try_read(TRL_INIT(trl_cluster_opts, __VA_ARGS__))
#define READ_SPEC(...) read_spec(TRL_INIT(trl_cluster_opts, __VA_ARGS__))

static void expect_task(const struct trl_task_info *task, const char *want)
{
    char got[ADDRESS_MAX];
    snprintf(got, sizeof(got), "%s:%d@%s", task->job, task->index, task->address);
    if (strcmp(got, want))
        fail_case("the task is %s, not %s", got, want);
}

static void expect_self(const trl_cluster *cluster, const char *want)
{
    struct trl_task_info task = {.struct_size = sizeof(task)};
    expect_ok(trl_cluster_self(cluster, &task));
    expect_task(&task, want);
}

static void expect_at(const trl_cluster *cluster, const char *job, int position, const char *want)
{
    struct trl_task_info task = {.struct_size = sizeof(task)};
    expect_ok(trl_cluster_task(cluster, job, position, &task));
    expect_task(&task, want);
}

/* ---- Reading -------------------------------------------------------------------------------- */

CASE(cluster_spec_forms, .start = ALONE)
{
    environment("");
    struct trl_task_info task = {.struct_size = sizeof(task)};
    trl_cluster *cluster = READ_SPEC(.json = JOBS);
    expect_eq(trl_cluster_task_count(cluster, NULL), 3);
    expect_eq(trl_cluster_task_count(cluster, "worker"), 2);
    expect_eq(trl_cluster_task_count(cluster, "work"), 0);
    expect_at(cluster, NULL, 0, "ps:0@127.0.0.2:7000");
    expect_at(cluster, "worker", 1, "worker:1@localhost:7002");
    expect_error(trl_cluster_task(cluster, "ps", 1, &task), TRL_EINVAL, "ps");
    expect_error(trl_cluster_task(cluster, NULL, -1, &task), TRL_EINVAL, "-1");
    expect_error(trl_cluster_self(cluster, &task), TRL_EINVAL, "TENSORRAIL_TASK");
    expect_self(READ_SPEC(.json = JOBS, .task = "ps"), "ps:0@127.0.0.2:7000");

    cluster = READ_SPEC(.json = quoted("{'cluster': {'idle': [], 'w\u00f6rker': {'10': "
                                       "'[fe80::1%ib0]:1', '9': 'gpu-1.lan:65535'}},"
                                       " 'task': {'type': 'w\u00f6rker', 'index': '10', 'trial': "
                                       "3}, 'environment': 'cloud'}"));
    expect_at(cluster, NULL, 0, "w\u00f6rker:9@gpu-1.lan:65535");
    expect_self(cluster, "w\u00f6rker:10@[fe80::1%ib0]:1");
    expect_self(READ_SPEC(.json = quoted("{'cluster': " JOBS ", 'task': {'type': 'evaluator'}}")),
                "evaluator:0@");
    expect_at(READ_SPEC(.json = quoted("{'cluster': ['a:1'], 'task': ['b:1']}")), NULL, 1,
              "task:0@b:1");
}

CASE(cluster_spec_sources, .start = ALONE)
{
    environment("");
    expect_error(TRY(.flags = 0), TRL_EINVAL, "TF_CONFIG");
    environment("RANK=0 WORLD_SIZE=1");
    setenv("TF_CONFIG", quoted("{'cluster': " JOBS ", 'task': {'type': 'worker', 'index': 1}}"), 1);
    expect_self(READ_SPEC(.flags = 0), "worker:1@localhost:7002");
    setenv("TENSORRAIL_TASK", "worker:0\r", 1);
    expect_self(READ_SPEC(.flags = 0), "worker:0@127.0.0.1:7001");
    expect_self(READ_SPEC(.task = "ps:0"), "ps:0@127.0.0.2:7000");
    const char *other = quoted("{'worker': ['other:1']}");
    setenv("TENSORRAIL_CLUSTER", file_of(other, strlen(other)), 1);
    expect_self(READ_SPEC(.flags = 0), "worker:0@other:1");

    expect_error(TRY(.file = "/nonexistent/spec.json"), TRL_ESYSTEM, "/nonexistent/spec.json");
    expect_error(TRY(.file = "/"), TRL_ESYSTEM, "directory");
    expect_error(TRY(.file = "/dev/null"), TRL_EINVAL, "/dev/null");
    expect_error(TRY(.file = "/dev/null", .json = JOBS), TRL_EINVAL, "not both");
    expect_error(TRY(.json = JOBS, .flags = 1), TRL_EINVAL, "flags");
    expect_error(trl_cluster_read(NULL, NULL), TRL_EINVAL, "NULL");
    expect_error(trl_cluster_task_count(NULL, NULL), TRL_EINVAL, "NULL");
}

CASE(cluster_spec_as_windows_saves_it, .start = ALONE)
{
    static const char utf8[] = "\xef\xbb\xbf{\r\n  \"ps\": [\"a:1\"]\r\n}\r\n";
    static const uint16_t utf16[] = u"\ufeff{\r\n  \"ps\": [\"a:1\"]\r\n}\r\n";
    environment("");
    expect_at(READ_SPEC(.json = utf8), NULL, 0, "ps:0@a:1");
    expect_at(READ_SPEC(.file = file_of(utf8, sizeof(utf8) - 1)), NULL, 0, "ps:0@a:1");
    expect_at(READ_SPEC(.file = file_of(utf16, sizeof(utf16) - 2)), NULL, 0, "ps:0@a:1");
    expect_error(TRY(.file = file_of(utf16, 7)), TRL_EINVAL, "UTF-8");
}

CASE(cluster_spec_errors_name_the_entry, .start = ALONE)
{
    static const char *const bad[][3] = {
        {"{'w': ['a:1', 'b']}", "w:1", "HOST:PORT"},
        {"{'w': ['a:1', 'b:65536']}", "w:1", "port"},
        {"{'w': ['a:0']}", "w:0", "port 0"},
        {"{'w': ['a:http']}", "w:0", "port"},
        {"{'w': {'7': '::1:80'}}", "w:7", "brackets"},
        {"{'w': ['[nope]:80']}", "w:0", "[nope]:80"},
        {"{'w': ['10.0.0.256:80']}", "w:0", "10.0.0.256"},
        {"{'w': [' a:80']}", "w:0", "host"},
        {"{'w': ['0.0.0.0:80']}", "w:0", "dial"},
        {"{'w': ['[::]:80']}", "w:0", "dial"},
        {"{'w': ['grpc://a:80']}", "w:0", "scheme"},
        {"{'w': ['a:1', null]}", "w:1", "string"},
        {"{'w': {'x': 'a:1'}}", "w:x", "index"},
        {"{'w': {'2147483648': 'a:1'}}", "w:2147483648", "index"},
        {"{'w': {'1': 'a:1', '01': 'b:1'}}", "w:1", "twice"},
        {"{'ps': ['A:1'], 'w': ['b:1', 'a:1']}", "ps:0 and w:1", "own port"},
        {"{'w': 'a:1'}", "w: ", "list"},
        {"{'\\u001b[2J': ['a:1']}", "?[2J", "printable"},
        {"{'ps': ['a'], 'w': ['a:1', 'b:x', 3]}", "ps:0", "also bad: w:1, w:2"},
        {"{'w': [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}", "w:0", "w:7 and 2 more"},
        {"{'w': ['a:1'],\n'w': ['b:1']}", "line 2", "duplicate"},
        {"{'w': ['a:1',]}", "line 1, column 14", "JSON"},
        {"{'w': []}", "no tasks", "HOST:PORT"},
        {"['a:1']", "no jobs", "HOST:PORT"},
        {"{'task': {'type': 'w'}}", "\"task\"", "\"cluster\""},
        {"{'cluster': " JOBS ", 'task': {'type': 'worker', 'index': 2}}", "worker:2", "0 to 1"},
        {"{'cluster': " JOBS ", 'task': {'type': 'chief', 'index': 0}}", "chief", "ps, worker"},
        {"{'cluster': " JOBS ", 'task': {'type': 'worker'}}", "worker", "index"},
        {"{'cluster': " JOBS ", 'task': {'type': 'ps', 'index': 4294967296}}", "task", "form"},
    };
    environment("");
    for (size_t i = 0; i < COUNT(bad); i++) {
        note("%s", bad[i][0]);
        expect_error(TRY(.json = quoted(bad[i][0])), TRL_EINVAL, bad[i][1]);
        expect_text(trl_last_error(), bad[i][2]);
    }
    expect_error(TRY(.json = quoted("{'w': ['a:1/0123abcd']}")), TRL_EINVAL, "token");
    expect(!strstr(trl_last_error(), "0123abcd"));
    expect_error(TRY(.json = JOBS, .task = "worker:5"), TRL_EINVAL, "no task worker:5");
    expect_error(TRY(.json = JOBS, .task = "worker:-1"), TRL_EINVAL, "worker:-1");
}

CASE(cluster_spec_limits, .start = ALONE)
{
    environment("");
    char *json = scratch(TRL_SPEC_MAX + 2), *at = json + sprintf(json, "{\"w\": [\"h0:1\"");
    for (int i = 1; i < TRL_TASKS_MAX; i++)
        at += sprintf(at, ", \"h%d:1\"", i);
    sprintf(at, "]}");
    expect_at(READ_SPEC(.json = json), "w", TRL_TASKS_MAX - 1, "w:65535@h65535:1");
    sprintf(at, ", \"last:1\"]}");
    expect_error(TRY(.json = json), TRL_ELIMIT, "at most 65536");
    expect_error(TRY(.json = memset(json, ' ', TRL_SPEC_MAX + 1)), TRL_ELIMIT, "16 MiB");
    expect_error(TRY(.file = "/dev/zero"), TRL_ELIMIT, "16 MiB");
    sprintf(json, "{\"%0*d\": [\"a:1\"]}", TRL_JOB_NAME_MAX, 0);
    expect_ok(TRY(.json = json));
    sprintf(json, "{\"%0*d\": [\"a:1\"]}", TRL_JOB_NAME_MAX + 1, 0);
    expect_error(TRY(.json = json), TRL_EINVAL, "63 bytes");
}

CASE(cluster_launcher_errors, .start = ALONE)
{
    static const char *const bad[][2] = {
        {"WORLD_SIZE=2", "RANK is not set"},
        {"RANK=2 WORLD_SIZE=2", "RANK is \"2\""},
        {"RANK=0 WORLD_SIZE=65537", "WORLD_SIZE"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=x", "MASTER_PORT"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=0.0.0.0", "MASTER_ADDR"},
        {"RANK=0 WORLD_SIZE=2 TENSORRAIL_DIRECTORY=a", "TENSORRAIL_DIRECTORY"},
        {"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2",
         "MASTER_ADDR="},
        {"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=a[1-", "SLURM_STEP_NODELIST"},
        {"SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_NODELIST=a", "srun"},
        {"RANK=0 WORLD_SIZE=1 TENSORRAIL_TASK=evaluator", "no job"},
    };
    for (size_t i = 0; i < COUNT(bad); i++) {
        note("%s", bad[i][0]);
        environment(bad[i][0]);
        expect_error(TRY(.flags = 0), TRL_EINVAL, bad[i][1]);
    }
}

/* ---- Connecting ----------------------------------------------------------------------------- */

static int try_open(struct side *s, trl_cluster *cluster, const char *secret)
{
    return trl_cluster_open(
        cluster,
        &TRL_INIT(trl_node_opts, .rails = s->rails, .settings = s->settings, .secret = secret),
        &s->node);
}

static trl_cluster *open_task(struct side *s, const char *json, const char *task)
{
    trl_cluster *cluster = READ_SPEC(.json = json, .task = task);
    expect_ok(try_open(s, cluster, "sesame"));
    return cluster;
}

static int try_task(trl_cluster *cluster, const char *job, int index, int64_t timeout)
{
    trl_peer *peer = NULL;
    int status = trl_cluster_connect(cluster, job, index, timeout, &peer, NULL);
    expect(!peer == (status != TRL_OK));
    trl_peer_release(peer);
    return status;
}

/* Tells the task its own index, which expect_greeting checks. Returns the connection. */
static trl_peer *greet(trl_cluster *cluster, const char *job, int index, uint32_t want_restarts)
{
    trl_peer *peer = NULL;
    uint32_t restarts = UINT32_MAX;
    expect_ok(trl_cluster_connect(cluster, job, index, PATIENCE, &peer, &restarts));
    defer(peer_release, peer);
    expect_eq(restarts, want_restarts);
    expect_ok(trl_notify(peer, &index, sizeof(index), NULL, NULL));
    return peer;
}

static void expect_greeting(trl_node *node, int index)
{
    int got = -1;
    expect_eq(trl_next_notification(node, &got, sizeof(got), NULL, PATIENCE), sizeof(got));
    expect_eq(got, index);
}

/* `launcher` ends with the name of the rank's variable. */
static trl_cluster *open_rank(struct side *s, const char *launcher, int rank)
{
    char variables[256];
    snprintf(variables, sizeof(variables), "%s=%d", launcher, rank);
    environment(variables);
    return open_task(s, NULL, NULL);
}

#define TORCHRUN(size) "MASTER_ADDR=localhost MASTER_PORT=7000 WORLD_SIZE=" #size " RANK"

CASE(cluster_opening, .start = ALONE, .own_network = true)
{
    environment("");
    expect_error(try_open(s, READ_SPEC(.json = JOBS), "sesame"), TRL_EINVAL, "which task");
    trl_cluster *cluster = READ_SPEC(.json = JOBS, .task = "ps");
    expect_error(try_task(cluster, "ps", 0, 0), TRL_EINVAL, "trl_cluster_open");
    expect_error(try_open(s, cluster, NULL), TRL_EINVAL, "TENSORRAIL_SECRET");
    setenv("TENSORRAIL_SECRET", "sesame", 1);
    expect_ok(trl_cluster_open(cluster, NULL, &s->node));
    expect(!strcmp(trl_node_address(s->node), "127.0.0.2:7000"));
    expect_error(try_open(s, cluster, NULL), TRL_EINVAL, "already");
    expect_error(try_open(s, READ_SPEC(.json = JOBS, .task = "ps"), NULL), TRL_ESYSTEM,
                 "ps:0: cannot listen on 127.0.0.2:7000");
    greet(cluster, "ps", 0, 0);
    expect_greeting(s->node, 0);
    expect_error(try_task(cluster, "worker", 2, PATIENCE), TRL_EINVAL, "no task worker:2");
    expect_error(try_task(cluster, "chief", 0, PATIENCE), TRL_EINVAL, "no job \"chief\"");
    expect_error(try_task(cluster, "ps", 0, -2), TRL_EINVAL, "timeout");

    expect_ok(try_task(open_task(s, JOBS, "evaluator"), "ps", 0, PATIENCE));
    trl_cluster *stranger = READ_SPEC(.json = JOBS, .task = "worker:0");
    expect_ok(try_open(s, stranger, "other"));
    expect_error(try_task(stranger, "ps", 0, TRL_FOREVER), TRL_EAUTH, "ps:0");
}

CASE(cluster_checks_which_task_answers, .start = APART, .own_network = true)
{
    trl_peer *peer = NULL;
    environment("");
    if (!s->client) {
        trl_node *plain = NULL;
        expect_ok(trl_node_open(
            &TRL_INIT(trl_node_opts, .listen = "127.0.0.2:7000", .secret = "sesame"), &plain));
        defer(node_close, plain);
        expect_ok(trl_node_start(plain));
        open_task(s, JOBS, "worker:0");
        meet();
        meet();
        expect_status(trl_accept(s->node, 0, &peer), TRL_EAGAIN);
        return;
    }
    meet();
    trl_cluster *swapped = open_task(
        s, quoted("{'worker': ['127.0.0.1:7002', '127.0.0.1:7001'], 'ps': ['127.0.0.2:7000']}"),
        "evaluator");
    expect_error(try_task(swapped, "worker", 1, TRL_FOREVER), TRL_EINVAL, "there is worker:0");
    /* A node outside the cluster claims no name. */
    expect_ok(try_task(swapped, "ps", 0, PATIENCE));
    trl_cluster *renamed = open_task(s, quoted("{'chief': ['127.0.0.1:7001']}"), "evaluator");
    expect_error(try_task(renamed, "chief", 0, PATIENCE), TRL_EINVAL, "there is worker:0");
    meet();
}

CASE(cluster_in_a_forked_child, .start = ALONE, .own_network = true)
{
    trl_cluster *cluster = open_rank(s, TORCHRUN(1), 0);
    int status = -1;
    pid_t child = fork();
    if (!child) {
        status = try_task(cluster, "worker", 0, PATIENCE);
        trl_cluster_close(cluster);
        _exit(status != TRL_EFORKED);
    }
    expect(waitpid(child, &status, 0) == child && !status);
    expect_ok(try_task(cluster, "worker", 0, PATIENCE));
}

struct crowd {
    trl_cluster *cluster;
    trl_node *node;
    uint64_t ids[4];
};

static void connect_early(void *context, unsigned index)
{
    struct crowd *crowd = context;
    crowd->ids[index] = trl_peer_id(greet(crowd->cluster, "worker", 1, 0));
}

CASE(cluster_tasks_start_in_any_order, .start = APART, .own_network = true)
{
    struct crowd crowd = {0};
    environment("");
    if (s->client) {
        crowd.cluster = open_task(s, JOBS, "ps");
        expect_error(try_task(crowd.cluster, "worker", 1, MOMENT), TRL_EDEADLINE, "worker:1");
        expect_text(trl_last_error(), ":7002");
        meet();
        in_threads(COUNT(crowd.ids), connect_early, &crowd);
        for (size_t i = 1; i < COUNT(crowd.ids); i++)
            expect_eq(crowd.ids[i], crowd.ids[0]);
        expect_greeting(s->node, 0);
    } else {
        meet();
        nap(MOMENT);
        greet(open_task(s, JOBS, "worker:1"), "ps", 0, 0);
        for (size_t i = 0; i < COUNT(crowd.ids); i++)
            expect_greeting(s->node, 1);
    }
}

static void connect_or_stop(void *context, unsigned index)
{
    struct crowd *crowd = context;
    if (index) {
        expect_error(try_task(crowd->cluster, "worker", 1, TRL_FOREVER), TRL_ESTOPPED, "stop");
        return;
    }
    nap(MOMENT);
    expect_error(try_task(crowd->cluster, "worker", 1, MOMENT), TRL_EDEADLINE, "worker:1");
    trl_node_stop(crowd->node);
}

CASE(cluster_connect_ends_with_the_node, .start = ALONE, .own_network = true)
{
    environment("");
    struct crowd crowd = {.cluster = open_task(s, JOBS, "ps")};
    crowd.node = s->node;
    in_threads(3, connect_or_stop, &crowd);
}

/* The server is the task `index`. */
static void outlive(struct side *s, trl_cluster *cluster, int index)
{
    char word = 0;
    if (!s->client) {
        expect_greeting(s->node, index);
        tell(&word, 1);
        if (s->life)
            return;
        expect_greeting(s->node, index);
        tell(&word, 1);
        await_death();
    }
    trl_peer *first = greet(cluster, "worker", index, 0);
    hear(&word, 1);
    trl_peer_disconnect(first);
    trl_peer *second = greet(cluster, "worker", index, 0);
    expect(trl_peer_id(second) != trl_peer_id(first));
    hear(&word, 1);
    restart_other();
    eventually(trl_peer_wait(second, 0) == TRL_EPEERLOST);
    greet(cluster, "worker", index, 1);
    hear(&word, 1);
}

CASE(cluster_task_restarts, .start = APART, .own_network = true)
{
    environment("");
    outlive(s, open_task(s, JOBS, s->client ? "ps" : "worker:1"), 1);
}

CASE(cluster_rank_restarts, .start = APART, .own_network = true)
{
    outlive(s, open_rank(s, TORCHRUN(2), !s->client), 1);
}

CASE(cluster_rank_zero_restarts, .start = APART, .own_network = true)
{
    trl_cluster *cluster = open_rank(s, TORCHRUN(2), s->client);
    outlive(s, cluster, 0);
    /* Its new directory has learnt of the other rank. */
    if (s->client)
        expect_greeting(s->node, 1);
    else
        greet(cluster, "worker", 1, 0);
}

CASE(cluster_ranks_of_each_launcher, .start = APART, .own_network = true)
{
    static const char *const launchers[] = {
        "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 " TORCHRUN(2),
        "MASTER_ADDR=127.0.0.3\r WORLD_SIZE=2\r RANK",
        "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_NAMESPACE=prterun-1@1 "
        "OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK",
        "SLURM_JOB_ID=7 SLURM_STEP_NODELIST=127.0.[1-2].[5,7-9],other SLURM_STEP_NUM_TASKS=2 "
        "SLURM_PROCID",
        /* Not plainly loopback, so both listen on a wildcard, as across machines. */
        "MASTER_ADDR=0x7f000001 MASTER_PORT=7100 WORLD_SIZE=2 RANK",
    };
    for (size_t i = 0; i < COUNT(launchers); i++) {
        note("%s", launchers[i]);
        /* Either rank comes first, in turn. */
        if (s->client == i % 2)
            nap(MOMENT);
        trl_cluster *cluster = open_rank(s, launchers[i], s->client);
        expect_self(cluster, s->client ? "worker:1@" : "worker:0@");
        expect_eq(trl_cluster_task_count(cluster, "worker"), 2);
        greet(cluster, "worker", !s->client, 0);
        expect_greeting(s->node, s->client);

        /* Only the other rank's own connection is the user's to see. */
        trl_peer *peer = NULL;
        expect_ok(trl_accept(s->node, PATIENCE, &peer));
        trl_peer_release(peer);
        expect_status(trl_accept(s->node, 0, &peer), TRL_EAGAIN);
        meet();
    }
}

CASE(cluster_rank_zero_serves_until_the_others_leave, .start = APART, .own_network = true)
{
    if (s->client) {
        trl_cluster *cluster = NULL;
        environment(TORCHRUN(3) "=0");
        expect_ok(trl_cluster_read(NULL, &cluster));
        expect_ok(try_open(s, cluster, "sesame"));
        expect_error(try_task(cluster, "worker", 2, MOMENT), TRL_EDEADLINE, "not joined");
        meet();
        trl_cluster_close(cluster);
        return;
    }
    trl_cluster *ranks[2] = {0};
    meet();
    nap(MOMENT);
    environment(TORCHRUN(3) "=1");
    for (int i = 0; i < 2; i++) {
        expect_ok(trl_cluster_read(&TRL_INIT(trl_cluster_opts, .task = i ? "worker:2" : NULL),
                                   &ranks[i]));
        expect_ok(try_open(s, ranks[i], "sesame"));
    }
    greet(ranks[0], "worker", 2, 0);
    expect_greeting(s->node, 2);
    trl_cluster_close(ranks[0]);
    trl_cluster_close(ranks[1]);
}

CASE(cluster_ranks_that_disagree, .start = ALONE, .own_network = true)
{
    trl_cluster *early = open_rank(s, TORCHRUN(3), 1);
    expect_error(try_task(early, "worker", 0, MOMENT), TRL_EDEADLINE, "localhost:7001");
    open_rank(s, TORCHRUN(2), 0);
    trl_node_stop(s->node);
    expect_error(try_open(s, READ_SPEC(.flags = 0), "sesame"), TRL_ESYSTEM, "TENSORRAIL_DIRECTORY");
    expect_error(try_task(early, "worker", 0, PATIENCE), TRL_EINVAL, "has 2 ranks");
    trl_cluster *stranger = READ_SPEC(.task = "worker:1");
    expect_ok(try_open(s, stranger, "other"));
    expect_error(try_task(stranger, "worker", 0, PATIENCE), TRL_EAUTH, "secret");
}

CASE(cluster_rank_of_another_run, .start = ALONE, .own_network = true)
{
    trl_cluster *zero = open_rank(s, "TORCHELASTIC_RUN_ID=ours " TORCHRUN(2), 0);
    trl_node *own = s->node;
    trl_cluster *stranger = open_rank(s, "TORCHELASTIC_RUN_ID=theirs " TORCHRUN(2), 1);
    expect_error(try_task(stranger, "worker", 0, PATIENCE), TRL_EINVAL, "another run");
    expect_error(try_task(zero, "worker", 1, MOMENT), TRL_EDEADLINE, "not joined");
    open_rank(s, TORCHRUN(2), 1);
    greet(zero, "worker", 1, 0);
    expect_greeting(s->node, 1);
    trl_node_stop(own);
}

CASE(cluster_rank_is_not_whoever_has_its_port, .start = ALONE, .own_network = true)
{
    struct trl_node_opts opts =
        TRL_INIT(trl_node_opts, .listen = "127.0.0.1:7005", .secret = "sesame");
    trl_cluster *zero = open_rank(s, TORCHRUN(2), 0), *one = READ_SPEC(.task = "worker:1");
    trl_node *node = NULL, *squatter = NULL;
    expect_ok(trl_cluster_open(one, &opts, &node));
    trl_peer *peer = greet(zero, "worker", 1, 0);
    trl_peer_disconnect(peer);
    trl_node_stop(node);
    expect_ok(trl_node_open(&opts, &squatter));
    defer(node_close, squatter);
    expect_ok(trl_node_start(squatter));
    eventually(try_task(zero, "worker", 1, 4 * MOMENT) == TRL_EDEADLINE &&
               strstr(trl_last_error(), "has left"));
}

CASE(cluster_across_two_hosts, .start = APART, .own_network = true)
{
    /* Rank 0 is the server. In the second run it resolves its own name to loopback, as on
     * Debian. */
    const char *const runs[] = {
        "MASTER_ADDR=10.0.1.2 MASTER_PORT=7000 WORLD_SIZE=2 RANK",
        s->client ? "MASTER_ADDR=10.0.1.2 MASTER_PORT=7100 WORLD_SIZE=2 RANK"
                  : "MASTER_ADDR=0x7f000101 MASTER_PORT=7100 WORLD_SIZE=2 RANK",
    };
    cables_lay(s);
    s->rails = "tcp";
    for (size_t i = 0; i < COUNT(runs); i++) {
        greet(open_rank(s, runs[i], s->client), "worker", !s->client, 0);
        expect_greeting(s->node, s->client);
    }
    /* The first is a name to the library, and needs no DNS. */
    greet(open_task(s, quoted("{'w': ['0x0a000102:7200', '10.0.0.1:7200']}"),
                    s->client ? "w:1" : "w:0"),
          "w", !s->client, 0);
    expect_greeting(s->node, s->client);
}

CASE(cluster_rank_is_dialled_where_it_advertises, .start = APART, .own_network = true)
{
    cables_lay(s);
    s->rails = "tcp";
    s->settings = s->client ? "advertise=10.0.0.1" : "advertise=10.0.0.2";
    trl_cluster *cluster =
        open_rank(s, "PATH=/usr/bin:/bin MASTER_ADDR=10.0.1.2 WORLD_SIZE=2 RANK", s->client);
    greet(cluster, "worker", !s->client, 0);
    expect_greeting(s->node, s->client);
    expect(run_shell("ss -Htn dst 10.0.0.%d | grep -q .", 1 + s->client));
    meet();
}

CASE(cluster_on_a_link_local_cable, .start = APART, .own_network = true)
{
    /* The cable has another name and another index on each host. */
    const char *name = s->client ? "left" : "right";
    char launcher[128];
    pid_t own = getpid(), other;
    cables_lay(s);
    tell(&own, sizeof(own));
    hear(&other, sizeof(other));
    if (s->client)
        expect(run_shell("ip link add left index 50 type veth peer name right index 51 netns %d",
                         other));
    meet();
    if (!run_shell("ip link set %s addrgenmode none up && ip addr add fe80::%d/64 dev %s nodad",
                   name, 1 + s->client, name))
        skip_case("this kernel has no IPv6");
    meet();
    s->rails = "tcp";
    snprintf(launcher, sizeof(launcher), "MASTER_ADDR=fe80::1%%%s WORLD_SIZE=2 RANK", name);
    greet(open_rank(s, launcher, s->client), "worker", !s->client, 0);
    expect_greeting(s->node, s->client);
    meet();
}
