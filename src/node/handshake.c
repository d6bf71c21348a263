/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Four greetings: the dialler's nonce, the listener's nonce, the dialler's proof, and the
 * listener's verdict with its own proof. Each proof is an HMAC of both nonces, so the credential
 * never crosses the wire and nothing can be replayed. The dialler proves first, so a stranger gets
 * nothing from a listener to guess a weak secret by.
 */
#include "node/handshake.h"

#include <errno.h>
#include <sys/socket.h>

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#define CALLERS_MAX 512
#define CALLER_TIMEOUT (10 * TRL_SEC)
/* Then a host name's next address gets a try. */
#define ADDRESS_TIMEOUT (2 * TRL_SEC)
#define REDIAL_EVERY (250 * TRL_MSEC)
#define REDIAL_TIMEOUT (2 * TRL_SEC)

struct opener {
    uint8_t nonce[TRL_NONCE_SIZE];
    uint8_t id[TRL_NONCE_SIZE];
    uint32_t again;                 /* the listener has this connection already */
    uint8_t task[TRL_TASK_ID_SIZE]; /* that the dialler means to reach; zeros for any node */
};

struct challenge {
    uint8_t nonce[TRL_NONCE_SIZE];
    uint32_t credential_kind;
};

struct proof {
    uint8_t mac[SHA256_DIGEST_LENGTH];
    int32_t status;
    char task[TRL_TASK_LABEL_SIZE]; /* with TRL_EINVAL, the one that has answered instead */
};

_Static_assert(sizeof(struct proof) <= sizeof(((struct trl_greeting *)0)->body), "no room");

enum stage {
    DIALLING,
    AWAITING_CHALLENGE,
    AWAITING_VERDICT,
    AWAITING_PROOF
};

struct trl_handshake {
    struct trl_node *node;
    struct trl_peer *peer; /* that is being dialled; NULL for a caller */
    struct trl_endpoint to;
    struct trl_watch watch;
    enum stage stage;
    struct trl_list entry;
    struct trl_timer timer;
    struct {
        struct opener opener;
        struct challenge challenge;
        int32_t prover, status;
    } transcript;
    struct trl_greeting incoming;
    size_t received;
};

int trl_credential_make(struct trl_credential *credential, bool secret, const char *text)
{
    credential->kind = secret ? TRL_BY_SECRET : TRL_BY_TOKEN;
    if (!SHA256((const unsigned char *)text, strlen(text), credential->key))
        return trl_fail(TRL_ESYSTEM, "libcrypto has no SHA-256; check OpenSSL's configuration");
    return TRL_OK;
}

/* Closes the socket unless it was taken. */
static void discard(struct trl_handshake *shake, bool close_socket)
{
    struct trl_node *node = shake->node;
    trl_loop_remove(&node->loop, &shake->watch);
    if (close_socket)
        trl_net_close(shake->watch.fd);
    trl_timer_unset(&node->core.ctx.timers, &shake->timer);
    trl_list_remove(&shake->entry);
    if (shake->peer)
        ((struct trl_dialling *)shake->peer->handshake)->attempt = NULL;
    else
        node->caller_count--;
    free(shake);
}

static int hand_over(struct trl_handshake *shake, struct trl_peer *peer)
{
    int fd = shake->watch.fd;
    discard(shake, false);
    return trl_control_attach(peer, fd);
}

/* A new socket always has room for a greeting. */
static int say(struct trl_handshake *shake, const void *body, size_t size)
{
    struct trl_greeting greeting = trl_greeting_for(TRL_PURPOSE_HANDSHAKE);
    memcpy(greeting.body, body, size);
    if (send(shake->watch.fd, &greeting, sizeof(greeting), MSG_NOSIGNAL) != sizeof(greeting))
        return trl_fail(TRL_ECONNECT, "it hung up during the handshake");
    return TRL_OK;
}

/* TRL_EAGAIN until a whole greeting has come. */
static int hear(struct trl_handshake *shake, void *body, size_t size)
{
    struct trl_greeting *greeting = &shake->incoming;
    ssize_t got = recv(shake->watch.fd, (char *)greeting + shake->received,
                       sizeof(*greeting) - shake->received, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return TRL_EAGAIN;
    if (got <= 0)
        return trl_fail(TRL_ECONNECT, "it hung up during the handshake; it may be stopping, "
                                      "overloaded, or not a Tensorrail node");
    shake->received += (size_t)got;
    if (shake->received >= sizeof(greeting->magic) && greeting->magic != TRL_WIRE_MAGIC)
        return trl_fail(TRL_EPROTO, "it speaks another protocol than Tensorrail; check the port");
    if (shake->received < sizeof(*greeting))
        return TRL_EAGAIN;
    if (greeting->version != TRL_WIRE_VERSION)
        return trl_fail(TRL_EPROTO,
                        "it speaks wire version %u and this library %d; upgrade the older one",
                        greeting->version, TRL_WIRE_VERSION);
    shake->received = 0;
    memcpy(body, greeting->body, size);
    return TRL_OK;
}

static bool prove(struct trl_handshake *shake, const struct trl_credential *credential,
                  bool as_dialler, int status, struct proof *proof)
{
    shake->transcript.prover = as_dialler;
    shake->transcript.status = status;
    *proof = (struct proof){.status = status};
    return HMAC(EVP_sha256(), credential->key, sizeof(credential->key),
                (const unsigned char *)&shake->transcript, sizeof(shake->transcript), proof->mac,
                NULL);
}

static bool is_proof(struct trl_handshake *shake, const struct trl_credential *credential,
                     bool by_dialler, const struct proof *proof)
{
    struct proof expected;
    return prove(shake, credential, by_dialler, proof->status, &expected) &&
           !CRYPTO_memcmp(expected.mac, proof->mac, sizeof(proof->mac));
}

static int create(struct trl_node *node, int fd, uint32_t events,
                  void (*ready)(struct trl_watch *, uint32_t), struct trl_handshake **out)
{
    struct trl_handshake *shake = calloc(1, sizeof(*shake));
    if (shake) {
        shake->node = node;
        shake->watch = (struct trl_watch){fd, ready};
        trl_list_init(&shake->entry);
    }
    int status = shake ? trl_loop_add(&node->loop, &shake->watch, events) : trl_fail_memory();
    if (status) {
        free(shake);
        trl_net_close(fd);
        return status;
    }
    *out = shake;
    return TRL_OK;
}

/* ---- The listener's side -------------------------------------------------------------------- */

static void turn_away(struct trl_handshake *shake, const char *why)
{
    struct trl_endpoint from;
    char text[TRL_ENDPOINT_TEXT];
    trl_net_remote(shake->watch.fd, &from);
    trl_log(TRL_LOG_INFO, "refused %s: %s", trl_endpoint_text(&from, text), why);
    discard(shake, true);
}

static int find_again(struct trl_core *core, const uint8_t *id, struct trl_peer **out)
{
    trl_list_each (peer, &core->peers, struct trl_peer, entry) {
        const struct trl_dialling *dialling = peer->handshake;
        *out = peer;
        if (!peer->conn.dialled && !peer->conn.status &&
            !CRYPTO_memcmp(dialling->id, id, sizeof(dialling->id)))
            return TRL_OK;
    }
    return trl_fail(TRL_EPEERLOST, "its connection has ended");
}

/* A node outside any cluster claims no name, and may stand in for any task. */
static bool is_another_task(const struct trl_node *node, const struct opener *opener)
{
    static const uint8_t any[TRL_TASK_ID_SIZE];
    return *node->task.label && memcmp(opener->task, any, sizeof(any)) != 0 &&
           memcmp(opener->task, node->task.id, sizeof(any)) != 0;
}

static int admit(struct trl_handshake *shake, struct trl_peer **out)
{
    struct trl_core *core = &shake->node->core;
    const struct opener *opener = &shake->transcript.opener;
    if (opener->again)
        return find_again(core, opener->id, out);
    if (is_another_task(shake->node, opener))
        return trl_fail(TRL_EINVAL, "it takes this node for another task than %s",
                        shake->node->task.label);
    if (core->callers >= core->ctx.settings.max_peers)
        return trl_fail(TRL_ELIMIT, "this node has as many peers as max_peers allows");
    struct trl_dialling *dialling = calloc(1, sizeof(*dialling));
    if (!dialling)
        return trl_fail_memory();
    struct trl_endpoint from;
    char name[TRL_ENDPOINT_TEXT];
    trl_net_remote(shake->watch.fd, &from);
    int status =
        trl_peer_create(core, false, trl_endpoint_text(&from, name),
                        core->ctx.now + trl_max(core->ctx.settings.timeout, CALLER_TIMEOUT), out);
    if (status) {
        free(dialling);
        return status;
    }
    memcpy(dialling->id, opener->id, sizeof(dialling->id));
    (*out)->handshake = dialling;
    return TRL_OK;
}

static void caller_ready(struct trl_watch *watch, uint32_t events)
{
    struct trl_handshake *shake = trl_container(watch, struct trl_handshake, watch);
    const struct trl_credential *credential = &shake->node->credential;
    struct trl_peer *peer = NULL;
    struct proof proof, verdict = {.status = TRL_EAUTH};
    (void)events;
    int status = hear(shake, &proof, sizeof(proof));
    if (status == TRL_EAGAIN)
        return;
    if (!status && !is_proof(shake, credential, true, &proof)) {
        say(shake, &verdict, sizeof(verdict));
        status = trl_fail(TRL_EAUTH, "it has the wrong token or secret");
    } else if (!status) {
        status = admit(shake, &peer);
        prove(shake, credential, false, status, &verdict);
        memcpy(verdict.task, shake->node->task.label, sizeof(verdict.task));
        say(shake, &verdict, sizeof(verdict)); /* a failure shows on the control link */
    }
    if (status) {
        turn_away(shake, trl_last_error());
        return;
    }
    status = hand_over(shake, peer);
    if (status && peer->conn.state == TRL_CONN_CONNECTING)
        trl_conn_fail(&peer->conn, status, "%s", trl_last_error());
}

static void caller_timed_out(struct trl_timer *timer)
{
    turn_away(trl_container(timer, struct trl_handshake, timer), "it never gave its proof");
}

void trl_handshake_answer(void *context, int fd, const struct trl_greeting *greeting)
{
    struct trl_node *node = context;
    struct trl_handshake *shake;
    if (create(node, fd, EPOLLIN, caller_ready, &shake))
        return;
    if (++node->caller_count > CALLERS_MAX)
        turn_away(trl_container(node->callers.next, struct trl_handshake, entry),
                  "too many callers have yet to give their proof");
    trl_list_append(&node->callers, &shake->entry);
    shake->stage = AWAITING_PROOF;
    shake->timer.fire = caller_timed_out;
    struct challenge *challenge = &shake->transcript.challenge;
    memcpy(&shake->transcript.opener, greeting->body, sizeof(shake->transcript.opener));
    challenge->credential_kind = node->credential.kind;
    if (trl_random(challenge->nonce, sizeof(challenge->nonce)) ||
        trl_timer_set(&node->core.ctx.timers, &shake->timer, node->core.ctx.now + CALLER_TIMEOUT) ||
        say(shake, challenge, sizeof(*challenge)))
        turn_away(shake, trl_last_error());
}

void trl_handshake_answer_again(void *context, int fd, const struct trl_greeting *greeting)
{
    const struct trl_node *node = context;
    struct opener opener;
    memcpy(&opener, greeting->body, sizeof(opener));
    if (opener.again && !node->core.ctx.stopped)
        trl_handshake_answer(context, fd, greeting);
    else
        trl_net_close(fd);
}

void trl_handshake_drop_callers(struct trl_node *node)
{
    trl_list_each (shake, &node->callers, struct trl_handshake, entry)
        discard(shake, true);
}

/* ---- The dialler's side --------------------------------------------------------------------- */

static int fail_credential(const struct trl_handshake *shake, const struct trl_credential *ours)
{
    if (shake->transcript.challenge.credential_kind == TRL_BY_SECRET)
        return trl_fail(TRL_EAUTH, "%s; set the same TENSORRAIL_SECRET at both ends%s",
                        ours->kind == TRL_BY_SECRET ? "wrong secret" : "it asks for a secret",
                        ours->kind == TRL_BY_TOKEN ? ", and give no token" : "");
    if (ours->kind == TRL_BY_TOKEN)
        return trl_fail(TRL_EAUTH, "wrong token; each start of a node makes a new one, so get its "
                                   "address again");
    return trl_fail(TRL_EAUTH, "it asks for a token, and has no secret; give its whole address, "
                               "HOST:PORT/TOKEN");
}

static int hear_verdict(struct trl_handshake *shake, const struct trl_dialling *dialling)
{
    struct proof verdict;
    int status = hear(shake, &verdict, sizeof(verdict));
    if (status)
        return status;
    if (!is_proof(shake, &dialling->credential, false, &verdict))
        return fail_credential(shake, &dialling->credential);
    if (verdict.status == TRL_EINVAL)
        return trl_fail(TRL_EINVAL,
                        "the task there is %.*s; give every task the same spec, in the same order",
                        (int)sizeof(verdict.task), verdict.task);
    if (verdict.status == TRL_ELIMIT)
        return trl_fail(TRL_ELIMIT, "it has as many peers as its setting max_peers allows");
    if (verdict.status == TRL_EPEERLOST)
        return trl_fail(TRL_EPEERLOST, "it has ended the connection, or was restarted");
    if (verdict.status)
        return trl_fail(TRL_ECONNECT, "it cannot take a peer: %s", trl_status_name(verdict.status));
    return TRL_OK;
}

/* TRL_OK once the handshake is complete. */
static int advance(struct trl_handshake *shake, struct trl_dialling *dialling)
{
    struct opener *opener = &shake->transcript.opener;
    struct proof proof;
    int status;
    if (shake->stage == AWAITING_VERDICT)
        return hear_verdict(shake, dialling);
    if (shake->stage == DIALLING) {
        status = trl_net_dialled(shake->watch.fd, &shake->to);
        memcpy(opener->id, dialling->id, sizeof(dialling->id));
        memcpy(opener->task, dialling->task.id, sizeof(opener->task));
        opener->again = shake->peer->conn.control.proven;
        status = status ? status : trl_random(opener->nonce, sizeof(opener->nonce));
        status = status ? status : say(shake, opener, sizeof(*opener));
        trl_loop_change(&shake->node->loop, &shake->watch, EPOLLIN);
    } else {
        status = hear(shake, &shake->transcript.challenge, sizeof(shake->transcript.challenge));
        if (!status && !prove(shake, &dialling->credential, true, TRL_OK, &proof))
            status = trl_fail(TRL_ESYSTEM, "libcrypto has no HMAC; check OpenSSL's configuration");
        status = status ? status : say(shake, &proof, sizeof(proof));
    }
    if (status)
        return status;
    shake->stage++;
    return TRL_EAGAIN;
}

/* While any link answers, only the peer's own word that the connection is over ends it. */
static void give_up(struct trl_peer *peer, int status)
{
    struct trl_dialling *dialling = peer->handshake;
    bool first = !peer->conn.control.proven;
    if (first && (status == TRL_ECONNECT || status == TRL_EINVAL) &&
        dialling->endpoint_at + 1 < dialling->endpoint_count) {
        dialling->endpoint_at++;
        trl_handshake_dial(peer);
    } else if (first || status == TRL_EPEERLOST) {
        bool named = strstr(trl_last_error(), peer->conn.name);
        if (named)
            trl_conn_fail(&peer->conn, status, "%s", trl_last_error());
        else
            trl_conn_fail(&peer->conn, status, "cannot connect to %s: %s", peer->conn.name,
                          trl_last_error());
    } else if (status == TRL_ECONNECT || status == TRL_EAUTH) {
        trl_keepalive_redial_refused(&peer->conn);
    }
}

static void dial_ready(struct trl_watch *watch, uint32_t events)
{
    struct trl_handshake *shake = trl_container(watch, struct trl_handshake, watch);
    struct trl_peer *peer = shake->peer;
    (void)events;
    int status = advance(shake, peer->handshake);
    if (status == TRL_EAGAIN)
        return;
    if (status)
        discard(shake, true);
    else
        status = hand_over(shake, peer);
    if (status)
        give_up(peer, status);
}

static void address_timed_out(struct trl_timer *timer)
{
    struct trl_handshake *shake = trl_container(timer, struct trl_handshake, timer);
    struct trl_peer *peer = shake->peer;
    if (shake->stage != DIALLING)
        return;
    discard(shake, true);
    give_up(peer, trl_fail(TRL_ECONNECT, "it does not answer"));
}

static void dial(struct trl_peer *peer, const struct trl_endpoint *to)
{
    struct trl_dialling *dialling = peer->handshake;
    int fd = trl_net_dial(to, NULL);
    int status =
        fd < 0 ? fd : create(trl_node_of(peer->core), fd, EPOLLOUT, dial_ready, &dialling->attempt);
    if (status) {
        give_up(peer, status);
        return;
    }
    dialling->attempt->peer = peer;
    dialling->attempt->to = *to;
    dialling->attempt->timer.fire = address_timed_out;
    if (!peer->conn.control.proven && dialling->endpoint_at + 1 < dialling->endpoint_count)
        trl_timer_set(&peer->core->ctx.timers, &dialling->attempt->timer,
                      peer->core->ctx.now + ADDRESS_TIMEOUT);
}

void trl_handshake_dial(struct trl_peer *peer)
{
    const struct trl_dialling *dialling = peer->handshake;
    dial(peer, &dialling->endpoints[dialling->endpoint_at]);
}

/* New links are agreed over the control link, so it takes any way that is left: it tries in turn
 * the ports of the peer's rails that have worked, and then the address that it first reached. */
void trl_handshake_redial(struct trl_peer *peer)
{
    struct trl_dialling *dialling = peer->handshake;
    struct trl_endpoint ports[TRL_RAILS_MAX + 1];
    unsigned count = 0;
    if (peer->core->ctx.now - dialling->redialled_at <
        (dialling->attempt ? REDIAL_TIMEOUT : REDIAL_EVERY))
        return;
    if (dialling->attempt)
        discard(dialling->attempt, true);
    const struct trl_endpoint *first = &dialling->endpoints[dialling->endpoint_at];
    trl_each_path (path, &peer->conn) {
        struct trl_route route = trl_pairing_route(&peer->conn, path->remote);
        if (path->proven && trl_path_ops(path)->port &&
            trl_path_ops(path)->port(path->slot->rail, &route, &ports[count]))
            count += !trl_endpoint_same_subnet(&ports[count], first, 128);
    }
    ports[count++] = *first;
    dialling->redialled_at = peer->core->ctx.now;
    dial(peer, &ports[dialling->redials++ % count]);
}

void trl_handshake_part(struct trl_peer *peer)
{
    struct trl_dialling *dialling = peer->handshake;
    if (dialling->attempt)
        discard(dialling->attempt, true);
    OPENSSL_cleanse(dialling, sizeof(*dialling));
    free(dialling);
    peer->handshake = NULL;
}
