# SPDX-License-Identifier: Apache-2.0
"""Which run each of a node's models came from, so that a pull can tell when a trainer restarts.

A version number means something only within its run: a trainer that resumes from a checkpoint
publishes the same numbers again, with other weights.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorrail as trl

from ._service import DEFAULT_NAME

_MODELS_KEPT = 1024
_DIAL_TIMEOUT = 1.0


class _Rank(NamedTuple):
    run: int
    incarnation: int
    address: str | None  # as it was dialled
    place: object

    def is_connected(self, node: trl.Node) -> bool:
        return any(peer.incarnation == self.incarnation for peer in node.peers())

    def has_gone(self, node: trl.Node) -> bool:
        """This node may just have hung up, so it dials again."""
        if self.is_connected(node):
            return False
        if self.address is None:
            return True
        try:
            with node.connect(self.address, _DIAL_TIMEOUT) as peer:
                return peer.incarnation != self.incarnation
        except trl.DeadlineError:
            return False
        except trl.Error:
            return True


class Origin(NamedTuple):
    """Where a model's last version came from."""

    version: int
    ranks: list[_Rank]

    def runs(self, peers: Sequence[trl.Peer]) -> list[int]:
        """For each peer its run, if each is one of the ranks or has taken one's address.

        Otherwise there are none: any other peer may be a relay that is merely behind.
        """
        same = {rank.incarnation: rank for rank in self.ranks}
        placed = {rank.place: rank for rank in self.ranks if rank.place}
        runs = []
        for peer in peers:
            rank = same.get(peer.incarnation)
            if not rank:
                rank = placed.get(peer._place) if peer.incarnation else None
                if not rank or rank.is_connected(peer.node):
                    return []
            runs.append(rank.run)
        return runs

    def is_from(self, peers: Sequence[trl.Peer]) -> bool:
        return {peer.incarnation for peer in peers} == {rank.incarnation for rank in self.ranks}

    def has_partly_restarted(self, peers: Sequence[trl.Peer]) -> bool:
        old = {rank.incarnation for rank in self.ranks}
        return len({peer.incarnation in old for peer in peers}) == 2 and bool(self.runs(peers))

    def has_gone(self, node: trl.Node) -> bool:
        """One rank tells, since dialling each could take long."""
        lost = [rank for rank in self.ranks if not rank.is_connected(node)]
        return bool(lost) and lost[0].has_gone(node)


# For each node, by a published name and the memory that took it.
_pulled: weakref.WeakKeyDictionary[trl.Node, dict[tuple[str, Hashable], Origin]]
_pulled = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def record(
    peers: Sequence[trl.Peer], name: str | None, model: Hashable, version: int, runs: Sequence[int]
) -> None:
    key = name or DEFAULT_NAME, model
    ranks = [
        _Rank(run, peer.incarnation, peer._address, peer._place)
        for peer, run in zip(peers, runs, strict=True)
    ]
    with _lock:
        models = _pulled.setdefault(peers[0].node, {})
        models.pop(key, None)
        models[key] = Origin(version, ranks)
        if len(models) > _MODELS_KEPT:
            del models[next(iter(models))]


def origin(node: trl.Node, name: str | None, model: Hashable) -> Origin | None:
    with _lock:
        return _pulled.get(node, {}).get((name or DEFAULT_NAME, model))
