# SPDX-License-Identifier: Apache-2.0
"""A pull that succeeds has given the caller the model that another process published."""

import contextlib
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
from support import eventually

import tensorrail as trl
from tensorrail import weights

COMMAND = [sys.executable, "-m", "tensorrail"]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def publish(other):
    """Publishes arrays from the other process, and goes back to that version if need be."""

    def publish(state, version=1):
        @other
        def _(there):
            weights.withdraw(there.node)
            weights.publish(there.node, state, version=version)

    return publish


@pytest.fixture
def served(node):
    """Connects to `tensorrail serve`."""
    with contextlib.ExitStack() as servers:

        def start(path):
            server = subprocess.Popen([*COMMAND, "serve", path], stdout=subprocess.PIPE, text=True)
            servers.enter_context(server)
            servers.callback(server.terminate)
            return node.connect(server.stdout.readline().strip())

        yield start


def full(value):
    return {"w": np.full(4, value)}


def test_no_name_in_common(peer, publish):
    publish({"_orig_mod.w": np.ones(4)})
    with pytest.raises(weights.MismatchError, match=r"no name is on both sides.*_orig_mod\.w"):
        weights.pull(peer, {"w": np.zeros(4)}, strict=False)


# ---- Views that share memory ----

OVERLAPPING = {
    "fused": lambda w: {"qkv": w, "q": w[:2], "k": w[2:4]},
    "chained": lambda w: {"a": w[:4], "b": w[1:2], "c": w[3:6], "d": w[5:]},
    "reshaped": lambda w: {"embed": w, "head": w.reshape(64)},
    "transposed": lambda w: {"embed": w, "head": w.T},
    "columns": lambda w: {"left": w[:, :5], "right": w[:, 4:]},
}
APART = {
    "packed": lambda w: {"a": w[:3], "b": w[3:]},
    "interleaved": lambda w: {"gate": w[:, ::2], "up": w[:, 1::2]},
}


def check_views(peer, publish, layout, matrix, *, overlap):
    source = {k: np.array(v) for k, v in layout(matrix(np.arange(64.0).reshape(8, 8))).items()}
    publish(source)
    weights.pull(peer, target := layout(matrix(np.zeros((8, 8)))), checksum=True)
    assert all(np.array_equal(target[name], source[name]) for name in source)

    *_, last = source.values()
    last.flat[0] = -1
    publish(source)
    target = layout(memory := matrix(np.zeros((8, 8))))
    if overlap:
        with pytest.raises(weights.MismatchError, match=r"overlap.*differ there"):
            weights.pull(peer, target)
        assert not memory.any()
    else:
        weights.pull(peer, target)
        assert all(np.array_equal(target[name], source[name]) for name in source)


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("name", OVERLAPPING | APART)
def test_views_of_one_matrix(peer, publish, name, library):
    matrix = pytest.importorskip(library).asarray
    check_views(peer, publish, (OVERLAPPING | APART)[name], matrix, overlap=name in OVERLAPPING)


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
def test_odd_views(torch, peer, publish):
    for layout in (
        lambda w: {"forward": w, "backward": w[::-1, ::-1]},
        lambda w: {"numpy": w, "torch": torch.from_numpy(w)[2:]},
    ):
        check_views(peer, publish, layout, np.asarray, overlap=True)
    publish({"windows": np.arange(6.0).reshape(3, 2)})
    with pytest.raises(weights.MismatchError, match="overlaps"):
        weights.pull(peer, {"windows": torch.zeros(4, dtype=torch.float64).unfold(0, 2, 1)})


# ---- Tensors that a pull would not reach ----


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(a=np.zeros(4)),
        lambda state: state.update(a=state["b"], b=state["a"]),
        lambda state: state.update(c=np.zeros(4)),
        lambda state: state.pop("a"),
    ],
    ids=["replaced", "swapped", "added", "removed"],
)
def test_a_puller_notices_a_changed_dict(node, peer, publish, change):
    publish({"a": np.ones(4), "b": np.full(4, 2.0)})
    with weights.Puller(node, state := {"a": np.zeros(4), "b": np.zeros(4)}) as puller:
        change(state)
        with pytest.raises(trl.InvalidError, match="make a new Puller"):
            puller.pull(peer)


def test_each_pull_sees_the_model_as_it_is_then(peer, publish):
    publish(source := {"a": np.arange(4.0), "b": -np.arange(4.0)})
    one, two = np.zeros(4), np.zeros(4)
    models = [{"a": one, "b": two}, {"a": two, "b": one}, {"a": two[::-1], "b": one}]
    for model in (model for model in models for _ in range(2)):
        one[:] = two[:] = 7
        weights.pull(peer, model)
        assert all(np.array_equal(model[name], source[name]) for name in source)
    one.flags.writeable = False
    with pytest.raises(trl.InvalidError, match="read-only"):
        weights.pull(peer, models[-1])


def test_later_pulls_reach_a_modules_parameters(torch, peer, publish):
    publish(source := {"weight": np.arange(6, dtype="f4").reshape(2, 3), "bias": np.ones(2, "f4")})
    model = torch.nn.Linear(3, 2)
    model.weight.data = torch.zeros(3, 2).t()
    for _ in range(3):
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        weights.pull(peer, model)
        for name, parameter in model.named_parameters():
            assert parameter.is_leaf
            assert parameter.tolist() == source[name].tolist()


def test_values_that_are_only_copies(peer, publish, tmp_path):
    publish({"w": np.float32(1)})
    np.savez(tmp_path / "saved.npz", w=np.float32(0))
    with np.load(tmp_path / "saved.npz") as lazy:
        for target in (lazy, {"w": np.float32(0)}):
            with pytest.raises(trl.InvalidError, match=r"would not reach it|read-only"):
                weights.pull(peer, target)


def test_autograd_notices_under_every_name(torch, node, peer, publish):
    publish(dict.fromkeys("ab", np.ones(3, "f4")))
    first = torch.zeros(3)
    with weights.Puller(node, state := {"a": first, "b": first.data}) as puller:
        state["a"] = first.data  # the same memory, with a counter of its own
        puller.pull(peer)
    assert all(tensor._version for tensor in state.values())


# ---- Non-persistent buffers ----


def rotary(length=4):
    import torch

    model = torch.nn.Linear(4, 4)
    model.register_buffer("frequencies", 1 / torch.arange(1.0, length + 1), persistent=False)
    return model


def empty_rotary(torch, length=4):
    with torch.device("meta"):
        model = rotary(length)
    return model.to_empty(device="cpu")


@pytest.mark.parametrize("copy", [True, False])
def test_non_persistent_buffers_arrive(torch, peer, other, tmp_path, copy):
    @other
    def address(there):
        weights.publish(there.node, model := rotary(4), version=1, copy=copy)
        model.frequencies.add_(1)  # as a forward pass might
        return there.node.address

    model = empty_rotary(torch)
    model.frequencies.fill_(torch.nan)
    assert weights.pull(peer, model).size == 4 * (16 + 4 + 4)
    assert model.frequencies.equal(rotary().frequencies)
    assert not weights.pull(peer, rotary().state_dict()).unexpected
    assert (
        json.loads(subprocess.check_output([*COMMAND, "pull", address, "--json"]))["tensors"] == 2
    )
    longer = empty_rotary(torch, length=5)
    longer.frequencies.numpy()[:] = 0
    with pytest.raises(weights.MismatchError, match="frequencies"):
        weights.pull(peer, longer)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cast_leaves_buffers_their_precision(torch, node, dtype):
    weights.publish(node, rotary(), version=1, dtype=torch.bfloat16)
    model = empty_rotary(torch).bfloat16()
    model.frequencies = model.frequencies.to(getattr(torch, dtype))
    weights.pull(node.connect(node.address), model)
    assert model.frequencies.equal(rotary().frequencies.to(getattr(torch, dtype)))


@pytest.mark.parametrize("strict", [True, False])
def test_a_buffer_that_nobody_fills(torch, peer, publish, strict):
    publish({name: tensor.numpy() for name, tensor in rotary().state_dict().items()})
    for garbage in 0, np.nan, 1e-42:
        model = empty_rotary(torch)
        model.frequencies.numpy()[:] = garbage  # PyTorch does not count this write
        with pytest.raises(weights.MismatchError, match=r"'frequencies'.*to_empty"):
            weights.pull(peer, model, strict=strict)
    for model in empty_rotary(torch), rotary().to_empty(device="cpu"):
        model.frequencies.numpy()[:] = 3
        with pytest.warns(weights.BufferWarning, match=r"'frequencies'.*garbage"):
            weights.pull(peer, model, strict=strict)
        model.frequencies.copy_(rotary().frequencies)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            weights.pull(peer, model, strict=strict)
            weights.pull(peer, rotary().state_dict(), strict=strict)


@pytest.mark.filterwarnings("ignore::tensorrail.weights.BufferWarning")
def test_a_right_model_is_never_refused(torch, peer, publish):
    publish({"weight": np.ones((4, 4), "f4"), "bias": np.ones(4, "f4")})
    with torch.inference_mode():
        inferring = rotary()
    assigned = rotary()
    assigned.load_state_dict({k: v.clone() for k, v in rotary().state_dict().items()}, assign=True)
    for model in inferring, assigned:
        weights.pull(peer, model)
        assert model.bias.equal(torch.ones(4))
        assert model.frequencies.equal(rotary().frequencies)


# ---- A trainer that starts again ----


def restart(node, other, peer):
    address = other.open(listen=other(lambda there: there.node.address).partition("/")[0])
    eventually(lambda: not peer.connected)
    return node.connect(address)


@pytest.mark.parametrize("how", ["restart", "roll back"])
@pytest.mark.parametrize("version", [101, 120])
def test_the_loop_follows_a_new_run(node, other, peer, publish, how, version):
    publish(full(120), 120)
    step = weights.pull(peer, model := full(0)).version
    with pytest.raises(weights.NotReadyError):
        weights.pull(peer, model, min_version=step + 1, wait=0)
    if how == "restart":
        peer = restart(node, other, peer)
    publish(full(-1), version)
    for exact in ({"version": 121}, {"min_version": 122}):
        with pytest.raises(weights.NotReadyError):
            weights.pull(peer, model, wait=0, **exact)
    with weights.Puller(node, model) as puller:
        step = puller.pull(peer, min_version=step + 1, wait=0).version
        assert (step, model["w"][0]) == (version, -1)
        for least in (step + 1, 121):
            with pytest.raises(weights.NotReadyError):
                puller.pull(peer, min_version=least, wait=0)


def test_each_model_of_a_node_follows_a_new_run(node, other, peer, publish):
    models, steps = [full(0), full(0)], []
    for model, version in zip(models, (119, 120), strict=True):
        publish(full(version), version)
        steps.append(weights.pull(peer, model).version)
    peer = restart(node, other, peer)
    publish(full(-1), 101)
    for model, step in zip(models, steps, strict=True):
        with pytest.raises(weights.NotReadyError):
            weights.pull(peer, full(0), min_version=step + 1, wait=0)
        assert weights.pull(peer, model, min_version=step + 1, wait=0).version == 101


def test_a_relay_that_lags_never_undercuts_min_version(node, other, peer, publish):
    publish(full(5), 5)
    weights.pull(peer, model := full(0))
    with trl.Node() as relay:
        weights.publish(relay, full(4), version=4)
        second = node.connect(relay.address)
        for _ in "connected", "hung up":
            with pytest.raises(weights.NotReadyError):
                weights.pull(second, model, min_version=6, wait=0)
            peer.close()
            eventually(lambda: node.peers() == [second])
        other.open()
        with pytest.raises(trl.RevokedError, match="version 5 has gone"):
            weights.pull(second, model, min_version=6, wait=0)
        assert model["w"][0] == 5
        assert weights.pull(second, model).version == 4


# ---- Files ----


def test_the_index_chooses_between_two_copies(served, tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    save_file({"a": np.full(4, 1), "b": np.full(4, -1)}, tmp_path / "base.safetensors")
    save_file({"b": np.full(4, 2)}, tmp_path / "overlay.safetensors")
    index = {"weight_map": {"a": "base.safetensors", "b": "./overlay.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    weights.pull(served(tmp_path), target := {name: np.zeros(4, int) for name in "ab"})
    assert [array[0] for array in target.values()] == [1, 2]


def test_a_served_folder_has_files_and_perhaps_no_model(served, tmp_path):
    (tmp_path / "unet").mkdir()
    save_file = pytest.importorskip("safetensors.numpy").save_file
    save_file(full(1), tmp_path / "unet" / "model.safetensors")
    (tmp_path / "model_index.json").write_text("{}")
    with weights.open(peer := served(tmp_path)) as source:
        assert (source.tensors, source.read_file("model_index.json")) == ({}, b"{}")
        assert "unet/model.safetensors" in source.files
    with pytest.raises(weights.MismatchError, match="serve the sub-folder"):
        weights.pull(peer, full(0))


def test_fp4_keeps_its_shape_through_a_file(torch, node, served, tmp_path):
    from safetensors.torch import load_file

    bits, fp4 = torch.arange(24, dtype=torch.uint8).view(4, 6), torch.float4_e2m1fn_x2
    weights.publish(node, {"plain": bits.view(fp4), "strided": bits.view(fp4).T}, version=1)
    subprocess.check_output([*COMMAND, "pull", node.address, "-o", tmp_path / "saved"])
    target = {"plain": torch.from_dlpack(node.alloc((4, 6), fp4))}
    target["strided"] = torch.zeros_like(bits).view(fp4).T
    weights.pull(served(tmp_path / "saved"), target)
    for state in (load_file(tmp_path / "saved"), target):
        assert {tensor.dtype for tensor in state.values()} == {fp4}
        assert state["plain"].view(torch.uint8).equal(bits)
        assert state["strided"].view(torch.uint8).equal(bits.T)
