# SPDX-License-Identifier: Apache-2.0
"""Transfers and notifications through NIXL's Python API, between healthy processes."""

import numpy as np
import pytest
from agents import GPUS, MIB, PAGE, SITES, eventually, pattern

PAGES = MIB // PAGE


def pages_of(data):
    return np.frombuffer(data, np.uint8).reshape(-1, PAGE)


def test_every_call_of_an_engine(start, each_site, rails):
    """Each field that the plugin reads, or that NIXL reads of it, decides some result here."""
    one = start("décodeur 1", rails, each_site, timeout="50s")
    other = start("prefiller", rails, SITES[0])
    assert one.nixl("get_backend_params", "TENSORRAIL")["timeout"] == "50s"
    assert one.nixl("get_backend_mem_types", "TENSORRAIL") == ["DRAM_SEG", "VRAM_SEG"]
    assert one.nixl("get_plugin_mem_types", "TENSORRAIL") == ["DRAM_SEG", "VRAM_SEG"]
    assert one.nixl("get_plugin_params", "TENSORRAIL").keys() == {"listen", "rails", "near"}
    # SGLang calls host memory VRAM.
    here, there, back = one.buffer(), other.buffer(seed=1, label="VRAM"), other.buffer()
    one.meet(other)
    assert one.nixl("make_connection", other.name) is None
    assert one.move("READ", here, there, b"read") == "DONE"
    assert here.holds(1)
    assert one.move("WRITE", here, back) == "DONE"
    assert back.holds(1)
    one.nixl("send_notif", other.name, b"\0alone")
    assert other.notifications(2) == {one.name: [b"read", b"\0alone"]}
    assert one.cost(0) == "NOT_SUPPORTED"
    assert one.bytes_moved(0) == MIB
    one.nixl("remove_remote_agent", other.name)
    assert one.move("READ", here, there) == "NOT_FOUND"
    assert "tensorrail:" not in one.log + other.log


@pytest.mark.parametrize("direction", ["READ", "WRITE"])
def test_prepared_pages_of_many_layers(start, rails, device, direction):
    one, other = start("one", rails), start("other", rails)
    giver, taker = (other, one) if direction == "READ" else (one, other)
    sources = [giver.buffer(seed=layer, device=device) for layer in range(4)]
    targets = [taker.buffer(device=device) for _ in sources]
    one.meet(other)

    def prepare(layers):
        rows = [row for layer in layers for row in layer.pages(range(PAGES))[1]]
        return one.prepare_list("" if layers[0].owner is one else "other", (layers[0].label, rows))

    rng = np.random.default_rng(0)

    def choose():
        """The first two layers have the same pages, and the others' are mixed."""
        same = rng.permutation(PAGES)[:100]
        return np.r_[same, same + PAGES, 2 * PAGES + rng.permutation(2 * PAGES)[:400]]

    taken, given = choose(), choose()
    sides = (prepare(targets), taken.tolist()), (prepare(sources), given.tolist())
    local, remote = sides if direction == "READ" else sides[::-1]
    assert one.run(one.choose(direction, *local, *remote), b"request") == "DONE"
    assert other.notifications(1) == {"one": [b"request"]}
    expected = np.zeros((4 * PAGES, PAGE), np.uint8)
    expected[taken] = pages_of(b"".join(pattern(layer, MIB) for layer in range(4)))[given]
    assert np.array_equal(pages_of(b"".join(target.load() for target in targets)), expected)


@pytest.mark.skipif(not GPUS, reason="no GPU, so the other tests leave out CUDA memory too")
def test_between_host_and_cuda_memory(start, rails):
    one, other = start("one", rails), start("other", rails)
    source, there, back = one.buffer(seed=1), other.buffer(device="cuda:0"), one.buffer()
    one.meet(other)
    assert one.move("WRITE", source, there) == "DONE"
    assert one.move("READ", back, there) == "DONE"
    assert back.holds(1)


def test_descriptors_that_alternate_between_registrations(start, rails):
    one, other = start("one", rails), start("other", rails)
    sources, target = [other.buffer(seed=0), other.buffer(seed=1)], one.buffer(2 * MIB)
    one.meet(other)
    size, count = 128, 2 * MIB // 128
    rows = [(sources[i % 2].address + i // 2 * size, size) for i in range(count)]
    handle = one.prepare("READ", target.pages(range(count), size), ("DRAM", rows), "other")
    assert one.run(handle) == "DONE"
    halves = [np.frombuffer(pattern(seed, MIB), np.uint8).reshape(-1, size) for seed in (0, 1)]
    assert target.load() == np.stack(halves, 1).tobytes()


def test_the_limit_on_pairs_of_registrations(start):
    one, other = start("one", "shm"), start("other", "shm")
    sources = [other.buffer(PAGE, seed) for seed in range(65)]
    targets = [one.buffer(PAGE) for _ in sources]
    one.meet(other)
    pairs = [(i, j) for i in range(65) for j in range(65)]

    def prepare(count):
        here = [(targets[i].address + j, 1) for i, j in pairs[:count]]
        there = [(sources[j].address + i, 1) for i, j in pairs[:count]]
        return one.prepare("READ", ("DRAM", here), ("DRAM", there), "other")

    assert prepare(4097) == "INVALID_PARAM"
    assert "4097 pairs of registrations, and the limit is 4096" in one.log
    assert one.run(prepare(4096)) == "DONE"
    assert targets[62].load()[:65] == bytes(pattern(j, PAGE)[62] for j in range(65))


def test_to_itself(start, each_site, device):
    one = start("one", "shm,tcp", each_site)
    first, second, third = one.buffer(seed=1), one.buffer(device=device), one.buffer(device=device)
    assert one.move("WRITE", first, second, b"written") == "DONE"
    assert one.move("READ", third, second) == "DONE"
    assert third.holds(1)
    one.nixl("send_notif", "one", b"alone")
    assert one.notifications(2) == {"one": [b"written", b"alone"]}


def test_a_handle_is_posted_again(start, rails, device):
    one, other = start("one", rails), start("other", rails)
    source, target = one.buffer(device=device), other.buffer(device=device)
    one.meet(other)
    handle = one.prepare("WRITE", source.whole, target.whole, "other")
    for seed in range(3):
        one.store(source.address, pattern(seed, MIB))
        assert one.post(handle, b"%d" % seed) == "PROC"
        assert other.notifications(1) == {"one": [b"%d" % seed]}
        assert target.holds(seed)
        assert one.wait(handle) == "DONE"


def test_memory_that_is_registered_later(start, rails):
    one, other = start("one", rails), start("other", rails)
    first = other.buffer(seed=1)
    one.meet(other)
    here, second = one.buffer(), other.buffer(seed=2)
    one.meet(other)
    for seed, there in ((2, second), (1, first)):
        assert one.move("READ", here, there) == "DONE"
        assert here.holds(seed)


def test_empty_memory_and_descriptors(start, rails):
    one, other = start("one", rails), start("other", rails)
    here, there = one.buffer(seed=1), other.buffer()
    assert other.register(other.allocate(PAGE, "cpu"), 0, "DRAM") is None
    one.meet(other)
    handle = one.prepare("WRITE", here.pages([0], 0), there.pages([0], 0), "other", b"nothing")
    assert one.run(handle) == "DONE"
    assert other.notifications(1) == {"one": [b"nothing"]}
    assert there.holds(None)


def test_notifications_keep_their_order_and_sender(start, rails):
    hub, *senders = (start(name, rails) for name in ("hub", "one", "x" * 5000))
    messages = [b"", pattern(0, 7000), b"short", pattern(1, 16 * MIB - 5004), b"last"]
    for sender in senders:
        sender.meet(hub)
        for message in messages:
            assert sender.nixl("send_notif", "hub", message) is None
    assert hub.notifications(10) == {sender.name: messages for sender in senders}
    assert senders[0].nixl("send_notif", "hub", bytes(16 * MIB)) == "INVALID_PARAM"
    assert "cannot notify agent hub" in senders[0].log


def test_a_last_notification_outlives_the_metadata(start, rails):
    one, other = start("one", rails), start("other", rails)
    metadata = other.nixl("get_agent_metadata")
    other.stop()
    one.nixl("add_remote_agent", metadata)
    one.nixl("send_notif", "other", b"goodbye")
    one.nixl("remove_remote_agent", "other")
    other.resume()
    assert other.notifications(1) == {"one": [b"goodbye"]}


def test_threads_with_nixls_locking_off(start, rails):
    one, other = start("one", rails), start("other", rails)
    pairs = [(one.buffer(seed=seed), other.buffer()) for seed in range(3)]
    one.meet(other)
    jobs = [[buffer.pages(range(PAGES)) for buffer in pair] for pair in pairs]
    one.write_from_threads("other", jobs, 60)
    assert all(target.holds(seed) for seed, (_, target) in enumerate(pairs))
    got = []

    def has_all():
        got.extend(other.notifications(0).get("one", []))
        return (got.count(b"done"), got.count(b"beat")) == (180, 60)

    eventually(has_all)


def test_nothing_is_left_of_an_agent(start, rails):
    one, other = start("one", rails), start("other", rails)
    here, there = one.buffer(), other.buffer(seed=1)

    def visit():
        one.meet(other)
        assert one.move("READ", here, there) == "DONE"
        one.nixl("remove_remote_agent", "other")

    visit()
    before = [agent.descriptors() for agent in (one, other)]
    # Workers start on demand and stay, but they have fewer descriptors than this.
    for _ in range(visits := 40):
        visit()
    eventually(lambda: max(one.descriptors() - before[0], other.descriptors() - before[1]) < visits)
