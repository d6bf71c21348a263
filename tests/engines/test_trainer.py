# SPDX-License-Identifier: Apache-2.0
"""The pieces that vLLM's metadata describes come together as the whole tensors."""

import contextlib
import functools
import itertools
from unittest.mock import Mock

import torch
from vllm.distributed.weight_transfer.base import ParamMeta, Replicate, Shard, WeightSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import tensorrail as trl
from tensorrail import weights
from tensorrail.vllm.trainer import TrainerInitInfo

OWNERS, MESH = (3, 0, 4, 1, 5, 2), (2, 3)
PLACEMENTS = {
    str(placements): placements
    for placements in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)
}
# Both sizes give uneven pieces, and some empty ones.
WHOLE = torch.arange(28.0).view(7, 4)


class Source(WeightSource):
    def __init__(self, rank):
        self.place = divmod(OWNERS.index(rank), MESH[1])

    @functools.cached_property
    def metadata(self):
        return [
            ParamMeta(name, WHOLE.dtype, WHOLE.shape, owners=OWNERS, mesh_shape=MESH, placements=p)
            for name, p in PLACEMENTS.items()
        ]

    def iter_local(self):
        for name, placements in PLACEMENTS.items():
            piece = WHOLE
            for placement, parts, part in zip(placements, MESH, self.place, strict=True):
                if isinstance(placement, Shard):
                    empty = piece.narrow(placement.dim, 0, 0)
                    piece = [*piece.chunk(parts, placement.dim), *[empty] * parts][part]
            yield name, piece


def test_every_placement_on_a_mesh_of_two_axes(monkeypatch):
    """The ranks are in one process, so torch.distributed gives them no job."""
    monkeypatch.setattr(weights, "publish", functools.partial(weights.publish, job="test"))
    with contextlib.ExitStack() as stack:
        worker, *nodes = (stack.enter_context(trl.Node()) for _ in range(1 + len(OWNERS)))
        for rank, node in enumerate(nodes):
            info = TrainerInitInfo(node, rank=rank)
            sync = WeightTransferTrainerFactory.trainer_init(
                info, client=Mock(), source=Source(rank)
            )
            sync.send_weights()
        with weights.open([worker.connect(node.address) for node in nodes]) as source:
            tensors = {name: tensor.tolist() for name, tensor in source.stream()}
    assert tensors == dict.fromkeys(PLACEMENTS, WHOLE.tolist())
