# SPDX-License-Identifier: Apache-2.0
"""The binding of model.h, in python/model."""

from array import array
from collections.abc import Callable
from typing import TypeAlias

from ._core import Handle, Node, Op, Peer

# Kind, name, dtype, bits, box, size, region and offset. The box is the whole's shape, a start and
# an extent, as 64-bit words.
Shard: TypeAlias = tuple[int, str, str, int, bytes, int, int, int]

def models_open(node: Node, /) -> Handle: ...
def manifest(shards: tuple[Shard, ...], /) -> Handle: ...
def publish(
    models: Handle,
    name: str,
    version: int,
    manifest: Handle,
    regions: tuple[Handle, ...],
    check: Callable[[], str | None] | None,
    job: int = 0,
    /,
) -> None: ...
def readers(models: Handle, name: str, version: int, /) -> int: ...
def cut_off(models: Handle, name: str, version: int, /) -> int: ...
def retire(
    models: Handle, name: str, first: int, last: int, timeout: float, held: object, /
) -> Op[int]: ...
def await_workers(
    models: Handle, name: str, version: int, count: int, timeout: float, /
) -> Op[int]: ...
def workers(models: Handle, name: str, /) -> list[tuple[str, int, int]]: ...
def pull_open(
    models: Handle,
    peers: tuple[Peer, ...],
    name: str | None,
    min_version: int,
    exact: bool,
    runs: bytes,
    label: str,
    wait: float,
    timeout: float,
    /,
) -> tuple[Handle, Op[int]]: ...
def describe(pull: Handle, /) -> tuple[int, int, int, int]: ...
def run_of(pull: Handle, rank: int, /) -> int: ...
def weights(
    pull: Handle, count: int, /
) -> list[tuple[int, str, str, tuple[int, ...], int, int]]: ...
def covers(pull: Handle, table: array[int], /) -> None: ...
def read(
    pull: Handle,
    table: array[int],
    regions: tuple[Handle, ...],
    share: bool,
    checksum: bool,
    timeout: float,
    /,
) -> Op[int]: ...
def confirm(pull: Handle, applied: bool, keep: bool, timeout: float, /) -> Op[int]: ...
