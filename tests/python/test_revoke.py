# SPDX-License-Identifier: Apache-2.0
"""The revoke that does not block, and how long a grant's tensor lives."""

import asyncio
import weakref

import numpy as np
import pytest
from support import PATIENCE, RAILS, eventually

import tensorrail as trl


def used_grant(node, other, **options):
    """A grant that the other process has written through, and a weak reference to its array."""
    array = np.zeros(1 << 16, np.int64)
    grant = node.register(array).grant(write=True, **options)
    ticket, address = grant.ticket, node.address

    @other
    def _(state):
        state.peer, state.ticket = state.node.connect(address), ticket
        state.peer.write(np.ones(1 << 16, np.int64), ticket).wait()

    assert array.all()
    return grant, weakref.ref(array)


def write_is_refused(state):
    with pytest.raises(trl.RevokedError):
        state.peer.write(np.ones(1 << 16, np.int64), state.ticket).wait()


async def awaited(op):
    await op


ENDS = {
    "wait": lambda grant: grant.revoke_start().wait(),
    "await": lambda grant: asyncio.run(awaited(grant.revoke_start())),
    "revoke": lambda grant: [grant.revoke_start(), grant.revoke()],
    "cancel": lambda grant: [grant.revoke_start().cancel(), grant.revoke_start().wait()],
}


@pytest.mark.parametrize("rails", RAILS)
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.carries(8 << 16)
def test_a_started_revoke_shuts_the_peer_out_and_frees_the_tensor(node, other, rails, end):
    other.open(rails=rails)
    grant, tensor = used_grant(node, other)
    ENDS[end](grant)
    assert tensor() is None
    other(write_is_refused)


def test_a_grant_that_has_ended_gives_an_op_that_succeeds(node):
    revoked, released, expired, closed = (
        node.register(bytearray(8)).grant(lifetime=lifetime) for lifetime in (None, None, 0, None)
    )
    revoked.revoke()
    released._region.release()
    ops = [grant.revoke_start() for grant in (revoked, released, expired)]
    node.close()
    assert [op.wait() for op in (*ops, closed.revoke_start())] == [0] * 4
    assert revoked.revoke_start() is ops[0]


@pytest.fixture
def rdma_node(other):
    """On this rail a key outlasts the start of a revoke, until the peer answers."""
    options = {"rails": "ofi:tcp", "settings": {"ofi_rdma": 1, "timeout": PATIENCE}}
    try:
        node = trl.Node(**options)
    except trl.UnsupportedError as error:
        pytest.skip(str(error))
    with node:
        other.open(**options)
        yield node


@pytest.mark.parametrize("then", ["drop", "revoke", "close"])
def test_the_tensor_lives_while_a_silent_peer_is_awaited(rdma_node, other, then):
    grant, tensor = used_grant(rdma_node, other)
    with other.paused():
        op = grant.revoke_start()
        assert tensor() is not None or op.done()
        if then == "drop":
            del op, grant
            eventually(lambda: tensor() is None)
        else:
            (grant.revoke if then == "revoke" else rdma_node.close)()
            assert op.done()
            assert (op.wait(), tensor()) == (0, None)


def test_starting_a_revoke_does_not_wait_for_a_silent_peer(rdma_node, other):
    def is_seen_running():
        grant, tensor = used_grant(rdma_node, other)
        with other.paused():
            op = grant.revoke_start()
            running = tensor() is not None and not op.done()
            op.wait()
        return running

    # On a busy machine, this thread may sleep through a whole revoke.
    assert any(is_seen_running() for _ in range(10))
