# SPDX-License-Identifier: Apache-2.0
"""The versions that a node has under one name, in at most two snapshots.

A frozen reader cannot be told from a slow one without waiting, so a snapshot is never waited for.
Its pulls are cut off, after which none can be confirmed, and the revoke ends in the background.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref

import tensorrail as trl
from tensorrail import _model

from . import _service
from ._snapshot import Options, Snapshot
from ._survey import Parts

_ALL = 2**64 - 1  # as the last version to retire, it makes that a withdrawal
_REVOKE = 0.005  # seconds; far longer than one takes if no peer is in its way


class Offers:
    def __init__(self, node: trl.Node, name: str) -> None:
        self.lock = threading.Lock()  # of publish and withdraw
        self._node, self._name = node, name
        self._service = _service.of(node)
        self._models = self._service.handle
        self._offered: dict[int, Snapshot] = {}  # the older first
        # The op that retires these keeps them alive.
        self._withdrawn: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()
        self._idle: Snapshot | None = None  # of the last version, if that had copy=False
        self._in_the_way: float | None = None  # since when the older has cost other pulls theirs

    def _check_successor(self, version: int) -> None:
        latest = max(self._offered, default=-1)
        if latest >= 0 and self._offered[latest].check:
            raise trl.InvalidError(
                f"version {latest} of {self._name!r} was published with copy=False and is still "
                "being offered; call withdraw() before you change its tensors or publish again"
            )
        if version <= latest:
            raise trl.InvalidError(
                f"{self._name!r} is at version {latest}, so {version} is not newer; give a higher "
                "one, or to go back call withdraw() first, on every rank"
            )

    def _is_read(self, version: int) -> bool:
        return _model.readers(self._models, self._name, version) > 0

    def _gives_way(self, version: int, timeout: float) -> int | None:
        """The version whose snapshot this one takes, or None if it gets a new one."""
        if version in self._withdrawn:
            return version
        if withdrawn := sorted(self._withdrawn, key=self._is_read):
            full = len(withdrawn) + len(self._offered) > 1
            return withdrawn[0] if full or not self._is_read(withdrawn[0]) else None
        if len(self._offered) < 2:
            return None
        # The pulls that began first go on, so that some finish however fast the trainer is.
        older, newer = self._offered
        if self._is_read(older):
            if not self._is_read(newer):
                return newer
            self._in_the_way = self._in_the_way or time.monotonic()
            if time.monotonic() - self._in_the_way < timeout:
                return newer
        self._in_the_way = None
        return older

    def _spare(self, old: int | None) -> Snapshot:
        snapshot = None if old is None else self._offered.get(old) or self._withdrawn.get(old)
        if old is None or snapshot is None:
            idle, self._idle = self._idle, None
            return idle or Snapshot(self._node)
        _model.cut_off(self._models, self._name, old)
        # Releasing a region would wait for its revoke.
        _model.retire(self._models, self._name, old, old, math.inf, tuple(snapshot.regions))
        self._offered.pop(old, None)
        self._withdrawn.pop(old, None)
        return snapshot

    def add(
        self,
        version: int,
        job: int,
        tensors: Parts,
        buffers: Parts,
        options: Options,
        timeout: float,
    ) -> None:
        self._check_successor(version)
        old = self._gives_way(version, timeout)
        if old is not None and old == max(self._offered, default=None):
            self._offered[old].validate(tensors, buffers, options)  # a refusal must not cost it
        snapshot = self._spare(old)
        snapshot.take(tensors, buffers, options)
        manifest, regions = snapshot.manifest, tuple(snapshot.regions)
        self._offered[version] = snapshot  # first, so that Ctrl-C cannot free what is on offer
        try:
            _model.publish(
                self._models, self._name, version, manifest, regions, snapshot.check, job
            )
        except trl.Error:
            self._offered.pop(version).release()
            raise

    def withdraw(self, timeout: float, waits: bool) -> None:
        """It always waits if the model's own tensors are lent."""
        snapshots = dict(self._withdrawn.items()) | self._offered
        waits |= any(snapshot.check for snapshot in snapshots.values())
        op = _model.retire(self._models, self._name, 0, _ALL, timeout, snapshots)
        try:
            self._withdrawn.update(snapshots)
            self._offered, self._in_the_way = {}, None
            self._service.withdrawals[self._name] = op
            if waits:
                op.wait()
            elif not any(map(self._is_read, snapshots)):
                with contextlib.suppress(trl.PendingError):
                    op.wait(_REVOKE)
        finally:
            if waits:
                op.cancel()  # after Ctrl-C, this cuts the pulls off
                op.wait()
            if op.done():
                self._withdrawn.clear()
                for snapshot in snapshots.values():
                    if snapshot.give_back():
                        self._idle = snapshot
                    else:
                        snapshot.release()
