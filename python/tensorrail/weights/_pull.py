# SPDX-License-Identifier: Apache-2.0
"""Pulls that need no Puller of the caller's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import tensorrail as trl

from . import _hold, _service, _survey
from ._hold import Peers
from ._puller import Options, Pulled, Puller
from ._survey import Model, Parts, Rename

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Recycled(Puller):
    """Serves the node's next pull too, if that is into the same memory, as it is in a loop."""

    def rest(self) -> None:
        """Lets go of the model, and of a second copy that the node's pool would not keep."""
        self._model = {}
        for weight in self._destination.weights:
            weight.value = None
        if self._plan:
            self._plan.trim(host=True)

    def resume(self, model: Model) -> bool:
        parts = Parts(_survey.state_of(model))
        if not parts.match(self._signature):
            return False
        self._model = model
        for weight in self._destination.weights:
            weight.value = parts.values[weight.index]
        return not _survey.detached(model, self._destination.weights)


@contextlib.contextmanager
def _puller_for(
    node: trl.Node, model: Model, rename: Rename | None, atomic: bool
) -> Iterator[Puller]:
    # A function may give other names next time, and a region would keep the model alive.
    if rename or not atomic:
        with Puller(node, model, rename=rename, atomic=atomic) as own:
            yield own
        return
    idle = _service.of(node).idle_pullers
    try:
        puller = idle.pop()
    except IndexError:
        puller = None
    if not (puller and puller.resume(model)):
        puller = _Recycled(node, model)
    try:
        yield puller
    finally:
        puller.rest()
        idle.append(puller)


def pull(
    peer: Peers,
    model: Model,
    *,
    rename: Rename | None = None,
    atomic: bool = True,
    **options: Unpack[Options],
) -> Pulled:
    """Overwrites a model's tensors with the latest version, waiting for one if need be.

    It reads only the slices that the model holds, from whichever ranks have them, into a second
    copy. Once all of one version has arrived, it copies that into the model. After an error the
    model is as it was. If the version is withdrawn in mid-pull, the pull starts again on the next.

    Args:
        peer: The publisher, or a list of all the ranks that publish.
        model: A Module, or a mapping of names to tensors, DTensors and Slices.
        rename: Gives the model's name for each published one, or None to ignore a tensor.
        atomic: False saves the second copy, and reads into the model itself. An error may then
            leave that partly overwritten, and says so.
        name: Needed only if the peer publishes several models.
        version: Take only this version. RevokedError means that the publisher has passed it.
        min_version: Take this version or a later one. If it is one more than the last that this
            model took, and the publisher at that address has restarted or rolled back, take its
            latest, whatever the number.
        strict: By default both sides must have the same names. With "model", the publisher may
            have more. With False either may, if they share some.
        share: Exchange pieces with other pullers of the same slices, to spare the publisher.
        label: What `workers` calls this puller; by default "HOST:PID".
        checksum: Compare checksums of every read, made at both ends.
        wait: Seconds to wait for a version that fits; by default no limit. With 0, it pulls only
            what is there now.
        timeout: Seconds for all of it, waiting included, or math.inf; by default 300.

    Raises:
        NotReadyError: No such version came in time.
        RevokedError: As NotReadyError, but the publisher of the model's last version has gone.
        MismatchError: Names, dtypes, shapes or ties differ, no rank has some slice, or ranks
            differ about one.
    """
    ranks = _hold.ranks_of(peer)
    with _puller_for(ranks[0].node, model, rename, atomic) as puller:
        return puller.pull(ranks, **options)


async def pull_async(
    peer: Peers,
    model: Model,
    *,
    rename: Rename | None = None,
    atomic: bool = True,
    **options: Unpack[Options],
) -> Pulled:
    """Like `pull`, for asyncio.

    The model changes between two turns of the loop, so other tasks may use it meanwhile. A cancel
    leaves it wholly old or wholly new. With atomic=False that takes a wait for the last byte, and
    if the read fails the task gets tensorrail.CancelledError, which says so.
    """
    ranks = _hold.ranks_of(peer)
    with _puller_for(ranks[0].node, model, rename, atomic) as puller:
        return await puller.pull_async(ranks, **options)
