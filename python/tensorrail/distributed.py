# SPDX-License-Identifier: Apache-2.0
"""Tensorrail in a torch.distributed job: connect its ranks, or carry its NCCL traffic.

`python -m tensorrail.distributed nccl-env` prints `nccl_env()` as commands for a shell.
"""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
import json
import os
import shlex
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorrail as trl

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["Mesh", "connect", "nccl_env"]


@dataclass(frozen=True)
class Mesh:
    """This rank's node, and its connections to the group. Closing it closes the node."""

    node: trl.Node
    rank: int  #: in the group
    peers: tuple[trl.Peer, ...]  #: by rank in the group, this one included

    def close(self) -> None:
        """Does not wait for the other ranks, so put a barrier first if they may still read."""
        self.node.close()

    def __enter__(self) -> Mesh:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Meeting:
    """Rounds of an all-gather through a store. A rank that fails says so, and the others raise."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._deadline = time.monotonic() + timeout
        # torchrun's store outlives a restart of the workers.
        prefix = f"tensorrail/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._prefix = f"{prefix}/{store.add(f'{prefix}/calls/{rank}', 1)}"
        self._round = 0

    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def _key(self, rank: int) -> str:
        return f"{self._prefix}/{self._round}/{rank}"

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # the store may be what failed
            self._store.set(self._key(self._rank), json.dumps({"error": str(error)}))

    def gather(self, value: str) -> list[str]:
        keys = [self._key(rank) for rank in range(self._size)]
        self._store.set(keys[self._rank], json.dumps({"value": value}))
        self._round += 1
        try:
            self._store.wait(keys, timedelta(seconds=self.left()))
        except RuntimeError:
            late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            if late:
                raise trl.DeadlineError(
                    f"{len(late)} of {self._size} ranks did not come in time, among them "
                    f"{late[:16]}; every rank of the group must call connect()"
                ) from None
        entries = [json.loads(entry) for entry in self._store.multi_get(keys)]
        for rank, entry in enumerate(entries):
            if "error" in entry:
                raise trl.RemoteError(f"rank {rank} could not connect: {entry['error']}")
        return [entry["value"] for entry in entries]


def _loopback_id() -> str:
    """Equal in processes that share a loopback interface. Containers may share a host name."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {socket.gethostname()} {os.readlink('/proc/self/ns/net')}"


def _reachable_address() -> str:
    """This host's address on the route to the job's master, or else all of its addresses."""
    with contextlib.suppress(KeyError, OSError):
        routes = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, master = min(routes, key=lambda route: route[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(master)  # only picks the route; nothing is sent
            host = probe.getsockname()[0]
        if not ipaddress.ip_address(host).is_loopback:
            return f"[{host}]:0" if ":" in host else f"{host}:0"
    return "0.0.0.0:0"


def connect(
    group: ProcessGroup | None = None,
    *,
    listen: str | None = None,
    timeout: float = 300.0,
    **options: Any,
) -> Mesh:
    """Opens a node and connects it to every rank of a process group. Each rank must call it.

    Addresses travel through the group's store, so it works with any backend, and needs no port or
    secret of its own.

    Args:
        group: By default, the whole job.
        listen: By default, loopback if all ranks are on one host, and else this host's address on
            the route to MASTER_ADDR.
        timeout: Seconds for all ranks to come and connect.
        options: For `tensorrail.Node`, such as `rails`.
    """
    import torch.distributed as dist

    if not dist.is_initialized():
        raise trl.InvalidError("call torch.distributed.init_process_group() first")
    if not 0 < timeout <= 1e6:
        raise trl.InvalidError(f"timeout is {timeout}; give seconds, up to 1000000")
    group = dist.group.WORLD if group is None else group
    rank = dist.get_rank(group)
    if group is None or rank < 0:
        raise trl.InvalidError("this rank is not in the group; only its members call connect()")
    meeting = _Meeting(group.get_group_store(), rank, group.size(), timeout)
    with contextlib.ExitStack() as undo:
        try:
            one_host = len(set(meeting.gather(_loopback_id()))) == 1
            listen = listen or ("127.0.0.1:0" if one_host else _reachable_address())
            node = undo.enter_context(trl.Node(listen=listen, **options))
            addresses = meeting.gather(node.address)
            peers = [node.connect(a, timeout=meeting.left(), wait=False) for a in addresses]
            for peer in peers:
                peer.wait_connected()
            meeting.gather("connected")
        except BaseException as error:
            meeting.fail(error)
            raise
        undo.pop_all()
    return Mesh(node, rank, tuple(peers))


def nccl_env() -> dict[str, str]:
    """The variables that make NCCL load this package's plugin, and fail rather than use another.

    Set them before NCCL starts: `os.environ.update(tensorrail.distributed.nccl_env())`.
    """
    return {"NCCL_NET_PLUGIN": trl.nccl_plugin_path(), "NCCL_NET": "Tensorrail"}


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tensorrail.distributed",
        description="Prints the settings that make NCCL load Tensorrail's plugin.",
        epilog='Use it as: eval "$(python -m tensorrail.distributed nccl-env)"',
    )
    parser.add_argument("command", choices=["nccl-env"])
    parser.parse_args()
    for name, value in nccl_env().items():
        print(f"export {name}={shlex.quote(value)}")


if __name__ == "__main__":
    _main()
