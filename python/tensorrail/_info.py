# SPDX-License-Identifier: Apache-2.0
"""What the machine has: rails, GPUs, topology, and the files that came with the package."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from . import _core
from ._errors import UnsupportedError

_State = Literal["unusable", "standby", "down", "active"]


@dataclass(frozen=True)
class RailInfo:
    """A rail of a node, or of one of its connections. Bytes are those of this side's ops."""

    name: str
    state: _State
    detail: str
    reason: str  # why it is unusable, down or not in use
    bytes_sent: int
    bytes_received: int
    bytes_staged: int
    staging_reason: str
    resets: int
    speed_mbps: int  # 0 if unknown
    numa_node: int  # -1 if unknown
    guid: int
    pci_path: str


def rails_of(owner: _core.Node | _core.Peer) -> list[RailInfo]:
    return [RailInfo(*fields) for fields in _core.rails(owner)]


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU."""

    device: str  # "cuda:0"
    model: str
    memory: int  # bytes
    pci: str
    detail: str


def devices() -> list[DeviceInfo]:
    """The GPUs; none if there is no driver. This loads the driver."""
    try:
        return [DeviceInfo(*fields) for fields in _core.devices()]
    except UnsupportedError:
        return []


@dataclass(frozen=True)
class NicPlace:
    """A NIC's place among the multi-rail devices."""

    group: int
    rank: int  # in the group; equal ranks pair up across like hosts
    numa_node: int  # -1 if unknown
    gpus: list[str]  # the PCI addresses of the GPUs that use the group


class Topology(_core.Handle):
    """Which NICs are near which GPUs, on this machine or in a file from `lstopo --whole-io`."""

    def __init__(self, xml_file: str | os.PathLike[str] | None = None) -> None:
        self._gpus = _core.topology_open(self, None if xml_file is None else os.fsencode(xml_file))

    @property
    def gpus(self) -> list[str]:
        """Their PCI addresses, in the order of the PCI tree, which need not be CUDA's."""
        return list(self._gpus)

    def place(self, nics: Sequence[str]) -> list[NicPlace]:
        """Groups NICs, given as PCI addresses or as RailInfo.pci_path."""
        return [
            NicPlace(group, rank, numa, [gpu for i, gpu in enumerate(self._gpus) if mask >> i & 1])
            for group, rank, numa, mask in _core.topology_place(self, tuple(nics))
        ]

    def draw(self, nics: Sequence[str] = (), names: Sequence[str] | None = None) -> str:
        """The tree of GPUs and of these NICs, as lines of text."""
        return _core.topology_draw(self, tuple(nics), tuple(nics if names is None else names))


def packaged(name: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(_core.__file__)), name)


def nccl_plugin_path() -> str:
    """The file of the NCCL plugin that came with the package."""
    return packaged("libnccl-net-tensorrail.so")
