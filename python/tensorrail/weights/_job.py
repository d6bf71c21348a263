# SPDX-License-Identifier: Apache-2.0
"""The number that a trainer's ranks have in common, and a restarted trainer's do not."""

from __future__ import annotations

import hashlib
import secrets
import sys
import weakref
from typing import Any

_names: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()  # by process group


def _of_torch() -> str | None:
    """The first rank to ask leaves a name in the job's store, so no rank waits for another."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD
    if group.size() == 1:
        return None
    if group not in _names:
        try:
            name = group.get_group_store().compare_set("tensorrail/job", "", secrets.token_hex())
            _names[group] = name.decode()
        except RuntimeError:  # the rank that had the store has exited, and this one may go on
            _names[group] = None
    return _names[group]


def number(job: str | None) -> int:
    """As trl_offer.job, so 0 if there is none."""
    if not isinstance(job, str | None):
        raise TypeError(f"job is {job!r:.200}; give a string")
    name = _of_torch() if job is None else job
    if name is None:
        return 0
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") | 1
