# SPDX-License-Identifier: Apache-2.0
"""Ordering against CUDA streams. The driver is loaded only once there is memory on a GPU."""

from __future__ import annotations

import collections
import ctypes
import functools
import operator
import sys
import time
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from . import _core, _frameworks
from ._errors import DeviceError, InvalidError


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


Stream = int | _TorchStream | _CupyStream | Literal[False] | None

_NOT_READY = 600
_EVENT_WITHOUT_TIMING = 2
_CAPTURE_RELAXED = 2


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__") and not hasattr(stream, "cuda_stream"):
        described = stream.__cuda_stream__
        return int((described() if callable(described) else described)[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(f"stream takes a CUDA stream, its handle, None or False, not {stream!r}")
    if handle < 0:
        raise InvalidError("the stream's handle is negative; stream=False follows no stream")
    return operator.index(handle)


def stream_for(tensor: _core.Tensor, stream: Stream) -> int | None:
    """The handle of the stream that an op on the tensor follows, if any."""
    if stream is False or not tensor.nbytes:
        return None
    if stream is None:
        gpu = tensor._gpu
        return None if gpu < 0 else (tensor._stream_of or _frameworks.current_stream)(gpu)
    handle = _handle_of(stream)
    if tensor._gpu < 0:
        raise InvalidError("the memory is not a GPU's, so it cannot follow a stream; wait for that")
    return handle


def stream_for_all(tensors: Sequence[_core.Tensor], stream: Stream) -> int | None:
    """An op follows one stream, its first GPU tensor's. Any others are waited for here."""
    on_gpu = [tensor for tensor in tensors if tensor._gpu >= 0]
    if not on_gpu:
        return stream_for(tensors[0], stream) if tensors and stream is not None else None
    kinds = {(tensor._gpu, tensor._stream_of): tensor for tensor in on_gpu}
    first, *others = dict.fromkeys((t._gpu, stream_for(t, stream)) for t in kinds.values())
    for device, handle in others:
        if handle is not None:
            synchronize(device, handle)
    return first[1]


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status:
        raise DeviceError(f"{function} failed with CUDA error {status}")


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


class _Mark:
    """The work that was queued on a stream when the mark was made."""

    def __init__(self, device: int, handle: int) -> None:
        self._event = ctypes.c_void_p()
        stream, capturing = ctypes.c_void_p(handle), ctypes.c_int()
        _call("cuCtxPushCurrent_v2", _context(device))
        try:
            if _driver().cuStreamIsCapturing(stream, ctypes.byref(capturing)) or capturing:
                raise InvalidError("the stream is capturing a graph, or is not of this GPU")
            _call("cuEventCreate", ctypes.byref(self._event), _EVENT_WITHOUT_TIMING)
            _call("cuEventRecord", self._event, stream)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def passed(self) -> bool:
        # In the default mode, a query would spoil a capture on any thread.
        driver, mode = _driver(), ctypes.c_int(_CAPTURE_RELAXED)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        status = driver.cuEventQuery(self._event)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        return bool(status != _NOT_READY)

    def __del__(self) -> None:
        if self._event and not sys.is_finalizing():
            _driver().cuEventDestroy_v2(self._event)


def synchronize(device: int, handle: int) -> None:
    """Unlike the driver's own wait, this one answers Ctrl-C."""
    mark, began = _Mark(device, handle), time.monotonic()
    while not mark.passed():
        time.sleep(min((time.monotonic() - began) / 8, 0.005))


class _Retiring:
    def __init__(self, tensor: _core.Tensor, streams: set[int], keep: object) -> None:
        self._tensor, self._unmarked, self._keep = tensor, streams, keep
        self._marks: list[_Mark] = []

    def is_idle(self) -> bool:
        try:
            for handle in list(self._unmarked):
                self._marks.append(_Mark(self._tensor._gpu, handle))
                self._unmarked.remove(handle)
        except InvalidError:
            return False  # until the capture has ended
        except DeviceError:
            return True  # the context has failed, so no kernel runs
        return all(mark.passed() for mark in self._marks)


_retiring: collections.deque[_Retiring] = collections.deque()


class Loan:
    """Lives as long as a framework's view of pool memory on a GPU.

    A framework drops its view while kernels that use it are still queued. The memory must not go
    back to the pool, where the next receive would overwrite it, until they have run.
    """

    def __init__(self, tensor: _core.Tensor, stream: int | None) -> None:
        cupy = sys.modules.get("cupy")
        self._tensor = tensor
        self._stream = stream if stream and stream > 0 else _frameworks.LEGACY_STREAM
        # CuPy destroys a stream that nobody refers to.
        self._keep = cupy and cupy.cuda.get_current_stream(tensor._gpu)

    def __del__(self) -> None:
        if sys.is_finalizing():
            return
        current = _frameworks.current_stream(self._tensor._gpu) or _frameworks.LEGACY_STREAM
        retiring = _Retiring(self._tensor, {self._stream, current}, self._keep)
        if not retiring.is_idle():
            _retiring.append(retiring)
            _core.nudge()


def release_idle() -> bool:
    """Lets go of the memory that no kernel uses any more, and says whether some remains."""
    for _ in range(len(_retiring)):
        retiring = _retiring.popleft()
        if not retiring.is_idle():
            _retiring.append(retiring)
    return bool(_retiring)


def device_name(device: object) -> str:
    """Takes a name or a torch.device. Plain "cuda" is PyTorch's current GPU, or else the first."""
    name = str(device)
    if name != "cuda":
        return name
    torch = sys.modules.get("torch")
    return f"cuda:{torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0}"
