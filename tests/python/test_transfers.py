# SPDX-License-Identifier: Apache-2.0
"""Reads, writes, grants, notifications and channels."""

import gc
import math
import sys
import threading
import weakref

import numpy as np
import pytest
from support import PATIENCE, RAILS, Other, eventually

import tensorrail as trl

both_rails = pytest.mark.parametrize("rails", RAILS)


def grant_array(other, count, **options):
    """Grants arange(count), which stays in state.array."""

    def grant(state):
        state.array = np.arange(count)
        state.grant = state.node.register(state.array).grant(**options)
        return state.grant.ticket

    return other(grant)


@both_rails
@pytest.mark.carries(3 << 21)
def test_write_read_and_notify(node, peer, other, rails):
    ticket = grant_array(other, 1 << 18, write=True)
    array = np.zeros(1 << 18, np.int64)
    region = node.register(array)
    assert peer.read(region, ticket, timeout=PATIENCE).wait() == array.nbytes == region.size
    assert (array == np.arange(1 << 18)).all()

    array *= 3
    op = peer.write(region, ticket, blocks=None, notify=b"request-7", checksum=True)
    op.wait()
    assert (op.done(), op.rails, op.size) == (True, [rails], array.nbytes)
    peer.write(array, ticket, notify=b"").wait()
    peer.notify(bytearray(b"alone")).wait()

    @other
    def seen(state):
        notes = [state.node.next_notification(PATIENCE) for _ in range(3)]
        assert state.node.peer(notes[0].peer_id) == state.node.accept(0) == state.node.peers()[0]
        assert (state.array == 3 * np.arange(1 << 18)).all()
        return [note.payload for note in notes]

    assert seen == [b"request-7", b"", b"alone"]


def unaligned(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), np.int64, offset=1).reshape(rows.shape)


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: rows.astype(np.uint64),
        lambda rows: rows.astype(np.int32),
        lambda rows: rows.astype(np.uint32),
        np.asfortranarray,
        unaligned,
        np.ndarray.tolist,
        lambda rows: pytest.importorskip("torch").from_numpy(rows),
        lambda rows: pytest.importorskip("torch").from_numpy(rows.T.copy()).int().T,
        trl.Plan,
    ],
)
@pytest.mark.carries(800_000)
def test_a_hundred_thousand_blocks(node, peer, other, form):
    order = np.random.default_rng(0).permutation(100_000)
    blocks = form(np.stack([np.arange(100_000) * 8, order * 8, np.full(100_000, 8)], axis=1))
    ticket, array = grant_array(other, 100_000), np.zeros(100_000, np.int64)
    events = []
    sys.setprofile(lambda *event: events.append(event))
    op = peer.read(array, ticket, blocks)
    sys.setprofile(None)
    op.wait()
    assert (array == order).all()
    assert len(events) < 1000


def test_other_threads_run_while_a_long_list_is_posted(node, peer, other):
    ticket = grant_array(other, 1024, write=True)
    region = node.register(np.zeros(1024, np.int64))
    blocks = np.full((1_000_000, 3), 8)
    blocks[:, 0] = blocks[:, 1] = np.arange(len(blocks)) * 16 % 8192
    posting, seen, ended = False, [], threading.Event()

    def watch():
        while not ended.wait(0.001):
            seen.append(posting)

    thread, interval = threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the GIL changes hands only where it is released
    try:
        thread.start()
        posting = True
        op = peer.write(region, ticket, blocks, checksum=True)
        posting = False
    finally:
        sys.setswitchinterval(interval)
        ended.set()
        thread.join()
    assert any(seen)
    assert op.wait() == 8 * len(blocks)


@pytest.mark.parametrize(
    "blocks", [[], np.array([]), np.empty((0, 3), np.int64), np.empty((0, 6), np.int64)]
)
def test_no_blocks_move_nothing(peer, other, blocks):
    array = np.full(4, -1)
    assert peer.read(array, grant_array(other, 4), blocks).wait() == 0
    assert (array == -1).all()


@pytest.mark.parametrize(
    ("blocks", "error", "words"),
    [
        ([(0, -8, 8)], trl.InvalidError, "negative"),
        ([(0, 0, 2**64)], trl.InvalidError, "too large"),
        (np.array([[0, 0, -1]], np.int64), trl.InvalidError, "negative"),
        (np.array([[-8, 0, 8]], np.int32), trl.InvalidError, "negative"),
        (np.array([[0, -8, 8]], np.int8), trl.InvalidError, "negative"),
        (np.zeros((1, 3)), trl.InvalidError, "integers"),
        (np.array([[0, 0, 8]], ">i8"), trl.InvalidError, "integers"),
        (np.zeros((3, 2), np.int64), trl.InvalidError, r"\(n, 3\)"),
        (np.zeros(3, np.int64), trl.InvalidError, r"\(n, 3\)"),
        ((0, 0, 8), trl.InvalidError, "block 0 is not a row"),
        ([(0, 0, 8), (0, 0)], trl.InvalidError, "block 1 is not a row"),
        ([(0, 0, 8), (8, 8, 8, 1, 0, 0)], trl.InvalidError, "a count of 1"),
        ([(0, 0, 8, 3, 8, 16)], trl.RangeError, "grant"),
        ([(0, 0, 1, 2**40, 2, 2)], trl.LimitError, "blocks"),
        ([(0, 0, 8.0)], TypeError, "integer"),
        ([(0, 32, 8)], trl.RangeError, "grant"),
        ([(32, 0, 8)], trl.RangeError, "region"),
    ],
)
def test_bad_blocks(peer, other, blocks, error, words):
    ticket = grant_array(other, 4)
    with pytest.raises(error, match=words):
        peer.read(np.zeros(4), ticket, blocks).wait()


def test_bad_arguments(node, peer, other):
    ticket, array = grant_array(other, 4), np.zeros(4)
    for arguments, keywords, error, words in [
        ((array,), {}, TypeError, "needs the argument 'ticket'"),
        ((array, ticket), {"timout": 1}, TypeError, "unexpected argument 'timout'"),
        ((array, ticket), {"region": array}, TypeError, "two values"),
        ((array, ticket, None, b"note"), {}, TypeError, "at most 3 positional"),
        ((array, "text"), {}, TypeError, "bytes-like"),
        (([1, 2], ticket), {}, TypeError, "DLPack or the buffer protocol"),
        ((array, ticket[:-1]), {}, trl.InvalidError, "ticket"),
        ((array, ticket), {"timeout": -1}, trl.InvalidError, "not a time"),
        ((array, ticket), {"timeout": math.nan}, trl.InvalidError, "not a time"),
        ((array, ticket), {"notify": bytes(2**24 + 1)}, trl.LimitError, "16777216|16 MiB"),
        ((array, ticket), {"topic": -1}, trl.InvalidError, "negative"),
        ((array, ticket), {"topic": b"name"}, TypeError, "integer"),
        ((array, ticket), {"fenced": True}, TypeError, "unexpected argument 'fenced'"),
        ((array, ticket), {"stream": 7}, trl.InvalidError, "not a stream's handle"),
        ((array, ticket), {"stream": True}, TypeError, "CUDA stream"),
    ]:
        with pytest.raises(error, match=words):
            peer.read(*arguments, **keywords).wait()
    assert peer.read(array, ticket, timeout=math.inf, stream=False).wait() == 32


def test_a_grant_is_read_only_and_can_be_narrowed_and_revoked(peer, other):
    ticket, array = grant_array(other, 10, offset=16, size=24), np.zeros(5, np.int64)
    assert trl.describe_ticket(ticket) == trl.TicketInfo(size=24, read=True, write=False)
    peer.read(array, ticket).wait()
    assert array.tolist() == [2, 3, 4, 0, 0]
    with pytest.raises(trl.AccessError):
        peer.write(array[:1], ticket).wait()
    other(lambda state: [state.grant.revoke(), state.grant.revoke()])
    with pytest.raises(trl.RevokedError):
        peer.read(array, ticket).wait()


def test_an_empty_grant_covers_nothing(node, peer, other):
    ticket = grant_array(other, 10, offset=8, size=0, write=True)
    assert trl.describe_ticket(ticket).size == 0
    assert peer.write(np.empty((0, 4)), ticket).wait() == 0
    with pytest.raises(trl.RangeError):
        peer.read(bytearray(8), ticket, [(0, 0, 1)]).wait()
    region = node.register(np.zeros(10)[5:5])
    assert trl.describe_ticket(region.grant().ticket).size == 0
    for narrowing in ({"offset": 1}, {"size": 1}, {"offset": -1, "size": 1}, {"size": -1}):
        with pytest.raises(trl.RangeError):
            region.grant(**narrowing)


def test_a_dropped_grant_keeps_its_tensor_until_it_ends(node, peer, other):
    def granted(**options):
        array = np.arange(100)
        return node.register(array).grant(**options), weakref.ref(array)

    grant, tensor = granted()
    ticket, grant = grant.ticket, weakref.ref(grant)
    gc.collect()

    @other
    def total(state):
        array = np.zeros(100, np.int64)
        state.node.accept(PATIENCE).read(array, ticket).wait()
        return array.sum()

    assert total == 4950
    grant().revoke()
    assert tensor() is None

    expiring, bound, lasting = granted(lifetime=0.01)[1], granted(peer=peer)[1], granted()[1]
    eventually(lambda: expiring() is None)
    assert bound() is not None
    peer.close()
    eventually(lambda: bound() is None)
    assert lasting() is not None
    node.close()
    assert lasting() is None


def test_a_dropped_op_keeps_its_tensor_until_it_ends(peer, other):
    array = np.arange(1 << 20)
    tensor = weakref.ref(array)
    peer.channel(1).send(array)
    del array
    gc.collect()
    assert tensor() is not None

    @other
    def arrived(state):
        out = np.zeros(1 << 20, np.int64)
        state.node.accept(PATIENCE).channel(1).recv(out).wait()
        return (out == np.arange(1 << 20)).all()

    assert arrived
    eventually(lambda: tensor() is None)


def test_a_buffer_is_free_once_wait_returns_whichever_thread_saw_the_end(peer, other):
    ticket = grant_array(other, 8)
    op, over = peer.read(bytearray(64), ticket), threading.Event()

    def poll():
        while not over.is_set():
            op.done()

    interval, poller = sys.getswitchinterval(), threading.Thread(target=poll)
    sys.setswitchinterval(1e-5)
    poller.start()
    try:
        for turn in range(400):
            memory = bytearray(64)
            op = peer.read(peer.node.register(memory) if turn % 2 else memory, ticket)
            assert op.wait() == 64
            memory.clear()  # a BufferError while anything still has it
    finally:
        over.set()
        poller.join()
        sys.setswitchinterval(interval)


def test_releasing_a_region_ends_its_grants_and_ops(node, peer):
    memory = bytearray(1 << 20)
    with node.register(memory) as region:
        region.grant()
        op = peer.channel().recv(region)
        with pytest.raises(BufferError):
            memory.clear()
    with pytest.raises(trl.CancelledError):
        op.wait()
    memory.clear()
    with pytest.raises(trl.InvalidError, match="released"):
        region.grant()


@both_rails
def test_a_dropped_channel_keeps_its_messages(peer, other):
    @other
    def _(state):
        state.channel = state.node.accept(PATIENCE).channel(1)
        state.large = state.channel.send(np.arange(100_000), tag=100)
        for i in range(100):
            state.channel.send(np.array([i]), tag=i, confirm=True).wait()

    out = np.zeros(100_000, np.int64)
    for i in range(100):
        peer.channel(1).recv(out, i).wait()
        assert out[0] == i
    peer.channel(1).recv(out).wait()
    assert out[-1] == 99_999


@both_rails
@pytest.mark.carries(720_000)
def test_an_advertised_receive(peer, other):
    out = np.zeros(100_000, np.int64)
    channel = peer.channel(1)
    op = channel.recv(out, 7, advertise=True)
    channel.send(b"posted").wait()

    @other
    def _(state):
        state.channel = state.node.accept(PATIENCE).channel(1)
        state.channel.recv(bytearray(8)).wait()
        state.channel.send(np.arange(90_000), 7).wait()

    assert (op.wait(), op.tag) == (720_000, 7)
    assert (out[:90_000] == np.arange(90_000)).all()
    assert not out[90_000:].any()


@both_rails
@pytest.mark.carries(800_000)
def test_channels(node, peer, other):
    @other
    def _(state):
        state.channel = state.node.accept(PATIENCE).channel(5)
        state.channel.send(b"0123456789", tag=1, offset=2, size=5, confirm=True).wait()
        state.channel.send(np.arange(100_000), 2)

    small, large = bytearray(8), node.alloc(100_000, np.int64)
    with peer.channel(5) as channel:
        op = channel.recv(small, 2)
        with pytest.raises(trl.TooBigError):
            op.wait()
        assert op.size == 800_000
        channel.recv(large, tag=2).wait()
        op = channel.recv(small, offset=1)
        assert (op.wait(), op.tag, small) == (5, 1, b"\x0023456\0\0")
        with pytest.raises(trl.RangeError):
            channel.send(small, offset=4, size=5)
    assert (np.asarray(large) == np.arange(100_000)).all()
    with pytest.raises(trl.InvalidError, match="closed"):
        channel.send(b"late")


def test_deadline_cancel_and_a_wait_that_ends_first(node, peer):
    channel = peer.channel()
    for timeout in (0, 0.02):
        with pytest.raises(trl.DeadlineError) as caught:
            channel.recv(bytearray(1), timeout=timeout).wait()
        assert isinstance(caught.value, TimeoutError)
    op = channel.recv(bytearray(1))
    with pytest.raises(trl.PendingError):
        op.wait(0.06)
    assert not op.done()
    op.cancel()
    for _ in range(2):
        with pytest.raises(trl.CancelledError):
            op.wait()
    for wait in (node.next_notification, node.accept):
        with pytest.raises(trl.DeadlineError):
            wait(timeout=0.01)


def test_connections_that_fail(node, other):
    address = other.open()
    with pytest.raises(trl.AuthError):
        node.connect(address[:-1] + ("1" if address[-1] == "0" else "0"))
    with pytest.raises(trl.InvalidError):
        node.connect("no port")

    victim = Other()
    address = victim.open()
    peer = node.connect(address, wait=False)
    op = peer.channel().recv(bytearray(1))
    peer.wait_connected()
    assert peer.incarnation == victim(lambda state: state.node.incarnation)
    assert peer.connected
    victim.process.kill()
    with pytest.raises(trl.PeerLostError):
        op.wait()
    assert not peer.connected
    victim.close()


def test_device_memory_and_arenas(node, peer, other):
    ticket = grant_array(other, 8)
    tensor = node.alloc((2, 4), "int64", device="emulated")
    region = node.register(tensor)
    peer.read(region, ticket).wait()
    region.store(bytes([9]), offset=8)
    assert np.frombuffer(region.load(), np.int64).tolist() == [0, 9, 2, 3, 4, 5, 6, 7]
    assert tensor.device == region.device == "emulated"
    with pytest.raises(BufferError, match="not in host memory"):
        memoryview(tensor)

    arena = np.zeros(1000, np.int64)
    node.add_arena(arena)
    part = node.register(arena[100:108])
    peer.read(part, ticket).wait()
    assert (arena.sum(), part.direct_rails, part.staging_reason) == (28, RAILS[:1], "")
    node.remove_arena(arena.ctypes.data)
    with pytest.raises(trl.InvalidError, match="arena"):
        peer.read(part, ticket)
