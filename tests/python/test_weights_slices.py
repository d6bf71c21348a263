# SPDX-License-Identifier: Apache-2.0
"""Which slices a pull reads from which ranks, in which dtypes and under which names."""

import numpy as np
import pytest
from matrix import MATRIX, rows

import tensorrail as trl
from tensorrail import weights
from tensorrail.weights import Slice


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
