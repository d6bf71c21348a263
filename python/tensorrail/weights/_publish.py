# SPDX-License-Identifier: Apache-2.0
"""The publisher's side. A snapshot's memory changes only after its version has been retired."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import tensorrail as trl
from tensorrail import _model

from . import _job, _service, _survey
from ._service import DEFAULT_NAME
from ._snapshot import Options, Snapshot
from ._survey import Model, Parts, Rename
from ._tensors import DTYPES, FLOATS


@dataclass(frozen=True)
class Worker:
    """A connected puller, as a publisher sees it."""

    label: str  #: its own word for itself; by default "HOST:PID"
    peer_id: int  #: for Node.peer
    version: int | None  #: the last that it has pulled in full, in this run


class _Offers:
    """The versions that a node offers under one name: at most two, the older first."""

    def __init__(self, node: trl.Node, name: str) -> None:
        self.lock = threading.Lock()  # of publish and withdraw
        self._node, self._name = node, name
        self._models = _service.of(node).handle
        self._snapshots: dict[int, Snapshot] = {}

    def _retire(self, first: int, last: int, timeout: float) -> list[Snapshot]:
        op = _model.retire(self._models, self._name, first, last, timeout, self)
        try:
            op.wait()
        finally:
            op.cancel()  # after Ctrl-C, this cuts the pulls off
            op.wait()
            versions = [version for version in self._snapshots if first <= version <= last]
            retired = [self._snapshots.pop(version) for version in versions]
        return retired

    def _check_successor(self, version: int) -> None:
        latest = max(self._snapshots, default=-1)
        if latest >= 0 and self._snapshots[latest].check:
            raise trl.InvalidError(
                f"version {latest} of {self._name!r} was published with copy=False and is still "
                "being offered; call withdraw() before you change its tensors or publish again"
            )
        if version <= latest:
            raise trl.InvalidError(
                f"{self._name!r} is at version {latest}, so {version} is not newer; give a higher "
                "one, or withdraw() first to go back"
            )

    def _is_read(self, version: int) -> bool:
        return _model.readers(self._models, self._name, version) > 0

    def _spare(self, timeout: float) -> Snapshot:
        """One stays on offer. The older gives way, unless only it is being read."""
        if len(self._snapshots) < 2:
            return Snapshot(self._node)
        older, newer = self._snapshots
        chosen = newer if self._is_read(older) and not self._is_read(newer) else older
        return self._retire(chosen, chosen, timeout)[0]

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
        snapshot = self._spare(timeout)
        snapshot.take(tensors, buffers, options)
        manifest, regions = snapshot.manifest, tuple(snapshot.regions)
        self._snapshots[version] = snapshot  # first, so that Ctrl-C cannot free what is on offer
        try:
            _model.publish(
                self._models, self._name, version, manifest, regions, snapshot.check, job
            )
        except trl.Error:
            self._snapshots.pop(version).release()
            raise

    def clear(self, timeout: float) -> None:
        if self._snapshots:
            for snapshot in self._retire(0, max(self._snapshots), timeout):
                snapshot.release()


def _offers(node: trl.Node, name: str) -> _Offers:
    _service.check_name(name)
    published = _service.of(node).published
    offers: _Offers = published.get(name) or published.setdefault(name, _Offers(node, name))
    return offers


def _float_name(dtype: object) -> str:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if DTYPES.get(name) not in FLOATS:
        raise trl.InvalidError(
            f"dtype is {dtype!r}; give float16, bfloat16, float32 or float64, and quantise to "
            "anything else yourself"
        )
    return name


def _checked_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    for name, data in files.items():
        if not _service.is_relative_path(name) or not isinstance(data, bytes):
            raise trl.InvalidError(
                f"files maps {name!r} to a {type(data).__name__}; map relative paths, such as "
                "'config.json', to bytes"
            )
    return dict(files)


def publish(
    node: trl.Node,
    model: Model,
    *,
    version: int,
    name: str = DEFAULT_NAME,
    dtype: object = None,
    rename: Rename | None = None,
    files: Mapping[str, bytes] | None = None,
    job: str | None = None,
    copy: bool = True,
    device: object = None,
    timeout: float = 30.0,
) -> None:
    """Offers a version of a model, or of this rank's shards of one, to the node's peers.

    By default it takes a snapshot, so the model may change as soon as this returns. Pulls that
    have begun finish on their own version. The node keeps two snapshots under a name, and one of
    them stays on offer while the other is overwritten.

    Args:
        model: A Module, or a mapping of names to tensors, DTensors and Slices.
        version: Higher than the one that is published now, and the same on every rank.
        dtype: The floating-point tensors are cast to this as they are copied.
        rename: Gives the published name for each of the model's, or None to leave a tensor out.
        files: Small files to offer with it, such as {"config.json": b"..."}.
        job: The same on every rank, and another after a restart; no pull mixes two. By default
            the ranks of torch.distributed agree on one.
        copy: False grants the tensors themselves. Call `withdraw` before you change them.
        device: Where the snapshot lies, "cpu" or "cuda:N". By default, where each tensor does.
        timeout: If both snapshots are being read, seconds to wait for the older. After that, its
            pulls start again on a newer one.
    """
    version = _service.check_count(version, "version")
    _service.check_seconds(timeout, "timeout")
    if device is not None and not copy:
        raise trl.InvalidError(
            "device places the snapshot, and copy=False takes none; leave one out"
        )
    options = Options(
        copy,
        None if device is None else str(device),
        None if dtype is None else _float_name(dtype),
        _checked_files(files or {}),
    )
    offers = _offers(node, name)
    state = _survey.state_of(model)
    tensors = Parts(_survey.renamed(state, rename))
    buffers = Parts(_survey.renamed(_survey.non_persistent(model, state), rename))
    with offers.lock:
        offers.add(version, _job.number(job), tensors, buffers, options, timeout)


def withdraw(node: trl.Node, *, name: str = DEFAULT_NAME, timeout: float = 30.0) -> None:
    """Stops offering a model. When this returns, no peer reads it, and it holds no memory.

    Pulls that have begun get `timeout` seconds to finish. Those that do not, and new ones, wait
    for the next version. A name that is not published is left as it is.
    """
    _service.check_seconds(timeout, "timeout")
    if not node.closed:
        offers = _offers(node, name)
        with offers.lock:
            offers.clear(timeout)


def workers(node: trl.Node, *, name: str = DEFAULT_NAME) -> list[Worker]:
    """The connected pullers that have asked for a model, and the version that each has."""
    _service.check_name(name)
    return [
        Worker(label, peer_id, None if version < 0 else version)
        for label, peer_id, version in _model.workers(_service.of(node).handle, name)
    ]


def wait_for_workers(
    node: trl.Node, count: int, *, version: int, name: str = DEFAULT_NAME, timeout: float = 300.0
) -> None:
    """Waits until `count` workers have this version or a later one, or raises DeadlineError."""
    _service.check_name(name)
    _service.check_seconds(timeout, "timeout")
    version, count = _service.check_count(version, "version"), _service.check_count(count, "count")
    op = _model.await_workers(_service.of(node).handle, name, version, count, timeout)
    try:
        op.wait()
    finally:
        op.cancel()
