# SPDX-License-Identifier: Apache-2.0
"""The memory that peers read one version from, and its manifest."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorrail as trl
from tensorrail import _model

from . import _packing, _survey, _tensors
from ._packing import Addresses, Pack
from ._service import Kind
from ._survey import Parts, Signature
from ._tensors import BITS, DTYPES, Weight

if TYPE_CHECKING:
    from tensorrail._core import Handle


class Options(NamedTuple):
    """Those of `publish` that shape a snapshot."""

    copy: bool
    device: str | None
    dtype: str | None
    files: dict[str, bytes]


def _shards(
    kind: Kind, weights: list[Weight], addresses: Addresses, dtype: str | None
) -> Iterator[_model.Shard]:
    """A tied weight is in the manifest under each name, and in memory once."""
    number = int(kind)
    for weight in weights:
        code = DTYPES[cast] if (cast := _packing.cast_of(weight, dtype)) else weight.dtype
        for label in weight.labels:
            whole, start, extent = weight.box(label)
            if whole is None:
                raise trl.InvalidError(
                    f"the Slice of {label.name!r} does not say how large the whole is, so a puller "
                    "could not tell if a rank were missing; give it shape="
                )
            box = struct.pack(f"{3 * len(whole)}Q", *whole, *start, *extent)
            yield number, label.name, code, BITS[code], box, 0, *addresses.get(weight, (0, 0))


def _watch(parts: Parts, granted: list[Weight]) -> Callable[[], str | None]:
    """A function that tells of a granted tensor that has changed, as far as PyTorch knows."""
    names = {label.name for weight in granted for label in weight.labels}
    watched = [(name, tensor) for name, tensor in parts.tensors() if name in names]
    tensors = [tensor for _, tensor in watched]
    counts = [_tensors.edits([tensor]) for tensor in tensors]

    def check() -> str | None:
        if _tensors.edits(tensors) == sum(counts):
            return None
        changed = (n for (n, t), c in zip(watched, counts, strict=True) if _tensors.edits([t]) != c)
        return f"it changed {next(changed)!r} without calling withdraw()"

    return check


class Snapshot:
    """Takes one version after another. While the model stays as it is, that is only a copy."""

    manifest: Handle
    check: Callable[[], str | None] | None = None  # set if it lends the model's own tensors

    def __init__(self, node: trl.Node) -> None:
        self.regions: list[trl.Region] = []
        self._node = node
        self._packs = Pack(), Pack()  # of the tensors, and of the non-persistent buffers
        self._devices: set[str] = set()
        self._made_for: tuple[Options, Signature, Signature] | None = None

    def take(self, tensors: Parts, buffers: Parts, options: Options) -> None:
        last = self._made_for
        if not (last and last[0] == options and tensors.match(last[1]) and buffers.match(last[2])):
            self._lay_out(tensors, buffers, options)
        for pack, parts in zip(self._packs, (tensors, buffers), strict=True):
            pack.store(parts.values)
        _tensors.synchronize(self._devices)

    def release(self) -> None:
        self._made_for = self.check = None
        while self.regions:
            self.regions.pop().release()

    def _register(self, memory: Any) -> int:
        self.regions.append(self._node.register(memory, read_only=True))
        return len(self.regions) - 1

    def _allocate(self, size: int, device: str) -> trl.Tensor:
        return self._node.alloc(size, device=device)

    def _pack(
        self, pack: Pack, weights: list[Weight], device: str | None, dtype: str | None
    ) -> Addresses:
        addresses = pack.lay_out(self._allocate, weights, len(self.regions), device, dtype)
        for buffer in pack.buffers.values():
            self._register(buffer.memory)
        self._devices |= pack.buffers.keys()
        return addresses

    @_survey.collector_paused()
    def _lay_out(self, tensors: Parts, buffers: Parts, options: Options) -> None:
        self._made_for = self.check = None
        self.regions = []  # the last version's retirement may still hold the old ones
        copy, device, dtype, files = options
        weights, extras = tensors.survey(), buffers.survey()
        self._devices = {weight.device for weight in (*weights, *extras)}
        granted: list[Weight] = []
        copied: list[Weight] = []
        for weight in filter(lambda weight: weight.size, weights):
            as_it_is = not copy and weight.plain and not _packing.cast_of(weight, dtype)
            (granted if as_it_is else copied).append(weight)
        addresses = self._pack(self._packs[0], copied, device, dtype)
        # A forward pass may change such buffers, so they are always copied. Rotary frequencies are
        # among them, and need their precision, so they are never cast.
        addresses |= self._pack(self._packs[1], [w for w in extras if w.size], device, None)
        for run in _packing.runs(granted):
            region = self._register(run.memory())
            addresses |= {weight: (region, run.offset(weight)) for weight in run.weights}
        shards = [
            *_shards(Kind.TENSOR, weights, addresses, dtype),
            *_shards(Kind.BUFFER, extras, addresses, None),
        ]
        for name, data in files.items():
            region = self._register(data) if data else 0
            shards.append((Kind.FILE, name, "", 0, b"", len(data), region, 0))
        self.manifest = _model.manifest(tuple(shards))
        if copy:
            self._made_for = options, tensors.signature(), buffers.signature()
        else:
            self.check = _watch(tensors, granted)
