# SPDX-License-Identifier: Apache-2.0
"""Peers and channels. Their posting methods are in the extension."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from . import _core, _cuda, _frameworks, _info, _observe
from ._base import NodeBase
from ._errors import Error, InvalidError
from ._reply import Reply, as_tensors

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

    from ._memory import TensorLike
    from ._node import Node


class Channel(_core.Channel):
    """Ordered, tagged messages with a peer, from Peer.channel.

    If you drop it, its unread messages wait for the next Peer.channel of that id.
    """

    def close(self) -> None:
        """Cancels its ops and drops its unread messages."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Receiver:
    """The receiving half of the rendezvous: from a peer, or from the node itself."""

    def _rendezvous_ends(self) -> tuple[_core.Handle, _core.Peer | None]:
        raise NotImplementedError

    def recv(
        self,
        key: str,
        step: int = 0,
        out: TensorLike | None = None,
        timeout: float | None = None,
        *,
        device: object = "cpu",
        checksum: bool = False,
        stream: _cuda.Stream = None,
    ) -> _core.Op[_core.Tensor]:
        """Takes the oldest value that was sent under `key` and `step`, or waits for one.

        It lands at the start of `out`, or else in the node's pool on `device`. The op gives a
        Tensor with the sender's dtype and shape. If the dtype or shape of `out` would scramble the
        value, the op raises InvalidError and the value stays.
        """
        outs = [None if out is None else _core.as_tensor(out)]
        return self._receive([key], True, step, outs, timeout, device, checksum, stream)

    def recv_many(
        self,
        keys: Sequence[str],
        step: int = 0,
        out: Sequence[TensorLike | None] | None = None,
        timeout: float | None = None,
        *,
        device: object = "cpu",
        checksum: bool = False,
        stream: _cuda.Stream = None,
    ) -> _core.Op[list[_core.Tensor]]:
        """Like recv, for many keys in one op. If it fails, Error.partial has what did arrive."""
        if isinstance(keys, str):
            raise TypeError("keys takes a list; recv takes a single key")
        if out is None:
            out = [None] * len(keys)
        if len(out) != len(keys):
            raise InvalidError(f"there are {len(keys)} keys, but out has {len(out)} tensors")
        outs = [None if tensor is None else _core.as_tensor(tensor) for tensor in out]
        return self._receive(keys, False, step, outs, timeout, device, checksum, stream)

    def _receive(
        self,
        keys: Sequence[str],
        single: bool,
        step: int,
        outs: list[_core.Tensor | None],
        timeout: float | None,
        device: object,
        checksum: bool,
        stream: _cuda.Stream,
    ) -> _core.Op[Any]:
        given = [out for out in outs if out is not None]
        _frameworks.mark_written(given)
        handle = _cuda.stream_for(given, stream)
        service, peer = self._rendezvous_ends()
        place = _cuda.device_name(device)
        return _core.rendezvous_recv(
            service, peer, step, tuple(keys), tuple(outs), single, place, timeout, checksum, handle
        )


class Peer(_core.Peer, Receiver):
    """A connection to one incarnation of another node, from Node.connect or Node.accept.

    One that this node dialled is disconnected when nothing refers to it any more. Its ops and
    channels refer to it.
    """

    _node: NodeBase
    _address: str | None = None  # that Node.connect dialled
    _place: object = None  # what outlasts a restart: its HOST:PORT, or its task in a cluster

    @property
    def node(self) -> Node:
        """The node at this end."""
        return cast("Node", self._node)

    @property
    def id(self) -> int:
        """A number for the connection that this node never uses again."""
        return _core.peer_identity(self)[0]

    @property
    def incarnation(self) -> int:
        """That of the node at the other end, or 0 until it has answered."""
        return _core.peer_identity(self)[1]

    @property
    def connected(self) -> bool:
        """Whether the connection is up now."""
        try:
            self.wait_connected(0)
        except Error:
            return False
        return True

    def wait_connected(self, timeout: float | None = None) -> None:
        """Returns if the connection is up, and raises why if it has ended."""
        _core.peer_wait(self, timeout)

    def rails(self) -> list[_info.RailInfo]:
        """The state and totals of each of the node's rails with this peer."""
        return _info.rails_of(self)

    def stats(self, rail: str | None = None) -> _observe.Stats:
        """The counters of this connection, on one rail or on all."""
        return _observe.stats_of(self, self._node, rail)

    def channel(self, id: int = 0) -> Channel:
        """Opens a channel. The peer opens the same id, earlier or later."""
        channel = Channel()
        _core.channel_open(channel, self, id)
        return channel

    def call(
        self,
        method: str,
        body: Buffer = b"",
        attachments: Iterable[TensorLike] = (),
        timeout: float | None = None,
        *,
        device: object = "cpu",
        checksum: bool = False,
        stream: _cuda.Stream = None,
    ) -> _core.Op[Reply]:
        """Calls a method that the peer serves. The reply's attachments land on `device`.

        It leaves after the work queued on `stream` if an attachment, or any of this node's grants,
        is in GPU or pinned memory.
        """
        tensors = as_tensors(attachments)
        handle = _cuda.stream_for(tensors, stream, self._node)
        service, place = self._node._rpc_service(), _cuda.device_name(device)
        return _core.call(method, body, service, self, tensors, place, timeout, checksum, handle)

    def _rendezvous_ends(self) -> tuple[_core.Handle, _core.Peer | None]:
        return self._node._rendezvous_service(), self

    def close(self) -> None:
        """Gives messages already sent a moment to arrive, then ends the connection and its ops."""
        _core.disconnect(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Peer) and other._node is self._node and other.id == self.id

    def __hash__(self) -> int:
        return hash((self._node, self.id))

    def __repr__(self) -> str:
        return f"<tensorrail.Peer {self.id}>"


def find_peer(node: NodeBase, id: int) -> Peer:
    peer = Peer()
    _core.peer_find(peer, node, id)
    return peer
