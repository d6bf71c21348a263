# SPDX-License-Identifier: Apache-2.0
"""Long notifications, their topics, and the loss of a peer."""

import asyncio
import threading

import numpy as np
import pytest
from support import PATIENCE, RAILS, Other, eventually, run_script

import tensorrail as trl

both_rails = pytest.mark.parametrize("rails", RAILS)


@both_rails
def test_notifications_of_16_mib(node, peer, other):
    ticket = node.register(bytearray(1)).grant(write=True).ticket

    @other
    def _(state):
        caller, payload = state.node.accept(PATIENCE), np.arange(1 << 21).tobytes()
        caller.notify(payload).wait()
        caller.write(b"x", ticket, notify=payload[:5000]).wait()

    payload = np.arange(1 << 21).tobytes()
    assert node.next_notification(PATIENCE).payload == payload
    assert asyncio.run(node.next_notification_async(PATIENCE)).payload == payload[:5000]


@both_rails
def test_topics_keep_notifications_apart(node, peer, other):
    ticket = node.register(bytearray(1)).grant(write=True).ticket
    assert node.poll_notification() is None
    with pytest.raises(trl.DeadlineError):
        node.next_notification(0)

    def send(state):
        caller, memory = state.node.accept(PATIENCE), bytearray(1)
        caller.notify(b"plain").wait()
        caller.write(memory, ticket, notify=b"write", topic=7).wait()
        caller.read(memory, ticket, notify=b"read", topic="a").wait()
        caller.write_many([(memory, ticket)], notify=b"write_many", topic="b").wait()
        caller.read_many([(memory, ticket)], notify=b"read_many", topic=2**63).wait()
        caller.notify(b"last", topic="kv-é").wait()

    async def main():
        last = node.next_notification_async(PATIENCE, topic="kv-é")
        return (await asyncio.gather(last, asyncio.to_thread(other, send)))[0]

    assert asyncio.run(main()) == trl.Notification(b"last", peer.id)
    hash_of_a = 0xAF63DC4C8601EC8C  # FNV-1a's published test vector
    for topic, payload in [
        (2**63, b"read_many"),
        ("b", b"write_many"),
        (hash_of_a, b"read"),
        (0, b"plain"),
    ]:
        assert node.next_notification(PATIENCE, topic=topic).payload == payload
        assert node.poll_notification(topic=topic) is None
    assert node.poll_notification(topic=7).payload == b"write"


@both_rails
def test_a_watch_ends_when_the_peer_dies(node, rails):
    victim = Other()
    peer = node.connect(victim.open(rails=rails))
    watches, never = [peer.watch() for _ in range(3)], node.recv("never")
    with pytest.raises(trl.DeadlineError):
        peer.watch(0.01).wait()
    assert not any(watch.done() for watch in watches)

    async def main():
        threading.Timer(0.02, victim.process.kill).start()
        waiting = asyncio.to_thread(trl.wait, [watches[0], never], None, trl.FIRST_COMPLETED)
        sets, error = await asyncio.gather(waiting, watches[1], return_exceptions=True)
        assert (sets, type(error)) == (({watches[0]}, {never}), trl.PeerLostError)
        with pytest.raises(trl.PeerLostError):
            await peer.watch()

    asyncio.run(main())
    with pytest.raises(trl.PeerLostError):
        watches[2].wait()
    never.cancel()
    victim.close()


def test_a_watch_keeps_its_connection_only_while_it_is_kept(node, other):
    watch = node.connect(other.open()).watch()
    for _ in range(1000):
        node.peers()[0].watch()
    assert len(node.peers()) == 1
    del watch
    eventually(lambda: not node.peers())


def test_a_watch_holds_up_neither_a_close_nor_the_exit(other):
    source = """
        import sys, time, tensorrail as trl
        settings = {"linger": 1000}
        with trl.Node(settings=settings) as node:
            closed = node.connect(sys.argv[1])
            watches = [closed.watch(), node.connect(sys.argv[1]).watch()]
            closed.close()
        assert all(isinstance(watch.error, trl.Error) for watch in watches)
        kept = trl.Node(settings=settings).connect(sys.argv[1]).watch()
    """
    result = run_script(source, other.open())
    assert (result.returncode, result.stderr) == (0, "")
