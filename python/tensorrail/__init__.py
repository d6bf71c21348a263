# SPDX-License-Identifier: Apache-2.0
"""Moves tensors between the GPU or host memory of processes, over RDMA, TCP and shared memory.

A tensor is any contiguous object with DLPack or the buffer protocol. Start with Node.
A timeout is seconds, from 0 to math.inf, or None for the call's default.
"""

import importlib as _importlib
import typing as _typing

from . import _core, _hooks
from ._call import Call
from ._cluster import Cluster, Task
from ._config import get_include
from ._core import Op, Tensor, as_tensor
from ._errors import (
    AbortedError,
    AccessError,
    AuthError,
    CancelledError,
    ChecksumError,
    ConnectError,
    DeadlineError,
    DeviceError,
    Error,
    FaultError,
    ForkedError,
    InvalidError,
    LimitError,
    NoMethodError,
    OutOfMemoryError,
    OverloadedError,
    PeerLostError,
    PendingError,
    ProtocolError,
    RangeError,
    RemoteError,
    RevokedError,
    StaleError,
    StoppedError,
    TooBigError,
    UnsupportedError,
)
from ._info import DeviceInfo, NicPlace, RailInfo, Topology, devices, nccl_plugin_path
from ._memory import Grant, Plan, Region, TicketInfo, describe_ticket
from ._node import Node, Notification
from ._observe import Setting, Stats, settings
from ._peer import Channel, Peer
from ._reply import Reply
from ._wait import ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION, wait

_hooks.install()

__version__: str = _core.version

__all__ = [
    "ALL_COMPLETED", "FIRST_COMPLETED", "FIRST_EXCEPTION",
    "AbortedError", "AccessError", "AuthError", "Call", "CancelledError", "Channel",
    "ChecksumError", "Cluster", "ConnectError", "DeadlineError", "DeviceError", "DeviceInfo",
    "Error", "FaultError", "ForkedError", "Grant", "InvalidError", "LimitError", "NicPlace",
    "NoMethodError", "Node", "Notification", "Op", "OutOfMemoryError", "OverloadedError", "Peer",
    "PeerLostError", "PendingError", "Plan", "ProtocolError", "RailInfo", "RangeError", "Region",
    "RemoteError", "Reply", "RevokedError", "Setting", "StaleError", "Stats", "StoppedError",
    "Task", "Tensor", "TicketInfo", "TooBigError", "Topology", "UnsupportedError", "as_tensor",
    "describe_ticket", "devices", "get_include", "nccl_plugin_path", "settings", "wait",
]  # fmt: skip

# Tracebacks and pickles then use the public names.
for _name in __all__:
    if isinstance(globals()[_name], type) and issubclass(globals()[_name], Error):
        globals()[_name].__module__ = __name__

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The submodules load on first use, since some import their frameworks."""
        if name in ("distributed", "ray", "weights"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
