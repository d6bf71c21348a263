# SPDX-License-Identifier: Apache-2.0
"""Where a server's weights come from, as its operator wrote it, and the connections to there."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from .. import InvalidError, Node, Peer, _core, weights


@dataclasses.dataclass
class Origin:
    """address: of `tensorrail serve` or a publisher, or a list with one for each of a trainer's
        ranks. By default those in TENSORRAIL_ADDRESS, with spaces between them.
    name: the published name, if there are several.
    timeout: seconds for a connection, for the version to be published, and for each read.
    """

    address: str | list[str] | None = dataclasses.field(default=None, repr=False)
    name: str | None = None
    timeout: float = 300

    def __post_init__(self) -> None:
        given = self.address or os.environ.get("TENSORRAIL_ADDRESS", "")
        self.addresses = given.split() if isinstance(given, str) else given
        if not isinstance(self.addresses, list) or not all(
            isinstance(address, str) for address in self.addresses
        ):
            raise InvalidError('"address" must be a string, or a list of strings')
        if not self.addresses:
            raise InvalidError('the weights have no source: give "address" or TENSORRAIL_ADDRESS')
        if not isinstance(self.timeout, int | float | None):
            raise InvalidError(f'"timeout" must be a number of seconds, not {self.timeout!r}')
        self.timeout = _core.seconds(self.timeout, Origin.timeout)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Origin:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(options.keys() - known):
            raise InvalidError(f"Tensorrail has no option {unknown[0]!r}; it has {known}")
        return cls(**options)


class Connections:
    """A node of its own, connected to every address of an origin."""

    def __init__(self, origin: Origin, near: object = None) -> None:
        self._origin = origin
        self._node = Node(near=near)
        self._peers: dict[str, Peer] = {}

    def connect(self) -> list[Peer]:
        """Dials those that are not connected, so a trainer may restart at its old address."""
        for address in self._origin.addresses:
            if address not in self._peers or not self._peers[address].connected:
                self._peers[address] = self._node.connect(address, self._origin.timeout, wait=False)
        for peer in self._peers.values():
            peer.wait_connected()
        return list(self._peers.values())

    def open(self, version: int | None = None) -> weights.Source:
        name, timeout = self._origin.name, self._origin.timeout
        return weights.open(self.connect(), name=name, version=version, timeout=timeout)

    def close(self) -> None:
        self._node.close()
