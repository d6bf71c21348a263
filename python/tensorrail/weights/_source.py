# SPDX-License-Identifier: Apache-2.0
"""One version's whole tensors and files, for a program that loads them in its own way."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorrail as trl
from tensorrail import _core

from . import _hold, _service, _tensors
from ._hold import Entry, Hold, MismatchError, Peers, Table, Want
from ._placement import Shape
from ._service import Kind
from ._waiting import Blocking, run

_ALIGNMENT = 64
_FILE_MAX = 1 << 30


@dataclass(frozen=True)
class TensorInfo:
    """A whole tensor that is on offer."""

    dtype: str  #: PyTorch's name, such as "bfloat16"; safetensors' for one that PyTorch lacks
    shape: Shape
    size: int  #: in bytes


def _info(entry: Entry) -> TensorInfo:
    shape = entry.shape
    if entry.dtype == "F4" and shape:
        shape = (*shape[:-1], shape[-1] // 2)
    return TensorInfo(_tensors.DTYPE_NAMES.get(entry.dtype, entry.dtype), shape, entry.size)


def _whole(entry: Entry) -> Want:
    return Want(entry.number, (), (), entry.size)


@dataclass
class _Batch:
    """Tensors that one read brings into one buffer."""

    table: Table = field(default_factory=Table)
    offsets: dict[int, int] = field(default_factory=dict)  # by Entry.same_as
    names: list[str] = field(default_factory=list)
    size: int = 0

    def add(self, name: str, entry: Entry) -> None:
        self.names.append(name)
        if entry.same_as not in self.offsets:
            self.offsets[entry.same_as] = self.size
            self.table.add(_whole(entry), 0, self.size)
            self.size += entry.size + -entry.size % _ALIGNMENT


class Source:
    """A version that the ranks hold until this is closed, from `open`. One thread may use it."""

    version: int  #: 0 from `tensorrail serve`
    tensors: Mapping[str, TensorInfo]  #: less a module's non-persistent buffers
    files: Mapping[str, int]  #: relative paths, and their sizes

    def __init__(self, node: trl.Node, hold: Hold, timeout: float) -> None:
        self._node, self._hold, self._timeout = node, hold, timeout
        self._entries, self._files = hold.entries[Kind.TENSOR], hold.entries[Kind.FILE]
        self.version = hold.version
        self.tensors = {name: _info(entry) for name, entry in self._entries.items()}
        self.files = {name: entry.size for name, entry in self._files.items()}
        for name in self.files:
            if not _service.is_relative_path(name):
                raise trl.ProtocolError(f"the peer's file {name!r:.200} is not a relative path")

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of the version. Tensors that were read stay valid."""
        self._hold.close()

    def _timed(self) -> Hold:
        self._hold.deadline = time.monotonic() + self._timeout
        return self._hold

    def read_file(self, name: str) -> bytes:
        """The contents of one of `files`, of up to 1 GiB."""
        if name not in self._files:
            raise MismatchError(f"the peer offers no file {name!r}; see `files`")
        if self._files[name].size > _FILE_MAX:
            raise trl.LimitError(f"{name!r} is larger than 1 GiB; use `tensorrail pull`")
        (data,) = run(self._timed().fetch([_whole(self._files[name])]))
        run(self._hold.confirm())
        return bytes(data)

    def _batches(self, torch: Any, names: Iterable[str], limit: int) -> list[_Batch]:
        batches: list[_Batch] = []
        for name in names:
            if not (entry := self._entries.get(name)):
                raise MismatchError(f"{name!r} is not published; see `tensors`")
            if not isinstance(getattr(torch, self.tensors[name].dtype, None), torch.dtype):
                raise MismatchError(
                    f"PyTorch lacks {entry.dtype!r:.40}, the dtype of {name!r:.200}"
                )
            if not batches or batches[-1].size + entry.size > limit:
                batches.append(_Batch())
            batches[-1].add(name, entry)
        for batch in batches:
            self._hold.check_covered(batch.table)
        return batches

    def _start(self, batch: _Batch, device: object) -> tuple[trl.Tensor, trl.Op[int]]:
        memory = self._node.alloc(max(batch.size, 1), device=device)
        return memory, self._timed().read(batch.table, [self._node.register(memory)])

    def stream(
        self,
        names: Iterable[str] | None = None,
        *,
        device: object = "cpu",
        batch_size: int = 256 << 20,
        report: bool = True,
    ) -> Iterator[tuple[str, Any]]:
        """Gives each tensor's name and its whole value, as a PyTorch tensor on `device`.

        It reads `batch_size` bytes at a time, or one larger tensor, and one batch ahead. A tensor
        keeps its batch alive. A stream that runs to its end calls `report`, unless that is False.
        If the ranks have withdrawn the version, the stream raises RevokedError.
        """
        import torch

        if isinstance(names, str):
            raise TypeError("names takes a list of names")
        limit = _service.check_count(batch_size, "batch_size")
        batches = self._batches(torch, self._entries if names is None else names, limit)
        ahead = self._start(batches[0], device) if batches else None
        try:
            for batch, following in zip(batches, [*batches[1:], None], strict=False):
                assert ahead
                flat = torch.from_dlpack(ahead[0])
                run(self._timed().finish(ahead[1]))
                run(self._hold.confirm())
                ahead = self._start(following, device) if following else None
                for name in batch.names:
                    info, offset = self.tensors[name], batch.offsets[self._entries[name].same_as]
                    values = flat[offset : offset + info.size].view(getattr(torch, info.dtype))
                    yield name, values.view(info.shape)
                del flat, values
        finally:
            if ahead:
                ahead[1].cancel()
        if report:
            self.report()

    def report(self) -> None:
        """Tells the ranks that this worker has the version."""
        run(self._hold.report(keep=True))


def open(
    peer: Peers,
    *,
    name: str | None = None,
    version: int | None = None,
    min_version: int | None = None,
    label: str | None = None,
    checksum: bool = False,
    wait: float | None = None,
    timeout: float | None = None,
) -> Source:
    """Opens the latest version, waiting for one if need be. Close it soon: it keeps a snapshot.

    The arguments and errors are those of `pull`, but `timeout` limits the opening and then each
    read by itself, and `min_version` is taken as it is.
    """
    asked = _hold.request(peer, name, version, min_version, label, checksum)
    wait, timeout = _core.seconds(wait, math.inf), _core.seconds(timeout, 300)
    with contextlib.ExitStack() as undo:
        hold = Hold(asked, [], min(wait, timeout), time.monotonic() + timeout, Blocking())
        run(undo.enter_context(hold).open())
        source = Source(asked.peers[0].node, hold, timeout)
        undo.pop_all()
    return source
