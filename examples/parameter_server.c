/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A parameter server and two workers fit a linear model, and pass tensors by rendezvous.
 *
 *     echo '{"ps": ["127.0.0.1:7000"], "worker": ["127.0.0.1:7001", "127.0.0.1:7002"]}' >spec.json
 *     export TENSORRAIL_CLUSTER=spec.json TENSORRAIL_SECRET=$(openssl rand -hex 16)
 *     for task in worker:0 worker:1 ps:0; do TENSORRAIL_TASK=$task ./parameter_server & done; wait
 *     ./parameter_server --alone    # one process, which prints the same weights
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorrail/cluster.h>
#include <tensorrail/rendezvous.h>

#define WORKERS 2
#define FEATURES 8
#define BATCH 32
#define STEPS 200
#define RATE 0.1F

static const char *const weights_key[WORKERS] = {"weights/0", "weights/1"};
static trl_cluster *cluster;
static trl_rendezvous *rendezvous;

static void check(int status)
{
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", trl_status_name(status), trl_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Of the squared error on this worker's batch. The true weights are 1, 2, 3 and so on. */
static void find_gradient(const float *weights, int step, int worker, float *gradient)
{
    uint64_t random = step * WORKERS + worker;
    memset(gradient, 0, FEATURES * sizeof(float));
    for (int sample = 0; sample < BATCH; sample++) {
        float x[FEATURES], error = 0;
        for (int i = 0; i < FEATURES; i++) {
            random = random * 6364136223846793005U + 1442695040888963407U;
            x[i] = (float)(random >> 40) / (1 << 23) - 1;
            error += (weights[i] - (float)(i + 1)) * x[i];
        }
        for (int i = 0; i < FEATURES; i++)
            gradient[i] += error * x[i] / BATCH;
    }
}

static void descend(float *weights, float gradients[WORKERS][FEATURES])
{
    for (int worker = 0; worker < WORKERS; worker++)
        for (int i = 0; i < FEATURES; i++)
            weights[i] -= RATE / WORKERS * gradients[worker][i];
}

static struct trl_tensor vector(float *values)
{
    return TRL_INIT(trl_tensor, .dtype = {TRL_FLOAT, 32, 1}, .ndim = 1, .shape = {FEATURES},
                    .data = values, .size = FEATURES * sizeof(float));
}

/* It does not block. The values must stay as they are until the op has ended. */
static trl_op *offer(int step, const char *key, float *values)
{
    struct trl_tensor tensor = vector(values);
    trl_op *op;
    check(trl_rendezvous_send(rendezvous, step, key, &tensor, NULL, &op));
    return op;
}

static void fetch(const char *job, int index, int step, const char *key, float *values)
{
    struct trl_tensor tensor = vector(values);
    trl_peer *peer;
    trl_op *op;
    /* The first use waits for that task to start. */
    check(trl_cluster_connect(cluster, job, index, 30 * TRL_SEC, &peer, NULL));
    struct trl_receive receive = TRL_INIT(trl_receive, .peer = peer, .step = step, .keys = &key,
                                          .count = 1, .tensors = &tensor);
    check(trl_rendezvous_recv(rendezvous, &receive, NULL, &op));
    check(trl_op_finish(op, NULL));
    trl_peer_release(peer);
}

static void server_step(int step, float *weights)
{
    float gradients[WORKERS][FEATURES];
    trl_op *offers[WORKERS];
    for (int worker = 0; worker < WORKERS; worker++)
        offers[worker] = offer(step, weights_key[worker], weights);
    for (int worker = 0; worker < WORKERS; worker++) {
        fetch("worker", worker, step, "gradient", gradients[worker]);
        check(trl_op_finish(offers[worker], NULL));
    }
    descend(weights, gradients);
}

static void worker_step(int step, int worker, float *weights)
{
    float gradient[FEATURES];
    fetch("ps", 0, step, weights_key[worker], weights);
    find_gradient(weights, step, worker, gradient);
    check(trl_op_finish(offer(step, "gradient", gradient), NULL));
}

static void print(const float *weights)
{
    for (int i = 0; i < FEATURES; i++)
        printf("%.9g\n", weights[i]);
}

static int train_in_cluster(void)
{
    float weights[FEATURES] = {0};
    struct trl_task_info self = {.struct_size = sizeof(self)};
    trl_node *node;
    check(trl_cluster_read(NULL, &cluster));
    check(trl_cluster_self(cluster, &self));
    int is_server = !strcmp(self.job, "ps");
    if (self.index >= (is_server ? 1 : WORKERS)) {
        fprintf(stderr, "this example has one ps and %d workers\n", WORKERS);
        return EXIT_FAILURE;
    }
    check(trl_cluster_open(cluster, NULL, &node));
    check(trl_rendezvous_open(node, NULL, &rendezvous));

    for (int step = 0; step < STEPS; step++) {
        if (is_server)
            server_step(step, weights);
        else
            worker_step(step, self.index, weights);
        check(trl_rendezvous_end(rendezvous, step));
    }
    if (is_server)
        print(weights);
    trl_rendezvous_close(rendezvous);
    trl_cluster_close(cluster);
    return EXIT_SUCCESS;
}

static int train_alone(void)
{
    float weights[FEATURES] = {0}, gradients[WORKERS][FEATURES];
    for (int step = 0; step < STEPS; step++) {
        for (int worker = 0; worker < WORKERS; worker++)
            find_gradient(weights, step, worker, gradients[worker]);
        descend(weights, gradients);
    }
    print(weights);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    return argc > 1 && !strcmp(argv[1], "--alone") ? train_alone() : train_in_cluster();
}
