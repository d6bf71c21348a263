# SPDX-License-Identifier: Apache-2.0
"""Slices, names, several ranks and several workers. The ranks are nodes of another process."""

import asyncio
import functools
import gc
import math
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, Other, eventually

import tensorrail as trl
from tensorrail import weights
from tensorrail.weights import Slice

MATRIX = np.arange(96.0 * 80).reshape(96, 80)


@pytest.fixture
def ranks(node, other):
    other.open()

    @other
    def addresses(there):
        there.ranks = [there.node, trl.Node()]
        return [rank.address for rank in there.ranks]

    yield [node.connect(address) for address in addresses]
    other(lambda there: there.ranks[1].close())


@pytest.fixture
def publish(other):
    def publish(rank, state, version=1, **options):
        options = {"job": "first"} | options
        other(lambda there: weights.publish(there.ranks[rank], state, version=version, **options))

    return publish


def rows(rank, matrix=MATRIX):
    return {"w": Slice(matrix[48 * rank :][:48], (48 * rank, 0), matrix.shape)}


# ---- Slices ----


@pytest.mark.parametrize("copy", [True, False])
def test_rows_become_columns(ranks, publish, copy):
    for rank in 0, 1:
        publish(rank, rows(rank), copy=copy)
    columns = np.zeros((96, 30))
    got = weights.pull(ranks, {"w": Slice(columns, offset=(0, 50))}, checksum=True)
    assert np.array_equal(columns, MATRIX[:, 50:])
    assert got.size == columns.nbytes
    assert sum(rank.stats().bytes_received for rank in ranks) < 1.1 * columns.nbytes


def test_parts_of_a_fused_tensor(ranks, publish):
    publish(0, {"q": MATRIX, "k": -MATRIX, "fused": MATRIX})
    qk, apart = np.zeros((64, 80)), np.zeros((2, 96, 10))
    model = {"q": Slice(qk[:32], (32, 0)), "k": Slice(qk[32:], (32, 0))}
    model["fused"] = [Slice(apart[0], (0, 0)), Slice(apart[1], (0, 40))]
    assert weights.pull(ranks[0], model).size == qk.nbytes + apart.nbytes
    assert np.array_equal(qk, np.vstack([MATRIX[32:64], -MATRIX[32:64]]))
    assert np.array_equal(apart, [MATRIX[:, :10], MATRIX[:, 40:50]])


def test_replicas_share_the_reads(ranks, publish):
    state = {str(i): MATRIX + i for i in range(8)}
    for rank in 0, 1:
        publish(rank, state)
    got = weights.pull(ranks, target := {name: np.zeros_like(MATRIX) for name in state})
    assert all(np.array_equal(target[name], state[name]) for name in state)
    assert all(0.3 < rank.stats().bytes_received / got.size < 0.7 for rank in ranks)


@pytest.mark.parametrize(
    ("offset", "shape", "words"),
    [
        ((40, 0), None, r"incomplete.*\bw\b"),
        ((90, 0), None, r"\[10, 80\] at \[90, 0\] here and 'F64' \[96, 80\] there"),
        ((0, 0), (48, 80), r"\[48, 80\] here"),
    ],
)
def test_a_slice_that_nobody_has_writes_nothing(ranks, publish, offset, shape, words):
    publish(0, rows(0) | {"first": MATRIX})
    first, part = np.zeros_like(MATRIX), np.zeros((10, 80))
    with pytest.raises(weights.MismatchError, match=words) as caught:
        weights.pull(ranks[0], {"first": first, "w": Slice(part, offset, shape)})
    assert not first.any()
    assert not part.any()
    assert "overwritten" not in str(caught.value)


def test_tied_slices_must_agree(ranks, publish):
    publish(0, dict.fromkeys("ab", MATRIX))
    part = np.zeros((10, 80))
    with pytest.raises(weights.MismatchError, match="tied here and differ there"):
        weights.pull(ranks[0], {"a": Slice(part, (0, 0)), "b": Slice(part, (1, 0))})
    assert weights.pull(ranks[0], dict.fromkeys("ab", Slice(part, (1, 0)))).size == part.nbytes
    assert ranks[0].stats().bytes_received < 3.5 * part.nbytes, "only the first pull compared them"


def test_ranks_that_disagree(ranks, publish):
    publish(0, rows(0))
    publish(1, rows(1, MATRIX.astype("f4")))
    with pytest.raises(trl.InvalidError, match=r"\bw\b"):
        weights.pull(ranks, {"w": np.zeros_like(MATRIX)})


@pytest.mark.parametrize("size", [3, 1 << 19])
def test_plain_shards_do_not_pass_for_replicas(ranks, publish, size):
    same, shard = np.arange(7.0), np.zeros(size)
    model = {"same": np.zeros(7), "w": np.ones(size)}
    for version in 1, 2:  # shards may begin alike
        publish(0, {"own": same, "same": same, "w": np.zeros(size)}, version)
        publish(1, {"w": shard, "same": same}, version)
        if version == 1:
            assert weights.pull(ranks, model, strict="model").version == 1
        shard[-1] = 1
    model["same"][:] = 0
    with pytest.raises(weights.MismatchError, match=r"ranks 0 and 1 .* elements of 'w'.*Slice"):
        weights.pull(ranks, model, strict="model")
    assert not any(array.any() for array in model.values())
    weights.pull(ranks, {"same": model["same"]}, strict="model")
    assert np.array_equal(model["same"], same)


@pytest.mark.parametrize(
    "box",
    [np.s_[:48, 0:], np.s_[40:, 0:], np.s_[10:60, 30:50], np.s_[0:, 0:]],
    ids=["the same rows", "some rows", "a box", "the whole"],
)
def test_shards_that_overlap_must_agree_there(ranks, publish, box):
    def publish_with(change, version):
        theirs = MATRIX.copy()
        theirs[47, 49] += change
        offset = [part.start or 0 for part in box]
        publish(0, rows(0), version)
        publish(1, {"w": Slice(theirs[box], offset, MATRIX.shape)}, version)

    model = {"w": Slice(half := np.zeros((48, 80)), (0, 0))}
    publish_with(1, version=1)
    with pytest.raises(weights.MismatchError, match="the same elements of 'w'"):
        weights.pull(ranks, model)
    assert not half.any()
    publish_with(0, version=2)
    weights.pull(ranks, model)
    assert np.array_equal(half, MATRIX[:48])


def test_a_buffer_of_each_ranks_own_is_kept(node):
    torch = pytest.importorskip("torch")

    def module(slope):
        model = torch.nn.Linear(1, 1)
        for parameter in model.parameters():
            torch.nn.init.ones_(parameter)
        model.register_buffer("slope", torch.zeros(2).fill_(slope), persistent=False)
        return model

    with trl.Node() as second:
        weights.publish(node, module(1), version=1, job="a")
        weights.publish(second, module(2), version=1, job="a")
        weights.pull([node.connect(rank.address) for rank in (node, second)], model := module(3))
    assert model.slope.tolist() == [3, 3]


def test_bad_arguments(node, ranks):
    part = np.zeros((2, 2))
    for piece, words in [
        (Slice(part, (0, 0)), "give it shape="),
        (Slice(part, 0, (2, 2)), "offset 0"),
        (Slice(part, (0,), (2, 2)), "each of the tensor's 2 dimensions"),
        (Slice(part, (0, -1), (2, 2)), "offset"),
        (Slice(part, (0, 1), (2, 2)), "outside its shape"),
    ]:
        with pytest.raises(trl.InvalidError, match=words):
            weights.publish(node, {"w": piece}, version=1)
    for options in ({"dtype": "int8"}, {"files": {"../x": b""}}, {"files": {"x": "text"}}):
        with pytest.raises(trl.InvalidError, match=next(iter(options))):
            weights.publish(node, {"w": part}, version=1, **options)
    with trl.Node() as second:
        for peers in [], [ranks[0], second.connect(node.address)]:
            with pytest.raises(trl.InvalidError, match="peers of one node"):
                weights.pull(peers, {"w": part})
    with pytest.raises(trl.InvalidError, match="strict"):
        weights.pull(ranks, {"w": part}, strict="all")


# ---- Casts and names ----


@pytest.mark.parametrize("copy", [True, False])
def test_dtype_casts_only_floats(ranks, publish, copy):
    state = {"a": MATRIX / 7, "count": np.arange(3), "half": np.ones(3, "f2")}
    publish(0, state | {"b": state["a"]}, dtype=np.float16, copy=copy)
    target = dict.fromkeys("ab", np.zeros(MATRIX.shape, "f2"))
    target |= {"count": np.zeros(3, int), "half": np.zeros(3, "f2")}
    got = weights.pull(ranks[0], target)
    assert all(np.array_equal(target[k], v.astype(target[k].dtype)) for k, v in state.items())
    assert got.size == 2 * MATRIX.size + 24 + 6
    assert ranks[0].stats().bytes_received < 1.1 * got.size, "they are tied there too"


@pytest.mark.parametrize("copy", [True, False])
def test_each_publish_sees_how_the_model_has_changed(node, copy):
    peer, one, two = node.connect(node.address), np.arange(4096.0), -np.arange(4096.0)
    changes = [{"a": one, "b": one}, {"a": one, "b": two}, {"b": one, "a": two}]
    changes += [{"a": one[::-1], "b": two}, {"a": one[:2], "b": two.astype("f4")}]
    for version, state in enumerate(state for state in changes for _ in range(3)):
        one += 1
        weights.publish(node, state, version=version, copy=copy, files={"notes": b"text"})
        weights.pull(peer, target := {name: np.zeros_like(value) for name, value in state.items()})
        assert all(np.array_equal(target[name], state[name]) for name in state)
        if not copy:
            weights.withdraw(node)


def test_names_are_mapped_on_either_side(node, ranks, other):
    @other
    def _(there):
        state = {f"_orig_mod.{name}": np.full(2, len(name)) for name in ("w.base", "lora", "step")}
        rename = lambda name: None if "step" in name else name.removeprefix("_orig_mod.")  # noqa: E731
        weights.publish(there.node, state, version=1, rename=rename)

    model = {"w": np.zeros(2, int)}
    got = weights.pull(ranks[0], model, rename={"w.base": "w"}.get)
    assert (model["w"][0], got.unexpected) == (6, ())
    with pytest.raises(weights.MismatchError, match="rename="):
        weights.pull(ranks[0], model)
    with pytest.raises(trl.InvalidError, match=r"'w' for both 'w\.base' and 'lora'"):
        weights.pull(ranks[0], model, rename=lambda _: "w")


def test_a_puller_demands_all_of_its_own_names(ranks, publish):
    publish(0, {"a": np.ones(2), "b": np.ones(2)})
    assert weights.pull(ranks[0], {"a": np.zeros(2)}, strict="model").unexpected == ("b",)
    with pytest.raises(weights.MismatchError, match="'c' is not published"):
        weights.pull(ranks[0], target := {"a": np.zeros(2), "c": np.zeros(2)}, strict="model")
    assert not target["a"].any()


# ---- One version ----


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


def test_vllm_saves_no_code_unless_it_is_asked_to(node, tmp_path):
    names = ["config.json", "sub/tokenizer.model.v3", "vllm/__init__.py", ".git/a.json", "m.py"]
    weights.publish(node, {}, version=1, files=dict.fromkeys(names, b"{}"))
    command = [sys.executable, "-m", "tensorrail.vllm", tmp_path, node.address, "--include", "m.*"]
    subprocess.run(command, check=True)
    assert [name for name in names if (tmp_path / name).exists()] == [*names[:2], "m.py"]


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


# ---- Workers ----


def test_the_trainer_learns_who_has_what(node, other):
    def pull(label):
        @other
        def _(there):
            weights.pull(there.peer, {"w": np.zeros(2)}, label=label)

    address, _ = node.address, other.open()
    other(lambda there: setattr(there, "peer", there.node.connect(address)))
    weights.publish(node, {"w": np.ones(2)}, version=1)
    assert weights.workers(node) == []
    pull("old")
    weights.publish(node, {"w": np.ones(2)}, version=2)
    pull(None)
    (peer,) = node.peers()
    old, new = sorted(weights.workers(node), key=lambda worker: worker.version)
    assert (old.label, old.peer_id, old.version, new.version) == ("old", peer.id, 1, 2)
    assert new.label.endswith(f":{other.process.pid}")
    weights.wait_for_workers(node, 2, version=1)
    with pytest.raises(trl.DeadlineError):
        weights.wait_for_workers(node, 2, version=2, timeout=0.05)
    other.open()
    eventually(lambda: not weights.workers(node))


@pytest.mark.parametrize("frozen", [True, False])
def test_no_worker_stalls_the_trainer(node, other, frozen):
    """It holds both snapshots. If it is not frozen, it does so for ever."""

    def advance(version):
        state["w"][:] = version
        weights.publish(node, state, version=version, timeout=math.inf)

    state, address = {"w": MATRIX.copy()}, node.address
    other.open()
    other(lambda there: vars(there).update(peer=there.node.connect(address), held=[]))
    for version in 1, 2:
        advance(version)
        other(lambda there: there.held.append(weights.open(there.peer)))
    os.kill(other.process.pid, signal.SIGSTOP if frozen else signal.SIGCONT)
    try:
        for version in 3, 4, 5:
            advance(version)
            assert weights.pull(node.connect(address), state, wait=0).version == version
        weights.withdraw(node)
        advance(1)
        assert weights.pull(node.connect(address), state, wait=0).version == 1
    finally:
        os.kill(other.process.pid, signal.SIGCONT)
        other.open()


def test_pullers_that_share_spare_the_publisher(node):
    model = {str(i): np.random.default_rng(i).random(1 << 19) for i in range(8)}
    model["small"] = np.arange(3.0)
    address, processes = node.address, [Other() for _ in range(3)]

    def pull(there):
        target = {str(i): np.zeros(1 << 19) for i in range(8)} | {"small": np.zeros(3)}
        with trl.Node() as own:
            peer = own.connect(address)
            threading.Timer(0.1, peer.notify, [b"waiting"]).start()
            got = weights.pull(peer, target, share=True)
        return got, {name: array.sum() for name, array in target.items()}

    try:
        with ThreadPoolExecutor() as pool:
            pulls = [pool.submit(process, pull) for process in processes]
            for _ in processes:
                node.next_notification(PATIENCE)
            weights.publish(node, model, version=1)
    finally:
        for process in processes:
            process.close()
    for got, sums in (pull.result() for pull in pulls):
        assert sums == {name: array.sum() for name, array in model.items()}
        assert got.size == sum(array.nbytes for array in model.values())
    assert sum(pull.result()[0].shared for pull in pulls) > 0


def test_a_sharer_that_other_hosts_cannot_reach_is_told(ranks, publish):
    publish(0, {"w": MATRIX})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weights.pull(ranks[0], {"w": np.zeros_like(MATRIX)}, share=True)
    ranks[0]._address = "trainer.example:7000/token"  # as if it had dialled that
    with pytest.warns(RuntimeWarning, match="listen="):
        weights.pull(ranks[0], model := {"w": np.zeros_like(MATRIX)}, share=True)
    assert np.array_equal(model["w"], MATRIX)


def test_two_threads_leave_the_garbage_collector_on(node, monkeypatch):
    def another_thread_ends_its_pause():
        gc.enable()
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", another_thread_ends_its_pause)
        weights.publish(node, {"w": MATRIX}, version=1)
    assert gc.isenabled()


# ---- asyncio ----


def test_a_pull_is_awaited(node, ranks, publish):
    async def main():
        model = {"w": np.zeros_like(MATRIX)}
        with weights.Puller(node, model) as puller:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(puller.pull_async(ranks), 0.05)
            pulling = asyncio.ensure_future(puller.pull_async(ranks))
            for rank in 0, 1:
                await asyncio.sleep(0.01)
                assert not pulling.done()
                with pytest.raises(trl.InvalidError, match="is pulling"):
                    puller.pull(ranks)
                publish(rank, rows(rank))
            assert (await asyncio.wait_for(pulling, PATIENCE)).version == 1
        assert np.array_equal(model["w"], MATRIX)

    asyncio.run(main())


@pytest.mark.parametrize("atomic", [True, False])
def test_a_cancel_never_leaves_a_part_of_a_version(ranks, publish, atomic):
    publish(0, {"large": np.ones(1 << 22), "small": np.ones(2)})
    model = {"large": np.zeros(1 << 22), "small": np.zeros(2)}

    def cancel_soon(name):  # it runs just before the read is posted
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        return name

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(weights.pull_async(ranks[0], model, rename=cancel_soon, atomic=atomic))
    assert len({value for array in model.values() for value in (array.min(), array.max())}) == 1


def test_other_tasks_see_one_version_throughout_a_pull(ranks, publish):
    async def main():
        pulling = asyncio.ensure_future(weights.pull_async(ranks[0], model))
        while not pulling.done():
            assert len({array[end] for array in model.values() for end in (0, -1)}) == 1
            await asyncio.sleep(0)
        return pulling.result()

    publish(0, {"large": np.ones(1 << 22), "small": np.ones(2)})
    model = {"large": np.zeros(1 << 22), "small": np.zeros(2)}
    assert asyncio.run(main()).version == 1


def test_closing_the_node_ends_a_wait(node, ranks):
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(weights.pull, ranks, {"w": MATRIX.copy()})
        time.sleep(0.1)
        node.close()
        with pytest.raises(trl.StoppedError):
            pulling.result(PATIENCE)


# ---- Streams ----


@pytest.mark.parametrize("batch_size", [0, 100_000, 1 << 28])
def test_a_stream_gives_whole_tensors(ranks, publish, other, batch_size):
    torch = pytest.importorskip("torch")
    stage = {"tied": MATRIX, "too": MATRIX, "odd": np.arange(3, dtype="i1"), "none": MATRIX[:0]}
    publish(0, rows(0) | stage, files={"config.json": b"{}", "sub/empty": b""})
    publish(1, rows(1) | {"scalar": np.float32(2)})
    with weights.open(ranks) as source:
        assert source.files == {"config.json": 2, "sub/empty": 0}
        assert [source.read_file(name) for name in source.files] == [b"{}", b""]
        assert source.tensors["w"] == weights.TensorInfo("float64", (96, 80), MATRIX.nbytes)
        assert list(dict(source.stream(["odd"], report=False))) == ["odd"]
        assert other(lambda there: weights.workers(there.node)[0].version) is None
        tensors = dict(source.stream(batch_size=batch_size))
    expected = stage | {"w": MATRIX, "scalar": np.float32(2)}
    assert tensors.keys() == expected.keys()
    assert all(tensors[name].equal(torch.tensor(expected[name])) for name in expected)
    assert other(lambda there: [weights.workers(r)[0].version for r in there.ranks]) == [1, 1]


def test_a_stream_fails_rather_than_mix(ranks, publish, other):
    pytest.importorskip("torch")
    publish(0, dict.fromkeys("abc", MATRIX + 1) | rows(0))
    with weights.open(ranks[0]) as source:
        with pytest.raises(weights.MismatchError, match="incomplete"):
            next(source.stream(batch_size=0))
        stream = source.stream(["a", "b", "c"], batch_size=0)
        assert next(stream)[0] == "a"
        other(lambda there: weights.withdraw(there.node, timeout=0))
        with pytest.raises(trl.RevokedError):
            next(stream)
