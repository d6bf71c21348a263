# SPDX-License-Identifier: Apache-2.0
"""The machine that a run is on, and the network namespace that confines it."""

import contextlib
import ctypes
import fcntl
import os
import platform
import re
import socket
import struct
import time
from pathlib import Path

from suite.model import CannotRun
from suite.process import BUILD, ROOT, first_line

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
CONGESTION = Path("/proc/sys/net/ipv4/tcp_congestion_control")


def isolate() -> None:
    """Leaves this process with loopback alone, since peers listen on every interface."""
    libc = ctypes.CDLL(None, use_errno=True)
    user, group = os.getuid(), os.getgid()
    if libc.unshare(CLONE_NEWNET):
        if libc.unshare(CLONE_NEWUSER | CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    # Tensorrail picks Reno within a host. Peers have no such setting, and BBR would slow them.
    with contextlib.suppress(OSError):
        CONGESTION.write_text("reno")


def describe() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    facts = {
        "date": time.strftime("%Y-%m-%d", time.gmtime()),
        "CPU": f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "memory": f"{memory / 2**30:.0f} GiB",
        "kernel": f"Linux {platform.release()}",
        "load at the start": f"{os.getloadavg()[0]:.2f}",
    }
    for name, command in {
        "L3 cache": first_line("cat", "/sys/devices/system/cpu/cpu0/cache/index3/size"),
        "congestion control": first_line("cat", CONGESTION),
        "GPU": first_line("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"),
        "program": first_line(BUILD / "tensorrail", "--version"),
        "commit": first_line("git", "-C", ROOT, "describe", "--always", "--dirty"),
    }.items():
        with contextlib.suppress(CannotRun):
            facts[name] = command()
    return facts
