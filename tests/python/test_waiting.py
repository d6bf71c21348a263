# SPDX-License-Identifier: Apache-2.0
"""Waiting for several ops, with trl.wait and with asyncio, and polling without an exception."""

import asyncio
import os
import signal
import threading
import time

import pytest
from support import PATIENCE, RAILS, eventually

import tensorrail as trl

both_rails = pytest.mark.parametrize("rails", RAILS)


def send_soon(other, *keys):
    def start(state):
        for i, key in enumerate(keys):
            threading.Timer(0.02 * (i + 1), state.node.send, (key, key.encode())).start()

    other(start)


def asyncio_wait(ops, **options):
    return asyncio.run(asyncio.wait(ops, **options))


@both_rails
@pytest.mark.parametrize("wait", [trl.wait, asyncio_wait])
def test_waiting_for_the_first_for_a_failure_and_for_all(peer, other, rails, wait):
    with trl.Node(rails=rails) as second:
        far = second.connect(other(lambda state: state.node.address))
        ops = a, b, c = peer.recv("a"), far.recv("b"), peer.recv("c")
        assert wait(ops, timeout=0.01, return_when=trl.FIRST_COMPLETED) == (set(), {a, b, c})
        send_soon(other, "b")
        for _ in range(2):
            assert wait(ops, return_when=trl.FIRST_COMPLETED) == ({b}, {a, c})

        late = far.recv("never", timeout=0.05)
        assert wait([*ops, late], return_when=trl.FIRST_EXCEPTION) == ({b, late}, {a, c})
        assert isinstance(late.error, trl.DeadlineError)
        assert wait([*ops, late], timeout=0) == ({b, late}, {a, c})

        send_soon(other, "a", "c")
        assert wait(ops, return_when=trl.FIRST_EXCEPTION) == ({a, b, c}, set())
        assert [bytes(op.result()) for op in ops] == [b"a", b"b", b"c"]
        ops = peer.recv("never", timeout=0), peer.recv("d"), far.recv("e")
        send_soon(other, "d", "e")
        assert wait(ops) == (set(ops), set())
        assert [op.error is None for op in ops] == [False, True, True]


def test_wait_wakes_when_another_thread_sees_the_end(node):
    never, over, ops = node.recv("never"), threading.Event(), [node.recv("key")]

    def poll():
        while not over.is_set():
            ops[-1].done()
            node.send("key", b"x").wait()

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        for _ in range(200):
            assert trl.wait([never, ops[-1]], PATIENCE, trl.FIRST_COMPLETED)[1] == {never}
            ops.append(node.recv("key"))
    finally:
        over.set()
        ops.append(node.recv("key"))
        thread.join()
    for op in never, *ops[-2:]:
        op.cancel()
        op.done()


@pytest.mark.parametrize("when", [trl.FIRST_COMPLETED, trl.FIRST_EXCEPTION, trl.ALL_COMPLETED])
def test_wait_sleeps_and_answers_ctrl_c(node, when):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    ops = [node.recv("a"), node.recv("b")]
    with trl.Node() as closing:
        if when == trl.FIRST_EXCEPTION:  # a node that closes meanwhile must not keep it awake
            ops.append(closing.recv("c"))
            threading.Timer(0.01, lambda: closing.send("c", b"").wait() or closing.close()).start()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        began = time.thread_time()
        with pytest.raises(KeyboardInterrupt):
            trl.wait(ops, return_when=when)
        assert time.thread_time() - began < 0.05
    threading.Timer(0.01, node.close).start()
    trl.wait(ops[:2], return_when=when)
    eventually(lambda: all(isinstance(op.error, trl.CancelledError) for op in ops[:2]))


def test_bad_waits(node):
    assert trl.wait([], return_when=trl.FIRST_COMPLETED) == (set(), set())
    with pytest.raises(trl.InvalidError, match="FIRST_COMPLETED"):
        trl.wait([], return_when="any")
    with pytest.raises(trl.InvalidError, match="not a time"):
        trl.wait([], timeout=-1)
    with pytest.raises(TypeError, match="not a Node"):
        trl.wait([node])


def test_a_failure_can_be_polled(peer, other):
    op = peer.recv_many(["key", "never"])
    other(lambda state: state.node.send("key", b"value").wait())
    assert (op.error, op.cancelled()) == (None, False)
    with pytest.raises(asyncio.InvalidStateError):
        op.result()
    assert op.cancel()
    eventually(lambda: op.error)
    assert isinstance(op.error, trl.CancelledError)
    assert bytes(op.error.partial[0]) == b"value"
    assert not op.cancel()


@both_rails
def test_as_completed_and_gather(peer, other):
    async def main():
        ops = [peer.recv(key) for key in "abc"]
        send_soon(other, "c")
        got = []
        for next_one, key in zip(asyncio.as_completed(ops), "ab_", strict=True):
            got.append(bytes(await next_one))
            send_soon(other, key)
        assert got == [b"c", b"a", b"b"]
        late = peer.recv("never", timeout=0.01)
        *values, error = await asyncio.gather(*ops, late, return_exceptions=True)
        assert (b"".join(map(bytes, values)), type(error)) == (b"abc", trl.DeadlineError)
        with pytest.raises(trl.DeadlineError):
            await asyncio.gather(late, ops[0])

    asyncio.run(main())


def test_a_programs_own_cancel_is_still_the_librarys_error(node):
    async def main():
        for wrap in asyncio.gather, lambda op: asyncio.wait_for(op, PATIENCE):
            op = node.recv("never")
            asyncio.get_running_loop().call_soon(op.cancel)
            with pytest.raises(trl.CancelledError):
                await wrap(op)
            assert op.cancelled()

    asyncio.run(main())


def test_a_loop_that_is_not_running_yet_takes_an_op(node):
    loop = asyncio.new_event_loop()
    node.send("key", b"value")
    assert bytes(loop.run_until_complete(node.recv("key"))) == b"value"
    loop.close()


@pytest.mark.parametrize("rails", ["tcp"])
def test_a_cancelled_gather_outlasts_all_its_ops(node, peer, other):
    ticket = other(lambda state: state.node.register(bytes(8 << 20)).grant().ticket)
    region = node.register(bytearray(8 << 20))

    async def main():
        ops = node.recv("never"), peer.read(region, ticket)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*ops), 0.01)
        assert all(op.done() for op in ops)

    peer.read(region, ticket).wait()
    with other.paused():
        asyncio.run(main())
