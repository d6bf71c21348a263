# SPDX-License-Identifier: Apache-2.0
"""A pull is written once, as a coroutine. How it waits for its ops makes it block or not."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import tensorrail as trl

T = TypeVar("T")


class Blocking:
    """Never suspends the coroutine, so `run` needs no event loop."""

    async def wait(self, op: trl.Op[int]) -> None:
        op.wait()

    async def call(self, function: Callable[[], T]) -> T:
        return function()

    def put_off_cancels(self) -> None:
        """From now on, no wait is cut short."""

    def raise_cancel(self) -> None:
        """Raises the cancel that has been put off, if there is one."""


class Awaiting(Blocking):
    _puts_off = False
    _cancel: asyncio.CancelledError | None = None

    async def wait(self, op: trl.Op[int]) -> None:
        if not self._puts_off:
            await op
            return
        task = asyncio.ensure_future(op)
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as cancel:
                self._cancel = cancel
        task.result()

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    def put_off_cancels(self) -> None:
        self._puts_off = True

    def raise_cancel(self) -> None:
        self._puts_off = False
        if self._cancel:
            raise self._cancel


def run(steps: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `Blocking`."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("the coroutine was suspended")
