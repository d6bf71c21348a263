# SPDX-License-Identifier: Apache-2.0
"""Gives the extension the Python functions that it calls, so that it imports nothing."""

from __future__ import annotations

import functools

from . import _core, _cuda, _dtypes, _errors, _frameworks, _reply


@functools.cache
def _future_method(name: str) -> object:
    from . import _future

    return getattr(_future, name)


def install() -> None:
    _core.set_hooks(
        error=_errors.for_status,
        export=_frameworks.export,
        on_host=_frameworks.on_host,
        stream=_cuda.stream_for,
        write=_frameworks.mark_written,
        view_guard=_cuda.ViewGuard,
        dtype=_dtypes.name_of,
        reply=_reply.received_reply,
        future=_future_method,
    )
