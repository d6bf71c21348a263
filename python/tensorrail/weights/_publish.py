# SPDX-License-Identifier: Apache-2.0
"""The publisher's side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import tensorrail as trl
from tensorrail import _core, _model

from . import _job, _service, _survey
from ._offers import Offers
from ._service import DEFAULT_NAME
from ._snapshot import Options
from ._survey import Model, Parts, Rename
from ._tensors import DTYPES, FLOATS


@dataclass(frozen=True)
class Worker:
    """A connected puller, as a publisher sees it."""

    label: str  #: its own word for itself; by default "HOST:PID"
    peer_id: int  #: for Node.peer
    version: int | None  #: the last that it has pulled in full, in this run


def _offers(node: trl.Node, name: str) -> Offers:
    _service.check_name(name)
    published = _service.of(node).published
    offers: Offers = published.get(name) or published.setdefault(name, Offers(node, name))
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
    timeout: float | None = None,
) -> None:
    """Offers a version of a model, or of this rank's shards of one, to the node's peers.

    By default it takes a snapshot, so the model may change as soon as this returns. It never waits
    for a worker. The node keeps two snapshots under a name, and one of them stays on offer while
    the other is overwritten.

    Args:
        model: A Module, or a mapping of names to tensors, DTensors and Slices.
        version: Higher than the one that is published now, and the same on every rank.
        dtype: The floating-point tensors are cast to this as they are copied.
        rename: Gives the published name for each of the model's, or None to leave a tensor out.
        files: Small files to offer with it, such as {"config.json": b"..."}.
        job: The same on every rank, and a new one whenever any of them restarts. Ranks that are
            pulled together need one. Those of torch.distributed agree on it by themselves.
        copy: False grants the tensors themselves. Call `withdraw` before you change them.
        device: Where the snapshot lies, "cpu" or "cuda:N". By default, where each tensor does.
        timeout: If both snapshots are being read, the pulls of the newer start again on this
            version. Once that has gone on for this many seconds, by default 300, those of the
            older do.
    """
    version = _service.check_count(version, "version")
    timeout = _core.seconds(timeout, 300)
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


def withdraw(node: trl.Node, *, name: str = DEFAULT_NAME, timeout: float | None = None) -> None:
    """Stops offering a model, and frees its snapshots once the pulls that have begun have ended.

    Call it on every rank or on none: a pull combines only versions that follow equally many calls.
    A trainer that goes back to earlier weights must call it, even on a rank that has published
    nothing since.

    Args:
        timeout: Seconds to wait for those pulls, after which they are cut off. By default they get
            30, and this waits for them only if the model was published with copy=False.
    """
    limit = _core.seconds(timeout, 30)
    if not node.closed:
        offers = _offers(node, name)
        with offers.lock:
            offers.withdraw(limit, waits=timeout is not None)


def workers(node: trl.Node, *, name: str = DEFAULT_NAME) -> list[Worker]:
    """The connected pullers that have asked for a model, and the version that each has."""
    _service.check_name(name)
    return [
        Worker(label, peer_id, None if version < 0 else version)
        for label, peer_id, version in _model.workers(_service.of(node).handle, name)
    ]


def wait_for_workers(
    node: trl.Node,
    count: int,
    *,
    version: int,
    name: str = DEFAULT_NAME,
    timeout: float | None = None,
) -> None:
    """Waits until `count` workers have this version or a later one.

    It raises DeadlineError after `timeout` seconds, by default 300.
    """
    _service.check_name(name)
    timeout = _core.seconds(timeout, 300)
    version, count = _service.check_count(version, "version"), _service.check_count(count, "count")
    op = _model.await_workers(_service.of(node).handle, name, version, count, timeout)
    try:
        op.wait()
    finally:
        op.cancel()
