# SPDX-License-Identifier: Apache-2.0
"""The part of a node that the modules below Node use, so that none of them imports it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from . import _core
from ._errors import Error, PendingError

Writer = tuple[int, Callable[[int], int]]  # a GPU or -1 for all, and what gives its current stream


def has_ended(peer: _core.Peer) -> bool:
    """A peer that is still connecting has not."""
    try:
        _core.peer_wait(peer, 0)
    except Error as error:
        return not isinstance(error, PendingError)
    return False


class NodeBase(_core.Node):
    """A node's lock, and the services that it opens on first use."""

    def __init__(self, max_calls: int, max_call_bytes: int, max_receives: int) -> None:
        self._rpc_limits = max_calls, max_call_bytes
        self._max_receives = max_receives
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._rendezvous, self._rpc = _core.Handle(), _core.Handle()
        # The grants on memory that a CUDA stream may be writing.
        self._writers: dict[Writer, set[_core.Handle]] = {}
        self._on_close: set[Callable[[], None]] = set()

    @property
    def closed(self) -> bool:
        """Whether close() has been called."""
        return not self._open

    def close(self) -> None:
        raise NotImplementedError

    def _clean_up(self) -> bool:
        """Frees what ended ops held, and says whether the reaper should call again."""
        return bool(self._reap())

    def _is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the node."""
        return self._pid != os.getpid()

    def _rendezvous_service(self) -> _core.Handle:
        if not self._rendezvous._open:
            _core.check_node(self)
            with self._lock:
                if not self._rendezvous._open:
                    _core.rendezvous_open(self._rendezvous, self, self._max_receives)
        return self._rendezvous

    def _rpc_service(self) -> _core.Handle:
        if not self._rpc._open:
            _core.check_node(self)
            with self._lock:
                if not self._rpc._open:
                    _core.rpc_open(self._rpc, self, *self._rpc_limits)
        return self._rpc
