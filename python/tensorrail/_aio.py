# SPDX-License-Identifier: Apache-2.0
"""Awaiting ops and descriptors on any loop. Importing asyncio is slow, so this is loaded late."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from . import _core
from ._errors import DeadlineError

if TYPE_CHECKING:
    from ._node import Node

T = TypeVar("T")

_watchers: dict[tuple[asyncio.AbstractEventLoop, int], int] = {}


def _waker(future: asyncio.Future[None]) -> Callable[[], None]:
    """Resolves the future from any thread."""
    thread = threading.get_ident()

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            if threading.get_ident() == thread and future.get_loop().is_running():
                resolve()
            else:
                future.get_loop().call_soon_threadsafe(resolve)

    return wake


@contextlib.contextmanager
def _watching(loop: asyncio.AbstractEventLoop, node: _core.Node) -> Iterator[None]:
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
        with _watching(loop, op._node):
            await ended


async def _result_of(op: _core.Op[T]) -> T:
    try:
        await _end_of(op)
    except asyncio.CancelledError:
        # The task may reuse the op's memory next, so it has to see the end.
        op.cancel()
        await _end_of(op)
        raise
    return op.wait()


def await_op(op: _core.Op[T]) -> Generator[Any, None, T]:
    return _result_of(op).__await__()


async def _readable(node: Node, descriptor: int, until: float | None) -> None:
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
        if until is not None:
            stack.callback(loop.call_at(until, wake).cancel)
        if not node.closed:
            await ready


async def take(
    node: Node, descriptor: int, attempt: Callable[[float], T], timeout: float | None
) -> T:
    """Repeats attempt(0) whenever the descriptor is readable, until it gives something."""
    loop = asyncio.get_running_loop()
    _core.check_timeout(timeout)
    until = None if timeout is None else loop.time() + timeout
    while True:
        try:
            return attempt(0)
        except DeadlineError:
            if until is not None and loop.time() >= until:
                raise
        await _readable(node, descriptor, until)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def start_loop() -> asyncio.AbstractEventLoop:
    """A loop on a thread of its own. Stopping it cancels its tasks and closes it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with contextlib.closing(loop):
            loop.run_forever()
            tasks = asyncio.all_tasks(loop)
            for task in tasks:
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))

    threading.Thread(target=run, name="tensorrail-loop", daemon=True).start()
    return loop
