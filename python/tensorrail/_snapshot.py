# SPDX-License-Identifier: Apache-2.0
"""Copies of a reply's attachments, and telling when none is needed."""

from __future__ import annotations

import ctypes
import sys
import weakref
from typing import Any

from . import _core, _cuda
from ._base import NodeBase
from ._errors import InvalidError
from ._memory import Region
from ._reaper import reaper

# From 3.14 a call may borrow a variable's reference, so a named list counts as a temporary does.
_REFCOUNTS_ARE_EXACT = sys.version_info < (3, 14)


def is_immutable(tensor: object) -> bool:
    jax = sys.modules.get("jax")
    return type(tensor) is bytes or (jax is not None and isinstance(tensor, jax.Array))


def _holders(torch: Any, tensor: Any) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)
    return tensor._use_count(), users, sys.getrefcount(storage)


def _torch_owns_memory(torch: Any, tensor: Any) -> bool:
    if not hasattr(tensor, "_use_count") or tensor.layout is not torch.strided:
        return False
    # A storage over memory that belongs to NumPy, a file or a CUDA graph cannot be resized.
    if not tensor.untyped_storage().resizable() or (tensor.is_cpu and tensor.is_shared()):
        return False
    return _holders(torch, tensor) == _holders(torch, torch.empty(0, device="cpu"))


def owns_memory(tensor: Any) -> bool:
    """Of an object that nothing else refers to: whether it is the only way to its memory."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if not _REFCOUNTS_ARE_EXACT or weakref.getweakrefcount(tensor):
        return False
    if torch and type(tensor) is torch.Tensor:
        return _torch_owns_memory(torch, tensor)
    if numpy and type(tensor) is numpy.ndarray:
        return bool(tensor.flags.owndata)
    return type(tensor) is bytearray


def copy_of(tensor: _core.Tensor, stream: _cuda.Stream, node: NodeBase | None) -> _core.Tensor:
    """What the tensor holds after the work queued on the stream, in a node's pool if one is open.

    On a GPU the copy is itself queued on that stream.
    """
    if not tensor.nbytes:
        return tensor
    if node is None or node.closed:
        node = next(iter(reaper.nodes.copy()), None)
    if tensor.device == "cpu":
        copy = _core.alloc_like(node, tensor, "cpu")
        _cuda.wait_for(tensor, stream)
        ctypes.memmove(copy.address, tensor.address, tensor.nbytes)
        return copy
    if node is None:
        raise InvalidError(
            f"a reply's copy on {tensor.device} needs an open node; open it first, or pass "
            "copy=False"
        )
    copy = _core.alloc_like(node, tensor, tensor.device)
    if tensor._gpu >= 0:
        _cuda.queue_copy(copy, tensor, stream)
    else:
        with (
            Region(node, tensor, read_only=False, pin=False) as source,
            Region(node, copy, read_only=False, pin=True) as target,
        ):
            target.store(source.load())
    return copy
