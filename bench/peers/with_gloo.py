# SPDX-License-Identifier: Apache-2.0
"""Gloo's send and receive under PyTorch, with a part of the buffer on each of --streams."""

import collections
import contextlib
import os
import tempfile
import threading
from typing import Any

import pair
import torch
import torch.distributed as dist


def body(end: pair.End) -> None:
    streams = end.options.streams
    os.environ["GLOO_SOCKET_IFNAME"] = ",".join(["lo"] * streams)
    buffer = end.buffer(source=not end.is_server)
    parts = torch.from_numpy(buffer).chunk(streams)
    with tempfile.TemporaryDirectory() as own:
        folder = min(own, end.swap(own))
        rank = int(end.is_server)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        end.swap()
    flying: collections.deque[Any] = collections.deque()

    def drain(leave: int = 0) -> None:
        while len(flying) > leave:
            flying.popleft().wait()

    def post() -> None:
        drain(streams * (pair.DEPTH - 1))
        start = dist.irecv if end.is_server else dist.isend
        flying.extend(start(part, 1 - rank, tag=tag) for tag, part in enumerate(parts))

    def receive() -> None:
        with contextlib.suppress(RuntimeError):  # the last receives fail when the driver leaves
            while True:
                post()

    if end.is_server:
        threading.Thread(target=receive, daemon=True).start()
        end.attend()
        end.check(buffer)
    else:
        end.time(post, drain)


pair.main(body, streams=1)
