# SPDX-License-Identifier: Apache-2.0
# mypy: disallow-subclassing-any=False
"""A tensor transport for Ray Direct Transport. It needs `pip install tensorrail[ray]`.

    tensorrail.ray.register()

    @ray.remote
    class Actor:
        @ray.method(tensor_transport="tensorrail")
        def make(self):
            return torch.randn(1 << 26)

Ray carries an address and tickets, and the receiver reads the tensors from the actor that has them.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import uuid
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import tensorrail as trl
from tensorrail._base import has_ended

try:
    import ray
    import torch
    from ray.experimental import (
        CommunicatorMetadata,
        TensorTransportManager,
        TensorTransportMetadata,
        register_tensor_transport,
    )
    from ray.experimental.rdt.tensor_transport_manager import FetchRequest
except ImportError as error:
    raise ImportError(
        f"tensorrail.ray needs PyTorch and a recent Ray: pip install 'tensorrail[ray]' ({error})"
    ) from error

__all__ = ["register"]

_NAME = "tensorrail"
_DEVICES = ["cpu", "cuda"]
_POOLED = 1 << 20  # bytes from which a host tensor lands in the node's pool
_ABORTS_KEPT = 4096


@dataclass
class _Offer(TensorTransportMetadata):
    address: str = ""
    tickets: list[bytes] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    failure: str = ""


@dataclass
class _Transfer(CommunicatorMetadata):
    """Tells apart the transfers of one object, so that an abort ends only its own."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class _Reads:
    """The reads of one transfer."""

    def __init__(self) -> None:
        self.ops: list[trl.Op[int]] = []
        self.regions: list[trl.Region] = []

    def cancel(self) -> None:
        for op in self.ops:
            op.cancel()

    def end(self) -> None:
        """When this returns, nothing writes the destinations."""
        self.cancel()
        for region in self.regions:
            region.release()


@dataclass
class _Fetch(FetchRequest):
    reads: _Reads

    def __del__(self) -> None:
        self.reads.end()  # Ray may drop a request without waiting for it


class _Transport(TensorTransportManager):
    """Ray makes one in each process. Its node opens when the first tensor moves."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: trl.Node | None = None
        self._peers: dict[str, trl.Peer] = {}  # by address
        self._offered: dict[str, contextlib.ExitStack] = {}  # by object
        self._running: weakref.WeakValueDictionary[str, _Reads] = weakref.WeakValueDictionary()
        self._aborted: deque[str] = deque(maxlen=_ABORTS_KEPT)  # an abort may precede its transfer

    def _node(self) -> trl.Node:
        with self._lock:
            if self._opened is None:
                host = ray.util.get_node_ip_address()
                self._opened = trl.Node(listen=f"[{host}]:0" if ":" in host else f"{host}:0")
            return self._opened

    def _peer(self, address: str) -> trl.Peer:
        """Does not wait for the connection, so that an abort can end a transfer that does."""
        node = self._node()
        with self._lock:
            peer = self._peers.get(address)
            if peer is None or has_ended(peer):
                self._peers = {key: old for key, old in self._peers.items() if not has_ended(old)}
                peer = self._peers[address] = node.connect(address, wait=False)
            return peer

    def tensor_transport_backend(self) -> str:
        return _NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return _Transfer()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> TensorTransportMetadata:
        offer = _Offer([], "cpu")
        try:
            if rdt_object:
                self._grant(obj_id, [_dense(tensor) for tensor in rdt_object], offer)
        except (trl.Error, RuntimeError) as error:
            # An exception from here crashes a process that is in ray.put, so the receiver raises.
            offer.failure = f"the source could not offer its tensors: {error}"
        return offer

    def _grant(self, obj_id: str, tensors: list[torch.Tensor], offer: _Offer) -> None:
        node = self._node()
        offer.address = node.address
        offer.tensor_meta = [(tensor.shape, tensor.dtype) for tensor in tensors]
        offer.devices = [tensor.device.type for tensor in tensors]
        offer.tensor_device = offer.devices[0]
        with contextlib.ExitStack() as held:
            for tensor in tensors:
                region = held.enter_context(node.register(tensor, read_only=True))
                offer.tickets.append(region.grant().ticket)  # which waits for the current stream
            with self._lock:  # a task that is retried offers its object again
                self._offered.setdefault(obj_id, contextlib.ExitStack()).push(held.pop_all())

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[Any]
    ) -> None:
        with self._lock:
            held = self._offered.pop(obj_id, None)
        if held is not None:
            held.close()

    def _empty(self, shape: Any, dtype: Any, device: str) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device != "cpu" or size < _POOLED:
            return torch.empty(shape, dtype=dtype, device=device)
        # Fresh pages cost more to fault in than to fill. The pool's are reused, and registered.
        return torch.from_dlpack(self._node().alloc(size)).view(dtype).view(shape)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        offer, transfer = tensor_transport_metadata, communicator_metadata
        assert isinstance(offer, _Offer)
        assert isinstance(transfer, _Transfer)
        if offer.failure:
            raise trl.RemoteError(offer.failure)
        tensors = target_buffers or [
            self._empty(shape, dtype, device)
            for (shape, dtype), device in zip(offer.tensor_meta, offer.devices, strict=True)
        ]
        reads = _Reads()
        fetch = _Fetch(obj_id, tensors, reads)
        try:
            for tensor, ticket in zip(tensors, offer.tickets, strict=True):
                peer = self._peer(offer.address)
                # Unlike register, as_tensor refuses a transposed target, which would be scrambled.
                reads.regions.append(peer.node.register(trl.as_tensor(tensor)))
                # Ray has the deadline: it aborts, or stops waiting.
                reads.ops.append(peer.read(reads.regions[-1], ticket, timeout=math.inf))
        except BaseException:
            reads.end()
            raise
        with self._lock:
            self._running[transfer.id] = reads
            if transfer.id in self._aborted:
                reads.cancel()
        return fetch

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        assert isinstance(fetch_request, _Fetch)
        deadline = time.monotonic() + (timeout if timeout >= 0 else math.inf)
        try:
            for op in fetch_request.reads.ops:
                op.wait(timeout=max(deadline - time.monotonic(), 0))
        except trl.CancelledError:
            raise trl.AbortedError(
                f"Ray aborted the transfer of object {fetch_request.obj_id}; if it was only slow, "
                "raise RAY_rdt_fetch_fail_timeout_milliseconds"
            ) from None
        finally:
            fetch_request.reads.end()
        return list(fetch_request.tensors)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        return self.wait_fetch_complete(
            self.fetch_multiple_tensors(
                obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
            )
        )

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise NotImplementedError("the transport is one-sided: the receiver reads")

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        assert isinstance(communicator_metadata, _Transfer)
        with self._lock:
            self._aborted.append(communicator_metadata.id)
            if reads := self._running.get(communicator_metadata.id):
                reads.cancel()


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory if that is its values in order, or else a copy."""
    if tensor.is_nested or tensor.layout != torch.strided or tensor.device.type not in _DEVICES:
        raise trl.InvalidError(
            f"one has the layout {tensor.layout} on {tensor.device}; give dense ones on cpu or cuda"
        )
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def register() -> None:
    """Makes `tensor_transport="tensorrail"` available, for PyTorch tensors on the host or a GPU.

    Call it before defining actors that use it, in the process that creates them. Calling it again
    does nothing. Each process opens one node on its Ray node's address, and takes its rails and
    settings from the TENSORRAIL_ variables.
    """
    try:
        register_tensor_transport(_NAME, _DEVICES, _Transport, torch.Tensor)
    except ValueError as error:
        # Ray also registers it in an actor, on behalf of the actor's creator.
        if "already registered" not in str(error):
            raise
