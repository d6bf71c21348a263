# SPDX-License-Identifier: Apache-2.0
"""Awaiting ops, notifications and peers."""

import asyncio
import threading

import numpy as np
import pytest
from support import PATIENCE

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
