/* SPDX-License-Identifier: Apache-2.0 */
#include "nics.h"

void start(struct side *s)
{
    if (!softnic_present())
        skip_case("it needs the software NIC");
    move_to_host(s->client ? CLIENT_HOST : SERVER_HOST);
    warnings_keep();
    steer(s, "reset");
}

void join(struct side *s, const char *rails, const char *settings)
{
    s->rails = rails;
    s->settings = settings;
    s->node = NULL;
    side_connect(s);
    for (int i = 0; i < trl_node_rail_count(s->node); i++)
        if (strstr(node_rail(s->node, i).name, "verbs"))
            await_active(s->peer, i);
    meet();
}

void pass_message(struct side *s)
{
    struct buffer *buffer = buffer_new(s, SIZE, POOL);
    trl_channel *channel = channel_new(s, 1);
    trl_op *op = NULL;
    fill(buffer, s->client ? CLIENT_SEED : MARKER_SEED);
    if (!s->client)
        expect_ok(trl_recv(channel, 0, buffer->region, buffer->addr, SIZE, NULL, &op));
    meet();
    expect_ok(op ? trl_op_finish(op, NULL)
                 : send_now(channel, 0, buffer->region, buffer->addr, SIZE));
    expect_pattern(buffer, CLIENT_SEED);
}

void await_active(trl_peer *peer, int index)
{
    eventually(rail_of(peer, index).state == TRL_RAIL_ACTIVE);
}

trl_peer *dial(trl_node *node, const char *address, int64_t timeout)
{
    trl_peer *peer = NULL;
    expect_ok(trl_connect_start(node, address, timeout, &peer));
    defer(peer_release, peer);
    return peer;
}
