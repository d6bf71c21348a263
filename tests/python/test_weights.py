# SPDX-License-Identifier: Apache-2.0
"""Weight sync. The test's process holds one side, and other processes or the command the other."""

import asyncio
import contextlib
import functools
import json
import math
import multiprocessing
import os
import random
import signal
import struct
import subprocess
import sys
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from support import RAILS, run_script

import tensorrail as trl
from tensorrail import _model, weights

PATIENCE = 120  # seconds; only a hang reaches it
COMMAND = [sys.executable, "-m", "tensorrail"]
BOTH_WAYS = pytest.mark.parametrize("copy", [True, False], ids=["snapshot", "in_place"])


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def others():
    """Two processes that run this file's functions."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(scope="module")
def torch_process(torch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def publisher():
    with trl.Node() as node:
        yield node


@pytest.fixture
def peer(publisher):
    """A connection to the publisher from this process, for tests that order each step."""
    with trl.Node() as node:
        yield node.connect(publisher.address)


@pytest.fixture
def thread():
    with ThreadPoolExecutor(40) as pool:
        yield pool.submit


def filled(value, count=3, size=100):
    return {f"layer{i}": np.full(size, value, np.int64) for i in range(count)}


def values(state):
    return {int(value) for array in state.values() for value in (array.min(), array.max())}


def first_value(source):
    return next(source.stream())[1][0]


# ---- PyTorch models ----


def language_model(seed):
    """It has tied weights, a parameter that is not contiguous, and buffers of other dtypes."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(500, 32), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 500)
    )
    model[3].weight = model[0].weight
    model[1].weight = nn.Parameter(torch.randn(32, 32).t())
    model(torch.arange(9))
    return model.eval()


def output(model):
    import torch

    return model(torch.arange(20)).detach().numpy()


def pull_language_model(address, rails):
    model = language_model(2)
    places = [parameter.data_ptr() for parameter in model.parameters()]
    with trl.Node(rails=rails) as node:
        pulled = weights.pull(node.connect(address), model, checksum=True)
    assert [parameter.data_ptr() for parameter in model.parameters()] == places
    return pulled, output(model)


@BOTH_WAYS
@pytest.mark.parametrize("rails", RAILS)
@pytest.mark.carries(500 * 32 * 4)
def test_a_model_gives_the_same_output(publisher, torch_process, copy, rails):
    model = language_model(1)
    weights.publish(publisher, model, version=7, copy=copy)
    pulled, theirs = torch_process.submit(pull_language_model, publisher.address, rails).result()
    assert np.array_equal(theirs, output(model))
    assert (pulled.version, pulled.rails) == (7, (rails,))
    assert pulled.size == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))


def assortment(torch, seed):
    noise = torch.rand(6, 10, generator=torch.Generator().manual_seed(seed)) * 100
    dtypes = "float64 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 uint16 int64 complex64"
    state = {name: noise[:3, :3].to(getattr(torch, name)) for name in dtypes.split()}
    return state | {
        "bool": noise > 50,
        "scalar": noise[0, 0].clone(),
        "empty": noise[:0],
        "every other": noise.clone()[:, ::2],
        "offset": noise.clone()[2:4],
        "one strided": noise.clone()[:1, 3],
        "conjugate": torch.complex(noise, noise).conj(),
        "channels last": noise.view(1, 2, 3, 10).to(memory_format=torch.channels_last),
        'näme "\\\n': noise.clone(),
    }


def listed(state):
    return {name: (t.dtype, tuple(t.shape), t.tolist()) for name, t in state.items()}


@BOTH_WAYS
def test_tensors_of_every_kind(torch, publisher, peer, copy):
    source = assortment(torch, 1)
    with torch.inference_mode():
        target = assortment(torch, 2)
    device = torch.device("cpu") if copy else None
    weights.publish(publisher, source, version=1, copy=copy, device=device)
    weights.pull(peer, target, atomic=copy)
    assert listed(target) == listed(source)
    assert target["every other"].stride() == (10, 2)


@BOTH_WAYS
def test_numpy_and_pytorch_mix(torch, publisher, peer, copy):
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    source = {"fortran": matrix.T, "swapped": matrix.astype(">f4"), "scalar": np.float32(3)}
    source |= {"broadcast": np.broadcast_to(matrix[0], (2, 4)), "torch": torch.ones(2, 2)}
    weights.publish(publisher, source, version=1, copy=copy)
    for make in (torch.zeros, lambda shape: np.zeros(shape, ">f4", order="F")):
        target = {name: make(tuple(tensor.shape)) for name, tensor in source.items()}
        weights.pull(peer, target)
        assert all(target[name].tolist() == source[name].tolist() for name in source)


@BOTH_WAYS
@pytest.mark.parametrize("size", [1000, 100_000])
def test_adjacent_tensors_keep_their_neighbours(torch, publisher, peer, copy, size):
    source, target = torch.arange(size), torch.zeros(size + 2, dtype=int)
    views = {str(i): view for i, view in enumerate(source.chunk(500))}
    weights.publish(publisher, views, version=1, copy=copy)
    views = {str(i): view for i, view in enumerate(target[1:-1].chunk(500))}
    weights.pull(peer, views, atomic=copy)
    assert target.tolist() == [0, *source.tolist(), 0]


def test_autograd_notices_a_pull(torch, publisher, peer):
    weights.publish(publisher, {"w": torch.ones(3)}, version=1)
    parameter = torch.zeros(3, requires_grad=True)
    loss = (parameter * parameter).sum()
    weights.pull(peer, {"w": parameter})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_puller_notices_a_replaced_tensor(torch, publisher, peer):
    model = torch.nn.BatchNorm1d(4)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    weights.publish(publisher, model, version=1)
    with weights.Puller(peer.node, model) as puller:
        model.cache = torch.zeros(2)
        assert puller.pull(peer).version == 1
        model.running_mean = model.running_mean + 1
        with pytest.raises(trl.InvalidError, match=r"running_mean.*new Puller"):
            puller.pull(peer)


def test_ctrl_c_in_publish_leaves_the_publisher_working():
    source = """
        import contextlib, itertools, sys, numpy as np, tensorrail as trl
        from tensorrail import weights
        node, model = trl.Node(), {"w": np.ones(4)}
        weights.publish(node, model, version=0)
        def interrupt(frame, event, _):  # where Python looks for signals: after a call into C
            if event == "c_return" and next(countdown) == 0:
                raise KeyboardInterrupt
        for version in itertools.count(1):
            countdown = itertools.count(version - 1, -1)
            with contextlib.suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                weights.publish(node, model, version=version)
                sys.setprofile(None)
                break
        assert weights.pull(node.connect(node.address), model, timeout=60).version == version > 20
    """
    result = run_script(source)
    assert result.returncode == 0, result.stderr


def test_ties(publisher, peer):
    one, two = np.full(4, 1), np.full(4, 2)

    def pull(source, target):
        weights.withdraw(publisher)
        weights.publish(publisher, source, version=1)
        return weights.pull(peer, target), values(target)

    def tied():
        return dict.fromkeys("ab", np.zeros(4, int))

    assert pull({"a": one, "b": one}, {"a": two.copy(), "b": two.copy()})[1] == {1}
    assert pull({"b": one}, tied())[1] == {1}
    assert pull({"a": one, "b": one.copy()}, tied())[1] == {1}
    with pytest.raises(weights.MismatchError, match="tied here and differ there"):
        pull({"a": one, "b": two}, target := tied())
    assert values(target) == {0}


# ---- Refusals ----


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layer2": np.zeros(100, np.float64)}, r"'layer2' is 'F64' \[100\] here and 'I64'"),
        ({"layer2": np.zeros((10, 10), np.int64)}, r"\[10, 10\] here and 'I64' \[100\] there"),
        ({"more": np.zeros(1)}, "'more' is not published"),
        ({"layer2": None}, "'layer2' is not in the model"),
    ],
)
def test_a_mismatch_writes_nothing(publisher, peer, change, words):
    weights.publish(publisher, filled(5), version=1)
    target = {name: array for name, array in (filled(0) | change).items() if array is not None}
    with pytest.raises(weights.MismatchError, match=words):
        weights.pull(peer, target)
    assert values(target) == {0}
    weights.withdraw(publisher, timeout=math.inf)  # the failed pull holds nothing


def test_names_may_differ_if_not_strict(publisher, peer):
    weights.publish(publisher, filled(5), version=1)
    target = filled(0, count=2) | {"more": np.zeros(1)}
    pulled = weights.pull(peer, target, strict=False)
    assert (pulled.missing, pulled.unexpected) == (("more",), ("layer2",))
    assert [array[0] for array in target.values()] == [5, 5, 0]


def test_what_cannot_be_synced_is_refused(torch, publisher, peer):
    for value, words in [
        ({"step": 3}, "of type dict"),
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "device meta"),
        (np.array(["text"]), "dtype"),
    ]:
        with pytest.raises((TypeError, trl.InvalidError), match=f"'odd'.*{words}"):
            weights.publish(publisher, {"odd": value}, version=1)
    for value in (torch.ones(1).expand(3), np.frombuffer(bytes(8))):
        with pytest.raises(trl.InvalidError, match="read-only or expanded"):
            weights.pull(peer, {"odd": value})
    with pytest.raises(TypeError, match="not an address"):
        weights.pull(publisher.address, filled(0))
    model = torch.nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"] + 0))
    with pytest.raises(trl.InvalidError, match="a copy of 'bias'"):
        weights.pull(peer, model)
    for options in ({"version": -1}, {"name": ""}):
        with pytest.raises(trl.InvalidError, match=next(iter(options))):
            weights.publish(publisher, filled(1), **{"version": 1} | options)


@pytest.mark.parametrize("bits", [8, 32])
def test_a_manifest_that_belies_its_dtype_writes_nothing(publisher, peer, bits):
    """Only a program in C could publish this."""
    shard = 0, "w", "I16", bits, struct.pack("3Q", 4, 0, 4), 0, 0, 0
    models, region = _model.models_open(publisher), publisher.register(b"\1" * 16)
    _model.publish(models, "model", 1, _model.manifest((shard,)), (region,), None)
    target = {"w": np.zeros(4, np.int16)}
    with pytest.raises(weights.MismatchError, match=f"I16 in {bits // 2} bytes"):
        weights.pull(peer, target)
    assert values(target) == {0}
    models._close()


@BOTH_WAYS
def test_neither_side_keeps_a_model_alive(publisher, peer, copy):
    source, target = filled(1, size=10_000), filled(0, size=10_000)
    arrays = [weakref.ref(array) for array in (*source.values(), *target.values())]
    for version in 1, 2:
        weights.publish(publisher, source, version=version, copy=copy)
        weights.pull(peer, target)
        if not copy:
            weights.withdraw(publisher)
    del source, target
    assert not any(array() is not None for array in arrays)


# ---- Names and versions ----


def test_many_wait_for_a_version(publisher, peer, thread):
    targets = [filled(0) for _ in range(24)]
    pulls = [thread(weights.pull, peer, target, name="model", version=2) for target in targets]
    time.sleep(0.05)
    weights.publish(publisher, filled(1), version=1)
    assert weights.pull(peer, filled(0)).version == 1
    assert not any(pull.done() for pull in pulls)
    weights.publish(publisher, filled(2), version=2)
    assert {pull.result().version for pull in pulls} == {2}
    assert all(values(target) == {2} for target in targets)


def test_versions(publisher, peer):
    with pytest.raises(weights.NotReadyError, match="published nothing"):
        weights.pull(peer, filled(0), wait=0, timeout=math.inf)
    with pytest.raises(weights.NotReadyError):
        weights.pull(peer, filled(0), timeout=0.05)
    weights.publish(publisher, filled(5), version=5)
    assert weights.pull(peer, filled(0), min_version=3).version == 5
    with pytest.raises(trl.RevokedError, match="version 3 is gone"):
        weights.pull(peer, filled(0), version=3)
    with pytest.raises(weights.NotReadyError, match="version 5"):
        weights.pull(peer, filled(0), version=6, wait=0, timeout=math.inf)
    with pytest.raises(trl.InvalidError, match="not newer"):
        weights.publish(publisher, filled(5), version=5)
    weights.withdraw(publisher)
    weights.publish(publisher, filled(0), version=0)
    assert weights.pull(peer, filled(1), version=0).version == 0


def test_names(publisher, peer):
    weights.publish(publisher, filled(1), name="policy", version=1)
    weights.publish(publisher, filled(2), name="critic", version=1)
    with weights.Puller(peer.node, target := filled(0)) as puller:
        with pytest.raises(trl.RemoteError, match="name one of 'policy', 'critic'"):
            puller.pull(peer)
        for name, value in [("policy", 1), ("critic", 2)]:
            puller.pull(peer, name=name)
            assert values(target) == {value}


def test_publishing_from_a_coroutine_does_not_need_its_loop(publisher, peer, thread):
    async def train():
        weights.publish(publisher, filled(1), version=1)
        pull = thread(weights.pull, peer, filled(0), version=2)
        time.sleep(0.05)
        weights.publish(publisher, filled(2), version=2)
        return pull.result(PATIENCE).version

    assert asyncio.run(train()) == 2


# ---- Publishing during a pull ----


def test_the_first_pull_keeps_its_snapshot_for_the_timeout(torch, publisher, peer):
    def advance(version, timeout):
        for array in state.values():
            array[:] = version
        weights.publish(publisher, state, version=version, timeout=timeout)

    state = filled(0)
    advance(1, 0)
    with weights.open(peer) as slow:
        for version in (2, 3, 4):
            advance(version, math.inf)
        assert first_value(slow) == 1
        with weights.open(peer) as later:
            advance(5, math.inf)
            with pytest.raises(trl.RevokedError):
                first_value(later)
            assert first_value(slow) == 1
        with weights.open(peer) as later:
            advance(6, 0)
            with pytest.raises(trl.RevokedError):
                first_value(slow)
            assert first_value(later) == 5


def test_a_slow_reader_does_not_bring_its_version_back(publisher, peer, thread):
    class Slow(np.ndarray):
        def __array_function__(self, *arguments):
            """It runs as the snapshot that had version 2 is being overwritten."""
            assert weights.pull(peer, filled(0), wait=0).version == 1
            with pytest.raises(weights.NotReadyError, match="replacing its newest"):
                weights.pull(peer, filled(0), wait=0.01)
            pulls.append(thread(weights.pull, peer, filled(0)))
            return super().__array_function__(*arguments)

    pulls = []
    weights.publish(publisher, filled(1), version=1)
    with weights.open(peer):
        weights.publish(publisher, filled(2), version=2)
        for bad in "text", weights.Slice(np.zeros(1), (0,)):
            with pytest.raises((TypeError, trl.InvalidError)):
                weights.publish(publisher, {"w": bad}, version=3)
        assert weights.pull(peer, filled(0), wait=0).version == 2
        weights.publish(publisher, filled(3) | {"layer0": np.full(100, 3).view(Slow)}, version=3)
        assert [pull.result(PATIENCE).version for pull in pulls] == [3]


def test_withdrawn_snapshots_serve_their_pulls_and_count_among_the_two(torch, publisher, peer):
    with contextlib.ExitStack() as stack:
        sources = []
        for version in 1, 2, 3:
            weights.publish(publisher, filled(version), version=version)
            sources.append(stack.enter_context(weights.open(peer)))
            weights.withdraw(publisher)
        with pytest.raises(trl.RevokedError):
            first_value(sources[0])
        assert [first_value(source) for source in sources[1:]] == [2, 3]


@pytest.mark.parametrize("end", ["close", "leave"])
def test_withdraw_waits_for_a_pull(torch, publisher, peer, thread, end):
    weights.publish(publisher, filled(1), version=1, copy=False)
    with weights.open(peer) as source:
        withdrawal = thread(weights.withdraw, publisher, timeout=math.inf)
        time.sleep(0.1)
        assert first_value(source) == 1
        assert not withdrawal.done()
        (source if end == "close" else peer).close()
        withdrawal.result(PATIENCE)


def test_closing_a_node_waits_for_the_pulls_that_a_withdrawal_left(torch, publisher, peer, thread):
    weights.publish(publisher, filled(1), version=1)
    with weights.open(peer) as source:
        weights.withdraw(publisher)
        closing = thread(publisher.close)
        time.sleep(0.1)
        assert first_value(source) == 1
    closing.result(PATIENCE)


def test_forgetting_to_withdraw_is_caught(torch, publisher, peer):
    state = {"w": torch.zeros(4)}
    weights.publish(publisher, state, version=1, copy=False)
    with weights.open(peer) as source:
        state["w"].add_(1)
        with pytest.raises(trl.RevokedError, match="changed 'w' without calling withdraw"):
            first_value(source)
    with pytest.raises(weights.NotReadyError, match="without calling withdraw"):
        weights.pull(peer, {"w": torch.zeros(4)}, wait=0)
    with pytest.raises(trl.InvalidError, match="call withdraw"):
        weights.publish(publisher, state, version=2, copy=False)


def before_the_read(interrupt):
    """A `rename` that calls `interrupt` once: a pull uses it while it holds its first version."""
    interrupts = [interrupt]

    def rename(name):
        if interrupts:
            interrupts.pop()()
        return name

    return rename


def test_a_pull_that_is_cut_short_starts_again_or_says_so(torch, publisher, peer, thread):
    def pull(successor, **options):
        def replace():
            weights.withdraw(publisher, timeout=math.inf)
            time.sleep(0.05)
            return (
                weights.publish(publisher, successor, version=2) if successor else publisher.close()
            )

        def spoil():
            """The read then succeeds, and its confirmation does not."""
            lent["layer0"].add_(1)
            thread(replace)

        weights.withdraw(publisher)
        lent = {name: torch.from_numpy(array) for name, array in filled(1).items()}
        weights.publish(publisher, lent, version=1, copy=False)
        target.update(filled(0))
        pulled = weights.pull(peer, target, rename=before_the_read(spoil), **options)
        return pulled.version, values(target)

    target = {}
    assert pull(filled(2)) == (2, {2})
    assert pull(filled(2, count=2), strict=False) == (2, {0, 2})
    with pytest.raises(trl.RevokedError, match="version 1 is gone"):
        pull(filled(2), version=1)
    assert values(target) == {0}

    pull = functools.partial(pull, atomic=False)
    assert pull(filled(2), wait=0) == (2, {2}), "once it has written, it outlasts `wait`"
    with pytest.raises(trl.RevokedError, match="partly overwritten"):
        pull(filled(2), version=1)
    with pytest.raises(weights.MismatchError, match=r"only in the version before.*partly over"):
        pull(filled(2, count=2), strict=False)
    with pytest.raises(trl.Error, match="partly overwritten"):
        pull(None)


RACED = {"count": 24, "size": 1 << 13}


def keep_pulling(address, rails, times):
    with (
        trl.Node(rails=rails) as node,
        weights.Puller(node, target := filled(0, **RACED)) as puller,
    ):
        peer, version = node.connect(address), 0
        for _ in range(times):
            version = puller.pull(peer, min_version=version + 1, timeout=PATIENCE).version
            assert values(target) == {version}
    return version


@BOTH_WAYS
@pytest.mark.parametrize("timeout", [0, PATIENCE], ids=["hasty", "patient"])
def test_no_pull_ends_on_a_mix_of_versions(publisher, others, copy, timeout):
    state, version, chance = filled(0, **RACED), 0, random.Random(0)
    times = 25 if copy or not timeout else 100  # most attempts are cut short, unless it waits
    pulls = [others.submit(keep_pulling, publisher.address, RAILS[i], times) for i in (0, -1)]
    while not all(pull.done() for pull in pulls):
        version += 1
        if not copy:
            weights.withdraw(publisher, timeout=timeout)
        for array in state.values():
            array[:] = version
        weights.publish(publisher, state, version=version, copy=copy, timeout=timeout)
        if (
            copy or not timeout
        ):  # some pauses are long enough for a pull, however loaded the machine
            time.sleep(min(0.0005 * chance.paretovariate(0.7), 0.02) * (1 + version // 1000))
    assert all(times <= pull.result() <= version for pull in pulls)


def pull_and_freeze(address):
    with trl.Node() as node:

        def freeze():
            peer.notify(str(os.getpid()).encode()).wait()
            os.kill(os.getpid(), signal.SIGSTOP)

        peer, target = node.connect(address), filled(0)
        return weights.pull(peer, target, rename=before_the_read(freeze)).version, values(target)


def test_a_stopped_puller_starts_again_when_it_wakes(publisher, others):
    weights.publish(publisher, state := filled(1), version=1, copy=False)
    pull = others.submit(pull_and_freeze, publisher.address)
    pid = int(publisher.next_notification(PATIENCE).payload)
    weights.withdraw(publisher, timeout=0.1)
    for array in state.values():
        array[:] = 2
    weights.publish(publisher, state, version=2, copy=False)
    while not pull.done():
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.01)
    assert pull.result() == (2, {2})


# ---- The command ----


@BOTH_WAYS
def test_the_command_pulls_what_is_published(torch, publisher, tmp_path, copy):
    from safetensors.torch import load_file

    state = assortment(torch, 1) | language_model(1).state_dict()
    weights.publish(publisher, filled(1), name="other", version=1)
    weights.publish(publisher, state, name="policy", version=9, copy=copy)
    pull = [*COMMAND, "pull", publisher.address, "-o", tmp_path / "out", "--json", "--verify"]
    assert "name one of" in subprocess.run(pull, capture_output=True, text=True).stderr
    summary = json.loads(subprocess.check_output([*pull, "--name", "policy"]))
    assert (summary["model_version"], summary["tensors"]) == (9, len(state))
    assert listed(load_file(tmp_path / "out")) == listed(state)
    subprocess.check_output([*pull, "--name", "policy", "--only", "*.bias"])
    assert listed(load_file(tmp_path / "out")) == listed(
        {k: state[k] for k in state if "bias" in k}
    )


def test_pulling_what_the_command_serves(torch, tmp_path):
    from safetensors.torch import save_file

    source, target = language_model(1), language_model(2)
    state = {k: v.contiguous() for k, v in source.state_dict().items() if k != "3.weight"}
    shard_of = {name: f"{name[0]}.safetensors" for name in state}
    for shard in set(shard_of.values()):
        tensors = {name: state[name] for name in state if shard_of[name] == shard}
        save_file(tensors, tmp_path / shard, {"longer than the first read": "." * 70_000})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    serve = [*COMMAND, "serve", tmp_path]
    with trl.Node() as node, subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            peer = node.connect(server.stdout.readline().strip())
            assert weights.pull(peer, target).version == 0
            assert np.array_equal(output(target), output(source))
            with pytest.raises(trl.RemoteError, match="only version 0"):
                weights.pull(peer, target, min_version=1)
            os.truncate(tmp_path / "0.safetensors", 100)
            with pytest.raises(trl.RemoteError, match="truncated"):
                weights.pull(peer, target)
        finally:
            server.terminate()
