# SPDX-License-Identifier: Apache-2.0
"""Few regions for many tensors: those that lie end to end share one, and others are copied."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorrail as trl

from . import _tensors
from ._tensors import DTYPES, FLOATS, Buffer, Copier, Weight

# Below this many bytes, registering a tensor and reading it apart cost more than a copy.
_REGION_MIN = 16 << 10


@dataclass
class Run:
    """Weights that lie end to end in one allocation, or overlap, and so can share a region."""

    weights: list[Weight]
    size: int

    @property
    def address(self) -> int:
        return self.weights[0].begin

    def offset(self, weight: Weight) -> int:
        return weight.offset - self.weights[0].offset


def runs(weights: Iterable[Weight]) -> list[Run]:
    """Groups plain weights, and leaves out those that are not worth a region."""
    last: dict[Hashable, Run] = {}
    result = []
    for weight in sorted(weights, key=lambda weight: weight.offset):
        run = last.get(weight.storage)
        if run and run.offset(weight) <= run.size:
            run.weights.append(weight)
            run.size = max(run.size, run.offset(weight) + weight.size)
        else:
            run = last[weight.storage] = Run([weight], weight.size)
            result.append(run)
    return [run for run in result if run.size >= _REGION_MIN]


# Where each weight's bytes lie: the index of a region, and an offset in it.
Addresses = dict[Weight, tuple[int, int]]


def cast_of(weight: Weight, dtype: str | None) -> str | None:
    """`dtype`, if it changes this weight."""
    return dtype if dtype and weight.dtype in FLOATS and weight.dtype != DTYPES[dtype] else None


class _Batch(NamedTuple):
    copy: Copier
    indexes: list[int]  # among the model's parts
    twins: list[Any]


class Pack:
    """Copies of weights, end to end in one buffer on each device. It refers to no weight."""

    def __init__(self) -> None:
        self.buffers: dict[str, Buffer] = {}  # by the device that each was asked for
        self._batches: dict[Hashable, _Batch] = {}

    def lay_out(
        self,
        allocate: Callable[[int, str], trl.Tensor],
        weights: Iterable[Weight],
        first_region: int,
        device: str | None = None,
        dtype: str | None = None,
    ) -> Addresses:
        """Makes room for them, with PyTorch's on `device`, and keeps buffers of the right size.

        The buffers count as regions from `first_region` on.
        """

        def itemsize(weight: Weight) -> int:
            return FLOATS[DTYPES[cast]] if (cast := cast_of(weight, dtype)) else weight.itemsize

        def device_of(weight: Weight) -> str:
            return device if device and isinstance(weight, _tensors.TorchWeight) else weight.device

        sizes: dict[str, int] = {}
        offsets = {}
        for weight in sorted(weights, key=itemsize, reverse=True):  # which aligns them
            offsets[weight] = offset = sizes.get(where := device_of(weight), 0)
            sizes[where] = offset + weight.size // weight.itemsize * itemsize(weight)
        self._batches = {}
        self.buffers = {d: b for d, b in self.buffers.items() if b.memory.nbytes == sizes.get(d)}
        for where in sizes.keys() - self.buffers.keys():
            self.buffers[where] = Buffer(allocate(sizes[where], where))
        for weight, offset in offsets.items():
            key = weight.copier()
            batch = self._batches.get(key) or self._batches.setdefault(key, _Batch(key[0], [], []))
            batch.indexes.append(weight.index)
            buffer = self.buffers[device_of(weight)]
            batch.twins.append(weight.twin(buffer, offset, cast_of(weight, dtype)))
        regions = {where: first_region + i for i, where in enumerate(self.buffers)}
        return {weight: (regions[device_of(weight)], offset) for weight, offset in offsets.items()}

    def store(self, values: Sequence[Any]) -> None:
        for copy, indexes, twins in self._batches.values():
            copy(twins, [values[index] for index in indexes])

    def load(self, values: Mapping[int, Any]) -> None:
        for copy, indexes, twins in self._batches.values():
            copy([values[index] for index in indexes], twins)
