# SPDX-License-Identifier: Apache-2.0
"""What moves a KV cache: many regions in one op, scattered grants, and strided blocks."""

import gc
import time
import weakref

import numpy as np
import pytest
from support import PATIENCE, RAILS, eventually

import tensorrail as trl

both_rails = pytest.mark.parametrize("rails", RAILS)

LAYERS, PAGES, PAGE = 64, 8, 1024


def lend(other, layers=1, **options):
    """Grants each layer of state.cache, whose bytes are all 255."""

    def grant(state):
        state.cache = np.full((layers, PAGES, PAGE), 255, np.uint8)
        state.grants = [state.node.register(x).grant(write=True, **options) for x in state.cache]
        return [each.ticket for each in state.grants]

    return other(grant)


def random_cache(layers):
    return np.random.default_rng(0).integers(0, 255, (layers, PAGES, PAGE), np.uint8)


@both_rails
@pytest.mark.parametrize("fenced", [False, True])
@pytest.mark.carries(4 * LAYERS * PAGE)
def test_a_requests_pages_in_every_layer(node, peer, other, rails, fenced):
    tickets = lend(other, LAYERS, ranges=[(6 * PAGE, PAGE), (PAGE, PAGE)])
    cache, back = random_cache(LAYERS), np.zeros((LAYERS, 2, PAGE), np.uint8)
    rows = [(3 * PAGE, 0, PAGE), (5 * PAGE, PAGE, PAGE)]
    forms = [rows, np.array(rows), trl.Plan(rows), [(3 * PAGE, 0, PAGE, 2, 2 * PAGE, PAGE)]]
    transfers = [(node.register(cache[i]), tickets[i], forms[i % 4]) for i in range(LAYERS)]
    op = peer.write_many(transfers, notify=b"request-7", checksum=True, fenced=fenced)
    assert (op.wait(), op.rails) == (back.nbytes, [rails])

    @other
    def landed(state):
        assert state.node.next_notification(PATIENCE).payload == b"request-7"
        return state.cache

    assert (landed[:, [6, 1]] == cache[:, [3, 5]]).all()
    assert (np.delete(landed, [6, 1], axis=1) == 255).all()
    assert peer.read_many(zip(back, tickets, strict=True), notify=b"").wait() == back.nbytes
    assert (back == cache[:, [3, 5]]).all()
    assert peer.write_many([], notify=b"nothing").wait() == 0

    @other
    def notes(state):
        notes = [state.node.next_notification(PATIENCE).payload for _ in range(2)]
        return notes, state.node.poll_notification()

    assert notes == ([b"", b"nothing"], None)


def test_a_shared_list_is_read_once_and_others_are_kept_apart(peer, other):
    tickets, cache, reads = lend(other, 6), random_cache(6), []

    class Blocks:
        def __iter__(self):
            reads.append(self)
            return iter([(0, 0, PAGE)])

    shared = [Blocks(), Blocks()]
    peer.write_many((cache[i], tickets[i], shared[i % 2]) for i in range(6)).wait()
    assert reads == shared
    peer.write_many((cache[i], tickets[i], [(0, i * PAGE, PAGE)]) for i in range(6)).wait()
    landed = other(lambda state: state.cache)
    assert (landed[:, 0] == cache[:, 0]).all()
    assert (landed[range(6), range(6)] == cache[:, 0]).all()


@both_rails
def test_one_failure_fails_them_all_and_notifies_nobody(peer, other):
    tickets, cache = lend(other, 3), random_cache(3)
    other(lambda state: state.grants[1].revoke())
    for post in peer.write_many, peer.read_many:
        with pytest.raises(trl.RevokedError):
            post(zip(cache, tickets, strict=True), notify=b"wrong").wait()
    peer.notify(b"first").wait()
    assert other(lambda state: state.node.next_notification(PATIENCE).payload) == b"first"


def test_bad_transfers_move_nothing(node, peer, other):
    (ticket,), memory = lend(other), bytearray(8)
    released = node.register(bytes(8))
    released.release()
    for bad, error, words in [
        ([memory], TypeError, "transfer 1 is not"),
        ([(memory, ticket, None, None)], TypeError, "transfer 1 is not"),
        ([(memory, "text")], TypeError, "bytes-like"),
        ([(memory, ticket[:-1])], trl.InvalidError, "ticket"),
        ([(released, ticket)], trl.InvalidError, "released"),
        ([(memory, ticket, [(0, 0)])], trl.InvalidError, "block 0 is not a row"),
        ([(memory, ticket, [(0, PAGES * PAGE, 1)])], trl.RangeError, "grant"),
        ([(memory, ticket)] * 4096, trl.LimitError, "4096 transfers"),
    ]:
        with pytest.raises(error, match=words):
            peer.write_many([(memory, ticket), *bad])
    memory.clear()  # a BufferError while anything still has it
    assert other(lambda state: state.cache.min()) == 255


@pytest.mark.parametrize("rails", ["tcp"])
def test_many_tensors_are_kept_until_the_end_and_no_longer(node, peer, other):
    tickets, arrays = lend(other, 2), [np.ones(PAGE, np.uint8) for _ in range(2)]
    alive, memory = list(map(weakref.ref, arrays)), bytearray(PAGES * PAGE)
    with other.paused():
        peer.write_many([(arrays[0], tickets[0]), (node.register(arrays[1]), tickets[1])])
        del arrays
        gc.collect()
        assert all(array() is not None for array in alive)
    eventually(lambda: all(array() is None for array in alive))
    peer.read_many([(memory, tickets[0], None)]).wait()
    assert memory[:PAGE] == bytes([1]) * PAGE
    memory.clear()


@pytest.mark.parametrize("rails", ["shm", "tcp"])
@pytest.mark.parametrize("many", [False, True])
def test_a_fenced_write_that_failed_never_lands(other, rails, many):
    settings = {"link_timeout": 0.3}
    with trl.Node(rails=rails, settings=settings) as node:
        peer = node.connect(other.open(rails=rails, settings=settings))
        (ticket,), region = lend(other), node.register(bytes(8))
        peer.read(bytearray(8), ticket, [(0, 0, 8)]).wait()
        with other.paused():
            post, what = (
                (peer.write_many, [[(region, ticket)]]) if many else (peer.write, [region, ticket])
            )
            with pytest.raises((trl.DeadlineError, trl.PeerLostError)):
                post(*what, timeout=0.02, fenced=True).wait()
        assert other(lambda state: time.sleep(0.1) or state.cache.min()) == 255


@both_rails
@pytest.mark.parametrize("form", [list, np.array, lambda rows: np.array(rows, np.int32), trl.Plan])
def test_strided_blocks_move_a_slice_of_columns(peer, other, form):
    ticket = other(lambda state: state.node.register(np.arange(600).reshape(100, 6)).grant().ticket)
    out = np.zeros((100, 3), np.int64)
    blocks = form([(0, 32, 16, 100, 24, 48), (16, 8, 8, 100, 24, 48)])
    assert peer.read(out, ticket, blocks).wait() == out.nbytes
    assert (out == np.arange(600).reshape(100, 6)[:, [4, 5, 1]]).all()


@both_rails
@pytest.mark.parametrize("form", [list, np.array])
def test_a_grant_of_ranges_lends_those_alone(node, peer, other, form):
    @other
    def tickets(state):
        region = state.node.register(bytes(range(100)))
        return [region.grant(ranges=form(rows)).ticket for rows in ([(90, 2), (7, 3)], [])]

    assert [trl.describe_ticket(ticket).size for ticket in tickets] == [5, 0]
    out = bytearray(5)
    peer.read(out, tickets[0]).wait()
    assert list(out) == [90, 91, 7, 8, 9]
    for ticket, offset in zip(tickets, (5, 0), strict=True):
        with pytest.raises(trl.RangeError):
            peer.read(out, ticket, [(0, offset, 1)]).wait()


def test_bad_ranges(node):
    region = node.register(bytes(100))
    for keywords, error, words in [
        ({"ranges": [], "size": 0}, trl.InvalidError, "not both"),
        ({"ranges": [(0, 1)], "offset": 1}, trl.InvalidError, "not both"),
        ({"ranges": (0, 1)}, trl.InvalidError, r"range 0 is not a row of \(offset, size\)"),
        ({"ranges": np.zeros((1, 3), int)}, trl.InvalidError, r"\(n, 2\)"),
        ({"ranges": [(0, -1)]}, trl.InvalidError, "negative"),
        ({"ranges": [(0, 10), (9, 1)]}, trl.InvalidError, "overlap"),
        ({"ranges": [(99, 2)]}, trl.RangeError, "region"),
    ]:
        with pytest.raises(error, match=words):
            region.grant(**keywords)


@both_rails
def test_a_grant_can_be_renewed_until_it_has_ended(peer, other):
    @other
    def ticket(state):
        array = np.arange(4)
        state.array, state.grant = (
            weakref.ref(array),
            state.node.register(array).grant(lifetime=0.3),
        )
        state.grant.renew(PATIENCE)
        time.sleep(0.9)  # past its first lifetime, and the next look for ended grants
        return state.grant.ticket

    assert peer.read(bytearray(32), ticket).wait() == 32

    @other
    def _(state):
        state.grant.renew(None)
        state.grant.renew(0.001)
        eventually(lambda: state.array() is None)
        with pytest.raises(trl.RevokedError):
            state.grant.renew(PATIENCE)

    with pytest.raises(trl.RevokedError):
        peer.read(bytearray(32), ticket).wait()
