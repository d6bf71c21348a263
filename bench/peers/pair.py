# SPDX-License-Identifier: Apache-2.0
"""Two Python processes that time one library, and print what `tensorrail bench --json` would."""

import argparse
import json
import mmap
import multiprocessing
import os
import random
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
DEPTH = 2  # bulk ops in flight


def plain_memory(size: int) -> Bytes:
    """Like that of `tensorrail bench --memory plain`."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class End:
    """One of the two processes. The driver times the work, and the server is its other end."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.size: int = options.size
        self.blocks: int = options.blocks
        ours, theirs = multiprocessing.Pipe()
        self.is_server = os.fork() == 0
        self.pipe, unused = (theirs, ours) if self.is_server else (ours, theirs)
        unused.close()

    def swap(self, value: object = None) -> Any:
        """Gives the other end a value, and waits for its own."""
        self.pipe.send(value)
        return self.pipe.recv()

    def offsets(self, source: bool) -> list[int]:
        """Where each block of the list lies in the source, or in the sink."""
        order = random.Random(source).sample(range(self.blocks), self.blocks)
        return [index * self.size for index in order]

    def marks(self) -> Bytes:
        return (np.arange(self.blocks) % 127 + 1).astype(np.uint8)[:, None]

    def buffer(self, source: bool) -> Bytes:
        array = plain_memory(self.size * self.blocks)
        rows = np.array(self.offsets(source)) // self.size
        array.reshape(self.blocks, -1)[rows] = self.marks() if source else 0
        return array

    def check(self, sink: NDArray[Any]) -> None:
        rows = np.array(self.offsets(source=False)) // self.size
        if not (sink.reshape(self.blocks, -1)[rows] == self.marks()).all():
            raise ValueError("wrong data")

    def attend(self, idle: Callable[[], object] | None = None) -> None:
        """The server's side of `time`. It calls `idle` in a loop meanwhile."""
        for _ in range(2):
            while idle and not self.pipe.poll():
                for _ in range(100):
                    idle()
            self.pipe.recv()
            self.pipe.send(time.process_time())

    def time(
        self,
        post: Callable[[], object],
        drain: Callable[[], object] = lambda: None,
        op_bytes: int = 0,
    ) -> None:
        """Repeats `post`, which waits for room and starts an op. `drain` waits for the rest."""

        def repeat(seconds: float) -> tuple[int, float]:
            ops, start = 0, time.perf_counter()
            while not ops or time.perf_counter() < start + seconds:
                post()
                ops += 1
            drain()
            return ops, time.perf_counter() - start

        repeat(self.options.seconds / 4)
        before = self.swap() + time.process_time()
        ops, seconds = repeat(self.options.seconds)
        figures = {
            "seconds": seconds,
            "cpu_seconds": self.swap() + time.process_time() - before,
            "ops_per_s": ops / seconds,
            "gbytes_per_s": ops * (op_bytes or self.size * self.blocks) / seconds / 1e9,
            "latency_us_mean": seconds / ops * 1e6,
        }
        print(json.dumps(figures), flush=True)


def main(body: Callable[[End], None], **defaults: object) -> None:
    """Runs `body` in both processes. `defaults` names the library's own options."""
    parser = argparse.ArgumentParser()
    for name, default in {"size": 64 << 20, "blocks": 1, "seconds": 1.0, **defaults}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    end = End(parser.parse_args())
    # It leaves at once: some libraries take seconds to shut down, or log past the last error.
    try:
        body(end)
        end.swap()
    except (EOFError, ConnectionError):
        os._exit(1)  # the other end has said why
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
