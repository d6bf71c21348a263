# SPDX-License-Identifier: Apache-2.0
"""What each framework needs before its tensors can be read. None of them is imported here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _dtypes
from ._errors import InvalidError

if TYPE_CHECKING:
    from ._core import Tensor

LEGACY_STREAM = 1  # the default stream, as DLPack and the CUDA driver both name it
_DLPACK_CUDA = (2, 13)  # device and managed memory


class Export(NamedTuple):
    memory: object  # a DLPack capsule, or an object with the buffer protocol
    dtype: tuple[int, int] | None = None  # if `memory` has a stand-in of the same width
    read_only: bool = False
    stream_of: Callable[[int], int] | None = None  # the framework's current stream on a GPU
    versioned: object = None  # a PyTorch tensor that shares the original's version counter


def _torch_stream(device: int) -> int:
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return 0
    # The public call builds a Stream object, which takes microseconds.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(device) if raw else torch.cuda.current_stream(device).cuda_stream)


def _cupy_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def current_stream(device: int) -> int:
    """For memory that belongs to no framework: the stream that one of them has selected."""
    stream = _torch_stream(device) if "torch" in sys.modules else 0
    return _cupy_stream(device) if not stream and "cupy" in sys.modules else stream


def mark_written(tensors: Iterable[Tensor]) -> None:
    """As after any change in place, autograd then refuses a backward that needs the old values."""
    for tensor in tensors:
        if (versioned := tensor._versioned) is not None and not versioned.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(versioned)


def _end_in_storage(tensor: Any) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((length - 1) * stride for length, stride in steps)
    return int((last + 1) * tensor.itemsize)


def _export_torch(torch: Any, tensor: Any) -> Export:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidError(
            f"a {type(tensor).__name__} may have no memory of its own; pass the plain tensor "
            "inside it, such as DTensor.to_local()"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidError(
            "the tensor is a lazy conjugate or negation, so its memory does not hold its values; "
            "pass tensor.resolve_conj().resolve_neg()"
        )
    # DLPack would describe memory that has gone, and the op would write over whatever is there now.
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    stored = tensor.untyped_storage().nbytes()
    if end > stored and tensor.nbytes and _end_in_storage(tensor) > stored:
        raise InvalidError(
            "the tensor's memory has been freed, as when FSDP has sharded it; gather it first"
        )
    # The alias keeps the storage even if the original is given another, as by `weight.data = x`.
    tensor = tensor.detach()
    to_dlpack = torch.utils.dlpack.to_dlpack
    try:
        return Export(to_dlpack(tensor), None, False, _torch_stream, tensor)
    except (BufferError, RuntimeError):
        if not str(tensor.dtype).startswith("torch.float8"):
            raise
    # Older releases have the 8-bit floats, but don't export them.
    dtype = _dtypes.code_of(tensor.dtype)
    return Export(to_dlpack(tensor.view(torch.uint8)), dtype, False, _torch_stream, tensor)


def _export_numpy(array: Any) -> Export:
    """Only for the dtypes that NumPy keeps from the buffer protocol, such as ml_dtypes' own."""
    name = array.dtype.name
    if not name.startswith(("bfloat16", "float8")) or not array.dtype.isnative:
        raise InvalidError(f"the dtype {name} cannot be exported; pass array.view('uint8')")
    return Export(array.view(f"u{array.itemsize}"), _dtypes.code_of(name))


def _capsule_of(tensor: Any, stream: int | None) -> object:
    options = {} if stream is None else {"stream": stream}
    try:
        return tensor.__dlpack__(max_version=(1, 0), copy=False, **options)
    except TypeError:
        return tensor.__dlpack__(**options)


def _export(tensor: Any) -> Export:
    modules = sys.modules
    if "torch" in modules and isinstance(tensor, modules["torch"].Tensor):
        return _export_torch(modules["torch"], tensor)
    if "numpy" in modules and isinstance(tensor, modules["numpy"].ndarray):
        return _export_numpy(tensor)
    if "cupy" in modules and isinstance(tensor, modules["cupy"].ndarray):
        return Export(_capsule_of(tensor, -1), None, False, _cupy_stream)
    if "jax" in modules and isinstance(tensor, modules["jax"].Array):
        # JAX shows no stream to follow, and its arrays are immutable though DLPack does not say so.
        return Export(tensor.block_until_ready().__dlpack__(), None, True)
    kind, device = tensor.__dlpack_device__()
    on_gpu = kind in _DLPACK_CUDA
    return Export(_capsule_of(tensor, current_stream(device) or LEGACY_STREAM if on_gpu else None))


def export(tensor: object) -> Export:
    """For whatever the buffer protocol could not give."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.UntypedStorage):
        tensor = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor)
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(
            f"a tensor needs DLPack or the buffer protocol; {type(tensor).__name__} has neither"
        )
    try:
        return _export(tensor)
    except InvalidError:
        raise
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidError(
            f"the {type(tensor).__name__} cannot be exported; pass a dense tensor on the host or "
            f"one GPU: {error}"
        ) from error


def ownership(owner: Any) -> tuple[object, Callable[[int], int] | None, object]:
    """For the owner of an address: what to keep alive, and an Export's stream_of and versioned."""
    modules = sys.modules
    if "torch" in modules and isinstance(owner, modules["torch"].Tensor):
        alias = owner.detach()
        return (owner, alias), _torch_stream, alias
    if "cupy" in modules and isinstance(owner, modules["cupy"].ndarray):
        return owner, _cupy_stream, None
    return owner, None, None


def on_host(blocks: Any) -> object:
    """A contiguous copy in host memory of a block array that is strided or on a GPU."""
    modules = sys.modules
    if "torch" in modules and isinstance(blocks, modules["torch"].Tensor):
        return blocks.cpu().contiguous()
    if "cupy" in modules and isinstance(blocks, modules["cupy"].ndarray):
        return blocks.get(order="C")
    return modules["numpy"].ascontiguousarray(blocks) if "numpy" in modules else blocks
