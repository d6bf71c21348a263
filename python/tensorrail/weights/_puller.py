# SPDX-License-Identifier: Apache-2.0
"""A pull into a model: which version it takes, its attempts, and its commit."""

from __future__ import annotations

import asyncio
import ipaddress
import math
import time
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypedDict

import tensorrail as trl
from tensorrail import _core

from . import _history, _hold, _survey, _tensors, _waiting
from ._buffers import Buffers
from ._history import Origin
from ._hold import Hold, MismatchError, NotReadyError, Peers, Request
from ._plan import LISTED, Destination, Plan
from ._survey import Model, Parts, Rename, Signature
from ._waiting import Awaiting, Blocking

if TYPE_CHECKING:
    from typing_extensions import Unpack

_RECHECK = 1.0  # seconds between looks at who the peers are, until they have answered
_OVERWRITTEN = "the model is partly overwritten, so pull again before you use it"

Strict = bool | Literal["model"]


class Options(TypedDict, total=False):
    """The keyword arguments of a pull, which `pull` describes."""

    name: str | None
    version: int | None
    min_version: int | None
    strict: Strict
    share: bool
    label: str | None
    checksum: bool
    wait: float | None
    timeout: float | None


@dataclass(frozen=True)
class Pulled:
    """What a pull did."""

    version: int  #: 0 from `tensorrail serve`
    size: int  #: bytes that were read for the model
    rails: tuple[str, ...]  #: that carried them
    staged: bool  #: whether some passed through a rail's staging buffer
    missing: tuple[str, ...]  #: names that only the model has; nothing was read for them
    unexpected: tuple[str, ...]  #: names that only the publisher has
    shared: int = 0  #: the bytes of `size` that came from other pullers


def _by_name(signature: Signature) -> dict[str, list[object]]:
    found: dict[str, list[object]] = {}
    for index, (name, facts) in enumerate(zip(signature.names, signature.facts, strict=True)):
        found.setdefault(name, []).append((facts, signature.places.get(index)))
    return found


def _is_loopback(address: str) -> bool:
    host = address.partition("/")[0].rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _warn_if_unreachable(peers: tuple[trl.Peer, ...]) -> None:
    remote = any(peer._address and not _is_loopback(peer._address) for peer in peers)
    if remote and _is_loopback(peers[0].node.address):
        warnings.warn(
            "this node listens on loopback, so share=True reaches only pullers on this host; "
            "open it with listen=",
            RuntimeWarning,
            stacklevel=1,
        )


class Puller:
    """Pulls into one model again and again. It matches names and prepares memory only once.

    Make a new one if the model's tensors are replaced, as by `model.to()`; a pull refuses to go on
    without that. It runs one pull at a time.
    """

    @_survey.collector_paused()
    def __init__(
        self, node: trl.Node, model: Model, *, rename: Rename | None = None, atomic: bool = True
    ) -> None:
        parts = Parts(_survey.state_of(model))
        weights = parts.survey()
        for name in _survey.detached(model, weights):
            raise trl.InvalidError(
                f"the model's state_dict() gives a copy of {name!r}, so a pull would not reach it; "
                "pull into that dict, and pass it to load_state_dict()"
            )
        for weight in weights:
            if not weight.writable():
                raise trl.InvalidError(f"{weight.name!r} is read-only or expanded; give it a copy")
        self._model, self._rename = model, rename
        self._signature = parts.signature()
        self._identity = next((weight.identity() for weight in weights if weight.size), None)
        self._destination = Destination(node, weights, atomic)
        self._plan: Plan | None = None
        self._begun: set[Plan] = set()  # this pull's attempts that have posted their read
        self._owed: set[Plan] = set()  # those whose every tensor a later attempt must bring
        self._closed = self._busy = False

    def __enter__(self) -> Puller:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of the model."""
        self._closed = True
        if self._plan:
            self._plan.release()
        for region in self._destination.regions:
            region.release()
        self._destination = Destination(self._destination.node, [], atomic=True)
        self._model, self._plan = {}, None

    @property
    def _torn(self) -> bool:
        return bool(self._begun) and not self._destination.atomic

    def pull(self, peer: Peers, **options: Unpack[Options]) -> Pulled:
        """As `tensorrail.weights.pull`, from peers of this puller's node."""
        return _waiting.run(self._pull(Blocking(), peer, **options))

    async def pull_async(self, peer: Peers, **options: Unpack[Options]) -> Pulled:
        """As `tensorrail.weights.pull_async`."""
        return await self._pull(Awaiting(), peer, **options)

    async def _pull(
        self,
        waiter: Blocking,
        peers: Peers,
        *,
        name: str | None = None,
        version: int | None = None,
        min_version: int | None = None,
        strict: Strict = True,
        share: bool = False,
        label: str | None = None,
        checksum: bool = False,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> Pulled:
        if self._closed or self._busy:
            raise trl.InvalidError(f"this Puller is {'closed' if self._closed else 'pulling'}")
        asked = _hold.request(peers, name, version, min_version, label, checksum)
        if asked.peers[0].node is not self._destination.node:
            raise trl.InvalidError("the peer is another node's; connect from this Puller's node")
        if isinstance(strict, str) and strict != "model":
            raise trl.InvalidError(f"strict is {strict!r}; give True, False or 'model'")
        strict = "model" if strict == "model" else bool(strict)
        wait, timeout = _core.seconds(wait, math.inf), _core.seconds(timeout, 300)
        if share:
            _warn_if_unreachable(asked.peers)
        last = _history.origin(self._destination.node, name, self._identity)
        if last and version is None and min_version is None and last.is_from(asked.peers):
            # An older snapshot may be all that is on offer for a moment.
            asked = asked._replace(least=last.version)
        elif last and asked.least <= last.version and last.has_partly_restarted(asked.peers):
            # Up to that version, the ranks that have stayed have only the old run's.
            if asked.exact:
                raise NotReadyError(
                    f"version {version} may be of two runs, since only some ranks have restarted; "
                    "restart them all, or take a later version"
                )
            asked = asked._replace(least=last.version + 1)
        elif last and min_version != last.version + 1:
            last = None
        try:
            self._busy = True
            return await self._fail_over(waiter, asked, last, strict, share, wait, timeout)
        except trl.Error as error:
            if not self._torn:
                waiter.raise_cancel()
                raise
            kind = trl.DeadlineError if isinstance(error, NotReadyError) else type(error)
            raise kind(f"{error}; {_OVERWRITTEN}") from error
        except asyncio.CancelledError as cancel:
            if not self._torn:
                raise
            raise trl.CancelledError(f"the pull was cancelled; {_OVERWRITTEN}") from cancel
        finally:
            self._begun, self._owed, self._busy = set(), set(), False
            if self._plan:
                self._plan.trim(host=False)

    async def _fail_over(
        self,
        waiter: Blocking,
        asked: Request,
        last: Origin | None,
        strict: Strict,
        share: bool,
        wait: float,
        timeout: float,
    ) -> Pulled:
        """If a rank dies in mid-read, the others take its place if they have all that it had."""
        deadline = time.monotonic() + timeout
        lost = None
        while True:
            try:
                return await self._attempts(waiter, asked, last, strict, share, wait, deadline)
            except trl.PeerLostError as error:
                alive = tuple(peer for peer in asked.peers if peer.connected)
                if not self._begun or len(alive) in (0, len(asked.peers)):
                    raise
                asked, lost = asked._replace(peers=alive), error
                self._owed |= self._begun
            except MismatchError:
                if lost:
                    raise lost from None
                raise

    async def _attempts(
        self,
        waiter: Blocking,
        asked: Request,
        last: Origin | None,
        strict: Strict,
        share: bool,
        wait: float,
        deadline: float,
    ) -> Pulled:
        give_up = min(time.monotonic() + wait, deadline)
        while True:
            left = give_up - time.monotonic()
            if recheck := bool(last) and not all(peer.incarnation for peer in asked.peers):
                left = min(left, _RECHECK)
            runs = last.runs(asked.peers) if last else []
            with Hold(asked, runs, left, deadline, waiter) as hold:
                try:
                    await hold.open()
                except NotReadyError as error:
                    if recheck and time.monotonic() < give_up:
                        continue
                    if last and not self._torn:
                        await _check_origin(waiter, asked, last, error)
                    raise
                runs = hold.runs()
                try:
                    pulled = await self._transfer(waiter, hold, strict, share)
                except (trl.RevokedError, trl.DeadlineError) as error:
                    waiter.raise_cancel()
                    if self._torn:
                        give_up = deadline  # only another version can mend the model
                    if time.monotonic() >= deadline:
                        raise NotReadyError(f"the time is up: {error}") from None
                    continue
                self._begun.clear()
                _history.record(asked.peers, asked.name, self._identity, hold.version, runs)
                waiter.put_off_cancels()
                await hold.report()
            waiter.raise_cancel()
            return pulled

    def _check_unchanged(self, parts: Parts) -> None:
        """The model's tensors now must be the memory that was registered."""
        if parts.match(self._signature):
            return
        before, now = _by_name(self._signature), _by_name(parts.signature())
        for name in before | now:
            if before.get(name) != now.get(name):
                raise trl.InvalidError(
                    f"{name!r} has been replaced, added or removed in the model, so a pull would "
                    "not reach it; keep the tensors in a dict or a Module, and make a new Puller"
                )

    async def _transfer(self, waiter: Blocking, hold: Hold, strict: Strict, share: bool) -> Pulled:
        state = _survey.state_of(self._model)
        self._check_unchanged(parts := Parts(state))
        if not self._plan or self._plan.manifest_id != hold.manifest_id:
            self._plan, old = None, self._plan
            if old:
                old.release()
            self._plan = Plan(self._destination, hold, self._rename)
        plan = self._plan
        found = _survey.non_persistent(self._model, state)
        buffers = Buffers(found, self._destination.weights, plan, hold)
        unexpected = [name for name in plan.unexpected if name not in buffers.names]
        problems = list(plan.misfits) or [text async for text in plan.disagreements(hold)]
        problems += plan.name_problems(strict, unexpected, self._owed - {plan})
        problems += buffers.problems(parts)
        if problems:
            await hold.confirm()  # what was compared may have been changing
            rest = [f"and {len(problems) - LISTED} more"] * (len(problems) > LISTED)
            hints = _hints(plan, strict, unexpected)
            listed = "; ".join(problems[:LISTED] + rest + hints)
            raise MismatchError(f"version {hold.version} does not fit the model: {listed}")
        buffers.warn()
        await buffers.fetch(hold)
        table, regions = plan.place()
        edited = [tensor for _, tensor in parts.tensors(frozenset(plan.missing))]
        if not self._destination.atomic:
            # Kernels may still use the old values. One wait costs less than an event for each read.
            _tensors.synchronize(plan.devices)
        read = hold.read(table, regions, share)
        self._begun.add(plan)
        if self._torn:
            self._owed.add(plan)
            waiter.put_off_cancels()
            _tensors.mark_edited(edited)
        await hold.finish(read)
        await hold.confirm()
        _commit(plan, buffers, edited)
        size, rails = table.size + buffers.size, tuple(sorted(read.rails))
        shared = hold.shared() if share else 0
        return Pulled(
            hold.version, size, rails, read.staged, tuple(plan.missing), tuple(unexpected), shared
        )


def _commit(plan: Plan, buffers: Buffers, edited: list[object]) -> None:
    def copy() -> None:
        _tensors.mark_edited(edited)
        plan.load()
        buffers.load()
        _tensors.synchronize(plan.devices | buffers.devices)

    try:
        copy()
    except BaseException as first:  # Ctrl-C must not leave half of it
        try:
            copy()
        except Exception as error:
            raise trl.Error(f"the copy into the model failed: {error}; {_OVERWRITTEN}") from error
        if not isinstance(first, RuntimeError | MemoryError):  # then it is a signal handler's
            raise


def _hints(plan: Plan, strict: Strict, unexpected: list[str]) -> list[str]:
    if strict and plan.missing and unexpected:
        return ["rename= maps names, and strict=False lets them differ"]
    if strict and plan.missing and plan.wants:
        return ["name every rank that publishes, or let names differ with strict=False"]
    if strict is True and unexpected and plan.wants:
        return ["strict='model' takes a part of what is published, and so does strict=False"]
    return []


async def _check_origin(waiter: Blocking, asked: Request, last: Origin, why: Exception) -> None:
    """A loop that suppresses NotReadyError would serve a dead run's weights for ever."""
    node = asked.peers[0].node
    if not last.runs(asked.peers) and await waiter.call(lambda: last.has_gone(node)):
        raise trl.RevokedError(
            f"the publisher of version {last.version} has gone, and this peer, at another address, "
            f"has no later one ({why}); to follow it, pull once without min_version"
        )
