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
import re
import shlex
import socket
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorrail as trl
from tensorrail import _core
from tensorrail._node import settings_text

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["Mesh", "connect", "nccl_env"]

_ZONE = re.compile(r"%[^]]+")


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
        """A store takes 0 as no limit, and counts milliseconds in 32 bits."""
        return min(max(self._deadline - time.monotonic(), 0.001), 2e6)

    def _key(self, rank: int) -> str:
        return f"{self._prefix}/{self._round}/{rank}"

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # the store may be what failed
            self._store.set(self._key(self._rank), json.dumps({"error": str(error)}))

    def gather(self, value: Any) -> list[Any]:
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
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {socket.gethostname()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return uuid.uuid4().hex


def _resolve(host: str | None) -> list[tuple[socket.AddressFamily, Any]]:
    """The host's socket addresses, but for those on loopback."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM) if host else []
    except (OSError, UnicodeError):
        return []
    return [(f[0], f[4]) for f in found if not ipaddress.ip_address(f[4][0]).is_loopback]


def _host_of(address: Any) -> str:
    return socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


def _own(host: str | None) -> str | None:
    """The first of the host's addresses that is this machine's."""
    for family, address in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(address)
            return _host_of(address)
    return None


def _gloos_choice() -> str | None:
    """The interface or address that Gloo takes, unless that is loopback."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if not interface:
        return _own(socket.gethostname())
    exists = any(name == interface.partition(":")[0] for _, name in socket.if_nameindex())
    return interface if exists and interface != "lo" else None


def _route_to_master(store: Any) -> tuple[str | None, str | None]:
    """This end and the far end of the route to the job's store, unless that is loopback."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    addresses = _resolve(getattr(store, "host", None) or os.environ.get("MASTER_ADDR"))
    for family, master in sorted(addresses, key=lambda each: each[0] != socket.AF_INET):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((master[0], 1, *master[2:]))  # only picks the route; nothing is sent
            return _host_of(probe.getsockname()), master[0]
    return None, None


def _choose_listen(meeting: _Meeting, store: Any, has_gloo: bool) -> str:
    """Where the other ranks can reach this one. It takes one round of the meeting."""
    source, master = _route_to_master(store)
    ranks = meeting.gather([_loopback_id(), master])
    if len({loopback for loopback, _ in ranks}) == 1:
        return "127.0.0.1:0"
    # The master's own host may know it as loopback, but the others know better.
    source = source or next(filter(None, map(_own, {seen for _, seen in ranks})), None)
    # Gloo has connected every pair of ranks already, which proves its choice.
    host = (_gloos_choice() or source) if has_gloo else (source or _gloos_choice())
    host = host or "0.0.0.0"
    return f"[{host}]:0" if ":" in host else f"{host}:0"


def _advertises(options: dict[str, Any]) -> bool:
    text = settings_text(options.get("settings"), options.get("advertise"))
    given = re.findall(r"(?i)\badvertise=([^\s,]*)", text)
    return bool(given[-1] if given else os.environ.get("TENSORRAIL_ADVERTISE"))


def _in_own_zone(address: str, own: str) -> str:
    """A link-local address names its host's interface, and here that link has this node's."""
    zone = _ZONE.search(own)
    return _ZONE.sub(lambda _: zone[0], address) if zone else address


def connect(
    group: ProcessGroup | None = None,
    *,
    listen: str | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Mesh:
    """Opens a node and connects it to every rank of a process group. Each rank must call it.

    Addresses travel through the group's store, so it works with any backend, and needs no port or
    secret of its own.

    Args:
        group: By default, the whole job.
        listen: By default, loopback if all ranks are on one host, and else where Gloo listens, or
            this host's address on the route to the job's store.
        timeout: Seconds for all ranks to come and connect; by default 300.
        options: For `tensorrail.Node`, such as `rails` or `advertise`.
    """
    timeout = _core.seconds(timeout, 300)
    import torch.distributed as dist

    if not dist.is_initialized():
        raise trl.InvalidError("call torch.distributed.init_process_group() first")
    group = dist.group.WORLD if group is None else group
    rank = dist.get_rank(group)
    if group is None or rank < 0:
        raise trl.InvalidError("this rank is not in the group; only its members call connect()")
    store = group.get_group_store()
    meeting = _Meeting(store, rank, group.size(), timeout)
    with contextlib.ExitStack() as undo:
        try:
            chosen = _choose_listen(meeting, store, "gloo" in dist.get_backend_config())
            listen = listen or (None if _advertises(options) else chosen)
            node = undo.enter_context(trl.Node(listen=listen, **options))
            addresses = [_in_own_zone(a, node.address) for a in meeting.gather(node.address)]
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
