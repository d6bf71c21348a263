# SPDX-License-Identifier: Apache-2.0
"""How the ranks' tensors go into a model's. It is worked out once for each manifest."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import NamedTuple

import tensorrail as trl

from . import _overlap, _packing, _placement, _room, _survey
from ._hold import Entry, Hold, Table, Want
from ._packing import Addresses, Pack
from ._service import Kind
from ._survey import Rename
from ._tensors import Label, Weight

LISTED = 8  # names or problems in a message


def want_of(weight: Weight, label: Label, entry: Entry) -> Want | None:
    """The box of the entry that the weight holds, if their shapes agree."""
    whole, start, extent = weight.box(label)
    fits = _placement.lies_within(start, extent, entry.shape) if whole is None else False
    return Want(entry.number, start, extent, weight.size) if fits or whole == entry.shape else None


def _misfit(weight: Weight, label: Label, entry: Entry) -> str:
    whole, start, extent = weight.box(label)
    ours = f"{list(extent)} at {list(start)}" if whole is None else list(whole)
    theirs = f"{entry.dtype!r:.40} {list(entry.shape)!r:.200}"
    return f"{label.name!r} is {weight.dtype!r} {ours} here and {theirs} there"


class Destination:
    """A model's weights. Unless the pull is atomic, the larger ones are read into directly."""

    def __init__(self, node: trl.Node, weights: list[Weight], atomic: bool) -> None:
        self.node, self.weights, self.atomic = node, weights, atomic
        self.strided_groups = list(_overlap.strided_groups(weights))
        self.regions: list[trl.Region] = []
        self.addresses: Addresses = {}
        for run in () if atomic else _packing.runs(w for w in weights if w.size and w.plain):
            self.addresses |= {w: (len(self.regions), run.offset(w)) for w in run.weights}
            self.regions.append(node.register(run.address, run.size, owner=run))


class _Agreement(NamedTuple):
    """Bytes that are the same memory here, and so must be equal there."""

    one: Want
    other: Want
    offset: int  # in `other`
    size: int
    problem: str


class Plan:
    @_survey.collector_paused()
    def __init__(self, destination: Destination, hold: Hold, rename: Rename | None) -> None:
        self.manifest_id = hold.manifest_id
        self.tensors: Mapping[str, Entry] = _survey.renamed(hold.entries[Kind.TENSOR], rename)
        self.buffers: Mapping[str, Entry] = _survey.renamed(hold.entries[Kind.BUFFER], rename)
        self.only_files = bool(hold.entries[Kind.FILE]) and not hold.entries[Kind.TENSOR]
        self.wants: dict[Weight, Want] = {}  # each under the first of its names that is published
        self.misfits: list[str] = []
        self._agreements: list[_Agreement] = []
        self._destination = destination

        absent = [weight for weight in destination.weights if not self._choose(weight)]
        own = {label.name for weight in destination.weights for label in weight.labels}
        self.missing = list(dict.fromkeys(label.name for w in absent for label in w.labels))
        self.unexpected = [name for name in self.tensors if name not in own]
        self.devices = {weight.device for weight in self.wants}

        # No byte of the model is read into twice: a view that overlaps another lands in a buffer.
        covered = {} if self.misfits else _overlap.covered(self.wants)
        for weight, (other, offset, size) in covered.items():
            problem = f"{other.name!r} and {weight.name!r} overlap here and differ there"
            wants = self.wants[weight], self.wants[other]
            self._agreements.append(_Agreement(*wants, offset, size, problem))
        self._read = [w for w in self.wants if w.size > (covered[w].size if w in covered else 0)]
        self._bounced = [w for w in self._read if w in covered or w not in destination.addresses]
        self._pack = Pack()
        self._regions: list[trl.Region] = []  # of the pack
        self._table: Table | None = None

    def _choose(self, weight: Weight) -> bool:
        """Whether the weight is published."""
        fitting, published = [], False
        for label in weight.labels:
            if entry := self.tensors.get(label.name):
                published = True
                if entry.dtype == weight.dtype and (want := want_of(weight, label, entry)):
                    fitting.append((label.name, entry.same_as, want))
                else:
                    self.misfits.append(_misfit(weight, label, entry))
        if fitting:
            name, memory, first = fitting[0]
            self.wants[weight] = first
            for other, its_memory, want in fitting[1:]:
                if (its_memory, want.start) != (memory, first.start):
                    problem = f"{name!r} and {other!r} are tied here and differ there"
                    self._agreements.append(_Agreement(first, want, 0, weight.size, problem))
        return published

    @_survey.collector_paused()
    def place(self) -> tuple[Table, list[trl.Region]]:
        """What to read, and where to. It makes the buffers if there are none."""
        node, direct = self._destination.node, self._destination.regions
        if not self._table:
            allocate = functools.partial(_room.allocate, node)
            addresses = self._pack.lay_out(allocate, self._bounced, len(direct))
            addresses = self._destination.addresses | addresses
            self._regions = [node.register(buffer.memory) for buffer in self._pack.buffers.values()]
            table = Table()
            for weight in self._read:
                table.add(self.wants[weight], *addresses[weight])
            self._table = table
        return self._table, direct + self._regions

    def load(self) -> None:
        """Copies what has landed in a buffer to its tensors."""
        self._pack.load({weight.index: weight.value for weight in self._bounced})

    def release(self) -> None:
        """Frees the buffers."""
        self._pack, self._table = Pack(), None
        while self._regions:
            self._regions.pop().release()

    def trim(self, *, host: bool) -> None:
        """Frees large buffers on GPUs, whose room the model needs again, and with `host` any."""
        memories = (buffer.memory for buffer in self._pack.buffers.values())
        if any(m.nbytes > _room.POOL_KEEP and (host or m.device != "cpu") for m in memories):
            self.release()

    async def disagreements(self, hold: Hold) -> AsyncIterator[str]:
        """Where this version has different values for the same memory of the model."""
        for one, other, offset, size, problem in self._agreements:
            if not await hold.equal(one, other, offset, size):
                yield problem
        for group in self._destination.strided_groups:
            if chosen := [weight for weight in group if weight in self.wants]:
                values = await hold.fetch([self.wants[weight] for weight in chosen])
                for weight in _overlap.spoilt(dict(zip(chosen, values, strict=True))):
                    names = [w.name for w in chosen[:LISTED]]
                    yield f"{weight.name!r} overlaps here among {names}, which differ there"

    def name_problems(
        self, strict: bool | str, unexpected: list[str], owed: Iterable[Plan]
    ) -> Iterator[str]:
        if self.only_files:
            yield "the peer serves only files; serve the sub-folder that has the model"
        if strict:
            yield from (f"{name!r} is not published" for name in self.missing)
        if strict is True:
            yield from (f"{name!r:.200} is not in the model" for name in unexpected)
        if not strict and not self.wants and (self.missing or unexpected):
            ours, theirs = self.missing[:1], unexpected[:1]
            yield f"no name is on both sides, with {ours} here and {theirs!r:.200} there"
        for plan in owed:
            for weight in plan.wants.keys() - self.wants.keys():
                yield f"{weight.name!r} was only in the version before"
