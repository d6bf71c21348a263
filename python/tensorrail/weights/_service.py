# SPDX-License-Identifier: Apache-2.0
"""A node's handle on the model exchange, and checks of the arguments that both sides take."""

from __future__ import annotations

import collections
import contextlib
import enum
from typing import Any

import tensorrail as trl
from tensorrail import _model

DEFAULT_NAME = "model"


class Kind(enum.IntEnum):
    """As enum trl_weight_kind."""

    TENSOR = 0
    BUFFER = 1
    FILE = 2


class Service:
    def __init__(self, node: trl.Node) -> None:
        self.handle = _model.models_open(node)
        self.published: dict[str, Any] = {}  # by name, what the offers need kept alive
        self.idle_pullers: collections.deque[Any] = collections.deque(maxlen=1)
        self.withdrawals: dict[str, trl.Op[int]] = {}  # by name, the last

    def finish_withdrawals(self) -> None:
        """The pulls that had begun were promised their time."""
        for op in list(self.withdrawals.values()):
            with contextlib.suppress(trl.StoppedError):
                op.wait()
        self.withdrawals.clear()


_services: dict[trl.Node, Service] = {}


def _close(node: trl.Node) -> None:
    if service := _services.get(node):
        service.handle._close()
        _services.pop(node, None)


def of(node: trl.Node) -> Service:
    """Opens it on first use. It closes with the node."""
    if not isinstance(node, trl.Node):
        raise TypeError(f"the node is of type {type(node).__name__}; give a tensorrail.Node")
    with node._lock:
        if node not in _services:
            node._on_close.add(lambda: _close(node))
            _services[node] = Service(node)
            node._before_close.append(_services[node].finish_withdrawals)
        return _services[node]


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name or "\0" in name:
        raise trl.InvalidError(f"name is {name!r}; give a string that is not empty, with no NUL")


def check_count(count: object, argument: str) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"{argument} is {count!r}; give an integer")
    number: int = count.__index__()
    if not 0 <= number < 1 << 63:
        raise trl.InvalidError(f"{argument} is {number}; give one from 0 to 2**63 - 1")
    return number


def is_relative_path(name: object) -> bool:
    """Whether a file of this name would lie inside the folder that it is joined to."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and not {"", ".", ".."}.intersection(name.split("/"))
    )
