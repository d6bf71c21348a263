# SPDX-License-Identifier: Apache-2.0
"""Resharding between the GPU tensors of two processes. It uses one GPU."""

import pytest

import tensorrail as trl
from tensorrail import weights

if not trl.devices():
    pytest.skip("there is no CUDA GPU", allow_module_level=True)
torch = pytest.importorskip("torch")


def whole_model(version):
    chance = torch.Generator().manual_seed(version)
    shapes = {"matrix": (1030, 768), "bias": (1030,), "cube": (3, 50, 7), "one row": (1, 9000)}
    return {name: torch.randn(shape, generator=chance) for name, shape in shapes.items()}


def train(there, version, options):
    """Two ranks hold rows. Their last step is still queued, on a side stream, as they publish."""
    for rank, node in enumerate(there.ranks):
        if not options.get("copy", True):
            weights.withdraw(node)
        with torch.cuda.stream(torch.cuda.Stream()):
            for name, tensor in whole_model(version).items():
                first = rank * -(-len(tensor) // 2)
                rows = tensor[first:][: -(-len(tensor) // 2)].cuda()
                offset = first, *[0] * (tensor.ndim - 1)
                empty = weights.Slice(torch.zeros_like(rows), offset, tensor.shape)
                there.states[rank].setdefault(name, empty)
                torch.cuda._sleep(10_000_000)
                there.states[rank][name].tensor.copy_(rows)
            weights.publish(node, there.states[rank], version=version, job="gpu", **options)


def publish_overlapping(there, version):
    """They agree only in version 1."""
    whole = whole_model(1)["matrix"].cuda()
    weights.publish(there.ranks[0], {"w": whole}, version=version, job="gpu")
    whole[-1, 9] += version - 1
    part = weights.Slice(whole[:, 5:40], (0, 5), whole.shape)
    weights.publish(there.ranks[1], {"w": part}, version=version, job="gpu")


@pytest.fixture(params=["shm", "tcp"])
def rails(request):
    return request.param


@pytest.fixture
def ranks(ranks, other):
    other(lambda there: setattr(there, "states", [{}, {}]))
    return ranks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"copy": False}, {"device": "cpu"}], ids=str)
def test_rows_become_columns(node, ranks, other, rails, options, dtype):
    model = {}
    for name, tensor in whole_model(0).items():
        offset = *[0] * (tensor.ndim - 1), 3
        model[name] = weights.Slice(torch.zeros_like(tensor[..., 3:], dtype=dtype).cuda(), offset)
    with weights.Puller(node, model) as puller:
        for version in 1, 2, 3, 4:
            other(lambda there: train(there, version, options | {"dtype": dtype}))  # noqa: B023
            got = puller.pull(ranks, version=version, checksum=version == 4)
            for name, tensor in whole_model(version).items():
                assert model[name].tensor.cpu().equal(tensor[..., 3:].to(dtype)), name
    assert (got.size, got.rails) == (sum(s.tensor.nbytes for s in model.values()), (rails,))


@pytest.mark.parametrize("rails", ["tcp"])
@pytest.mark.parametrize("case", ["room", "large", "no room", "not atomic"])
def test_the_second_copy(node, ranks, other, monkeypatch, case):
    if case == "no room":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 20, 80 << 30))
    if case == "large":
        monkeypatch.setattr(weights._room, "POOL_KEEP", 0)
    model = {name: torch.zeros_like(tensor).cuda() for name, tensor in whole_model(0).items()}
    with weights.Puller(node, model, atomic=case != "not atomic") as puller:
        for version in 1, 2:
            other(lambda there: train(there, version, {}))  # noqa: B023
            puller.pull(ranks, version=version)
            assert all(model[name].cpu().equal(t) for name, t in whole_model(version).items())
            kept = [buffer.memory.device for buffer in puller._plan._pack.buffers.values()]
            assert kept == {"large": [], "no room": ["cpu"]}.get(case, ["cuda:0"])


@pytest.mark.parametrize("rails", ["tcp"])
def test_shards_that_overlap_are_compared_on_the_gpu(ranks, other):
    model = {"w": torch.zeros(1030, 768).cuda()}
    other(lambda there: publish_overlapping(there, 1))
    weights.pull(ranks, model)
    other(lambda there: publish_overlapping(there, 2))
    with pytest.raises(weights.MismatchError, match="the same elements"):
        weights.pull(ranks, model)
    assert model["w"].cpu().equal(whole_model(1)["matrix"])


def test_a_stream_lands_on_the_gpu(ranks, other):
    other(lambda there: train(there, 1, {}))
    with weights.open(ranks) as source:
        copies = {}
        for name, tensor in source.stream(device="cuda", batch_size=0):
            torch.cuda._sleep(10_000_000)  # so the copy runs after its batch has been dropped
            copies[name] = tensor.clone()
    assert all(copies[name].equal(tensor.cuda()) for name, tensor in whole_model(1).items())
