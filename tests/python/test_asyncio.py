# SPDX-License-Identifier: Apache-2.0
"""Awaiting ops, notifications and peers."""

import asyncio
import sys
import threading
import time

import numpy as np
import pytest
from support import PATIENCE, eventually

import tensorrail as trl


@pytest.fixture
def adder(peer, other):
    """A peer that answers only once it has 200 calls in hand, which needs no threads."""

    @other
    def _(state):
        calls, full = [], asyncio.Event()

        async def add(call):
            calls.append(call)
            if len(calls) == 200:
                full.set()
            await full.wait()
            return trl.Reply(attachments=[np.asarray(call.attachments[0]) + 1])

        state.node.serve("add", add)

    return peer


@pytest.mark.carries(2 * 200 * 16_000)
def test_loops_on_several_threads_share_a_node(adder):
    totals = []

    async def main():
        ops = [adder.call("add", attachments=[np.full(2000, i)]) for i in range(50)]
        totals.append(
            [np.asarray(reply.attachments[0])[-1] for reply in await asyncio.gather(*ops)]
        )

    threads = [threading.Thread(target=asyncio.run, args=(main(),)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [list(range(1, 51))] * 4


def test_cancelling_a_task_ends_its_op(peer):
    async def main():
        op = peer.channel().recv(bytearray(1))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(op, 0.02)
        assert op.done()
        with pytest.raises(trl.CancelledError):
            await op
        with pytest.raises(trl.DeadlineError):
            await peer.recv("never", timeout=0.02)

    asyncio.run(main())


def succeed_unseen(other, op):
    """Holds the loop until the op has succeeded."""
    other(lambda state: state.node.send("key", b"value").wait())
    eventually(op.done)


def succeed_at_timeout(other, op, timeout):
    """Both timers are due in the same turn of the loop, before the op's task runs again."""
    loop = asyncio.get_running_loop()
    loop.call_later(timeout / 2, succeed_unseen, other, op)
    loop.call_soon(time.sleep, 2 * timeout)


def test_a_timeout_gives_the_value_that_arrived_with_it(peer, other):
    async def main():
        op = peer.recv("key")
        succeed_at_timeout(other, op, 0.01)
        assert bytes(await asyncio.wait_for(op, 0.01)) == b"value"
        await asyncio.sleep(0.001)  # the timeout's cancel does not come back

    asyncio.run(main())


@pytest.mark.parametrize("then", ["sleeps", "posts"])
def test_a_cancel_that_loses_to_an_op_comes_at_the_next_await(peer, other, then):
    got = []

    async def work(op):
        got.append(bytes(await op))
        await (asyncio.sleep(PATIENCE) if then == "sleeps" else peer.recv("never"))

    async def main():
        op = peer.recv("key")
        task = asyncio.create_task(work(op))
        await asyncio.sleep(0)
        succeed_unseen(other, op)
        task.cancel()
        await asyncio.wait([task])
        assert (got, task.cancelled()) == ([b"value"], True)

    asyncio.run(main())


@pytest.mark.skipif(sys.version_info < (3, 11), reason="there is no asyncio.timeout")
def test_an_outer_timeout_outlives_an_inner_one_that_loses(peer, other):
    got = []

    async def main():
        op = peer.recv("key")
        succeed_at_timeout(other, op, 0.01)
        async with asyncio.timeout(0.01):
            async with asyncio.timeout(0.01):
                got.append(bytes(await op))
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert got == [b"value"]


def test_a_timeout_of_zero_leaves_no_receive_behind(peer, other):
    async def main():
        op = peer.recv("key")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(op, 0)
        assert op.done()
        op = peer.recv("key")
        succeed_unseen(other, op)
        assert bytes(await asyncio.wait_for(op, 0)) == b"value"

    asyncio.run(main())


def test_a_timeout_gives_the_part_of_a_batch_that_it_consumed(peer, other):
    async def main():
        op = peer.recv_many(["key", "never"])
        other(lambda state: state.node.send("key", b"value").wait())
        with pytest.raises(trl.CancelledError) as caught:
            await asyncio.wait_for(op, 0.01)
        assert [got and bytes(got) for got in caught.value.partial] == [b"value", None]

    asyncio.run(main())


@pytest.mark.parametrize("rails", ["tcp"])
def test_a_task_outlasts_its_op_however_often_it_is_cancelled(node, peer, other):
    ticket = other(lambda state: state.node.register(bytes(8 << 20)).grant().ticket)
    region = node.register(bytearray(8 << 20))

    async def work(op):
        await op

    async def main():
        op = peer.read(region, ticket)
        task = asyncio.create_task(work(op))
        while not task.done():
            await asyncio.sleep(0.001)
            task.cancel()
        assert op.done()
        assert task.cancelled()

    peer.read(region, ticket).wait()
    with other.paused():
        asyncio.run(main())


def test_waiters_may_share_an_op(peer, other):
    async def main():
        op = peer.recv("key")
        tasks = [asyncio.gather(op) for _ in range(2)]
        await asyncio.sleep(0)
        other(lambda state: state.node.send("key", b"value").wait())
        assert [bytes(got) for (got,) in await asyncio.gather(*tasks)] == [b"value"] * 2

    asyncio.run(main())


def test_a_coroutine_handler_runs_on_the_loop_that_served_it(node, other):
    address = node.address
    other.open()

    def visit(state):
        peer = state.node.connect(address)
        peer.notify(peer.call("where").wait().body).wait()
        state.peer = peer

    async def main():
        loop = asyncio.get_running_loop()

        async def where(call):
            return b"here" if asyncio.get_running_loop() is loop else b"elsewhere"

        node.serve("where", where)
        with pytest.raises(trl.DeadlineError):
            await node.next_notification_async(0.01)
        peer, note, _ = await asyncio.gather(
            node.accept_async(PATIENCE),
            node.next_notification_async(PATIENCE),
            asyncio.to_thread(other, visit),
        )
        assert note == trl.Notification(b"here", peer.id)

    asyncio.run(main())


def test_closing_a_node_wakes_its_waiters(node, peer):
    async def main():
        waits = (
            node.next_notification_async(),
            node.accept_async(),
            peer.channel().recv(bytearray(1)),
        )
        asyncio.get_running_loop().call_later(0.02, threading.Thread(target=node.close).start)
        errors = await asyncio.wait_for(asyncio.gather(*waits, return_exceptions=True), PATIENCE)
        assert [type(error) for error in errors] == [trl.StoppedError] * 3

    asyncio.run(main())
