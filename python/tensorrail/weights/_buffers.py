# SPDX-License-Identifier: Apache-2.0
"""A puller's non-persistent buffers. A forward pass may replace them, so each pull looks anew."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from . import _plan, _tensors
from ._hold import Hold, Want
from ._plan import Plan
from ._survey import Parts
from ._tensors import DTYPE_NAMES, FLOATS, Buffer, Weight


class BufferWarning(UserWarning):
    """A pull leaves a module's non-persistent buffers as they are, and they may be garbage."""


def _offered(buffer: Weight, plan: Plan, hold: Hold) -> tuple[Want, str | None] | None:
    """What it can take, and the dtype of that if it is a wider float, as before model.to()."""
    for label in buffer.labels:
        entry = plan.buffers.get(label.name) or plan.tensors.get(label.name)
        if entry and (want := _plan.want_of(buffer, label, entry)) and hold.covers(want):
            if entry.dtype == buffer.dtype:
                return want, None
            if buffer.dtype in FLOATS and FLOATS.get(entry.dtype, 0) > buffer.itemsize:
                size = buffer.size // buffer.itemsize * FLOATS[entry.dtype]
                return want._replace(size=size), DTYPE_NAMES[entry.dtype]
    return None


class Buffers:
    def __init__(
        self, found: Mapping[str, Any], weights: list[Weight], plan: Plan, hold: Hold
    ) -> None:
        self._parts = Parts(found)
        synced = {weight.storage for weight in weights} if found else ()
        own = [b for b in self._parts.survey() if b.storage not in synced and b.writable()]
        self._taken = {buffer: offer for buffer in own if (offer := _offered(buffer, plan, hold))}
        self._unfilled = [b for b in own if b not in self._taken and not _tensors.edits([b.value])]
        self._values: list[bytearray] = []
        self.names = frozenset(label.name for buffer in self._taken for label in buffer.labels)
        self.devices = {buffer.device for buffer in self._taken}
        self.size = sum(want.size for want, _ in self._taken.values())

    def problems(self, model: Parts) -> Iterator[str]:
        # A module's constructor writes its parameters in place, and to_empty() does not.
        if self._unfilled and not _tensors.edits(tensor for _, tensor in model.tensors()):
            yield from (
                f"the non-persistent buffer {buffer.name!r} is not published, and holds "
                "garbage, as after to_empty(); publish the Module, or fill the buffer in place"
                for buffer in self._unfilled
                if buffer.looks_unset()
            )

    def warn(self) -> None:
        """Garbage can also look like values. One location makes Python warn only once."""
        if self._unfilled:
            names = [buffer.name for buffer in self._unfilled[: _plan.LISTED]]
            warnings.warn(
                f"the non-persistent buffers {names} are not published in this "
                "shape and dtype, so they keep their values, which after to_empty() are garbage; "
                "publish the Module or fill them in place, or if they are right pull into "
                "model.state_dict()",
                BufferWarning,
                stacklevel=1,
            )

    async def fetch(self, hold: Hold) -> None:
        self._values = await hold.fetch([want for want, _ in self._taken.values()])

    def load(self) -> None:
        for (buffer, (_, dtype)), value in zip(self._taken.items(), self._values, strict=True):
            if value:
                buffer.load(Buffer(value), 0, dtype)
        _tensors.mark_edited(t for name, t in self._parts.tensors() if name in self.names)
