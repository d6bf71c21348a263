# SPDX-License-Identifier: Apache-2.0
"""Waiting for several ops at once."""

from __future__ import annotations

import contextlib
import math
import os
import select
import time
from collections.abc import Iterable, Set
from typing import Any, Final, Literal, TypeVar

from . import _core
from ._errors import InvalidError

T = TypeVar("T")

# The values are those of asyncio and concurrent.futures, so their constants work too.
FIRST_COMPLETED: Final = "FIRST_COMPLETED"
FIRST_EXCEPTION: Final = "FIRST_EXCEPTION"
ALL_COMPLETED: Final = "ALL_COMPLETED"

_LONGEST_POLL = 86400.0  # seconds; poll takes milliseconds as a C int


class _Wakeup:
    """For ends that another thread reaps. That one may call late, so nothing closes this early."""

    descriptor = -1

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def __call__(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def _time_left(until: float) -> float:
    return max(until - time.monotonic(), 0)


def _await_first(ops: Set[_core.Op[Any]], until: float, failure: bool) -> None:
    """Until one of the ops has ended, or with `failure` until one has failed or all have ended."""
    wakeup, poller = _Wakeup(), select.poll()
    nodes = {node._queue_fd(): node for node in {op._node for op in ops}}
    for descriptor in wakeup.descriptor, *nodes:
        poller.register(descriptor, select.POLLIN)
    try:
        running = [op for op in ops if op._on_end(wakeup)]
        while running and (left := _time_left(until)):
            if len(running) < len(ops) and (not failure or any(op._failed for op in ops)):
                return
            for descriptor, _ in poller.poll(1000 * min(left, _LONGEST_POLL)):
                if descriptor in nodes:
                    nodes[descriptor]._reap()
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(wakeup.descriptor)
                running = [op for op in running if not op._ended]
    finally:
        for op in ops:
            op._off_end(wakeup)


def wait(
    ops: Iterable[_core.Op[T]],
    timeout: float | None = None,
    return_when: Literal["FIRST_COMPLETED", "FIRST_EXCEPTION", "ALL_COMPLETED"] = ALL_COMPLETED,
) -> tuple[set[_core.Op[T]], set[_core.Op[T]]]:
    """Waits for ops of any nodes, and returns two sets: those that have ended, and the rest.

    It raises no op's error, and cancels nothing. After `timeout`, it returns the sets as they are.
    """
    if return_when not in (FIRST_COMPLETED, FIRST_EXCEPTION, ALL_COMPLETED):
        raise InvalidError(
            f"return_when is {return_when!r}; use FIRST_COMPLETED, FIRST_EXCEPTION or ALL_COMPLETED"
        )
    until = time.monotonic() + _core.seconds(timeout, math.inf)
    given = set(ops)
    for op in given:
        if not isinstance(op, _core.Op):
            raise TypeError(f"wait takes Tensorrail's ops, not a {type(op).__name__}")
    running = {op for op in given if not op._ends_within(0)}
    if return_when == FIRST_COMPLETED:
        satisfied = len(running) < len(given)
    else:
        satisfied = return_when == FIRST_EXCEPTION and any(op._failed for op in given)
    if not satisfied and _time_left(until):
        if return_when == ALL_COMPLETED or len(running) < 2:
            all(op._ends_within(_time_left(until)) for op in running)
        else:
            _await_first(running, until, return_when == FIRST_EXCEPTION)
    done = {op for op in given if op._ends_within(0) and op.done()}
    return done, given - done
