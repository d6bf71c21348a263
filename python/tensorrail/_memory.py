# SPDX-License-Identifier: Apache-2.0
"""Regions, grants and plans."""

from __future__ import annotations

import numbers
import operator
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from . import _core, _cuda, _frameworks
from ._base import NodeBase, has_ended
from ._errors import InvalidError, RangeError

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self


class _HasDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


if TYPE_CHECKING:
    TensorLike: TypeAlias = "_HasDLPack | Buffer | Region"
    Rows: TypeAlias = Sequence[Sequence[int]] | _HasDLPack | Buffer

_READ, _WRITE = 1, 2
_SWEEP_EVERY = 0.5  # seconds between looks for grants that have ended by themselves


class Region(_core.Handle):
    """A registered tensor, from Node.register. It keeps the tensor alive.

    It is released by release(), at the end of a `with`, or when nothing refers to it any more.
    Its ops and grants refer to it.
    """

    _node: GrantOwner

    def __init__(
        self,
        node: NodeBase,
        tensor: TensorLike | int,
        read_only: bool,
        pin: bool,
        size: int | None = None,
        device: object = None,
        owner: object = None,
    ) -> None:
        if isinstance(tensor, (int, numbers.Integral)):
            if size is None:
                raise TypeError("an address needs a size: register(address, size)")
            place = None if device is None else _cuda.device_name(device)
            kept = _frameworks.ownership(owner)
            _core.register_address(self, node, tensor, size, place, read_only, pin, *kept)
            view = _core.as_tensor(self)
        elif size is None and device is None and owner is None:
            view = _core.as_dense(tensor)
            _core.register(self, node, view, read_only, pin)
        else:
            raise TypeError("size, device and owner go with an address; a tensor has its own")
        self._size = view.nbytes
        self._device = view.device

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._device

    @property
    def direct_rails(self) -> list[str]:
        """The rails that reach this memory without staging."""
        return self._node._rails_in(_core.region_describe(self)[0])

    @property
    def staging_reason(self) -> str:
        """Why another usable rail has to stage it, or ""."""
        return _core.region_describe(self)[1]

    def grant(
        self,
        *,
        write: bool = False,
        read: bool = True,
        offset: int = 0,
        size: int | None = None,
        ranges: Rows | None = None,
        lifetime: float | None = None,
        peer: _core.Peer | None = None,
        stream: _cuda.Stream = None,
    ) -> Grant:
        """Lets peers that have the ticket read, and perhaps write, `size` bytes from `offset`.

        Or it lends `ranges`: rows of (offset, size), as a list or an integer array. Offsets in the
        grant then run through them end to end. An empty list lends nothing.

        The grant lasts until it is revoked, its `lifetime` in seconds is over, or the region or
        node ends, even if you drop it. With `peer`, only that peer may use it, and it ends with
        that peer. For GPU or pinned memory, the call first waits for the work queued on `stream`.
        """
        if ranges is not None and (offset or size is not None):
            raise InvalidError("a grant takes ranges, or an offset and a size, but not both")
        offset, size = self._span(offset, size) if ranges is None else (0, 0)
        if not read and not write:
            raise InvalidError("the grant allows nothing; set read or write")
        tensor = _core.as_tensor(self)
        _cuda.wait_for(tensor, stream)
        if write:
            _frameworks.mark_written([tensor])
        access = (_READ if read else 0) | (_WRITE if write else 0)
        return Grant(self, access, offset, size, ranges, lifetime, peer)

    def _span(self, offset: int, size: int | None) -> tuple[int, int]:
        offset = operator.index(offset)
        size = self._size - offset if size is None else operator.index(size)
        if offset < 0 or size < 0 or offset + size > self._size:
            raise RangeError(
                f"{size} bytes at offset {offset} lie outside the region, which has {self._size}"
            )
        # To the C API a size of 0 is the rest of the region, so an empty grant lies at the end.
        return offset if size else self._size, size

    def load(
        self, offset: int = 0, size: int | None = None, *, stream: _cuda.Stream = None
    ) -> bytes:
        """A copy of its bytes, from any device, after the work queued on `stream`."""
        _cuda.wait_for(_core.as_tensor(self), stream)
        return _core.region_load(self, offset, self._size - offset if size is None else size)

    def store(self, data: Buffer, offset: int = 0, *, stream: _cuda.Stream = None) -> None:
        """Copies host memory into it, on any device, after the work queued on `stream`."""
        tensor = _core.as_tensor(self)
        _cuda.wait_for(tensor, stream)
        _frameworks.mark_written([tensor])
        _core.region_store(self, offset, data)

    def release(self) -> None:
        """Revokes its grants and cancels its ops. On return, nothing touches the memory."""
        self._close()
        for grant in list(self._node._grants.pop(self, ())):
            grant.revoke()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<tensorrail.Region of {self._size} bytes on {self._device}>"


class Grant(_core.Handle):
    """A revocable permission on part of a region, from Region.grant."""

    _node: GrantOwner

    def __init__(
        self,
        region: Region,
        access: int,
        offset: int,
        size: int,
        ranges: Rows | None,
        lifetime: float | None,
        peer: _core.Peer | None,
    ) -> None:
        self._writer = _cuda.writer_of(_core.as_tensor(region))
        self._ticket = _core.grant(self, region, access, offset, size, ranges, lifetime, peer)
        self._region: Region | None = region
        self._peer = peer
        self._expiry = None if lifetime is None else time.monotonic() + lifetime
        self._lock = threading.RLock()  # so that revoke() cannot miss another thread's op
        self._revoking: _core.Op[int] | None = None
        self._node._keep_grant(region, self)

    @property
    def ticket(self) -> bytes:
        """What a peer passes to read and write. It may travel over anything."""
        return self._ticket

    def renew(self, lifetime: float | None) -> None:
        """Gives it a new lifetime from now, or None for no end, under the same ticket.

        If the grant has ended already, this raises RevokedError.
        """
        with self._lock:
            _core.renew(self, lifetime)
            self._expiry = None if lifetime is None else time.monotonic() + lifetime
        self._node._watch_grant(self)

    def revoke(self) -> None:
        """On return, no peer can change the memory through it, and no later read succeeds."""
        if self._node._is_inherited():
            return
        with self._lock:
            self._close()
        self._forget()
        if self._revoking is not None:
            self._revoking.wait()

    def revoke_start(self) -> _core.Op[int]:
        """Like revoke, but returns at once. The memory is safe when the op has ended.

        The op keeps the tensor alive until then, and always succeeds: a cancel only stops it from
        waiting for the peers. Another call gives the same op.
        """
        with self._lock:
            if self._revoking is None:
                self._revoking = _core.revoke_start(self)
        self._forget()
        return self._revoking

    def _forget(self) -> None:
        region, self._region, self._peer = self._region, None, None
        if region is not None:
            self._node._drop_grant(region, self)

    def _has_ended(self, now: float) -> bool:
        with self._lock:  # or it could miss a renewal that came just in time
            if self._expiry is not None and now >= self._expiry:
                return True
        return (peer := self._peer) is not None and has_ended(peer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()


def _discard(groups: dict[Any, set[Any]], key: object, grant: Grant) -> None:
    others = groups.get(key, set())
    others.discard(grant)
    if not others:
        groups.pop(key, None)


class GrantOwner(NodeBase):
    """The part of a node that keeps its grants alive, and so their tensors, until they end."""

    def __init__(self, max_calls: int, max_call_bytes: int, max_receives: int) -> None:
        super().__init__(max_calls, max_call_bytes, max_receives)
        self._grants: dict[Region, set[Grant]] = {}
        self._expiring: set[Grant] = set()
        self._swept_at = 0.0

    def _keep_grant(self, region: Region, grant: Grant) -> None:
        with self._lock:
            self._grants.setdefault(region, set()).add(grant)
            if grant._writer:
                self._writers.setdefault(grant._writer, set()).add(grant)
                self._has_stream_grants = True
            self._watch_grant(grant)

    def _watch_grant(self, grant: Grant) -> None:
        with self._lock:
            if grant._open and (grant._expiry is not None or grant._peer is not None):
                self._expiring.add(grant)
                _core.wake_reaper()
            else:
                self._expiring.discard(grant)

    def _drop_grant(self, region: Region, grant: Grant) -> None:
        with self._lock:
            self._expiring.discard(grant)
            _discard(self._grants, region, grant)
            _discard(self._writers, grant._writer, grant)
            self._has_stream_grants = bool(self._writers)

    def _revoke_grants(self) -> None:
        for grants in list(self._grants.values()):
            for grant in list(grants):
                grant.revoke()

    def _clean_up(self) -> bool:
        """The library ends a grant by itself, but tells nobody, so this looks for the ended ones.

        It only decides when to call revoke(), which keeps the tensor until the grant has drained.
        """
        now = time.monotonic()
        if self._expiring and now - self._swept_at > _SWEEP_EVERY:
            self._swept_at = now
            for grant in list(self._expiring):
                if grant._has_ended(now):
                    grant.revoke()
        return super()._clean_up() or bool(self._expiring)


class Plan(_core.Handle):
    """A list of blocks, plain or strided, checked and merged once. Pass it with any node."""

    def __init__(self, blocks: Rows) -> None:
        _core.plan(self, blocks)


@dataclass(frozen=True)
class TicketInfo:
    """What a ticket allows."""

    size: int
    read: bool
    write: bool


def describe_ticket(ticket: bytes) -> TicketInfo:
    """Reads a ticket, without asking its node whether the grant still stands."""
    size, access = _core.ticket_describe(ticket)
    return TicketInfo(size, bool(access & _READ), bool(access & _WRITE))
