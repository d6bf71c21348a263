# SPDX-License-Identifier: Apache-2.0
"""Slices, names, several ranks and several workers. The ranks are nodes of another process."""

import asyncio
import gc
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
from tensorrail import _model, weights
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
    with pytest.raises(weights.MismatchError, match=r"ranks 0 and 1 .* whole of 'w'.*Slice"):
        weights.pull(ranks, model, strict="model")
    assert not any(array.any() for array in model.values())
    weights.pull(ranks, {"same": model["same"]}, strict="model")
    assert np.array_equal(model["same"], same)


def test_a_buffer_of_each_ranks_own_is_kept(node):
    torch = pytest.importorskip("torch")

    def module(slope):
        model = torch.nn.Linear(1, 1)
        for parameter in model.parameters():
            torch.nn.init.ones_(parameter)
        model.register_buffer("slope", torch.zeros(2).fill_(slope), persistent=False)
        return model

    with trl.Node() as second:
        weights.publish(node, module(1), version=1)
        weights.publish(second, module(2), version=1)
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


def test_each_publish_sees_how_the_model_has_changed(node):
    peer, one, two = node.connect(node.address), np.arange(4.0), -np.arange(4.0)
    changes = [{"a": one, "b": one}, {"a": one, "b": two}, {"b": one, "a": two}]
    changes += [{"a": one[::-1], "b": two}, {"a": one[:2], "b": two.astype("f4")}]
    for version, state in enumerate(state for state in changes for _ in range(3)):
        one += 1
        weights.publish(node, state, version=version)
        weights.pull(peer, target := {name: np.zeros_like(value) for name, value in state.items()})
        assert all(np.array_equal(target[name], state[name]) for name in state)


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
                weights.publish(there.ranks[rank], rows(rank, MATRIX * version), version=version)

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


def test_a_pull_waits_until_every_rank_has_rolled_back(ranks, publish, other):
    def roll_back(rank):
        other(lambda there: weights.withdraw(there.ranks[rank]))
        publish(rank, rows(rank, -MATRIX), 4)

    for rank in 0, 1:
        publish(rank, rows(rank), 4)
    roll_back(0)
    with pytest.raises(weights.NotReadyError, match="have not both gone back"):
        weights.pull(ranks, model := {"w": np.zeros_like(MATRIX)}, wait=0)
    assert not model["w"].any()
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(weights.pull, ranks, model, timeout=PATIENCE)
        time.sleep(0.1)
        roll_back(1)
    assert pulling.result().version == 4
    assert np.array_equal(model["w"], -MATRIX)
    roll_back(0)
    for rank in 0, 1:
        publish(rank, rows(rank), 5)
    assert weights.pull(ranks, model, wait=0).version == 5, "no older run had that one"


def test_two_jobs_are_never_mixed(ranks, publish):
    publish(0, rows(0), job="new")
    publish(1, rows(1), job="old")
    with pytest.raises(weights.NotReadyError, match="different jobs"):
        weights.pull(ranks, model := {"w": np.zeros_like(MATRIX)}, wait=0.1)
    assert not model["w"].any()
    for rank in 0, 1:
        publish(rank, rows(rank), 2, job="new")
    assert weights.pull(ranks, model, wait=0).version == 2


def test_a_worker_notices_that_only_one_rank_has_restarted(node, ranks, publish):
    publish(0, rows(0), 4)
    with trl.Node() as rank:
        weights.publish(rank, rows(1), version=4)
        peers, place = [ranks[0], node.connect(rank.address)], rank.address.partition("/")[0]
        weights.pull(peers, model := {"w": np.zeros_like(MATRIX)})
    eventually(lambda: not peers[1].connected)
    with trl.Node(listen=place) as rank:
        weights.publish(rank, rows(1, -MATRIX), version=4)
        peers[1] = node.connect(rank.address)
        for options in {}, {"version": 4}, {"min_version": 4}:
            with pytest.raises(weights.NotReadyError):
                weights.pull(peers, model, wait=0, **options)
        assert np.array_equal(model["w"], MATRIX)
        publish(0, rows(0, -MATRIX), 5)
        weights.publish(rank, rows(1, -MATRIX), version=5)
        assert weights.pull(peers, model, wait=0).version == 5


@pytest.mark.parametrize("replica", [True, False])
def test_a_rank_dies_after_the_first_write(ranks, publish, other, monkeypatch, replica):
    def read_and_lose_a_rank(*arguments):
        op = read(*arguments)
        other(lambda there: there.ranks[1].close())
        return op

    state = {name: MATRIX + i for i, name in enumerate("ab")}
    for rank in 0, 1:
        publish(rank, state | ({"w": MATRIX} if replica else rows(rank)))
    read, model = _model.read, {name: np.zeros_like(MATRIX) for name in "abw"}
    monkeypatch.setattr(_model, "read", read_and_lose_a_rank)
    if replica:
        assert weights.pull(ranks, model).version == 1
        assert all(np.array_equal(model[name], state.get(name, MATRIX)) for name in model)
    else:
        with pytest.raises(trl.PeerLostError, match="partly overwritten"):
            weights.pull(ranks, model)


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


@pytest.mark.parametrize("state", ["waiting", "reading"])
def test_frozen_workers_do_not_stall_the_trainer(node, state):
    script = f"""if True:
        import sys, threading, tensorrail as trl
        from tensorrail import weights
        peer = trl.Node().connect(sys.stdin.readline().strip())
        source = weights.open(peer)
        threading.Timer(0.1, peer.notify, [b"ready"]).start()
        if {state == "waiting"}:
            source.close()
            weights.open(peer, min_version=1)
        sys.stdin.read()
    """
    weights.publish(node, {"w": MATRIX}, version=0)
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as worker:
        try:
            worker.stdin.write(f"{node.address}\n".encode())
            worker.stdin.flush()
            node.next_notification(PATIENCE)
            os.kill(worker.pid, signal.SIGSTOP)
            for version in 1, 2, 3:
                weights.publish(node, {"w": MATRIX}, version=version, timeout=float("inf"))
            weights.withdraw(node, timeout=float("inf"))
            assert node.peers(), "it was not the end of the connection that let them return"
        finally:
            worker.kill()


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


def test_a_cancel_never_leaves_a_part_of_a_version(ranks, publish):
    publish(0, {"large": np.ones(1 << 22), "small": np.ones(2)})
    model = {"large": np.zeros(1 << 22), "small": np.zeros(2)}

    def cancel_soon(name):  # it runs just before the read is posted
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        return name

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(weights.pull_async(ranks[0], model, rename=cancel_soon))
    assert all(array.all() for array in model.values())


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
        assert list(dict(source.stream(["odd"]))) == ["odd"]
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
