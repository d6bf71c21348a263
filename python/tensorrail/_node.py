# SPDX-License-Identifier: Apache-2.0
"""The node, which owns everything else."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, SupportsIndex

from . import _core, _cuda, _dtypes, _info, _observe
from ._call import Handler
from ._errors import DeadlineError, InvalidError, PeerLostError, PendingError
from ._memory import GrantOwner, Region
from ._peer import Peer, Receiver, find_peer
from ._reaper import reaper
from ._server import Server

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._memory import TensorLike

Settings = Mapping[str, str | float | bool] | str | None


@dataclass(frozen=True)
class Notification:
    """What a peer passed as `notify`. Node.peer(peer_id) gives that peer."""

    payload: bytes
    peer_id: int


def settings_text(settings: Settings, advertise: str | None) -> str:
    """As the library reads them."""
    words = [settings] if isinstance(settings, str) else []
    named = {} if settings is None or isinstance(settings, str) else dict(settings)
    if advertise is not None:
        named["advertise"] = advertise
    for name, value in named.items():
        number = f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else None
        word = f"{name}={number or (int(value) if isinstance(value, bool) else value)}"
        if len(word.replace(",", " ").split()) > 1:
            raise InvalidError(f"the setting {word!r} holds a space or a comma")
        words.append(word)
    return " ".join(words)


class Node(GrantOwner, Receiver):
    """One endpoint, usually one for each process. It stays open until close(), or the exit.

    listen: "HOST:PORT" or "INTERFACE:PORT"; by default loopback, on any port.
    advertise: the "HOST" or "HOST:PORT" that others dial, as behind NAT. With no `listen`, the
        node then listens on every interface. By default TENSORRAIL_ADVERTISE.
    rails: "auto", or a list of shm, tcp[:INTERFACE], verbs[:DEVICE[:PORT]] and
        ofi[:PROVIDER[:DOMAIN]]. By default TENSORRAIL_RAILS, or else "auto".
    secret: takes the place of the token in the address. By default TENSORRAIL_SECRET.
    settings: such as {"timeout": 5, "checksum": True}, over the TENSORRAIL_ variables.
    near: a GPU. Only the NICs nearest it are used, and those that `rails` names one by one.
    start: if false, peers and their calls wait for start(), so that methods can be added first.
    handlers: the most RPC handlers that run at once, not counting coroutines.
    max_calls, max_call_bytes: limits on the calls in progress here; 4096 and 16 GiB by default.
        A caller under its share is let in, up to twice as much in all.
    max_receives: the receives that one peer may have waiting here; 262144 by default.
    """

    _cluster: _core.Handle | None = None  # Cluster.open sets it before __init__ runs

    def __init__(
        self,
        listen: str | None = None,
        rails: str | Sequence[str] | None = None,
        *,
        advertise: str | None = None,
        secret: str | None = None,
        settings: Settings = None,
        near: object = None,
        start: bool = True,
        handlers: int = 16,
        max_calls: int | None = None,
        max_call_bytes: int | None = None,
        max_receives: int | None = None,
    ) -> None:
        limits = handlers, max_calls, max_call_bytes, max_receives
        if any(limit is not None and operator.index(limit) < 1 for limit in limits):
            raise InvalidError("handlers and the max_ limits must be at least 1")
        super().__init__(max_calls or 0, max_call_bytes or 0, max_receives or 0)
        self._handlers = handlers
        self._started = False
        self._trace: bytes | None = None
        self._server: Server | None = None
        self._arenas: dict[int, _core.Tensor] = {}
        self._before_close: list[Callable[[], None]] = []  # run while it still serves its peers

        _observe.warn_of_unknown_variables()
        reaper.start()
        self._address, self._incarnation = _core.node_open(
            self,
            self._cluster,
            listen,
            rails if rails is None or isinstance(rails, str) else ",".join(rails),
            secret,
            settings_text(settings, advertise),
            None if near is None else _cuda.device_name(near),
        )
        reaper.nodes.add(self)
        try:
            if start:
                self.start()
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        """What a peer passes to connect. Whoever has it may connect."""
        return self._address

    @property
    def incarnation(self) -> int:
        """A random number that tells this node from any other, and from its own next start."""
        return self._incarnation

    def start(self) -> None:
        """Begins to serve peers, if the node was made with start=False."""
        with self._lock:
            # An abort spreads only through nodes whose rendezvous is open.
            self._rendezvous_service()
            self._started = True
            if self._server:
                _core.rpc_start(self._rpc)

    def close(self) -> None:
        """Ends every op, call, grant and connection. On return no peer can touch any memory."""
        if self._is_inherited():
            return
        try:
            for finish in self._before_close:
                finish()
            self._end_trace()
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        with self._lock:
            server, rpc, rendezvous = self._server, self._rpc, self._rendezvous
            self._server = None
            rpc._close()
            rendezvous._close()
            # A handle refers to its node in a way that the collector cannot see.
            self._rendezvous, self._rpc = _core.Handle(), _core.Handle()
            self._close()
            if self._cluster is not None:
                self._cluster._close()
        reaper.nodes.discard(self)
        self._reap()
        if server:
            server.close()
        self._revoke_grants()
        self._arenas.clear()
        for wake in list(self._on_close):
            wake()
        reaper.flush_log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = self._address.partition("/")[0]  # the token is a secret
        return f"<tensorrail.Node {'closed' if self.closed else place}>"

    # Seeing what it does

    def rails(self) -> list[_info.RailInfo]:
        """Each rail's state on this machine and its totals, best first, unusable ones included."""
        return _info.rails_of(self)

    def stats(self, rail: str | None = None) -> _observe.Stats:
        """The counters of one rail or of all, with those of peers that have left."""
        return _observe.stats_of(self, self, rail)

    def metrics(self, *, peers: bool = True) -> str:
        """The counters of every rail, and of every peer, in Prometheus' text format."""
        return _core.metrics(self, peers)

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str], capacity: int = 65536) -> Iterator[None]:
        """Writes the last `capacity` ops that end inside the `with` to a file for Perfetto."""
        name = os.path.abspath(os.fsencode(path))
        _core.check_node(self)
        with self._lock:
            if self._trace:
                raise InvalidError("the node is being traced already")
            open(name, "ab").close()  # a bad path should fail before the work, not after it
            _core.trace_start(self, capacity)
            self._trace = name
        try:
            yield
        finally:
            self._end_trace()

    def _end_trace(self) -> None:
        name, self._trace = self._trace, None
        if name and not self._is_inherited():
            _core.trace_stop(self, name)

    # Peers

    def connect(self, address: str, timeout: float | None = None, *, wait: bool = True) -> Peer:
        """Makes a new connection. With wait=False it returns at once, and ops may be posted."""
        peer = Peer()
        _core.connect(peer, self, address, timeout)
        peer._address, peer._place = address, address.partition("/")[0]
        try:
            if wait:
                peer.wait_connected()
        except PeerLostError:
            # One that has come and gone already was connected, and may have left messages.
            if not peer.incarnation:
                raise
        except BaseException:
            peer.close()
            raise
        return peer

    def accept(self, timeout: float | None = None) -> Peer:
        """The next peer that has connected. Peers are served whether or not they are accepted."""
        peer = Peer()
        if not _core.accept(peer, self, timeout):
            raise DeadlineError("no peer has connected in time")
        return peer

    async def accept_async(self, timeout: float | None = None) -> Peer:
        """Like accept, for asyncio."""
        from . import _aio

        return await _aio.take(self, _core.accept_fd(self), self.accept, timeout)

    def peer(self, id: int) -> Peer:
        """The connected peer that has this id."""
        return find_peer(self, id)

    def peers(self) -> list[Peer]:
        """The peers that are connected now, whichever side dialled."""
        peers = []
        for id in _core.peer_ids(self):
            with contextlib.suppress(PeerLostError):
                peers.append(self.peer(id))
        return peers

    def next_notification(
        self, timeout: float | None = None, *, topic: int | str = 0
    ) -> Notification:
        """Takes the topic's oldest notification from any peer, or raises DeadlineError."""
        found = _core.next_notification(self, timeout, topic)
        if found is None:
            raise DeadlineError("no notification has come in time")
        return Notification(*found)

    def poll_notification(self, *, topic: int | str = 0) -> Notification | None:
        """Like next_notification, but if there is none, it returns None at once."""
        found = _core.next_notification(self, 0, topic)
        return None if found is None else Notification(*found)

    async def next_notification_async(
        self, timeout: float | None = None, *, topic: int | str = 0
    ) -> Notification:
        """Like next_notification, for asyncio."""
        from . import _aio

        attempt = functools.partial(self.next_notification, topic=topic)
        return await _aio.take(self, _core.notification_fd(self, topic), attempt, timeout)

    # Memory

    def register(
        self,
        tensor: TensorLike | int,
        size: int | None = None,
        *,
        device: object = None,
        owner: object = None,
        read_only: bool = False,
        pin: bool = True,
    ) -> Region:
        """Makes a tensor, a PyTorch storage or an address usable by ops and grants, without a copy.

        The tensor may be any permuted view of a dense buffer; offsets are in the memory's order.
        An address needs its `size`, and must stay mapped until the region is released. The region
        keeps `owner` alive for that. If you name a `device`, the address must be on it.

        A tensor that is read-only gives a region that is. With pin=False its pages are never
        locked, and RDMA rails stage it. Registering can be slow, so keep the region.
        """
        return Region(self, tensor, read_only, pin, size, device, owner)

    def alloc(
        self, shape: int | Sequence[int], dtype: object = "uint8", device: object = "cpu"
    ) -> _core.Tensor:
        """An uninitialised tensor from the node's pools, which is cheap to register.

        Peers on the same host map such memory, which is their fastest path.
        """
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        code, bits, lanes = *_dtypes.code_of(dtype), _dtypes.lanes_of(dtype)
        return _core.alloc(self, sizes, code, bits, lanes, _cuda.device_name(device))

    def add_arena(self, memory: TensorLike | int, size: int | None = None) -> None:
        """Registers a tensor, or `size` bytes at an address, so that its parts register cheaply."""
        if isinstance(memory, int) and size is not None:
            _core.arena_add(self, memory, size, False)
        elif not isinstance(memory, int) and size is None:
            tensor = _core.as_dense(memory)
            _core.arena_add(self, tensor.address, tensor.nbytes, tensor.read_only)
            self._arenas[tensor.address] = tensor
        else:
            raise TypeError("add_arena takes a tensor, or an address and a size")

    def remove_arena(self, memory: TensorLike | int) -> None:
        """Ends every grant and op inside the arena. Call it before the memory is freed."""
        address = memory if isinstance(memory, int) else _core.as_dense(memory).address
        _core.arena_remove(self, address)
        self._arenas.pop(address, None)

    # Rendezvous

    def _rendezvous_ends(self) -> tuple[_core.Handle, _core.Peer | None]:
        return self._rendezvous_service(), None

    def send(
        self,
        key: str,
        tensor: TensorLike | None,
        step: SupportsIndex = 0,
        timeout: float | None = None,
        *,
        checksum: bool = False,
        stream: _cuda.Stream = None,
    ) -> _core.Op[int]:
        """Offers a tensor to whoever receives `key` in `step`, and returns at once.

        The op ends when a receiver has it; don't change the tensor until then. At the op's
        deadline it is withdrawn, and the receive that would have got it raises CancelledError.
        None sends a dead value, as for a branch that was not taken.
        """
        view = None if tensor is None else _core.as_tensor(tensor)
        handle = _cuda.stream_for([] if view is None else [view], stream, self)
        service = self._rendezvous_service()
        return _core.rendezvous_send(service, step, key, view, timeout, checksum, handle)

    def abort_step(self, step: int, reason: str = "") -> None:
        """Fails the step's present and later ops with AbortedError, on all connected nodes."""
        _core.rendezvous_abort(self._rendezvous_service(), step, reason)

    def end_step(self, step: int) -> None:
        """Frees all that the step holds on this node. Its ops, later ones too, get AbortedError."""
        _core.rendezvous_end(self._rendezvous_service(), step)
        self._reap()

    # RPC

    def serve(self, method: str, handler: Handler, *, device: object = "cpu") -> None:
        """Answers calls to `method` with handler(call), whose attachments land on `device`.

        The handler returns a Reply, bytes or None. An exception reaches the caller as RemoteError.
        A plain function runs on a pool of threads. A coroutine runs on the event loop that is
        running now, or else on the node's own, and is cancelled if its caller gives up.
        """
        if not callable(handler):
            raise TypeError(f"the handler must be callable, and {type(handler).__name__} is not")
        service = self._rpc_service()
        with self._lock:
            self._server = self._server or Server(service, self._handlers)
            self._server.add(method, handler, _cuda.device_name(device))
            if self._started:
                _core.rpc_start(service)

    def drain(self, timeout: float | None = None) -> None:
        """Refuses new calls, and waits until those in progress have their replies."""
        try:
            _core.rpc_drain(self._rpc_service(), timeout)
        except PendingError as error:
            raise DeadlineError(str(error)) from None
