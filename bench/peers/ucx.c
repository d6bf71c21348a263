/* SPDX-License-Identifier: Apache-2.0 */
/* UCX on the work of `tensorrail bench`, which ucx_perftest cannot do: the caller's own memory,
 * blocks that are shuffled at both ends, two ops in flight, and a check of every byte.
 *   bench-ucx put | get | tag [--size BYTES] [--blocks N] [--pool 1] [--seconds S]
 * `put` and `get` make a call for each block, and flush the list. `tag` sends the list as one
 * message, so its receiver must know the list and post receives. With --pool, UCX allocates. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#include "../programs/common.h"

#define DEPTH 2
#define BLOB_MAX 16384
#define SOURCE_SEED 1
#define SINK_SEED 2

enum stage {
    STARTING,
    OFFERED,
    MEASURED,
    CHECKED
};

struct shared {
    _Atomic enum stage stage;
    uint64_t base;
    char address[BLOB_MAX], key[BLOB_MAX];
};

static struct shared *shared;
static size_t size, blocks;
static uint8_t *buffer;
static ucp_dt_iov_t *list; /* of this end's blocks */
static size_t *there;      /* the offset of each at the other end */
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_mem_h memory;
static ucp_ep_h endpoint;
static ucp_rkey_h key;

static void must(ucs_status_t status)
{
    if (status != UCS_OK)
        bench_require(false, ucs_status_string(status));
}

static bool has_ended(void *request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        must(UCS_PTR_STATUS(request));
        return true;
    }
    ucs_status_t status = ucp_request_check_status(request);
    if (status == UCS_INPROGRESS)
        return false;
    ucp_request_free(request);
    must(status);
    return true;
}

static void finish(void *request)
{
    while (!has_ended(request))
        ucp_worker_progress(worker);
}

static size_t *shuffled_offsets(unsigned short seed)
{
    unsigned short state[3] = {seed, seed, seed};
    size_t *offsets = calloc(blocks, sizeof(*offsets));
    bench_system(offsets, "calloc");
    for (size_t i = 0; i < blocks; i++) {
        size_t j = (size_t)nrand48(state) % (i + 1);
        offsets[i] = offsets[j];
        offsets[j] = i * size;
    }
    return offsets;
}

/* Every byte of a block tells its place in the list. */
static uint8_t mark(size_t index)
{
    return (uint8_t)(index % 127 + 1);
}

static void check_sink(void)
{
    for (size_t i = 0; i < blocks; i++) {
        const uint8_t *block = list[i].buffer;
        bench_require(*block == mark(i) && !memcmp(block, block + 1, size - 1), "wrong data");
    }
}

static void map_buffer(void)
{
    bool pool = bench_option("--pool", 0) > 0;
    ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                  .address = pool ? NULL : bench_buffer(size * blocks),
                                  .length = size * blocks,
                                  .flags = pool ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    must(ucp_mem_map(context, &range, &memory));
    must(ucp_mem_query(memory, &mapped));
    buffer = mapped.address;
}

static void open_end(bool source)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = bench_mode_is("tag") ? UCP_FEATURE_TAG : UCP_FEATURE_RMA};
    bench_pin();
    must(ucp_init(&params, NULL, &context));
    must(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    map_buffer();
    size_t *here = shuffled_offsets(source ? SOURCE_SEED : SINK_SEED);
    there = shuffled_offsets(source ? SINK_SEED : SOURCE_SEED);
    list = calloc(blocks, sizeof(*list));
    bench_system(list, "calloc");
    for (size_t i = 0; i < blocks; i++)
        list[i] = (ucp_dt_iov_t){memset(buffer + here[i], source ? mark(i) : 0, size), size};
    free(here);
}

static void *post_message(bool sends, bool sync)
{
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                  .datatype =
                                      blocks > 1 ? ucp_dt_make_iov() : ucp_dt_make_contig(1)};
    void *data = blocks > 1 ? (void *)list : buffer;
    size_t count = blocks > 1 ? blocks : size;
    if (!sends)
        return ucp_tag_recv_nbx(worker, data, count, 0, 0, &params);
    return (sync ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(endpoint, data, count, 0, &params);
}

static void *post_blocks(bool put)
{
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = memory};
    for (size_t i = 0; i < blocks; i++) {
        uint64_t remote = shared->base + there[i];
        void *request = put ? ucp_put_nbx(endpoint, list[i].buffer, size, remote, key, &params)
                            : ucp_get_nbx(endpoint, list[i].buffer, size, remote, key, &params);
        if (!has_ended(request)) {
            ucp_request_free(request);
            ucp_worker_progress(worker);
        }
    }
    return ucp_ep_flush_nbx(endpoint, &(ucp_request_param_t){0});
}

/* Returns how many ops it did. The last of the messages waits for its receiver. */
static double drive(double seconds)
{
    void *flying[DEPTH] = {0};
    size_t ops = 0;
    double until = bench_now() + seconds;
    for (bool last = false; !last; ops++) {
        finish(flying[ops % DEPTH]);
        last = bench_now() >= until;
        flying[ops % DEPTH] =
            bench_mode_is("tag") ? post_message(true, last) : post_blocks(bench_mode_is("put"));
    }
    for (size_t i = 0; i < DEPTH; i++)
        finish(flying[i]);
    return (double)ops;
}

static int serve(void)
{
    bool source = bench_mode_is("get"), receives = bench_mode_is("tag");
    ucp_address_t *address;
    void *packed, *posted[DEPTH] = {0};
    size_t address_size, key_size;
    open_end(source);
    must(ucp_worker_get_address(worker, &address, &address_size));
    must(ucp_rkey_pack(context, memory, &packed, &key_size));
    bench_require(address_size <= BLOB_MAX && key_size <= BLOB_MAX, "the address is too long");
    memcpy(shared->address, address, address_size);
    memcpy(shared->key, packed, key_size);
    shared->base = (uintptr_t)buffer;
    shared->stage = OFFERED;
    while (ucp_worker_progress(worker) || shared->stage != MEASURED)
        for (size_t i = 0; receives && i < DEPTH; i++)
            if (has_ended(posted[i]))
                posted[i] = post_message(false, false);
    if (!source)
        check_sink();
    shared->stage = CHECKED;
    return 0;
}

static void await(enum stage stage)
{
    for (; shared->stage != stage; usleep(1000))
        bench_check_other();
}

int main(int argc, char **argv)
{
    bench_start(argc, argv);
    bench_require(bench_mode_is("put") || bench_mode_is("get") || bench_mode_is("tag"),
                  "the modes are put, get and tag");
    size = (size_t)bench_option("--size", 64 << 20);
    blocks = (size_t)bench_option("--blocks", 1);
    bench_require(size && blocks, "--size and --blocks are at least 1");
    double seconds = bench_option("--seconds", 1);
    shared = bench_shared(sizeof(*shared));
    if (bench_fork())
        return serve();

    open_end(!bench_mode_is("get"));
    await(OFFERED);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)shared->address};
    must(ucp_ep_create(worker, &params, &endpoint));
    must(ucp_ep_rkey_unpack(endpoint, shared->key, &key));
    drive(seconds / 4);
    struct bench_time start = bench_time();
    double ops = drive(seconds);
    bench_report(start, ops, ops * (double)(size * blocks), "");
    if (bench_mode_is("get"))
        check_sink();
    shared->stage = MEASURED;
    await(CHECKED);
    return 0;
}
