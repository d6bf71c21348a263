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

_KEEP = 16 << 20  # bytes of small tensors' copies that may outlast a version with copy=False


class Options(NamedTuple):
    """Those of `publish` that shape a snapshot."""

    copy: bool
    device: str | None
    dtype: str | None
    files: dict[str, bytes]


class _Lent(NamedTuple):
    """Memory of the model's own that peers read."""

    address: int
    size: int
    indexes: list[int]  # among the model's parts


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


def _watch(parts: Parts, names: set[str]) -> Callable[[], str | None]:
    """A function that tells if one of these tensors has changed, as far as PyTorch knows."""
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
        self._lent: list[_Lent] = []  # whose regions come last
        self._watched: set[str] = set()
        self._made_for: tuple[Options, Signature, Signature] | None = None

    def _fits(self, tensors: Parts, buffers: Parts, options: Options) -> bool:
        last = self._made_for
        return bool(
            last and last[0] == options and tensors.match(last[1]) and buffers.match(last[2])
        )

    @_survey.collector_paused()
    def validate(self, tensors: Parts, buffers: Parts, options: Options) -> None:
        """Raises what `take` would for a bad model or device, and changes nothing."""
        if not self._fits(tensors, buffers, options):
            _model.manifest(tuple(_shards(Kind.TENSOR, tensors.survey(), {}, options.dtype)))
            if options.device:
                self._allocate(1, options.device)

    def take(self, tensors: Parts, buffers: Parts, options: Options) -> None:
        if not self._fits(tensors, buffers, options):
            self._lay_out(tensors, buffers, options)
        for pack, parts in zip(self._packs, (tensors, buffers), strict=True):
            pack.store(parts.values)
        if not options.copy:
            for address, size, indexes in self._lent:
                self._register(address, size, [_tensors.alias(tensors.values[i]) for i in indexes])
            self.check = _watch(tensors, self._watched)
        _tensors.synchronize(self._devices)

    def give_back(self) -> bool:
        """Lets go of a model that it has lent, if the rest is worth keeping for the next time."""
        size = sum(buffer.memory.nbytes for pack in self._packs for buffer in pack.buffers.values())
        if not self.check or size > _KEEP:
            return False
        self.check = None
        for _ in self._lent:
            self.regions.pop().release()
        return True

    def release(self) -> None:
        self._made_for = self.check = None
        while self.regions:
            self.regions.pop().release()

    def _register(self, memory: Any, size: int | None = None, owner: object = None) -> int:
        self.regions.append(self._node.register(memory, size, owner=owner, read_only=True))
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
        as_they_are = [
            w for w in weights if not copy and w.size and w.plain and not _packing.cast_of(w, dtype)
        ]
        runs = _packing.runs(as_they_are)
        lent = {weight for run in runs for weight in run.weights}
        copied = [weight for weight in weights if weight.size and weight not in lent]
        addresses = self._pack(self._packs[0], copied, device, dtype)
        # A forward pass may change such buffers, so they are always copied. Rotary frequencies are
        # among them, and need their precision, so they are never cast.
        addresses |= self._pack(self._packs[1], [w for w in extras if w.size], device, None)
        file_regions = {name: self._register(data) for name, data in files.items() if data}
        for region, run in enumerate(runs, len(self.regions)):
            addresses |= {weight: (region, run.offset(weight)) for weight in run.weights}
        shards = [
            *_shards(Kind.TENSOR, weights, addresses, dtype),
            *_shards(Kind.BUFFER, extras, addresses, None),
        ]
        for name, data in files.items():
            shards.append((Kind.FILE, name, "", 0, b"", len(data), file_regions.get(name, 0), 0))
        self.manifest = _model.manifest(tuple(shards))
        self._lent = [_Lent(run.address, run.size, [w.index for w in run.weights]) for run in runs]
        self._watched = {label.name for weight in as_they_are for label in weight.labels}
        self._made_for = options, tensors.signature(), buffers.signature()
