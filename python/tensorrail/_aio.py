# SPDX-License-Identifier: Apache-2.0
"""Awaiting ops and descriptors. Importing asyncio is slow, so this loads on first use."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from . import _core
from ._base import NodeBase
from ._errors import DeadlineError, Error

T = TypeVar("T")

_watchers: dict[tuple[asyncio.AbstractEventLoop, int], int] = {}


def in_loop(loop: asyncio.AbstractEventLoop, action: Callable[[], None]) -> Callable[[], None]:
    """Lets any thread have the action run on this one, whose loop this is."""
    thread = threading.get_ident()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            if threading.get_ident() == thread and loop.is_running():
                action()
            else:
                loop.call_soon_threadsafe(action)

    return wake


def _waker(future: asyncio.Future[None]) -> Callable[[], None]:
    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    return in_loop(future.get_loop(), resolve)


@contextlib.contextmanager
def watching(loop: asyncio.AbstractEventLoop, node: _core.Node) -> Iterator[None]:
    """A loop has one reader for a descriptor, which its waiters share."""
    descriptor = node._queue_fd()
    key = loop, descriptor
    if key not in _watchers:
        loop.add_reader(descriptor, node._reap)
    _watchers[key] = _watchers.get(key, 0) + 1
    try:
        yield
    finally:
        _watchers[key] -= 1
        if not _watchers[key]:
            del _watchers[key]
            loop.remove_reader(descriptor)


async def _end_of(op: _core.Op[Any]) -> None:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()
    if op._on_end(_waker(ended)):
        with watching(loop, op._node):
            await ended


def _current_task() -> asyncio.Task[Any]:
    return cast("asyncio.Task[Any]", asyncio.current_task())


def _cancelling(task: asyncio.Task[Any]) -> int:
    if sys.version_info >= (3, 11):
        return task.cancelling()
    return 0


class _Cancel:
    """The cancels that reach a task while it awaits an op. They may be put off, but not lost."""

    def __init__(self, task: asyncio.Task[Any], error: asyncio.CancelledError, before: int) -> None:
        self._task, self.error = task, error
        # Those from before are being handled already, as when the op is part of a clean-up.
        self._handled = min(before, _cancelling(task) - 1)

    def stands(self) -> bool:
        """False once asyncio.timeout has withdrawn its cancel, which 3.10 never does."""
        return _cancelling(self._task) > self._handled

    def put_off(self) -> None:
        _put_off[self._task] = self
        self._task.get_loop().call_soon(self._deliver)

    def _deliver(self) -> None:
        task = self._task
        stands = _put_off.pop(task, None) and self.stands()
        if stands and task.cancel(*self.error.args[:1]) and sys.version_info >= (3, 11):
            task.uncancel()  # it was counted when it was first asked for


_put_off: dict[asyncio.Task[Any], _Cancel] = {}


async def result_of(op: _core.Op[T]) -> T:
    task = _current_task()
    before = _cancelling(task)
    # A cancel that waited for the loop's next turn could lose to one quick op after another.
    cancel = _put_off.pop(task, None)
    if cancel and not cancel.stands():
        cancel = None
    # The task may reuse the op's memory next, so it has to see the end, however often it is asked.
    while True:
        if cancel:
            op.cancel()
        try:
            await _end_of(op)
            break
        except asyncio.CancelledError as error:
            cancel = cancel or _Cancel(task, error, before)
    if not cancel:
        return op.wait()
    # What the op has consumed exists nowhere else, so it comes before the cancel.
    try:
        value = op.wait()
    except Error as error:
        if not any(error.partial):
            raise cancel.error from None
        cancel.put_off()
        raise
    cancel.put_off()
    return value


async def _readable(node: NodeBase, descriptor: int, until: float) -> None:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()
    wake = _waker(ready)
    with contextlib.ExitStack() as stack:
        # Each waiter has a copy, which stays valid if the node closes.
        copy = os.dup(descriptor)
        stack.callback(os.close, copy)
        loop.add_reader(copy, wake)
        stack.callback(loop.remove_reader, copy)
        node._on_close.add(wake)
        stack.callback(node._on_close.discard, wake)
        if until < math.inf:
            stack.callback(loop.call_at(until, wake).cancel)
        if not node.closed:
            await ready


async def take(
    node: NodeBase, descriptor: int, attempt: Callable[[float], T], timeout: float | None
) -> T:
    """Repeats attempt(0) whenever the descriptor is readable, until it gives something."""
    loop = asyncio.get_running_loop()
    until = loop.time() + _core.seconds(timeout, math.inf)
    while True:
        try:
            return attempt(0)
        except DeadlineError:
            if loop.time() >= until:
                raise
        await _readable(node, descriptor, until)
