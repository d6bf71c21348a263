# SPDX-License-Identifier: Apache-2.0
"""What weight sync needs of PyTorch and NumPy. It imports neither."""

from __future__ import annotations

import copy
import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorrail as trl

from ._placement import Place, Shape

# Both libraries' names, to those of safetensors.
DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"C{bits}" for bits in (64, 128)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}

DTYPE_NAMES = {code: name for name, code in DTYPES.items()}
# Of one value, which is the first number in each name but BOOL.
BITS = {code: int(n[0]) if (n := re.search(r"\d+", code)) else 8 for code in DTYPES.values()}
# What dtype= converts. Narrower floats are quantised, and go with their scales.
FLOATS = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_BATCHED_MAX = 1 << 28  # bytes; some releases of PyTorch miscopy a far larger tensor in a batch

Copier = Callable[[Sequence[Any], Sequence[Any]], None]  # to each of the first from the second


class Label(NamedTuple):
    """A name of a tensor, and its place in the whole if it is only a part."""

    name: str
    place: Place | None


class Buffer:
    """Memory from a node's pool, or a bytearray, which either library can view."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self._views: dict[Hashable, Any] = {}

    def view(self, library: Any) -> Any:
        if library not in self._views:
            # Old releases of NumPy take DLPack as read-only.
            if library.__name__ == "numpy" or isinstance(self.memory, bytearray):
                self._views[library] = library.frombuffer(self.memory, dtype=library.uint8)
            else:
                self._views[library] = library.from_dlpack(self.memory)
        return self._views[library]


def alias(value: Any) -> Any:
    """A view that keeps the memory alive, even if the tensor is given other data."""
    return value.detach() if hasattr(value, "detach") else sys.modules["numpy"].asarray(value)


class Weight(ABC):
    """One tensor of a model, with every name that it has there."""

    device: str
    storage: Hashable  # the same for all views of one allocation
    offset: int  # of its first byte in that
    strides: tuple[int, ...]  # in bytes
    begin: int  # the address of its lowest byte
    end: int
    plain: bool  # its memory is exactly its values, in row-major order
    read_only = False

    def __init__(self, label: Label, value: Any, dtype: str) -> None:
        self.name = name = label.name
        if dtype not in DTYPES:
            raise TypeError(f"{name!r} has the dtype {dtype}, which safetensors lacks; convert it")
        self.labels = [label]
        self.value = alias(value)
        self.dtype = DTYPES[dtype]
        self.shape: Shape = tuple(value.shape)
        self.itemsize: int = value.itemsize
        self.size: int = math.prod(self.shape) * self.itemsize
        self.index = 0  # among the model's parts

    def _locate(self, address: int, strides: Iterable[int]) -> None:
        self.strides = tuple(strides)
        reach = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        self.begin = address + sum(distance for distance in reach if distance < 0)
        self.end = self.begin + sum(map(abs, reach)) + self.itemsize

    def in_values(self, counts: Shape, if_scalar: int = 1) -> Shape:
        """A shape or an offset as safetensors has it, which counts FP4 values and not pairs."""
        if self.dtype != "F4":
            return counts
        *outer, pairs = counts or (if_scalar,)
        return *outer, 2 * pairs

    def box(self, label: Label) -> tuple[Shape | None, Shape, Shape]:
        """The whole's shape, if it is known, and the start and extent of this tensor in it."""
        extent = self.in_values(self.shape)
        if label.place is None:
            return extent, (0,) * len(extent), extent
        start, whole = label.place
        return None if whole is None else self.in_values(whole), self.in_values(start, 0), extent

    def may_repeat(self) -> bool:
        """Whether two of its elements may be the same memory, as after unfold()."""
        span = self.itemsize
        for step, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and step < span:
                return True
            span += (n - 1) * step
        return False

    def identity(self) -> Hashable:
        """Equal for tied weights."""
        return self.storage, self.offset, self.dtype, self.shape, self.strides, self.plain

    def writable(self) -> bool:
        expanded = any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))
        return not self.size or not (self.read_only or expanded)

    @abstractmethod
    def twin(self, buffer: Buffer, offset: int, dtype: str | None = None) -> Any:
        """A row-major tensor of its shape in a buffer, and by default of its dtype."""

    @abstractmethod
    def copier(self) -> tuple[Copier, Hashable]:
        """What copies it, and a key that is equal for those that one call should take together."""

    def store(self, buffer: Buffer, offset: int) -> None:
        self.copier()[0]([self.twin(buffer, offset)], [self.value])

    def load(self, buffer: Buffer, offset: int, dtype: str | None = None) -> None:
        self.copier()[0]([self.value], [self.twin(buffer, offset, dtype)])

    def over(self, memory: bytearray, offset: int) -> Weight:
        """A stand-in to store and load, with its layout and its lowest byte at `offset`."""
        stand_in = copy.copy(self)
        stand_in.value = self._view(memory, offset)
        return stand_in

    @abstractmethod
    def _view(self, memory: bytearray, offset: int) -> Any: ...

    def looks_unset(self) -> bool:
        """Whether it holds what fresh memory does, and computed values do not."""
        return False


# Only inference mode may write both inference tensors and ordinary ones.
def _copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    with sys.modules["torch"].inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _copy_batch(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """On a GPU this launches a few kernels, however many tensors there are."""
    torch = sys.modules["torch"]
    with torch.inference_mode():
        torch._foreach_copy_(targets, sources)


def _copy_arrays(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    copyto = sys.modules["numpy"].copyto
    for target, source in zip(targets, sources, strict=True):
        copyto(target, source)


class TorchWeight(Weight):
    def __init__(self, label: Label, value: Any) -> None:
        name = label.name
        self.torch = torch = sys.modules["torch"]
        wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wrapper or value.is_nested or value.layout != torch.strided:
            raise TypeError(
                f"{name!r} is a sparse, nested or wrapped tensor; give its dense local part, as "
                "from to_dense()"
            )
        if value.device.type not in ("cpu", "cuda"):
            raise trl.InvalidError(
                f"{name!r} is on the device {value.device}; move it to cpu or cuda"
            )
        super().__init__(label, value, str(value.dtype).removeprefix("torch."))
        self.device = str(value.device)
        storage = value.untyped_storage()
        self.storage = (self.device, storage.data_ptr(), storage.nbytes())
        self.offset = value.storage_offset() * self.itemsize
        self._locate(storage.data_ptr() + self.offset, (n * self.itemsize for n in value.stride()))
        self.plain = value.is_contiguous() and not value.is_conj() and not value.is_neg()
        if self.size and self.offset >= storage.nbytes():
            raise trl.InvalidError(
                f"{name!r} has no memory, as when FSDP has sharded it; gather it"
            )

    def twin(self, buffer: Buffer, offset: int, dtype: str | None = None) -> Any:
        kind = getattr(self.torch, dtype) if dtype else self.value.dtype
        end = offset + self.size // self.itemsize * kind.itemsize
        return buffer.view(self.torch)[offset:end].view(kind).view(self.shape)

    def copier(self) -> tuple[Copier, Hashable]:
        batched = self.plain and self.dtype in FLOATS and self.size < _BATCHED_MAX
        return _copy_batch if batched else _copy_each, (self.device, self.dtype)

    def _view(self, memory: bytearray, offset: int) -> Any:
        value, count = self.value, (self.end - self.begin) // self.itemsize
        flat = self.torch.frombuffer(memory, dtype=value.dtype, count=count, offset=offset)
        view = flat.as_strided(self.shape, value.stride())
        view = view.conj() if value.is_conj() else view
        return self.torch._neg_view(view) if value.is_neg() else view

    def looks_unset(self) -> bool:
        value = self.value.detach()
        if value.is_inference() or not value.is_floating_point() or not value.numel():
            return False
        size = value.float().abs()
        subnormal = (size > 0) & (size < self.torch.finfo(self.torch.float32).tiny)
        return bool(not size.any() or size.isnan().any() or subnormal.any())


class _NumpyWeight(Weight):
    device = "cpu"
    offset = 0

    def __init__(self, label: Label, value: Any) -> None:
        self.numpy = sys.modules["numpy"]
        super().__init__(label, value, value.dtype.name)
        self.storage = (self.value.ctypes.data, self.size)
        self._locate(self.value.ctypes.data, self.value.strides)
        self.plain = self.value.flags.c_contiguous and value.dtype.isnative
        self.read_only = not self.value.flags.writeable or isinstance(value, self.numpy.generic)

    def twin(self, buffer: Buffer, offset: int, dtype: str | None = None) -> Any:
        kind = dtype or self.value.dtype.newbyteorder("=")
        return self.numpy.ndarray(self.shape, kind, buffer.view(self.numpy), offset)

    def copier(self) -> tuple[Copier, Hashable]:
        return _copy_arrays, None

    def _view(self, memory: bytearray, offset: int) -> Any:
        first = offset + self.value.ctypes.data - self.begin
        return self.numpy.ndarray(self.shape, self.value.dtype, memory, first, self.strides)


def wrap(label: Label, value: object) -> Weight:
    name = label.name
    if not isinstance(name, str) or name == "__metadata__":
        raise trl.InvalidError(
            f"{name!r} cannot name a tensor; use a string, and not '__metadata__'"
        )
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return TorchWeight(label, value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _NumpyWeight(label, value)
    raise TypeError(
        f"{name!r} is of type {type(value).__name__}, and only PyTorch tensors and NumPy arrays "
        "are synced; leave it out, or wrap another library's array with torch.from_dlpack"
    )


def facts(value: Any) -> object:
    """All that `wrap` learns of a value, but in a tenth of the time."""
    kind = type(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        try:
            memory = value.device, value.data_ptr(), value.stride(), value.is_conj(), value.is_neg()
        except RuntimeError:  # it has none of its own
            return kind
        return kind, value.dtype, tuple(value.shape), memory
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        return kind, value.dtype, value.shape, value.strides, value.__array_interface__["data"]
    return kind


def _counted(values: Iterable[Any]) -> list[Any]:
    """Those that have a version counter."""
    torch = sys.modules.get("torch")
    return [v for v in values if torch and isinstance(v, torch.Tensor) and not v.is_inference()]


def edits(values: Iterable[Any]) -> int:
    """A count that rises with the changes in place that PyTorch knows of."""
    return sum(value._version for value in _counted(values))


def mark_edited(values: Iterable[Any]) -> None:
    """Tells PyTorch of a change, so that autograd notices."""
    if counted := _counted(values):
        increment = sys.modules["torch"].autograd.graph.increment_version
        for value in counted:
            increment(value)


def synchronize(devices: Iterable[str]) -> None:
    """Waits for the current stream of each GPU."""
    for device in set(devices) - {"cpu"}:
        sys.modules["torch"].cuda.current_stream(device).synchronize()
