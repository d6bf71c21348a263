# SPDX-License-Identifier: Apache-2.0
"""Agents that are stopped, killed and restarted, and memory that goes away under load."""

import time

import pytest
from agents import GPUS, MIB, eventually


def start_writer(start, rails, ending):
    limits = {"timed out": {"timeout": "1s"}, "lost": {"peer_timeout": "1s"}}
    return start("one", rails, link_timeout="200ms", **limits.get(ending, {}))


def end(agent, handle, ending):
    assert agent.state(handle) == "PROC"
    if ending == "released":
        agent.release(handle)
    elif ending == "removed":
        agent.nixl("remove_remote_agent", "other")
        assert agent.state(handle) == "NOT_FOUND"
    else:
        assert agent.wait(handle) == ("BACKEND" if ending == "timed out" else "REMOTE_DISCONNECT")


def resume_and_settle(one, other, probes):
    """Once a later write has landed, and a moment has passed, an earlier one would have too.

    Returns whether an earlier request has notified.
    """
    other.resume()
    one.meet(other)
    assert one.move("WRITE", *probes, b"probe") == "DONE"
    time.sleep(0.1)
    return other.notifications(1) != {"one": [b"probe"]}


@pytest.mark.parametrize(
    ("ending", "device"),
    [(ending, "cpu") for ending in ("released", "timed out", "removed", "lost")]
    + [(ending, gpu) for ending in ("released", "timed out") for gpu in GPUS]
    + [("released", "emulated")],
)
def test_a_write_to_a_stopped_agent_is_over(start, rails, device, ending):
    # A NIC goes on writing while its process is stopped, until the request ends.
    nic = rails.startswith("verbs")
    if nic and device != "cpu":
        pytest.skip("a stopped process's device memory cannot be read")
    one, other = start_writer(start, rails, ending), start("other", rails)
    # A small write travels in a packet, and a large one in fragments.
    pairs = [
        (one.buffer(size, 1, device), other.buffer(size, None, device)) for size in (64, 4 * MIB)
    ]
    probes = one.buffer(seed=2), other.buffer()
    one.meet(other)
    for source, target in pairs:
        assert one.move("WRITE", source, target) == "DONE"
        other.store(target.address, bytes(target.size))
    sides = [(pairs[0][i].label, [pair[i].whole[1][0] for pair in pairs]) for i in (0, 1)]
    small = one.prepare("WRITE", pairs[0][0].whole, pairs[0][1].whole, "other", b"late")
    both = one.prepare("WRITE", *sides, "other", b"late")
    other.stop()
    assert (one.post(small), one.post(both)) == ("PROC", "PROC")
    end(one, both, ending)
    if ending == "released":
        one.release(small)
    else:
        assert one.wait(small) in ("BACKEND", "NOT_FOUND", "REMOTE_DISCONNECT")
    at_the_end = [target.peek() if nic else bytes(target.size) for _, target in pairs]
    assert not resume_and_settle(one, other, probes) or nic
    unchanged = [target.load() for _, target in pairs] == at_the_end
    assert unchanged


@pytest.mark.parametrize("ending", ["released", "timed out"])
def test_a_write_that_is_stopped_midway_is_over(start, rails, ending):
    one, other = start_writer(start, rails, ending), start("other", rails)
    source, probes = one.buffer(seed=1), (one.buffer(seed=2), other.buffer())
    for _ in range(5):
        target = other.buffer(128 * MIB)
        one.meet(other)
        sides = source.pages([0] * 128, MIB), target.pages(range(128), MIB)
        handle = one.prepare("WRITE", *sides, "other", b"late")
        other.stop_once_written(target.address)
        one.post(handle)
        other.await_stop()
        if b"\0" in target.peek():
            break
        other.resume()
        assert (one.wait(handle), other.notifications(1)) == ("DONE", {"one": [b"late"]})
    end(one, handle, ending)
    at_the_end = target.peek()
    assert b"\0" in at_the_end or rails.startswith("verbs")
    assert not resume_and_settle(one, other, probes) or b"\0" not in at_the_end
    unchanged = target.peek() == at_the_end
    assert unchanged


@pytest.mark.parametrize("ending", ["released", "removed"])
def test_a_read_from_a_stopped_agent_is_over(start, rails, device, ending):
    one, other = start("one", rails), start("other", rails)
    target, source = one.buffer(MIB, None, device), other.buffer(MIB, 1, device)
    probes = one.buffer(seed=2), other.buffer()
    one.meet(other)
    assert one.move("WRITE", *probes) == "DONE"
    handle = one.prepare("READ", target.whole, source.whole, "other", b"late")
    other.stop()
    one.post(handle)
    end(one, handle, ending)
    assert not resume_and_settle(one, other, probes)
    assert target.holds(None)


def test_a_disconnect_is_reported_only_once_every_write_is_over(start):
    """NIXL may then fail the other requests without asking the backend."""
    one, other = start("one", "shm", peer_timeout="1s"), start("other", "shm")
    here, there = one.buffer(seed=1), other.buffer(device="emulated")
    one.meet(other)
    assert one.move("WRITE", here, there) == "DONE"
    read, write = (one.prepare(way, here.whole, there.whole, "other") for way in ("READ", "WRITE"))
    other.stop()
    assert (one.post(read), one.post(write)) == ("PROC", "PROC")
    assert one.wait(read) == "REMOTE_DISCONNECT"
    assert one.state(write) != "PROC"
    other.resume()


def test_a_late_failure_spares_the_next_connection(start, each_site):
    one, other = start("one", "tcp", each_site, peer_timeout="1s"), start("other", "tcp")
    here, there = one.buffer(), other.buffer(seed=1)
    one.meet(other)
    old, new = (one.prepare("READ", here.whole, there.whole, "other") for _ in range(2))
    assert one.run(new) == "DONE"
    other.stop()
    one.post(old)
    eventually(lambda: ": ended: " in one.log)
    other.resume()
    assert one.run(new) == "DONE"
    assert one.wait(old) == "BACKEND"
    assert one.run(new) == "DONE"


@pytest.mark.parametrize(("rails", "direction"), [("shm", "READ"), ("tcp", "WRITE")])
def test_an_agent_is_killed_and_restarted(start, each_site, rails, direction):
    one, other = start("one", rails, each_site), start("other", rails)
    here, there, unused = one.buffer(seed=1), other.buffer(seed=2), other.buffer()
    old_metadata = other.nixl("get_agent_metadata")
    one.meet(other)
    assert one.move("READ", here, there) == "DONE"
    handle = one.prepare(direction, here.whole, unused.whole, "other")
    other.stop()
    assert one.post(handle) == "PROC"
    other.kill()
    assert one.wait(handle) == "REMOTE_DISCONNECT"
    # Some releases of NIXL have now dropped the agent, and some keep it.
    one.nixl("add_remote_agent", old_metadata)
    assert one.move(direction, here, there) == "REMOTE_DISCONNECT"

    other = start("other", rails)
    there = other.buffer(seed=3)
    one.nixl("remove_remote_agent", "other")
    one.meet(other)
    assert one.move(direction, here, there, b"again") == "DONE"
    assert other.notifications(1) == {"one": [b"again"]}
    assert here.load() == there.load()


def test_old_metadata_reaches_nothing_of_a_successor_at_its_port(start, rails):
    one, other = start("one", rails), start("other", rails)
    here, there = one.buffer(seed=1), other.buffer()
    one.meet(other)
    assert one.move("READ", one.buffer(), there) == "DONE"
    other.reopen({"listen": "127.0.0.1:" + other.endpoint().split(":")[1], "rails": rails})
    assert other.register(there.address, there.size, there.label) is None
    assert one.move("WRITE", here, there) == "REMOTE_DISCONNECT"
    assert there.holds(None)
    one.nixl("remove_remote_agent", "other")
    one.meet(other)
    assert one.move("WRITE", here, there) == "DONE"
    assert there.holds(1)


@pytest.mark.parametrize("first", ["transfer", "notification", "metadata"])
def test_a_connection_that_was_lost_while_idle_comes_back(start, first):
    one, other = start("one", "shm", peer_timeout="1s"), start("other", "shm")
    here, there = one.buffer(), other.buffer(seed=1)
    one.meet(other)
    handle = one.prepare("READ", here.whole, there.whole, "other")
    assert one.run(handle) == "DONE"
    other.stop()
    eventually(lambda: ": ended: " in one.log)
    other.resume()
    if first == "notification":
        one.nixl("send_notif", "other", b"beat")
        assert other.notifications(1) == {"one": [b"beat"]}
    elif first == "metadata":
        one.meet(other)
    one.store(here.address, bytes(MIB))
    assert one.run(handle) == "DONE"
    assert here.holds(1)


def test_a_frozen_agent_holds_up_no_call(start, rails):
    """A call that waited for it would take these timeouts, and so fail the test."""
    one = start("one", rails, timeout="1000s", peer_timeout="1000s", linger="1000s")
    frozen, healthy = start("frozen", rails), start("healthy", rails)
    here, late, there = one.buffer(), frozen.buffer(seed=1), healthy.buffer(seed=2)
    metadata = frozen.nixl("get_agent_metadata")
    frozen.stop()
    for _ in range(2):
        one.nixl("remove_remote_agent", "frozen")
        assert one.nixl("add_remote_agent", metadata) == b"frozen"
        assert one.nixl("make_connection", "frozen") is None
        handle = one.prepare("READ", here.whole, late.whole, "frozen")
        assert one.post(handle) == "PROC"
    one.meet(healthy)
    assert one.move("READ", here, there) == "DONE"
    assert here.holds(2)
    frozen.resume()
    assert one.wait(handle) == "DONE"
    assert here.holds(1)


def test_lists_and_handles_that_outlive_their_metadata(start, each_site):
    one, other = start("one", "shm", each_site), start("other", "shm")
    here, there = one.buffer(seed=1), other.buffer()
    one.meet(other)
    local, remote = one.prepare_list("", here.whole), one.prepare_list("other", there.whole)
    handle = one.choose("WRITE", local, [0], remote, [0])
    one.nixl("remove_remote_agent", "other")
    one.meet(other)
    assert one.post(handle) == "NOT_FOUND"
    assert one.choose("WRITE", local, [0], remote, [0]) == "NOT_FOUND"
    remote = one.prepare_list("other", there.whole)
    handle = one.choose("WRITE", local, [0], remote, [0])
    here.deregister()
    assert one.post(handle) == "NOT_FOUND"
    assert one.choose("WRITE", local, [0], remote, [0]) == "NOT_FOUND"
    assert "prepare the descriptors again" in one.log
    assert there.holds(None)


@pytest.mark.parametrize("direction", ["READ", "WRITE"])
def test_a_target_is_deregistered_under_load(start, rails, device, direction):
    one, other = start("one", rails), start("other", rails)
    giver, taker = (other, one) if direction == "READ" else (one, other)
    source, target = giver.buffer(MIB, 1, device), taker.buffer(MIB, None, device)
    probes = one.buffer(seed=2), other.buffer()
    one.meet(other)
    sides = [buffer.pages([0] * 256, MIB) for buffer in (target, source)]
    one.start_repeating(
        one.prepare(direction, *sides[:: 1 if direction == "READ" else -1], "other")
    )
    eventually(lambda: not target.holds(None))
    target.deregister()
    taker.store(target.address, bytes(MIB))
    expected = ("CANCELED", "NOT_FOUND") if direction == "READ" else ("NOT_ALLOWED",)
    assert one.finish_repeating() in expected
    assert one.move("WRITE", *probes) == "DONE"
    assert target.holds(None)
