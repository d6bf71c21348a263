/* SPDX-License-Identifier: Apache-2.0 */
/* Moves bytes between streams and their sockets, on worker threads or on the thread that polls. */
#include "rail/tcp/sock.h"

#include <errno.h>
#include <limits.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

/* A turn is bounded in each direction, since the engine's other sockets and a reset wait for it. */
#define TURN_BYTES TRL_MIB
#define TURN_RECEIVES 32
/* Lets payload of a round size share its system call with the framing around it. */
#define CALL_BYTES (TURN_BYTES + 16 * TRL_KIB)
#define LOW_WATER_MIN (32 * TRL_KIB)
#define LOW_WATER_MAX (512 * TRL_KIB)
#define UNSENT_MIN (128 * TRL_KIB)
#define UNSENT_PER_USEC (16 * TRL_KIB) /* of the shortest round trip */

/* ---- A socket's turn ------------------------------------------------------------------------ */

static void sock_break(struct trl_tcp_sock *sock)
{
    trl_text_copy(sock->reason, sizeof(sock->reason), trl_last_error(), TRL_ERROR_MAX);
    sock->broken = true;
}

static bool has_imm_room(struct trl_tcp_sock *sock)
{
    return sock->stream.landed - atomic_load(&sock->imms_taken) < TRL_TCP_IMM_RING;
}

static bool can_receive(struct trl_tcp_sock *sock)
{
    return sock->readable && !sock->broken && has_imm_room(sock);
}

static bool can_send(const struct trl_tcp_sock *sock)
{
    return sock->writable && !sock->broken && !trl_list_empty(&sock->stream.outgoing);
}

/*
 * The peer decides when its reads and writes happen, so what orders them with this process's other
 * threads passes through the peer, where a race detector cannot see it. They are this rail's DMA,
 * and go round the C library's wrappers, which is where such tools look. Our own work does not.
 */
static int64_t move(int fd, struct trl_tcp_io_scratch *io, bool sending)
{
    struct msghdr message = {.msg_iov = io->iov, .msg_iovlen = io->iov_count};
    if (io->pin_count)
        return syscall(sending ? SYS_sendmsg : SYS_recvmsg, fd, &message, MSG_NOSIGNAL);
    return sending ? sendmsg(fd, &message, MSG_NOSIGNAL) : recvmsg(fd, &message, 0);
}

/* Turns the errno of a failed call into what the stream is told. Events are edge-triggered, and
 * only EAGAIN promises another: a short count may also come from a fault. */
static int64_t io_failure(struct trl_tcp_sock *sock, bool *ready)
{
    if (errno == EFAULT)
        return TRL_EFAULT;
    if (errno == EAGAIN) {
        *ready = false;
    } else if (errno != EINTR) {
        (void)trl_fail_errno(errno, "a TCP stream broke");
        sock_break(sock);
    }
    return 0;
}

/* A worker that woke for each segment would spend more on waking than on copying. So it sleeps
 * until a good part of the payload has come, and never for bytes that the peer does not owe it. */
static void set_low_water(struct trl_tcp_sock *sock)
{
    const struct trl_tcp_stream *stream = &sock->stream;
    uint64_t size = stream->phase == TRL_TCP_AT_PAYLOAD ? stream->incoming->header.size : 0;
    uint64_t part = trl_min(size / 4, LOW_WATER_MAX);
    int bytes = part < LOW_WATER_MIN ? 1 : (int)trl_min(part, size + 1 - stream->received);
    if (bytes != sock->low_water)
        setsockopt(sock->watch.fd, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof(bytes));
    /* Before Linux 4.18, a lower mark does not announce the bytes that have just come. */
    sock->readable = bytes < sock->low_water;
    sock->low_water = bytes;
}

static bool sock_receive(struct trl_tcp_sock *sock)
{
    struct trl_tcp_io_scratch *io = &sock->engine->io;
    uint64_t total = 0;
    for (int i = 0; i < TURN_RECEIVES && total < TURN_BYTES && can_receive(sock); i++) {
        uint64_t wanted = trl_tcp_stream_scatter(&sock->stream, CALL_BYTES);
        int64_t result = move(sock->watch.fd, io, false);
        if (!result) {
            trl_error_set("the peer closed a TCP stream");
            sock_break(sock);
        } else if (result < 0) {
            result = io_failure(sock, &sock->readable);
        }
        if (trl_tcp_stream_received(&sock->stream, result))
            sock_break(sock);
        total += result > 0 ? (uint64_t)result : 0;
        if (!sock->readable && sock->engine->threaded)
            set_low_water(sock);
        if (result < (int64_t)wanted)
            break;
    }
    if (total)
        sock->received += total;
    return total > 0;
}

/*
 * Where the CPU is the limit, as between containers, payload that waits in a socket falls out of
 * the cache, and is then sent from timers. Where a network is, that payload keeps it busy while the
 * worker is elsewhere. The round trip tells the two apart. This does not limit the bytes in flight.
 */
static void limit_unsent(int fd)
{
    struct tcp_info info = {0};
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}) ||
        !info.tcpi_min_rtt)
        return;
    int bytes = (int)trl_min(trl_max(info.tcpi_min_rtt * UNSENT_PER_USEC, UNSENT_MIN), INT_MAX);
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof(bytes));
}

/* The kernel copies the payload. Pages sent by reference (vmsplice, MSG_ZEROCOPY) stay in a socket
 * that has closed, so a write that failed would go on to send what its source holds later. */
static bool sock_send(struct trl_tcp_sock *sock)
{
    if (!can_send(sock))
        return false;
    trl_tcp_stream_gather(&sock->stream, sock->send_max);
    struct trl_tcp_io_scratch *io = &sock->engine->io;
    int64_t result = move(sock->watch.fd, io, true);
    if (result < 0)
        result = io_failure(sock, &sock->writable);
    trl_tcp_stream_sent(&sock->stream, result);
    if (result <= 0)
        return false;
    sock->sent += (uint64_t)result;
    /* The first round trips are slow, so the kernel is asked again, ever more rarely. */
    if (sock->engine->threaded && sock->sent >= sock->limit_at) {
        limit_unsent(sock->watch.fd);
        sock->limit_at = 2 * sock->sent;
    }
    return true;
}

static void take_inbox(struct trl_tcp_sock *sock)
{
    struct trl_tcp_engine *engine = sock->engine;
    pthread_mutex_lock(&engine->evq->lock);
    trl_list_splice(&sock->stream.outgoing, &sock->inbox);
    int fd = sock->fd;
    pthread_mutex_unlock(&engine->evq->lock);
    if (fd == sock->watch.fd)
        return;
    sock->watch.fd = fd;
    sock->readable = sock->writable = true;
    if (trl_loop_add(&engine->loop, &sock->watch, EPOLLIN | EPOLLOUT | EPOLLET))
        sock_break(sock);
}

static void sock_publish(struct trl_tcp_sock *sock, bool stalled)
{
    struct trl_tcp_event_queue *evq = sock->engine->evq;
    struct trl_tcp_stream *stream = &sock->stream;
    pthread_mutex_lock(&evq->lock);
    trl_list_splice(&sock->events.done, &stream->done);
    sock->events.requested |= stream->requested;
    sock->events.landed = stream->landed;
    sock->events.stalled = stalled;
    sock->events.broken = sock->broken;
    trl_list_move(&evq->socks, &sock->events_entry);
    atomic_store(&evq->pending, true);
    pthread_mutex_unlock(&evq->lock);
    stream->requested = 0;
    if (sock->engine->threaded)
        trl_loop_wake(evq->node_loop);
}

static bool sock_turn(struct trl_tcp_sock *sock)
{
    struct trl_tcp_stream *stream = &sock->stream;
    uint32_t landed = stream->landed;
    take_inbox(sock);
    bool moved = sock_receive(sock);
    moved |= sock_send(sock);

    bool stalled = !has_imm_room(sock);
    if (!trl_list_empty(&stream->done) || stream->landed != landed || stream->requested ||
        stalled || sock->broken)
        sock_publish(sock, stalled);
    if (can_receive(sock) || can_send(sock))
        trl_list_move(&sock->engine->runnable, &sock->run_entry);
    return moved;
}

static bool sock_try_turn(struct trl_tcp_sock *sock)
{
    /* A mutex is not fair, so check before locking too: a waiting close or detach must go next. */
    if (sock->broken || atomic_load(&sock->wanted))
        return false;
    pthread_mutex_lock(&sock->busy);
    bool moved = !atomic_load(&sock->wanted) && sock_turn(sock);
    pthread_mutex_unlock(&sock->busy);
    return moved;
}

static void sock_ready(struct trl_watch *watch, uint32_t events)
{
    struct trl_tcp_sock *sock = trl_container(watch, struct trl_tcp_sock, watch);
    sock->readable |= (events & ~(uint32_t)EPOLLOUT) != 0;
    sock->writable |= (events & EPOLLOUT) != 0;
    trl_list_move(&sock->engine->runnable, &sock->run_entry);
}

static void sock_free(struct trl_tcp_sock *sock)
{
    trl_list_remove(&sock->run_entry);
    if (sock->watch.fd >= 0)
        trl_loop_remove(&sock->engine->loop, &sock->watch);
    if (sock->fd >= 0) {
        /* A reset drops abandoned payload, which the kernel would go on sending. */
        struct linger reset = {.l_onoff = sock->unfinished};
        setsockopt(sock->fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
        trl_net_close(sock->fd);
    }
    pthread_mutex_destroy(&sock->busy);
    free(sock);
}

/* ---- Engines -------------------------------------------------------------------------------- */

int trl_tcp_engine_run(struct trl_tcp_engine *engine)
{
    struct trl_list round;
    int moved = 0;
    trl_list_init(&round);
    trl_list_splice(&round, &engine->runnable);
    trl_list_each (sock, &round, struct trl_tcp_sock, run_entry) {
        trl_list_remove(&sock->run_entry);
        moved += sock_try_turn(sock);
    }
    return moved;
}

/* False once the worker should end. */
static bool worker_take_kicked(struct trl_tcp_engine *engine)
{
    struct trl_list closed;
    trl_list_init(&closed);
    pthread_mutex_lock(&engine->evq->lock);
    trl_list_each (sock, &engine->kicked, struct trl_tcp_sock, kick_entry) {
        trl_list_remove(&sock->kick_entry);
        trl_list_move(sock->closed ? &closed : &engine->runnable, &sock->run_entry);
    }
    bool stopping = engine->stopping;
    pthread_mutex_unlock(&engine->evq->lock);
    trl_list_each (sock, &closed, struct trl_tcp_sock, run_entry)
        sock_free(sock);
    return !stopping;
}

static void worker_sleep(struct trl_tcp_engine *engine)
{
    trl_loop_announce(&engine->loop, true);
    pthread_mutex_lock(&engine->evq->lock);
    bool has_work = engine->stopping || !trl_list_empty(&engine->kicked);
    pthread_mutex_unlock(&engine->evq->lock);
    if (!has_work)
        trl_loop_sleep(&engine->loop, 3600 * TRL_SEC);
    trl_loop_announce(&engine->loop, false);
}

static void *worker_main(void *arg)
{
    struct trl_tcp_engine *engine = arg;
    while (worker_take_kicked(engine)) {
        trl_tcp_engine_run(engine);
        if (trl_list_empty(&engine->runnable))
            worker_sleep(engine);
        trl_loop_dispatch(&engine->loop);
    }
    return NULL;
}

int trl_tcp_engine_open(struct trl_tcp_event_queue *evq, bool threaded,
                        struct trl_tcp_engine **engine)
{
    struct trl_tcp_engine *made = calloc(1, sizeof(*made));
    if (!made)
        return trl_fail_memory();
    made->evq = evq;
    made->threaded = threaded;
    trl_list_init(&made->runnable);
    trl_list_init(&made->kicked);
    int status = trl_loop_open(&made->loop);
    if (!status && threaded)
        status = trl_thread_start(&made->thread, "trl-tcp", worker_main, made);
    if (status) {
        trl_loop_close(&made->loop);
        free(made);
        return status;
    }
    *engine = made;
    return TRL_OK;
}

void trl_tcp_engine_close(struct trl_tcp_engine *engine)
{
    if (engine->threaded) {
        pthread_mutex_lock(&engine->evq->lock);
        engine->stopping = true;
        pthread_mutex_unlock(&engine->evq->lock);
        trl_loop_wake(&engine->loop);
        pthread_join(engine->thread, NULL);
    }
    trl_loop_close(&engine->loop);
    trl_tcp_io_scratch_free(&engine->io);
    free(engine);
}

/* ---- The node's side ------------------------------------------------------------------------ */

void trl_tcp_evq_init(struct trl_tcp_event_queue *evq, struct trl_loop *node_loop)
{
    *evq = (struct trl_tcp_event_queue){.node_loop = node_loop};
    pthread_mutex_init(&evq->lock, NULL);
    trl_list_init(&evq->socks);
}

struct trl_tcp_sock *trl_tcp_evq_pop(struct trl_tcp_event_queue *evq, struct trl_tcp_events *events)
{
    if (!atomic_load_explicit(&evq->pending, memory_order_relaxed))
        return NULL;
    pthread_mutex_lock(&evq->lock);
    struct trl_tcp_sock *sock = trl_list_first(&evq->socks, struct trl_tcp_sock, events_entry);
    if (sock) {
        trl_list_remove(&sock->events_entry);
        *events = sock->events;
        trl_list_init(&events->done);
        trl_list_splice(&events->done, &sock->events.done);
        sock->events.requested = 0;
    }
    atomic_store_explicit(&evq->pending, !trl_list_empty(&evq->socks), memory_order_relaxed);
    pthread_mutex_unlock(&evq->lock);
    return sock;
}

struct trl_tcp_sock *trl_tcp_sock_open(struct trl_tcp_engine *engine, struct trl_tcp_keys *keys)
{
    struct trl_tcp_sock *sock = calloc(1, sizeof(*sock));
    if (!sock)
        return NULL;
    sock->engine = engine;
    sock->fd = -1;
    sock->low_water = 1;
    sock->watch = (struct trl_watch){-1, sock_ready};
    trl_list_init(&sock->kick_entry);
    trl_list_init(&sock->events_entry);
    trl_list_init(&sock->run_entry);
    trl_list_init(&sock->inbox);
    trl_list_init(&sock->events.done);
    pthread_mutex_init(&sock->busy, NULL);
    trl_tcp_stream_init(&sock->stream, keys, &engine->io);
    return sock;
}

void trl_tcp_sock_attach(struct trl_tcp_sock *sock, int fd, bool may_pace)
{
    pthread_mutex_lock(&sock->engine->evq->lock);
    sock->fd = fd;
    /* Linux holds back ACKs while more than the low-water mark is unread. A sender that paces takes
     * that for a slow link, so it lets a reader on its own core in before then. */
    sock->send_max = may_pace && sock->engine->threaded ? LOW_WATER_MAX : CALL_BYTES;
    pthread_mutex_unlock(&sock->engine->evq->lock);
    trl_tcp_sock_kick(sock);
}

void trl_tcp_sock_queue(struct trl_tcp_sock *sock, struct trl_tcp_frame *frame)
{
    pthread_mutex_lock(&sock->engine->evq->lock);
    trl_list_append(&sock->inbox, &frame->entry);
    pthread_mutex_unlock(&sock->engine->evq->lock);
}

void trl_tcp_sock_kick(struct trl_tcp_sock *sock)
{
    struct trl_tcp_engine *engine = sock->engine;
    if (!engine->threaded) {
        sock_try_turn(sock);
        return;
    }
    pthread_mutex_lock(&engine->evq->lock);
    trl_list_move(&engine->kicked, &sock->kick_entry);
    pthread_mutex_unlock(&engine->evq->lock);
    trl_loop_wake(&engine->loop);
}

void trl_tcp_sock_resume(struct trl_tcp_sock *sock, const struct trl_tcp_events *events)
{
    atomic_store(&sock->imms_taken, events->landed);
    if (events->stalled)
        trl_tcp_sock_kick(sock);
}

/* Counts what the peer's kernel has acknowledged, since a slow link takes many seconds to empty a
 * socket's buffer, and meanwhile no send succeeds. Likewise it counts what waits below the
 * low-water mark. */
uint64_t trl_tcp_sock_progress(struct trl_tcp_sock *sock)
{
    uint64_t sent = sock->sent;
    int queued = 0, unread = 0;
    if (sent != sock->acked) {
        ioctl(sock->fd, TIOCOUTQ, &queued);
        sock->acked = sent - (uint64_t)queued;
    }
    if (sock->low_water > 1)
        ioctl(sock->fd, FIONREAD, &unread);
    return sock->acked + sock->received + (uint64_t)unread;
}

void trl_tcp_sock_detach(struct trl_tcp_sock *sock, struct trl_tcp_frame *frame)
{
    atomic_store(&sock->wanted, true);
    pthread_mutex_lock(&sock->busy);
    pthread_mutex_lock(&sock->engine->evq->lock);
    trl_list_splice(&sock->stream.outgoing, &sock->inbox);
    pthread_mutex_unlock(&sock->engine->evq->lock);
    trl_tcp_stream_detach(&sock->stream, frame);
    atomic_store(&sock->wanted, false);
    pthread_mutex_unlock(&sock->busy);
    /* The kick reports a frame that has ended, and makes up for a turn that was skipped. */
    trl_tcp_sock_kick(sock);
}

void trl_tcp_sock_close(struct trl_tcp_sock *sock)
{
    struct trl_tcp_engine *engine = sock->engine;
    atomic_store(&sock->wanted, true);
    pthread_mutex_lock(&sock->busy);
    bool unfinished = sock->works || sock->stream.requests;
    trl_tcp_stream_free(&sock->stream);
    pthread_mutex_unlock(&sock->busy);

    /* A worker may have the socket in a batch of epoll events, so only the worker can free it. */
    pthread_mutex_lock(&engine->evq->lock);
    trl_list_remove(&sock->events_entry);
    sock->closed = true;
    sock->unfinished = unfinished;
    if (engine->threaded)
        trl_list_move(&engine->kicked, &sock->kick_entry);
    pthread_mutex_unlock(&engine->evq->lock);
    if (engine->threaded)
        trl_loop_wake(&engine->loop);
    else
        sock_free(sock);
}
