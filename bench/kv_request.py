# SPDX-License-Identifier: Apache-2.0
"""Times a decoder that reads one request's KV cache from a prefiller on the same host.

The cache is laid out as in vLLM: for each layer, one allocation of [K and V, blocks, 16 tokens,
8 heads, 128] in 16 bits. Each request has new random blocks on both sides. A time runs from their
numbers to the last byte. NIXL's contenders need `python -m tensorrail.nixl install`.
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import tensorrail as trl

BLOCK_TOKENS = 16
PAGE = BLOCK_TOKENS * 8 * 128 * 2  # bytes of one block's K or V in one layer

Pages = NDArray[np.int64]  # numbers within a layer
# Prepares a request, and returns what posts it and waits.
Read = Callable[[Pages, Pages], Callable[[], object]]


class Side:
    def __init__(self, options: argparse.Namespace, decodes: bool, pipe: Connection) -> None:
        self.options, self.decodes, self.pipe = options, decodes, pipe
        self.pages = 2 * options.blocks
        everything = np.arange(self.pages)
        self.layers = [self.content(layer, everything) for layer in range(options.layers)]
        self.synchronize()

    def content(self, layer: int, pages: Pages) -> torch.Tensor:
        """What the prefiller holds. No two words of the first 16 GiB are equal."""
        words = torch.arange(PAGE // 4, dtype=torch.int32, device=self.options.device)
        numbers = torch.from_numpy(pages + layer * self.pages).to(words)
        return numbers[:, None] * len(words) + words + 1

    def synchronize(self) -> None:
        if self.options.device != "cpu":
            torch.cuda.current_stream(self.options.device).synchronize()

    def swap(self, value: Any = None) -> Any:
        self.pipe.send(value)
        return self.pipe.recv()


@contextmanager
def native(side: Side) -> Iterator[Read]:
    with trl.Node(rails=side.options.rails) as node:
        regions = [node.register(layer) for layer in side.layers]
        address, tickets = side.swap((node.address, [each.grant().ticket for each in regions]))
        peer = node.connect(address)

        def read(here: Pages, there: Pages) -> Callable[[], object]:
            plan = trl.Plan(np.column_stack((here, there, np.ones_like(here))) * PAGE)
            transfers = [(*each, plan) for each in zip(regions, tickets, strict=True)]
            return lambda: peer.read_many(transfers).wait()

        yield read


@contextmanager
def through_nixl(side: Side, backend: str, params: dict[str, str]) -> Iterator[Read]:
    from nixl._api import nixl_agent, nixl_agent_config

    agent = nixl_agent("decoder" if side.decodes else "prefiller", nixl_agent_config(backends=[]))
    agent.create_backend(backend, params)
    label = "DRAM" if side.options.device == "cpu" else "VRAM"
    gpu = max(side.layers[0].get_device(), 0)
    bases = [layer.data_ptr() for layer in side.layers]
    agent.register_memory([(base, side.pages * PAGE, gpu, "") for base in bases], label)
    metadata, their_bases = side.swap((agent.get_agent_metadata(), bases))

    def prepare(name: str, starts: list[int]) -> object:
        rows = np.full((len(starts) * side.pages, 3), (0, PAGE, gpu), np.uint64)
        rows[:, 0] = np.add.outer(starts, np.arange(side.pages) * PAGE).ravel()
        return agent.prep_xfer_dlist(name, rows, label)

    local, remote = prepare("", bases), prepare(agent.add_remote_agent(metadata), their_bases)
    firsts = np.arange(len(bases), dtype=np.int32) * side.pages

    def indices(pages: Pages) -> NDArray[np.int32]:
        return np.ravel(firsts[:, None] + pages.astype(np.int32))

    def read(here: Pages, there: Pages) -> Callable[[], object]:
        handle = agent.make_prepped_xfer("READ", local, indices(here), remote, indices(there))

        def move() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            handle.release()

        return move

    yield read


@contextmanager
def through_ucx(side: Side, threads: int, segment: str | None) -> Iterator[Read]:
    # Without the second, UCX reads another process's memory on the same GPU over TCP.
    os.environ.update(UCX_NET_DEVICES="lo", UCX_CUDA_IPC_ENABLE_GET_ZCOPY="on")
    os.environ["UCX_WARN_UNUSED_ENV_VARS"] = "n"
    if segment:
        os.environ.update(UCX_TCP_TX_SEG_SIZE=segment, UCX_TCP_RX_SEG_SIZE=segment)
        os.environ["UCX_TLS"] = "tcp" if side.options.device == "cpu" else "tcp,cuda_copy"
    with through_nixl(side, "UCX", {"num_threads": str(threads)}) as read:
        yield read


def contenders(rails: str) -> dict[str, Callable[[Side], Any]]:
    ours = {"listen": "127.0.0.1:0", "rails": rails}
    found: dict[str, Callable[[Side], Any]] = {
        "native": native,
        "TENSORRAIL": partial(through_nixl, backend="TENSORRAIL", params=ours),
    }
    # vLLM gives UCX four threads, and SGLang eight.
    for threads in (0, 4, 8):
        for segment in ("1m", "64k") if rails == "tcp" else (None,):
            name = f"UCX, {threads} threads" + (f", {segment} segments" if segment else "")
            found[name] = partial(through_ucx, threads=threads, segment=segment)
    return found


@contextmanager
def products(device: str) -> Iterator[None]:
    """Keeps the GPU as busy as a decoder's is."""
    done = threading.Event()

    def multiply() -> None:
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
            while not done.is_set():
                for _ in range(8):
                    torch.mm(matrix, matrix)
                stream.synchronize()

    thread = threading.Thread(target=multiply)
    thread.start()
    time.sleep(0.5)
    try:
        yield
    finally:
        done.set()
        thread.join()


def measure(side: Side, read: Read, tokens: int) -> tuple[float, float]:
    """Median seconds, in all and to prepare. An untimed first request and the last are checked."""
    rng, blocks = np.random.default_rng(tokens), side.options.blocks

    def request(checked: bool) -> tuple[float, float]:
        chosen = [rng.choice(blocks, -(-tokens // BLOCK_TOKENS), replace=False) for _ in range(2)]
        here, there = (np.concatenate((each, each + blocks)) for each in chosen)
        if checked:
            for layer in side.layers:
                layer[here] = 0
            side.synchronize()
        began = time.perf_counter()
        move = read(here, there)
        preparing = time.perf_counter() - began
        move()
        took = time.perf_counter() - began
        for number, layer in enumerate(side.layers if checked else ()):
            if not torch.equal(layer[here], side.content(number, there)):
                raise RuntimeError(f"layer {number} has wrong bytes")
        return took, preparing

    request(checked=True)
    times: list[tuple[float, float]] = []
    until = time.perf_counter() + side.options.seconds
    while len(times) < 2 or time.perf_counter() < until:
        times.append(request(checked=False))
    took, preparing = np.median([*times, request(checked=True)], axis=0)
    return took, preparing


def report(
    options: argparse.Namespace, name: str, tokens: int, seconds: float, preparing: float
) -> None:
    size = -(-tokens // BLOCK_TOKENS) * 2 * options.layers * PAGE
    rate = size / seconds / 1e9
    if options.json:
        line = {"contender": name, "tokens": tokens, "bytes": size, "median_s": seconds}
        print(json.dumps(line | {"prepare_s": preparing, "gbytes_per_s": rate}), flush=True)
    else:
        figures = f"{seconds * 1e3:9.3f} ms {rate:8.2f} GB/s  ({preparing * 1e3:.3f} ms to prepare)"
        print(f"{name:30} {tokens:6} tokens {figures}", flush=True)


def run(options: argparse.Namespace, decodes: bool, pipe: Connection) -> None:
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    torch.set_num_threads(1)
    side = Side(options, decodes, pipe)
    for name, contender in contenders(options.rails).items():
        if options.only and not name.startswith(tuple(options.only)):
            continue
        with contender(side) as read:
            with products(options.device) if decodes and options.busy else nullcontext():
                for tokens in options.tokens if decodes else ():
                    report(options, name, tokens, *measure(side, read, tokens))
            side.swap()
        # An agent ends with its last reference, and its threads would disturb the next.
        del read
        gc.collect()
        side.swap()
    os._exit(0)  # NIXL's UCX backend can crash as the process exits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--rails", default="shm", choices=["shm", "tcp"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 4096], help="of a request")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--blocks", type=int, default=1024, help="of a layer, each of 64 KiB")
    parser.add_argument("--seconds", type=float, default=1, help="for each figure, at least")
    parser.add_argument("--only", action="append", help="a contender's name, or its beginning")
    parser.add_argument("--busy", action="store_true", help="beside matrix products on the GPU")
    parser.add_argument("--json", action="store_true", help="print one object a line")
    options = parser.parse_args()
    if not 0 < min(options.tokens) <= max(options.tokens) <= options.blocks * BLOCK_TOKENS:
        parser.error(f"a request has 1 to {options.blocks * BLOCK_TOKENS} tokens; see --blocks")
    if options.busy and options.device == "cpu":
        parser.error("--busy needs a GPU; give --device cuda:0")

    context = multiprocessing.get_context("spawn")
    sides = [
        context.Process(target=run, args=(options, decodes, pipe), daemon=True)
        for decodes, pipe in zip((False, True), context.Pipe(), strict=True)
    ]
    for side in sides:
        side.start()
    running = {side.sentinel: side for side in sides}
    while running:
        side = running.pop(wait(list(running))[0])  # type: ignore[arg-type]
        side.join()
        if side.exitcode:
            print(f"a process ended with status {side.exitcode}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
