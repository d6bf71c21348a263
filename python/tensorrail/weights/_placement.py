# SPDX-License-Identifier: Apache-2.0
"""Where a process's own tensor lies in a whole one, by a DTensor's placements or by a Slice."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorrail as trl

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Slice:
    """A tensor that is one box of a larger one, as a tensor-parallel rank's rows are.

    A list of them may stand under one name.
    """

    tensor: Any
    offset: Sequence[int]  #: of its first element in the whole, in each dimension
    shape: Sequence[int] | None = None  #: of the whole; publishing needs it, and pulling checks it


class Place(NamedTuple):
    """A tensor's place in the whole."""

    offset: Shape
    whole: Shape | None  # None is whatever the publisher has

    def inside(self, outer: Place) -> Place:
        """The place in a larger whole, in which this one's whole lies at `outer`."""
        return Place(tuple(map(operator.add, self.offset, outer.offset)), outer.whole)


def _counts(name: str, what: str, given: Sequence[int], ndim: int) -> Shape:
    try:
        counts = tuple(map(operator.index, given))
    except TypeError:
        counts = (-1,)
    if len(counts) != ndim or not all(0 <= count < 1 << 63 for count in counts):
        raise trl.InvalidError(
            f"the Slice of {name!r} has the {what} {given!r:.200}; give a tuple with a count for "
            f"each of the tensor's {ndim} dimensions"
        )
    return counts


def lies_within(offset: Shape, shape: Sequence[int], whole: Shape) -> bool:
    return len(shape) == len(whole) and all(
        first + count <= limit for first, count, limit in zip(offset, shape, whole, strict=True)
    )


def of_slice(name: str, piece: Slice) -> Place:
    if not hasattr(piece.tensor, "shape"):
        raise TypeError(
            f"the Slice of {name!r} holds a {type(piece.tensor).__name__}; give a tensor"
        )
    shape = piece.tensor.shape
    offset = _counts(name, "offset", piece.offset, len(shape))
    whole = None if piece.shape is None else _counts(name, "shape", piece.shape, len(shape))
    if whole is not None and not lies_within(offset, shape, whole):
        raise trl.RangeError(
            f"the Slice of {name!r}, {list(shape)} at {list(offset)}, lies outside its shape "
            f"{list(whole)}"
        )
    return Place(offset, whole)


# A rank's indices in one dimension are ranges, which its local tensor holds end to end.


def _chunk(indices: Sequence[range], count: int, index: int) -> list[range]:
    """As torch.chunk, but that the last chunks may be empty."""
    size = -(-sum(map(len, indices)) // count)
    begin, end, kept = index * size, (index + 1) * size, []
    for run in indices:
        kept.append(run[max(begin, 0) : max(end, 0)])
        begin, end = begin - len(run), end - len(run)
    return kept


def _joined(indices: Sequence[range]) -> list[range]:
    joined: list[range] = []
    for run in filter(None, indices):
        if joined and joined[-1].stop == run.start:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


class _Split(NamedTuple):
    """What one dimension of a mesh does to one of a tensor."""

    dim: int
    ranks: int
    rank: int
    factor: int  # a strided shard takes its chunk from each of this many


@functools.lru_cache(maxsize=4096)
def _indices(whole: Shape, splits: tuple[_Split, ...]) -> list[list[range]]:
    held = [[range(length)] for length in whole]
    for dim, ranks, rank, factor in splits:
        pieces = [_chunk(held[dim], factor, i) for i in range(factor)]
        held[dim] = [run for piece in pieces for run in _chunk(piece, ranks, rank)]
    return [_joined(indices) for indices in held]


def _reordered(splits: tuple[_Split, ...]) -> tuple[_Split, ...]:
    """Plain splits in another order, if that is what the strided ones stand for.

    FSDP2 splits what tensor parallelism has split already, and gives the ranks of that as its
    factor. Where shards are uneven, taking its placement literally would give other elements.
    """
    order: dict[int, list[_Split]] = {}
    for split in reversed(splits):
        later = order.setdefault(split.dim, [])
        factors = list(itertools.accumulate((s.ranks for s in later), operator.mul, initial=1))
        if split.factor not in factors:
            return splits
        later.insert(factors.index(split.factor), split._replace(factor=1))
    return tuple(itertools.chain(*order.values()))


def _splits(name: str, tensor: Any, coordinate: Sequence[int]) -> tuple[_Split, ...]:
    splits = {}
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            ranks, factor = tensor.device_mesh.size(axis), getattr(placement, "split_factor", 1)
            splits[axis] = _Split(placement.dim % tensor.ndim, ranks, coordinate[axis], factor)
        elif not placement.is_replicate():
            raise trl.InvalidError(
                f"{name!r} is a DTensor with the placement {placement!r}, so a rank's values are "
                "not a part of the whole; redistribute() it to Shard or Replicate"
            )
    # Mesh dimensions apply from left to right, unless the tensor states or implies another order.
    if stated := getattr(tensor._spec, "shard_order", None):
        order = [axis for entry in stated for axis in entry.mesh_dims]
        return tuple(splits[axis] for axis in (order if set(order) == splits.keys() else splits))
    return _reordered(tuple(splits.values()))


def of_dtensor(name: str, tensor: Any) -> Iterator[tuple[Any, Place]]:
    """Views of the local tensor that are one box each. An empty shard gives one empty view."""
    local, whole = tensor._local_tensor, tuple(tensor.shape)
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:  # a rank outside the mesh holds nothing
        if whole:
            yield local.new_empty((0,) * len(whole)), Place((0,) * len(whole), whole)
        return
    held = _indices(whole, _splits(name, tensor, coordinate))
    shape = tuple(sum(map(len, indices)) for indices in held)
    if 0 in shape and not local.numel():
        yield local.new_empty(shape), Place((0,) * len(whole), whole)
    elif shape != local.shape:
        raise trl.InvalidError(
            f"{name!r} is a DTensor of shape {list(whole)} with {tensor.placements}, so this rank "
            f"should hold {list(shape)}, but it holds {list(local.shape)}; give from_local() the "
            "whole's shape and stride, or use weights.Slice"
        )
    elif all(len(indices) == 1 for indices in held):
        yield local, Place(tuple(indices[0].start for indices in held), whole)
    else:
        starts = [itertools.accumulate(map(len, indices), initial=0) for indices in held]
        for box in itertools.product(*map(zip, starts, held)):
            view = local.detach()[tuple(slice(start, start + len(run)) for start, run in box)]
            yield view, Place(tuple(run.start for _, run in box), whole)
