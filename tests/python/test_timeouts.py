# SPDX-License-Identifier: Apache-2.0
"""Every timeout is seconds from 0 to math.inf, and None is the same as leaving it out."""

import asyncio
import itertools
import math
import threading
import time

import numpy as np
import pytest
from support import PATIENCE

import tensorrail as trl
from tensorrail import distributed, weights

BRIEF = 0.005
NODES_DEFAULT = 0.02


@pytest.fixture
def node():
    with trl.Node(settings={"timeout": NODES_DEFAULT}) as opened:
        yield opened


def expect_refusals(call):
    for bad in -1, -math.inf, math.nan:
        with pytest.raises(trl.InvalidError, match="not a time"):
            call(bad)
    with pytest.raises(TypeError):
        call("1")


def expect_to_last(seconds, call, *arguments):
    began = time.monotonic()
    with pytest.raises(TimeoutError):
        call(*arguments)
    assert time.monotonic() - began >= seconds


def wait_for_all(op, timeout):
    if trl.wait([op], timeout)[1]:
        raise TimeoutError


WAITS = {
    "op.wait": lambda node, op, t: op.wait(t),
    "wait": lambda node, op, t: wait_for_all(op, t),
    "accept": lambda node, op, t: node.accept(t),
    "accept_async": lambda node, op, t: asyncio.run(node.accept_async(t)),
    "next_notification": lambda node, op, t: node.next_notification(t),
    "next_notification_async": lambda node, op, t: asyncio.run(node.next_notification_async(t)),
}


@pytest.mark.parametrize("unlimited", [None, math.inf])
@pytest.mark.parametrize("name", WAITS)
def test_a_wait(node, name, unlimited):
    op = node.recv("key", timeout=math.inf)

    def wait(timeout):
        WAITS[name](node, op, timeout)

    def happen():
        node.send("key", b"x", timeout=PATIENCE).wait()
        other.connect(node.address).notify(b"x").wait()

    expect_refusals(wait)
    for timeout in 0, BRIEF:
        expect_to_last(timeout, wait, timeout)
    with trl.Node() as other:
        later = threading.Timer(2 * NODES_DEFAULT, happen)
        later.start()
        wait(unlimited)
        later.join()
    assert bytes(op.wait()) == b"x"


DEADLINES = {
    "channel.recv": lambda peer, t: peer.channel().recv(bytearray(1), timeout=t),
    "send": lambda peer, t: peer.node.send("sent", b"x", timeout=t),
    "recv": lambda peer, t: peer.recv("unsent", timeout=t),
    "recv_many": lambda peer, t: peer.recv_many(["unsent"], timeout=t),
    "call": lambda peer, t: peer.call("unserved", timeout=t),
    "watch": lambda peer, t: peer.watch(timeout=t),
}


@pytest.mark.parametrize("name", DEADLINES)
def test_a_deadline(node, name):
    peer = node.connect(node.address, PATIENCE)

    def post(timeout):
        return DEADLINES[name](peer, timeout)

    limits = {0: 0, BRIEF: BRIEF, None: None if name == "watch" else NODES_DEFAULT, math.inf: None}
    expect_refusals(post)
    for timeout, limit in limits.items():
        began, op = time.monotonic(), post(timeout)
        with pytest.raises(trl.PendingError if limit is None else trl.DeadlineError):
            op.wait(2 * NODES_DEFAULT if limit is None else PATIENCE)
        assert time.monotonic() - began >= (limit or 0)
        op.cancel()
        trl.wait([op])
        del op


def test_connecting(node):
    with trl.Node(start=False) as unstarted:
        expect_refusals(lambda timeout: node.connect(unstarted.address, timeout))
        peer = node.connect(unstarted.address, math.inf, wait=False)
        expect_refusals(peer.wait_connected)
        for timeout in 0, BRIEF, 2 * NODES_DEFAULT:
            expect_to_last(timeout, peer.wait_connected, timeout)
    expect_refusals(node.drain)
    expect_refusals(lambda lifetime: node.register(bytearray(1)).grant(lifetime=lifetime))
    expect_refusals(lambda timeout: distributed.connect(timeout=timeout))


def test_weights():
    node = trl.Node()
    peer, model = node.connect(node.address, PATIENCE), {"w": np.zeros(1)}
    calls = [
        lambda t: weights.publish(node, model, version=1, timeout=t),
        lambda t: weights.pull(peer, model, timeout=t, wait=None),
        lambda t: weights.pull(peer, model, wait=t),
        lambda t: weights.open(peer, timeout=t, wait=None).close(),
        lambda t: weights.open(peer, wait=t).close(),
        lambda t: weights.wait_for_workers(node, 1, version=1, timeout=t),
        lambda t: weights.withdraw(node, timeout=t),
    ]
    for call in calls:
        expect_refusals(call)
    for call, timeout in itertools.product(calls[1:-1], (0, BRIEF)):
        expect_to_last(timeout, call, timeout)
    for unlimited, call in itertools.product((None, math.inf), calls):
        call(unlimited)
    node.close()
