# SPDX-License-Identifier: Apache-2.0
"""Reading a version with no model to pull into: its tensors, and its files."""

import subprocess
import sys

import numpy as np
import pytest
from matrix import MATRIX, rows

import tensorrail as trl
from tensorrail import weights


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


def test_vllm_saves_no_code_unless_it_is_asked_to(node, tmp_path):
    names = ["config.json", "sub/tokenizer.model.v3", "vllm/__init__.py", ".git/a.json", "m.py"]
    weights.publish(node, {}, version=1, files=dict.fromkeys(names, b"{}"))
    command = [sys.executable, "-m", "tensorrail.vllm", tmp_path, node.address, "--include", "m.*"]
    subprocess.run(command, check=True)
    assert [name for name in names if (tmp_path / name).exists()] == [*names[:2], "m.py"]
