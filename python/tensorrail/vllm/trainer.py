# SPDX-License-Identifier: Apache-2.0
"""The trainer's end, for vLLM's WeightTransferTrainerFactory. Importing it registers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from .. import InvalidError, Node, weights

__all__ = ["TrainerEngine", "TrainerInitInfo"]


@dataclasses.dataclass
class TrainerInitInfo(base.TrainerInitInfo):
    """node: this rank's, listening where vLLM's workers reach it.
    dtype: what floating-point weights are cast to before they are sent.
    """

    backend: ClassVar[str] = "tensorrail"
    node: Node
    dtype: torch.dtype | None = None
    name: str = "model"
    timeout: float = 300


def _offset(meta: base.ParamMeta, rank: int) -> tuple[int, ...]:
    """Where a rank's piece begins. Each axis of the mesh splits a dimension as torch.chunk does."""
    offset, extent = [0] * len(meta.shape), list(meta.shape)
    place = torch.unravel_index(torch.tensor(meta.owners.index(rank)), meta.mesh_shape)
    for placement, parts, part in zip(meta.placements, meta.mesh_shape, place, strict=True):
        if isinstance(placement, base.Shard):
            whole = extent[placement.dim]
            chunk = -(-whole // parts)
            start = min(chunk * int(part), whole)
            offset[placement.dim] += start
            extent[placement.dim] = min(chunk, whole - start)
    return tuple(offset)


def _pieces(source: base.WeightSource, rank: int) -> Iterator[tuple[str, object]]:
    if not source.implements_iter_local():
        yield from source.iter_full()
        return
    metadata = {meta.name: meta for meta in source.metadata}
    for name, piece in source.iter_local():
        meta = metadata[name]
        if meta.placements is None:
            yield name, piece
        else:
            yield name, weights.Slice(piece, offset=_offset(meta, rank), shape=meta.shape)


class TrainerEngine(base.TrainerWeightTransferEngine):
    """Every rank of torch.distributed's default group publishes its own shards, with no gather."""

    init_info_cls = TrainerInitInfo

    def __init__(
        self, info: TrainerInitInfo, client: base.VLLMWeightSyncClient, source: base.WeightSource
    ) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info = info
        self._version = 0

    @classmethod
    def trainer_init(
        cls,
        init_info: TrainerInitInfo,
        *,
        client: base.VLLMWeightSyncClient,
        source: base.WeightSource | None = None,
    ) -> TrainerEngine:
        if source is None:
            raise InvalidError("the trainer needs a source, such as ModuleSource(model)")
        addresses = [init_info.node.address]
        if dist.is_initialized():
            addresses *= dist.get_world_size()
            dist.all_gather_object(addresses, init_info.node.address)
        if init_info.is_sender:
            client.init_weight_transfer_engine(
                {"address": addresses, "name": init_info.name, "timeout": init_info.timeout}
            )
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        info = self._info
        self._version += 1
        pieces = dict(_pieces(self.source, self.rank))
        weights.publish(info.node, pieces, version=self._version, name=info.name, dtype=info.dtype)
        try:
            if self.is_sender:
                self.client.start_weight_update()
                self.client.update_weights({"version": self._version})
                self.client.finish_weight_update(str(self._version))
        finally:
            # A rank that went on could publish again, or exit, before the workers had read it.
            if dist.is_initialized():
                dist.barrier()

    def shutdown(self) -> None:
        weights.withdraw(self._info.node, name=self._info.name)


WeightTransferTrainerFactory.register_engine(TrainerInitInfo.backend, TrainerEngine)
