/* SPDX-License-Identifier: Apache-2.0 */
/* Every wait reads its timeout in the same way, and so does every deadline. */
#include <tensorrail/model.h>

#include "services.h"

#define BRIEF (5 * TRL_MSEC)
#define NEGATIVE (TRL_FOREVER - 1)

/* `call` uses `timeout`, and waits for something that does not happen. */
#define expect_wait(call, nothing)                                                                 \
    do {                                                                                           \
        int64_t timeout = NEGATIVE;                                                                \
        expect_error(call, TRL_EINVAL, "negative");                                                \
        for (timeout = 0; timeout <= BRIEF; timeout += BRIEF) {                                    \
            int64_t began = now();                                                                 \
            expect_eq(call, nothing);                                                              \
            expect(now() - began >= timeout);                                                      \
        }                                                                                          \
    } while (0)

CASE(timeouts_of_waits, .start = ALONE, .settings = "timeout=1000s")
{
    connect_to_itself(s);
    struct echo_service *service = service_new(s, NULL);
    trl_op *op = call(service, s->peer, "hold", text_of(""), NULL);
    trl_call *held = service_take(service);
    trl_queue *queue = queue_new(s);
    trl_node *unstarted = node_new(s), *lonely = node_new(s);
    trl_peer *dialling = NULL, *peer = NULL;
    struct trl_notification *notification = NULL;
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    expect_ok(trl_connect_start(s->node, trl_node_address(unstarted), TRL_FOREVER, &dialling));
    defer(peer_release, dialling);

    expect_wait(trl_op_wait(op, timeout, NULL), TRL_EAGAIN);
    expect_wait(trl_peer_wait(dialling, timeout), TRL_EAGAIN);
    expect_wait(trl_accept(lonely, timeout, &peer), TRL_EAGAIN);
    expect_wait(trl_topic_next(s->node, 7, timeout, &notification), TRL_EAGAIN);
    expect_wait(trl_next_notification(s->node, scratch(1), 1, NULL, timeout), TRL_EAGAIN);
    expect_wait(trl_node_join(s->node, timeout), TRL_EAGAIN);
    expect_wait(trl_call_wait(held, timeout), TRL_EAGAIN);
    expect_wait(trl_rpc_drain(service->rpc, timeout), TRL_EAGAIN);
    expect_wait(trl_queue_poll(queue, &result, 1, timeout), 0);

    expect_ok(trl_call_reply(held, NULL, NULL, NULL));
    expect_ok(trl_op_finish(op, NULL));
}

/* `post` uses `opts` and `op`, and starts something that does not happen. With a timeout of 0 it
 * has the node's deadline if `by_default` is TRL_EDEADLINE, and none if that is TRL_EAGAIN. */
#define expect_deadline(post, by_default)                                                          \
    do {                                                                                           \
        trl_op *op = NULL;                                                                         \
        const struct trl_op_opts *opts = WITHIN(NEGATIVE);                                         \
        expect_error(post, TRL_EINVAL, "negative");                                                \
        const int64_t timeouts[] = {BRIEF, 0, TRL_FOREVER};                                        \
        const int ends[] = {TRL_EDEADLINE, by_default, TRL_EAGAIN};                                \
        for (size_t i = 0; i < COUNT(ends); i++) {                                                 \
            int64_t began = now();                                                                 \
            opts = WITHIN(timeouts[i]);                                                            \
            expect_ok(post);                                                                       \
            expect_status(trl_op_wait(op, ends[i] == TRL_EAGAIN ? MOMENT : PATIENCE, NULL),        \
                          ends[i]);                                                                \
            expect(now() - began >= (i ? 4 * BRIEF : BRIEF));                                      \
            trl_op_cancel(op);                                                                     \
            trl_op_finish(op, NULL);                                                               \
        }                                                                                          \
    } while (0)

CASE(timeouts_of_ops, .start = ALONE, .settings = "timeout=20ms")
{
    connect_to_itself(s);
    trl_channel *channel = channel_new(s, 1);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_tensor value = seeded(s, 8, CLIENT_SEED);
    struct trl_request request = TRL_INIT(trl_request, .peer = s->peer, .method = "hold");
    trl_rpc *unstarted = service_open(s, NULL)->rpc;
    trl_models *models = NULL;
    expect_ok(trl_models_open(s->node, &models));

    expect_deadline(trl_recv(channel, 0, NULL, NULL, 0, opts, &op), TRL_EDEADLINE);
    expect_deadline(trl_rendezvous_send(rendezvous, 1, "sent", &value, opts, &op), TRL_EDEADLINE);
    expect_deadline(ask(rendezvous, s->peer, 1, "unsent", blanks(1), opts, &op), TRL_EDEADLINE);
    expect_deadline(trl_rpc_call(unstarted, &request, opts, &op), TRL_EDEADLINE);
    expect_deadline(trl_peer_watch(s->peer, opts, &op), TRL_EAGAIN);
    expect_deadline(trl_model_await(models, "model", 1, 1, opts, &op), TRL_EAGAIN);
    trl_models_close(models);
}

CASE(timeouts_of_connecting, .start = ALONE, .settings = "timeout=20ms")
{
    trl_node *node = node_new(s);
    const char *unstarted = trl_node_address(node_new(s));
    trl_peer *peer = NULL;
    expect_error(trl_connect(node, unstarted, NEGATIVE, &peer), TRL_EINVAL, "negative");
    for (int64_t timeout = 0; timeout <= BRIEF; timeout += BRIEF) {
        int64_t began = now();
        expect_status(trl_connect(node, unstarted, timeout, &peer), TRL_EDEADLINE);
        expect(now() - began >= (timeout ? timeout : 4 * BRIEF));
    }
    expect_ok(trl_connect_start(node, unstarted, TRL_FOREVER, &peer));
    expect_status(trl_peer_wait(peer, MOMENT), TRL_EAGAIN);
    trl_peer_release(peer);
}
