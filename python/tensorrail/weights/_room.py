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
# For versions 2 and 1: the controller, its limit, and the counts of what cannot be reclaimed.
_CGROUPS = [
    ("", "memory.max", ("anon ", "shmem ")),
    ("memory", "memory.limit_in_bytes", ("total_rss ", "total_shmem ")),
]


def on_gpu(size: int, device: str) -> bool:
    """It leaves as much again, since other threads or processes may be computing there."""
    return device != "cpu" and 2 * size <= sys.modules["torch"].cuda.mem_get_info(device)[0]


def _number(path: Path, key: str = "") -> int:
    found = re.search(rf"^{key}\s*(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0 if key else sys.maxsize


def _free_on_host(root: Path = Path("/")) -> int:
    """The limit may be on any cgroup above this process's. A container sees only some of them."""
    free = _number(root / "proc/meminfo", "MemAvailable:") << 10
    for controller, limit, keys in _CGROUPS:
        with contextlib.suppress(OSError):
            groups = (root / "proc/self/cgroup").read_text()
            for own in map(Path, re.findall(rf"^\d+:{controller}:/(.*)", groups, re.MULTILINE)):
                for group in own, *own.parents:
                    folder = root / "sys/fs/cgroup" / controller / group
                    if (folder / limit).exists():
                        used = sum(_number(folder / "memory.stat", key) for key in keys)
                        free = min(free, _number(folder / limit) - used)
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
