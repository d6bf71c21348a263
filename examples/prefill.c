/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A decoder asks a prefill server, by RPC, to write a prompt's KV blocks into pages of its cache.
 * One request stalls. The decoder aborts it and gives its pages to the next, and the stalled
 * request's late write cannot touch them.
 *
 *     cc prefill.c $(pkg-config --cflags --libs tensorrail) -pthread -o prefill && ./prefill
 *     ./prefill cuda:0    # with both caches on a GPU
 */
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tensorrail/rpc.h>

#define LAYERS 4
#define PAGES 16 /* in each layer of the decoder's cache */
#define PROMPT_PAGES 3
#define PAGE_BYTES UINT64_C(65536)
#define STALLED 2 /* the request that stalls after its first layer */

/* The body of a call. */
struct job {
    int id;
    int pages[PROMPT_PAGES];
    int ticket_size;
    char ticket[TRL_TICKET_MAX];
};

static struct trl_region_opts memory = {.struct_size = sizeof(memory)};
static trl_node *node;
static trl_rpc *rpc;

static int check(int status)
{
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", trl_status_name(status), trl_last_error());
        exit(EXIT_FAILURE);
    }
    return status;
}

/* Stands in for the model. */
static void compute_page(const struct job *job, int layer, int i, char *page)
{
    memset(page, (job->id * LAYERS + layer) * PROMPT_PAGES + i, PAGE_BYTES);
}

static uint64_t offset_in_cache(const struct job *job, int layer, int i)
{
    return (layer * PAGES + job->pages[i]) * PAGE_BYTES;
}

/* ---- The prefill server --------------------------------------------------------------------- */

static sem_t pages_reused, stall_over;

/* One op scatters a layer's blocks, and then tells the decoder whose they were. */
static int write_layer(trl_peer *decoder, const struct job *job, int layer, trl_region *kv)
{
    struct trl_block blocks[PROMPT_PAGES];
    char page[PAGE_BYTES];
    for (int i = 0; i < PROMPT_PAGES; i++) {
        compute_page(job, layer, i, page);
        check(trl_region_store(kv, i * PAGE_BYTES, page, PAGE_BYTES));
        blocks[i] = (struct trl_block){i * PAGE_BYTES, offset_in_cache(job, layer, i), PAGE_BYTES};
    }
    struct trl_transfer transfer =
        TRL_INIT(trl_transfer, .region = kv, .ticket = job->ticket, .ticket_size = job->ticket_size,
                 .blocks = blocks, .block_count = PROMPT_PAGES, .notify = &job->id,
                 .notify_size = sizeof(job->id));
    trl_op *op;
    int status = trl_write(decoder, &transfer, NULL, &op);
    return status ? status : trl_op_finish(op, NULL);
}

/* A good handler stops once its call is cancelled. This one goes on, at the worst moment. */
static void stall(trl_call *call)
{
    printf("prefill: request %d is %s\n", STALLED,
           trl_status_name(trl_call_wait(call, TRL_FOREVER)));
    sem_wait(&pages_reused);
}

static void prefill(void *user, trl_call *call)
{
    size_t size;
    const struct job *job = trl_parcel_body(trl_call_request(call), &size);
    (void)user;
    if (size != sizeof(*job) || (size_t)job->ticket_size > TRL_TICKET_MAX) {
        trl_call_fail(call, 1, "the body is not a job");
        return;
    }
    trl_peer *decoder = NULL;
    trl_region *kv;
    check(trl_region_alloc(node, PROMPT_PAGES * PAGE_BYTES, &memory, &kv));
    int id = job->id, status = trl_peer_find(node, trl_call_peer_id(call), &decoder);
    for (int layer = 0; layer < LAYERS && !status; layer++) {
        if (id == STALLED && layer == 1)
            stall(call);
        status = write_layer(decoder, job, layer, kv);
    }
    printf("prefill: the writes of request %d: %s\n", id, trl_status_name(status));
    if (status)
        trl_call_fail(call, 2, trl_status_name(status));
    else
        trl_call_reply(call, NULL, NULL, NULL);
    trl_region_release(kv);
    trl_peer_release(decoder);
    if (id >= STALLED)
        sem_post(id == STALLED ? &stall_over : &pages_reused);
}

static void serve(int pipe_fd)
{
    sem_init(&pages_reused, 0, 0);
    sem_init(&stall_over, 0, 0);
    check(trl_rpc_serve(rpc, &TRL_INIT(trl_method, .name = "prefill", .handler = prefill)));
    check(trl_rpc_start(rpc));
    dprintf(pipe_fd, "%s", trl_node_address(node));
    sem_wait(&stall_over);
    check(trl_rpc_drain(rpc, 30 * TRL_SEC));
}

/* ---- The decoder ---------------------------------------------------------------------------- */

static void request(trl_peer *server, trl_region *cache, struct job *job)
{
    /* Each request has a grant of its own, so that it can be cut off alone. */
    trl_grant *grant;
    check(trl_grant_create(cache, &TRL_INIT(trl_grant_opts, .access = TRL_WRITE, .peer = server),
                           &grant));
    job->ticket_size = check(trl_grant_ticket(grant, job->ticket, sizeof(job->ticket)));
    struct trl_payload body = TRL_INIT(trl_payload, .body = job, .body_size = sizeof(*job));
    trl_op *call;
    check(trl_rpc_call(
        rpc, &TRL_INIT(trl_request, .peer = server, .method = "prefill", .payload = &body), NULL,
        &call));

    /* A real decoder would start on each layer as it lands. */
    for (int id, layer = 0; layer < (job->id == STALLED ? 1 : LAYERS); layer++)
        check(trl_next_notification(node, &id, sizeof(id), NULL, 30 * TRL_SEC));
    if (job->id == STALLED)
        trl_op_cancel(call);
    printf("decoder: request %d: %s\n", job->id, trl_status_name(trl_op_finish(call, NULL)));
    /* Cancelling only asks. It is this that makes the pages safe to reuse. */
    trl_grant_revoke(grant);
}

static int is_intact(trl_region *cache, const struct job *job)
{
    static char got[PAGE_BYTES], want[PAGE_BYTES];
    int intact = 1;
    for (int layer = 0; layer < LAYERS; layer++) {
        for (int i = 0; i < PROMPT_PAGES; i++) {
            compute_page(job, layer, i, want);
            check(trl_region_load(cache, offset_in_cache(job, layer, i), got, PAGE_BYTES));
            intact &= !memcmp(got, want, PAGE_BYTES);
        }
    }
    printf("decoder: the pages of request %d are %s\n", job->id, intact ? "intact" : "damaged");
    return intact;
}

static int decode(int pipe_fd)
{
    struct job jobs[] = {{.id = 1, .pages = {9, 2, 14}},
                         {.id = STALLED, .pages = {5, 11, 0}},
                         {.id = 3, .pages = {0, 5, 11}}};
    char address[256] = "";
    if (read(pipe_fd, address, sizeof(address) - 1) <= 0)
        return EXIT_FAILURE;
    trl_peer *server;
    trl_region *cache;
    check(trl_connect(node, address, 30 * TRL_SEC, &server));
    check(trl_region_alloc(node, PAGE_BYTES * PAGES * LAYERS, &memory, &cache));
    for (int i = 0; i < 3; i++)
        request(server, cache, &jobs[i]);

    /* The server exits once it has tried the late write. */
    int failed = 1;
    wait(&failed);
    failed |= !is_intact(cache, &jobs[0]) || !is_intact(cache, &jobs[2]);
    trl_region_release(cache);
    trl_peer_release(server);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    int ends[2], result = EXIT_SUCCESS;
    pid_t server = pipe(ends) ? -1 : fork();
    if (server < 0) {
        perror("starting the server");
        return EXIT_FAILURE;
    }
    if (!server)
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* if the decoder fails, nobody else will end it */
    close(ends[server ? 1 : 0]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    memory.device = argc > 1 ? argv[1] : "cpu";
    check(trl_node_open(NULL, &node));
    check(trl_rpc_open(node, NULL, &rpc));
    if (server)
        result = decode(ends[0]);
    else
        serve(ends[1]);
    trl_rpc_close(rpc);
    trl_node_close(node);
    return result;
}
