# SPDX-License-Identifier: Apache-2.0
"""The methods that make an op one of asyncio's futures. The extension forwards them here."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
import weakref
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

from . import _aio, _core, _errors

_Op: TypeAlias = "_core.Op[Any]"
_Callback: TypeAlias = Callable[[_Op], object]


class CancelledError(_errors.CancelledError, asyncio.CancelledError):
    """Both kinds, since asyncio.wait_for cancels an op in the same way as the program does."""


class _Waiter:
    """One callback on one loop, and the ops that it was added to. They keep it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: _Callback) -> None:
        self._loop, self._callback = loop, callback
        self._running: dict[_Op, tuple[contextlib.ExitStack, list[contextvars.Context]]] = {}
        self._ended: list[tuple[_Op, contextvars.Context]] = []

    def add(self, op: _Op, context: contextvars.Context) -> None:
        wake = _aio.in_loop(self._loop, lambda: self._end(op))
        if op in self._running:
            self._running[op][1].append(context)
        elif op._on_end(wake):
            stack = contextlib.ExitStack()
            self._running[op] = stack, [context]
            stack.callback(op._off_end, wake)
            stack.enter_context(_aio.watching(self._loop, op._node))
        else:
            self._loop.call_soon(self._callback, op, context=context)

    def _end(self, op: _Op) -> None:
        if op in self._running:
            self._ended += [(op, context) for context in self._running[op][1]]
            self.remove(op)

    def remove(self, op: _Op) -> int:
        if op not in self._running:
            return 0
        stack, contexts = self._running.pop(op)
        stack.close()
        # A cancelled gather returns at its first callback, and its task may then reuse the memory.
        if not (op._abandoned and any(other._abandoned for other in self._running)):
            ended, self._ended = self._ended, []
            for each, context in ended:
                self._loop.call_soon(self._callback, each, context=context)
        return len(contexts)


_waiters: weakref.WeakValueDictionary[object, _Waiter] = weakref.WeakValueDictionary()


def add_done_callback(
    op: _Op, callback: _Callback, /, *, context: contextvars.Context | None = None
) -> None:
    key = asyncio.get_running_loop(), callback
    waiter = _waiters.get(key) or _waiters.setdefault(key, _Waiter(*key))
    waiter.add(op, contextvars.copy_context() if context is None else context)


def remove_done_callback(op: _Op, callback: _Callback, /) -> int:
    waiter = _waiters.get((asyncio._get_running_loop(), callback))
    return waiter.remove(op) if waiter else 0


def await_op(op: _Op) -> Generator[Any, None, Any]:
    return _aio.result_of(op).__await__()


def blocking(op: _Op) -> bool | None:
    """None says that it is no future. With no loop running, asyncio must wrap it in a task."""
    return None if asyncio._get_running_loop() is None else False


def get_loop(op: _Op) -> asyncio.AbstractEventLoop:
    """Only gather and its like ask. They take the value on behalf of the current task."""
    op._abandoned = False
    # From 3.12 a gather calls done(). On 3.10 asyncio.wait comes here too, and its done() counts.
    op._relayed = sys.version_info >= (3, 12)
    task = asyncio.current_task()
    op._gatherer = task and weakref.ref(task)
    return asyncio.get_running_loop()


def _check_delivery(op: _Op) -> None:
    """Runs just before the task that awaits a gather. If that was cancelled, it gets no values."""
    task = op._gatherer and op._gatherer()
    if op._abandoned or getattr(task, "_must_cancel", False):
        op._mark_unread()


def _note_reader(op: _Op) -> None:
    """A done callback, such as gather's, only passes the result on."""
    loop = asyncio._get_running_loop()
    if loop and not asyncio.current_task():
        loop.call_soon(_check_delivery, op)


def _make_cancelled_error(op: _Op) -> asyncio.CancelledError:
    if op._abandoned:
        return asyncio.CancelledError()
    error = CancelledError("the op was cancelled")
    error.remote_touched = getattr(op.error, "remote_touched", False)
    return error


def _check_ended(op: _Op) -> None:
    if op.cancelled():
        raise _make_cancelled_error(op)
    if not op._ends_within(0):
        raise asyncio.InvalidStateError("the op has not ended; wait for it, or await it")


def result(op: _Op) -> Any:
    _check_ended(op)
    _note_reader(op)
    return op.wait()


def exception(op: _Op) -> _errors.Error | None:
    _check_ended(op)
    if not op._failed:
        return None  # op.error would count its value as seen
    _note_reader(op)
    return op.error
