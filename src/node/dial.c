/* SPDX-License-Identifier: Apache-2.0 */
/* Dialling: from the text of an address to a peer whose handshake has begun. */
#include <stdio.h>

#include "base/hash.h"
#include "node/handshake.h"

/* No message here may show the token. */
static int parse_address(const struct trl_node *node, const char *address,
                         struct trl_dialling *dialling, char name[TRL_ENDPOINT_TEXT])
{
    char host[TRL_HOST_MAX];
    uint16_t port;
    size_t size = strcspn(address, "/");
    if (address[size] && address[size + 1] == '/')
        return trl_fail(TRL_EINVAL,
                        "an address has no scheme such as tcp://; give HOST:PORT/TOKEN");
    int status = trl_net_split(address, size, host, &port);
    if (status)
        return status;
    trl_text_copy(name, TRL_ENDPOINT_TEXT, address, size);
    if (!port)
        return trl_fail(TRL_EINVAL, "%s has port 0; connect to what trl_node_address gives", name);
    const char *token = address[size] ? address + size + 1 : NULL;
    if (token && (strspn(token, "0123456789abcdef") != TRL_TOKEN_DIGITS || token[TRL_TOKEN_DIGITS]))
        return trl_fail(TRL_EINVAL,
                        "the token after \"%s/\" is not %d hexadecimal digits; copy the whole "
                        "address, and nothing after it",
                        name, TRL_TOKEN_DIGITS);
    if (token)
        status = trl_credential_make(&dialling->credential, false, token);
    else if (node->credential.kind == TRL_BY_SECRET)
        dialling->credential = node->credential;
    if (!status)
        status = trl_random(dialling->id, sizeof(dialling->id));
    if (!status)
        status = dialling->endpoint_count =
            trl_net_resolve(host, port, dialling->endpoints, TRL_DIAL_ENDPOINTS);
    return status < 0 ? status : TRL_OK;
}

static struct trl_task_name name_task(const char *job, int index)
{
    struct trl_task_name name = {0};
    uint64_t id = trl_hash(job, strlen(job), (uint64_t)index) | 1;
    int room = (int)sizeof(name.label) - 1 - snprintf(NULL, 0, ":%d", index);
    memcpy(name.id, &id, sizeof(name.id));
    snprintf(name.label, sizeof(name.label), "%.*s:%d", room, job, index);
    return name;
}

void trl_node_name_task(trl_node *node, const char *job, int index)
{
    node->task = name_task(job, index);
}

int trl_dial(struct trl_node *node, const char *address, struct trl_task_name task, int64_t timeout,
             struct trl_peer **out)
{
    char name[TRL_ENDPOINT_TEXT];
    int64_t began = trl_now();
    if (timeout < TRL_FOREVER)
        return trl_fail_timeout();
    timeout = timeout ? timeout : node->core.ctx.settings.timeout;
    struct trl_dialling *dialling = calloc(1, sizeof(*dialling));
    int status = dialling ? parse_address(node, address, dialling, name) : trl_fail_memory();
    if (!status)
        status = trl_enter(node);
    if (status) {
        free(dialling);
        return status;
    }
    status = trl_progress_start(node);
    if (!status)
        status = trl_peer_create(&node->core, true, name, trl_until(began, timeout), out);
    if (status) {
        free(dialling);
        trl_leave(node, status);
        return status;
    }
    dialling->task = task;
    (*out)->handshake = dialling;
    trl_handshake_dial(*out);
    return TRL_OK;
}

bool trl_dial_has_ended(const void *peer)
{
    return ((const struct trl_peer *)peer)->conn.state != TRL_CONN_CONNECTING;
}

int trl_dial_and_wait(struct trl_node *node, const char *address, struct trl_task_name task,
                      int64_t timeout, struct trl_peer **out)
{
    struct trl_peer *peer;
    int status = trl_dial(node, address, task, timeout, &peer);
    if (status)
        return status;
    trl_wait(node, trl_dial_has_ended, peer, TRL_FOREVER);
    /* One that has come and gone already was connected, and may have left messages. */
    status = peer->conn.was_ready ? trl_core_check(&node->core) : trl_conn_check(&peer->conn);
    if (status)
        trl_peer_drop(peer);
    else
        *out = peer;
    return trl_leave_with_handle(node, status);
}

int trl_connect_task(trl_node *node, const char *address, const char *job, int index,
                     int64_t timeout_ns, trl_peer **peer)
{
    return trl_dial_and_wait(node, address, name_task(job, index), timeout_ns, peer);
}
