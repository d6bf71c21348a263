# SPDX-License-Identifier: Apache-2.0
"""A pull gives one version from all the ranks, or leaves the model untouched."""

import functools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matrix import MATRIX, rows
from support import PATIENCE, Other, eventually

import tensorrail as trl
from tensorrail import weights


def test_ranks_give_one_version_or_none(ranks, publish):
    def pull(**options):
        version = weights.pull(ranks, {"w": target}, wait=0, **options).version
        assert np.array_equal(target, MATRIX * version)
        return version

    target = np.zeros_like(MATRIX)
    publish(0, rows(0), 1)
    with pytest.raises(weights.NotReadyError):
        pull()
    assert not target.any()
    publish(1, rows(1), 1)
    publish(0, rows(0, MATRIX * 2), 2)
    assert pull() == 1
    publish(0, rows(0, MATRIX * 3), 3)
    for options in {}, {"min_version": 2}:
        with pytest.raises(weights.NotReadyError):
            pull(**options)
    assert np.array_equal(target, MATRIX)
    publish(1, rows(1, MATRIX * 2), 2)
    assert pull() == 2


def test_ranks_that_race_never_mix(node, ranks, other):
    @other
    def _(there):
        def train(rank):
            for version in range(1, 200):
                step.wait()
                state = rows(rank, MATRIX * version)
                weights.publish(there.ranks[rank], state, version=version, job="a")

        step = threading.Barrier(2)
        there.threads = [threading.Thread(target=train, args=(rank,)) for rank in (0, 1)]
        for thread in there.threads:
            thread.start()

    version = 0
    with weights.Puller(node, target := {"w": np.zeros_like(MATRIX)}) as puller:
        while version < 199:
            version = puller.pull(ranks, min_version=version + 1).version
            assert np.array_equal(target["w"], MATRIX * version)
    other(lambda there: [thread.join() for thread in there.threads])


def test_the_loop_follows_ranks_that_roll_back(ranks, publish, other):
    for rank in 0, 1:
        publish(rank, rows(rank), 9)
    step = weights.pull(ranks, model := {"w": np.zeros_like(MATRIX)}).version
    other(lambda there: [weights.withdraw(rank) for rank in there.ranks])
    for rank in 0, 1:
        publish(rank, rows(rank, -MATRIX), 4)
    assert weights.pull(ranks, model, min_version=step + 1, wait=0).version == 4
    assert np.array_equal(model["w"], -MATRIX)


@pytest.mark.parametrize(
    ("ahead", "behind", "again"),
    [
        ([4, 5], [4, 5], [5]),
        ([4, 5], [4], [5]),
        ([4, 5], [4], [4, 5]),
        ([3, 4, 5], [3], [4, 5]),
        ([5], [], [5]),
    ],
    ids=str,
)
def test_a_pull_waits_until_every_rank_has_gone_back(ranks, publish, other, ahead, behind, again):
    def go_back(rank):
        other(lambda there: weights.withdraw(there.ranks[rank]))
        for version in again:
            publish(rank, rows(rank, -MATRIX), version)

    for rank, versions in enumerate([ahead, behind]):
        for version in versions:
            publish(rank, rows(rank), version)
    go_back(1)
    with pytest.raises(weights.NotReadyError, match="withdraw on every rank"):
        weights.pull(ranks, model := {"w": np.zeros_like(MATRIX)}, wait=0)
    assert not model["w"].any()
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(weights.pull, ranks, model, min_version=5, timeout=PATIENCE)
        time.sleep(0.02)
        go_back(0)
    assert pulling.result().version == 5
    assert np.array_equal(model["w"], -MATRIX)


def test_a_new_job_mends_ranks_that_withdrew_unequally(ranks, publish, other):
    other(lambda there: weights.withdraw(there.ranks[0]))
    for version in 1, 2:
        for rank in 0, 1:
            publish(rank, rows(rank), version)
        with pytest.raises(weights.NotReadyError, match=r"1 and 0 times.*new `job`"):
            weights.pull(ranks, model := {"w": np.zeros_like(MATRIX)}, wait=0)
    for rank in 0, 1:
        publish(rank, rows(rank), 3, job="second")
    assert weights.pull(ranks, model, wait=0).version == 3


@pytest.mark.parametrize("jobs", [(None, None), ("first", None)])
def test_ranks_with_no_job_are_refused(ranks, publish, jobs):
    """One of them may have restarted from another checkpoint."""
    for rank, job in enumerate(jobs):
        publish(rank, rows(rank), job=job)
    model = {"w": np.zeros_like(MATRIX)}
    for take in lambda: weights.pull(ranks, model), lambda: weights.open(ranks):
        with pytest.raises(trl.InvalidError, match=rf"rank {jobs.index(None)} .* same `job`"):
            take()
    assert not model["w"].any()
    weights.pull([ranks[1], ranks[1]], rows(1, model["w"]))
    assert np.array_equal(model["w"][48:], MATRIX[48:])


def test_two_jobs_are_never_mixed(ranks, publish):
    publish(0, rows(0), job="new")
    publish(1, rows(1), job="old")
    with pytest.raises(weights.NotReadyError, match="different jobs"):
        weights.pull(ranks, model := {"w": np.zeros_like(MATRIX)}, wait=0.1)
    assert not model["w"].any()
    for rank in 0, 1:
        publish(rank, rows(rank), 2, job="new")
    assert weights.pull(ranks, model, wait=0).version == 2


def test_a_worker_notices_a_rank_that_restarts_with_its_old_job(node, ranks, publish):
    publish(0, rows(0), 4)
    with trl.Node() as rank:
        weights.publish(rank, rows(1), version=4, job="first")
        peers, place = [ranks[0], node.connect(rank.address)], rank.address.partition("/")[0]
        weights.pull(peers, model := {"w": np.zeros_like(MATRIX)})
    eventually(lambda: not peers[1].connected)
    with trl.Node(listen=place) as rank:
        weights.publish(rank, rows(1, -MATRIX), version=4, job="first")
        peers[1] = node.connect(rank.address)
        for options in {}, {"version": 4}, {"min_version": 4}:
            with pytest.raises(weights.NotReadyError):
                weights.pull(peers, model, wait=0, **options)
        assert np.array_equal(model["w"], MATRIX)
        publish(0, rows(0, -MATRIX), 5)
        weights.publish(rank, rows(1, -MATRIX), version=5, job="first")
        assert weights.pull(peers, model, wait=0).version == 5


@pytest.fixture
def lone_rank(node):
    """A rank in a process of its own, and a `rename` that freezes it as a pull is about to read."""
    process = Other()

    def freeze(name):
        os.kill(process.process.pid, signal.SIGSTOP)
        return name

    yield process, node.connect(process.open()), freeze
    process.process.kill()
    process.close()


@pytest.mark.parametrize("rails", ["tcp"])
@pytest.mark.parametrize("case", ["dies", "freezes", "has a replica", "is not atomic"])
def test_a_rank_is_lost_in_mid_read(ranks, publish, lone_rank, case):
    def kill_once_the_other_has_been_read():
        eventually(lambda: ranks[0].stats().bytes_received >= MATRIX.nbytes)
        process.process.kill()

    process, lost, freeze = lone_rank
    publish(0, {"a": MATRIX} | ({"w": MATRIX} if case == "has a replica" else rows(0)))
    process(lambda there: weights.publish(there.node, rows(1, MATRIX), version=1, job="first"))
    model = {name: np.zeros_like(MATRIX) for name in "aw"}
    with ThreadPoolExecutor() as pool:
        if case != "freezes":
            pool.submit(kill_once_the_other_has_been_read)
        pull = functools.partial(weights.pull, [ranks[0], lost], model, rename=freeze)
        if case == "has a replica":
            assert pull().version == 1
            assert all(np.array_equal(array, MATRIX) for array in model.values())
        elif case == "is not atomic":
            with pytest.raises(trl.PeerLostError, match="partly overwritten"):
                pull(atomic=False)
            assert model["a"].any()
        else:
            with pytest.raises(trl.PeerLostError if case == "dies" else weights.NotReadyError):
                pull(timeout=PATIENCE if case == "dies" else 0.5)
            assert not any(array.any() for array in model.values())


def test_a_lost_rank_is_never_left_out(ranks, publish, other):
    def lose_it(name):
        other(lambda there: there.ranks[1].close())
        return name

    for rank, name in enumerate("ab"):
        publish(rank, {name: MATRIX})
    model = {name: np.zeros_like(MATRIX) for name in "ab"}
    with pytest.raises(trl.PeerLostError):
        weights.pull(ranks, model, strict=False, rename=lose_it)
    assert not any(array.any() for array in model.values())


def test_a_host_with_no_room_for_a_second_copy(ranks, publish, monkeypatch):
    monkeypatch.setattr(weights._room, "POOL_KEEP", 0)
    assert weights._room._free_on_host() > 1 << 20
    monkeypatch.setattr(weights._room, "_free_on_host", lambda: MATRIX.nbytes - 1)
    publish(0, {"w": MATRIX})
    with pytest.raises(trl.OutOfMemoryError, match="atomic=False"):
        weights.pull(ranks[0], model := {"w": np.zeros_like(MATRIX)})
    weights.pull(ranks[0], model, atomic=False)
    assert np.array_equal(model["w"], MATRIX)


@pytest.mark.parametrize(
    ("line", "limit", "stat"),
    [
        ("0::/job/step", "job/memory.max", "anon 100\nanon_thp 7\nshmem 20\n"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes", "rss 1\ntotal_rss 120\n"),
        ("4:memory:/docker/1", "memory/memory.limit_in_bytes", "total_rss 20\ntotal_shmem 100\n"),
    ],
)
def test_a_cgroup_limits_the_second_copy(tmp_path, line, limit, stat):
    limit = tmp_path / "sys/fs/cgroup" / limit
    for path, text in {
        tmp_path / "proc/meminfo": "MemAvailable: 9 kB\n",
        tmp_path / "proc/self/cgroup": line,
        limit: "1000\n",
        limit.with_name("memory.stat"): stat,
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert weights._room._free_on_host(tmp_path) == 880


def test_a_copy_into_the_model_that_fails_says_so(ranks, publish, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    publish(0, {"w": MATRIX})
    monkeypatch.setattr(np, "copyto", fail)
    with pytest.raises(trl.Error, match=r"no room.*partly overwritten"):
        weights.pull(ranks[0], {"w": np.zeros_like(MATRIX)})


def test_ctrl_c_never_leaves_a_part_of_a_version(ranks, publish):
    def interrupt(frame, event, _):
        if event == "line" and model["a"].any():
            raise KeyboardInterrupt
        return interrupt

    publish(0, dict.fromkeys("abc", MATRIX))
    model, tracer = {name: np.zeros_like(MATRIX) for name in "abc"}, sys.gettrace()
    sys.settrace(interrupt)
    with pytest.raises(KeyboardInterrupt):
        weights.pull(ranks[0], model)
    sys.settrace(tracer)
    assert all(np.array_equal(array, MATRIX) for array in model.values())


def test_a_dead_rank_leaves_the_model_untouched(ranks, publish, other):
    for rank in 0, 1:
        publish(rank, rows(rank))
    other(lambda there: there.ranks[1].close())
    with pytest.raises(trl.PeerLostError):
        weights.pull(ranks, model := {"w": np.zeros_like(MATRIX)})
    assert not model["w"].any()


def test_some_version_is_always_on_offer(ranks, other):
    @other
    def _(there):
        def train():
            for version in range(1, 60):
                state["version"][:] = version
                weights.publish(there.node, state, version=version)

        state = {"version": np.zeros(1, int), "large": np.ones(1 << 20)}
        weights.publish(there.node, state, version=0)
        threading.Thread(target=train).start()

    version = 0
    while version < 59:
        model = {"version": np.zeros(1, int)}
        with weights.open(ranks[0], wait=0) as source:
            assert source.version >= version
        version = weights.pull(ranks[0], model, strict="model", wait=0).version
        assert model["version"][0] == version
