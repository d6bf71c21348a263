# SPDX-License-Identifier: Apache-2.0
"""Where there is room for the second copy of a model that makes an update all or nothing."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path

import tensorrail as trl

# A node's pool keeps this many unused bytes in any case.
POOL_KEEP = 256 << 20


def on_gpu(size: int, device: str) -> bool:
    """It leaves as much again, since other threads or processes may be computing there."""
    return device != "cpu" and 2 * size <= sys.modules["torch"].cuda.mem_get_info(device)[0]


def _number(path: str, key: str = "") -> int:
    found = re.search(rf"^{key}\s*(\d+)", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) if found else sys.maxsize


def _free_on_host() -> int:
    free = _number("/proc/meminfo", "MemAvailable:") << 10
    with contextlib.suppress(OSError):  # only a container has these
        used = sum(_number("/sys/fs/cgroup/memory.stat", key) for key in ("anon ", "shmem "))
        free = min(free, _number("/sys/fs/cgroup/memory.max") - used)
    return free


def check_host(size: int, cure: str) -> None:
    """The kernel would agree to any size, and kill a process when it came to use it."""
    if size > POOL_KEEP and size > (free := _free_on_host()):
        raise trl.OutOfMemoryError(
            f"a second copy of the model needs {size >> 20} MiB, and the host has {free >> 20} "
            f"free; make room, or give {cure}, with which a failure may leave the model half new"
        )


def allocate(node: trl.Node, size: int, device: str) -> trl.Tensor:
    """On the device if there is room, and otherwise on the host."""
    if on_gpu(size, device):
        with contextlib.suppress(trl.OutOfMemoryError):
            return node.alloc(size, device=device)
    check_host(size, "atomic=False")
    return node.alloc(size)
