# SPDX-License-Identifier: Apache-2.0
"""One version that every rank holds for a puller, from the opening to the confirmation."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import math
import os
import socket
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorrail as trl
from tensorrail import _model

from . import _service
from ._placement import Shape
from ._service import Kind
from ._tensors import BITS
from ._waiting import Blocking

Peers = trl.Peer | Iterable[trl.Peer]

_COMPARE_STEP = 1 << 24
_REPORT = 2.0  # seconds, of which a pull that shares may give one to those who read from it


class MismatchError(trl.InvalidError):
    """The published model does not fit the puller's."""


class NotReadyError(trl.DeadlineError):
    """No version that was asked for came in time. The model is as it was."""


class Entry(NamedTuple):
    """A whole tensor, or a file, that the ranks offer."""

    number: int
    dtype: str
    shape: Shape
    size: int
    same_as: int  # the number of the first that is the same memory


class Want(NamedTuple):
    """A box of an entry, in row-major order. With no start and extent, it is the whole."""

    number: int
    start: Shape
    extent: Shape
    size: int

    def around(self, begin: int, end: int) -> tuple[Want, int]:
        """The rows that hold those bytes of it, and the offset of `begin` in them."""
        if not self.extent:
            return self, begin
        bits = 8 * self.size // self.extent[0]
        first, last = 8 * begin // bits, -(-8 * end // bits)
        start, extent = (self.start[0] + first, *self.start[1:]), (last - first, *self.extent[1:])
        rows = Want(self.number, start, extent, (last - first) * bits // 8)
        return rows, begin - first * bits // 8


class Table:
    """Slices to read, as the extension takes them."""

    def __init__(self) -> None:
        self.words = array.array("Q")
        self.size = 0

    def add(self, want: Want, region: int, offset: int) -> None:
        self.words.extend((want.number, region, offset, len(want.start), *want.start, *want.extent))
        self.size += want.size


class Request(NamedTuple):
    """The arguments of a pull that say what to open, checked."""

    peers: tuple[trl.Peer, ...]
    name: str | None
    least: int
    exact: bool
    label: str
    checksum: bool


def ranks_of(peers: Peers) -> tuple[trl.Peer, ...]:
    ranks = (peers,) if isinstance(peers, str) or not isinstance(peers, Iterable) else tuple(peers)
    for peer in ranks:
        if not isinstance(peer, trl.Peer):
            what = "an address" if isinstance(peer, str) else f"a {type(peer).__name__}"
            raise TypeError(f"pull takes peers, not {what}; give node.connect(address)")
    if len({peer.node for peer in ranks}) != 1:
        raise trl.InvalidError("give at least one peer, and only peers of one node")
    return ranks


def request(
    peers: Peers,
    name: str | None,
    version: int | None,
    min_version: int | None,
    label: str | None,
    checksum: bool,
) -> Request:
    if version is not None and min_version is not None:
        raise trl.InvalidError("give version or min_version, not both")
    if not isinstance(name, str | None):
        raise TypeError(f"name is {name!r}; give a string")
    if name is not None:
        _service.check_name(name)
    least = _service.check_count(version or min_version or 0, "the version")
    label = f"{socket.gethostname()}:{os.getpid()}" if label is None else label
    return Request(ranks_of(peers), name, least, version is not None, label, checksum)


class Hold:
    version: int
    manifest_id: int  # equal ones have the same entries

    def __init__(
        self, asked: Request, runs: Sequence[int], wait: float, deadline: float, waiter: Blocking
    ) -> None:
        """Asks for a version. `runs` is empty, or has for each rank the one that it counts in."""
        self.deadline = deadline
        self._asked, self._waiter = asked, waiter
        self._node = asked.peers[0].node
        self._pull, self._opening = _model.pull_open(
            _service.of(self._node).handle,
            asked.peers,
            asked.name,
            asked.least,
            asked.exact,
            array.array("Q", runs).tobytes(),
            asked.label,
            max(wait, 0),
            self._left(),
        )

    def __enter__(self) -> Hold:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of the version. On return, nothing touches the destinations."""
        self._pull._close()

    def _left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    async def open(self) -> None:
        try:
            await self._waiter.wait(self._opening)
        except trl.DeadlineError as error:
            raise NotReadyError(*error.args) from None
        self.version, self.manifest_id, self._count, _ = _model.describe(self._pull)

    def runs(self) -> list[int]:
        return [_model.run_of(self._pull, rank) for rank in range(len(self._asked.peers))]

    def shared(self) -> int:
        """The bytes that other pullers have supplied."""
        return _model.describe(self._pull)[3]

    @functools.cached_property
    def entries(self) -> list[dict[str, Entry]]:
        """By kind and name."""
        found: list[dict[str, Entry]] = [{} for _ in Kind]
        rows = _model.weights(self._pull, self._count)
        for number, (kind, name, dtype, shape, size, same_as) in enumerate(rows):
            if dtype in BITS and 8 * size != BITS[dtype] * math.prod(shape):
                dtype = f"{dtype} in {size} bytes"  # which nothing here matches
            found[kind][name] = Entry(number, dtype, shape, size, same_as)
        return found

    def check_covered(self, table: Table) -> None:
        try:
            _model.covers(self._pull, table.words)
        except trl.RangeError as error:
            raise MismatchError(f"version {self.version} is incomplete: {error.args[0]}") from None
        except trl.InvalidError as error:
            raise MismatchError(*error.args) from None

    def covers(self, want: Want) -> bool:
        """Whether some rank has it, and no two differ about it."""
        table = Table()
        table.add(want, 0, 0)
        try:
            self.check_covered(table)
        except MismatchError:
            return False
        return True

    def read(self, table: Table, regions: Sequence[trl.Region], share: bool = False) -> trl.Op[int]:
        """If this raises, nothing is written."""
        try:
            return _model.read(
                self._pull, table.words, tuple(regions), share, self._asked.checksum, self._left()
            )
        except trl.InvalidError:
            self.check_covered(table)
            raise

    async def finish(self, read: trl.Op[int]) -> None:
        """Waits for a read. RevokedError means that the version was withdrawn or replaced."""
        try:
            await self._waiter.wait(read)
        except (trl.RevokedError, trl.DeadlineError, trl.PeerLostError, trl.StoppedError):
            raise
        except trl.Error:
            await self.confirm()  # the publisher may know the cause
            raise

    async def confirm(self) -> None:
        """Raises unless the version has stood so far."""
        await self._waiter.wait(_model.confirm(self._pull, False, True, self._left()))

    async def report(self, *, keep: bool = False) -> None:
        """Tells the ranks that this worker has the version. That is so whatever they answer."""
        with contextlib.suppress(trl.Error):
            await self._waiter.wait(_model.confirm(self._pull, True, keep, _REPORT))

    async def fetch(self, wants: Sequence[Want]) -> list[bytearray]:
        """Reads each into host memory."""
        table = Table()
        for want in wants:
            table.add(want, 0, table.size)
        data = bytearray(table.size)
        if data:
            with self._node.register(data) as region:
                await self.finish(self.read(table, [region]))
        ends = itertools.accumulate((want.size for want in wants), initial=0)
        return [data[begin:end] for begin, end in itertools.pairwise(ends)]

    async def equal(self, one: Want, other: Want, offset: int, size: int) -> bool:
        """Whether the first `size` bytes of one are those at `offset` in the other."""
        for begin in range(0, size, _COMPARE_STEP):
            count = min(_COMPARE_STEP, size - begin)
            left, i = one.around(begin, begin + count)
            right, j = other.around(offset + begin, offset + begin + count)
            ours, theirs = await self.fetch([left, right])
            if ours[i : i + count] != theirs[j : j + count]:
                return False
        return True
