# SPDX-License-Identifier: Apache-2.0
"""Times a decoder that reads one request's KV cache from a prefiller on the same host.

The cache is laid out as in vLLM: for each layer, one allocation of [K and V, blocks, 16 tokens,
heads, 128] in 16 bits. Each request has new random blocks on both sides. A time runs from their
numbers to the last byte. NIXL's contenders need `python -m tensorrail.nixl install`.
"""

import argparse
import gc
import itertools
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
HEAD_BYTES = 128 * 2

Pages = NDArray[np.int64]  # numbers within a layer
# Prepares a request, and returns what posts it and waits.
Read = Callable[[Pages, Pages], Callable[[], object]]


class Side:
    def __init__(self, options: argparse.Namespace, decodes: bool, pipe: Connection) -> None:
        self.options, self.decodes, self.pipe = options, decodes, pipe
        self.device = options.device if decodes else options.source_device or options.device
        self.page = BLOCK_TOKENS * options.heads * HEAD_BYTES  # one block's K or V in one layer
        self.pages = 2 * options.blocks
        everything = np.arange(self.pages)
        self.layers = [self.content(layer, everything) for layer in range(options.layers)]
        self.synchronize()

    def content(self, layer: int, pages: Pages) -> torch.Tensor:
        """What the prefiller holds. No two words of the first 16 GiB are equal."""
        words = torch.arange(self.page // 4, dtype=torch.int32, device=self.device)
        numbers = torch.from_numpy(pages + layer * self.pages).to(words)
        return numbers[:, None] * len(words) + words + 1

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.current_stream(self.device).synchronize()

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
            plan = trl.Plan(np.column_stack((here, there, np.ones_like(here))) * side.page)
            transfers = [(*each, plan) for each in zip(regions, tickets, strict=True)]
            return lambda: peer.read_many(transfers).wait()

        yield read


@contextmanager
def through_nixl(side: Side, backend: str, params: dict[str, str]) -> Iterator[Read]:
    from nixl._api import nixl_agent, nixl_agent_config

    agent = nixl_agent("decoder" if side.decodes else "prefiller", nixl_agent_config(backends=[]))
    agent.create_backend(backend, params)
    label = "DRAM" if side.device == "cpu" else "VRAM"
    gpu = max(side.layers[0].get_device(), 0)
    bases = [layer.data_ptr() for layer in side.layers]
    agent.register_memory([(base, side.pages * side.page, gpu, "") for base in bases], label)
    metadata, their_bases = side.swap((agent.get_agent_metadata(), bases))

    def prepare(name: str, starts: list[int]) -> object:
        rows = np.full((len(starts) * side.pages, 3), (0, side.page, gpu), np.uint64)
        rows[:, 0] = np.add.outer(starts, np.arange(side.pages) * side.page).ravel()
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


class Products:
    """Keeps the GPU as busy as a decoder's is, and counts what it gets done."""

    def __init__(self, device: str) -> None:
        self.device, self.running = device, True
        self.ends: list[float] = []
        self.thread = threading.Thread(target=self.multiply)

    def __enter__(self) -> "Products":
        self.thread.start()
        while len(self.ends) < 10 and self.thread.is_alive():
            time.sleep(0.01)
        time.sleep(2.5)  # the GPU's clock swings by a tenth until it settles at its power limit
        return self

    def __exit__(self, *_: object) -> None:
        self.running = False
        self.thread.join()

    def multiply(self) -> None:
        with torch.cuda.stream(stream := torch.cuda.Stream(self.device)):
            matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=self.device)
            earlier = stream.record_event()
            while self.running:
                # One batch is queued ahead, so that the GPU never waits for Python.
                for _ in range(8):
                    torch.mm(matrix, matrix)
                later = stream.record_event(torch.cuda.Event(blocking=True))
                earlier.synchronize()
                self.ends.append(time.perf_counter())
                earlier = later
            stream.synchronize()

    def rate_since(self, began: float) -> float:
        ends = [end for end in self.ends if end >= began]
        return (len(ends) - 1) / (ends[-1] - ends[0])

    def rate_alone(self) -> float:
        began = time.perf_counter()
        time.sleep(0.2)
        return self.rate_since(began)


def measure(
    side: Side, read: Read, tokens: int, shuffled: bool, products: Products | None
) -> dict[str, float]:
    """Medians over the requests. An untimed one before them and one after are checked."""
    rng, blocks = np.random.default_rng(), side.options.blocks
    count = -(-tokens // BLOCK_TOKENS)

    def choose() -> Pages:
        first = rng.integers(blocks - count + 1)
        chosen = rng.choice(blocks, count, replace=False) if shuffled else first + np.arange(count)
        return np.concatenate((chosen, chosen + blocks))

    def timed(here: Pages, there: Pages) -> tuple[float, float]:
        began = time.perf_counter()
        move = read(here, there)
        preparing = time.perf_counter() - began
        move()
        return time.perf_counter() - began, preparing

    def check(here: Pages, there: Pages) -> None:
        for layer in side.layers:
            layer[here] = 0
        side.synchronize()
        read(here, there)()
        for number, layer in enumerate(side.layers):
            if not torch.equal(layer[here], side.content(number, there)):
                raise RuntimeError(f"layer {number} has wrong bytes")

    check(choose(), choose())
    times: list[tuple[float, float]] = []
    before = products.rate_alone() if products else 0
    began = time.perf_counter()
    while len(times) < 3 or time.perf_counter() < began + side.options.seconds:
        times.append(timed(choose(), choose()))
    kept = {}
    if products:
        kept["products_kept"] = 2 * products.rate_since(began) / (before + products.rate_alone())
    check(choose(), choose())
    took, preparing = np.median(times, axis=0)
    size = count * 2 * len(side.layers) * side.page
    rate = size / took / 1e9
    return {"bytes": size, "median_s": took, "prepare_s": preparing, "gbytes_per_s": rate, **kept}


def describe(line: dict[str, Any]) -> str:
    kept = f", products at {line['products_kept']:.0%}" if line["busy"] else ""
    return (
        f"{line['contender']:30} {line['tokens']:6} tokens "
        f"{'shuffled' if line['shuffled'] else 'contiguous':10} {line['median_s'] * 1e3:9.3f} ms "
        f"{line['gbytes_per_s']:8.2f} GB/s  ({line['prepare_s'] * 1e3:.3f} ms to prepare{kept})"
    )


def take_turns(side: Side, name: str, read: Read) -> None:
    options = side.options
    for busy in [False, True][: 1 + options.busy] * options.rounds:
        layouts = [True, False] if options.contiguous and not busy else [True]
        with Products(side.device) if busy else nullcontext() as products:
            for tokens, shuffled in itertools.product(options.tokens, layouts):
                line = {"contender": name, "tokens": tokens, "shuffled": shuffled, "busy": busy}
                line |= measure(side, read, tokens, shuffled, products)
                print(json.dumps(line) if options.json else describe(line), flush=True)


def run(options: argparse.Namespace, decodes: bool, pipe: Connection) -> None:
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    torch.set_num_threads(1)
    side = Side(options, decodes, pipe)
    for name, contender in contenders(options.rails).items():
        if options.only and not name.startswith(tuple(options.only)):
            continue
        with contender(side) as read:
            if decodes:
                take_turns(side, name, read)
            side.swap()
        # An agent ends with its last reference, and its threads would disturb the next.
        del read
        gc.collect()
        side.swap()
    os._exit(0)  # NIXL's UCX backend can crash as the process exits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--source-device", help="the prefiller's, if another; only for native")
    parser.add_argument("--rails", default="shm", choices=["shm", "tcp"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 4096], help="of a request")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--blocks", type=int, default=1024, help="of a layer")
    parser.add_argument("--heads", type=int, default=8, help="each adds 4 KiB to a page")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="for each figure, at least")
    parser.add_argument("--only", action="append", help="a contender's name, or its beginning")
    parser.add_argument("--busy", action="store_true", help="also beside matrix products")
    parser.add_argument("--contiguous", action="store_true", help="also with consecutive blocks")
    parser.add_argument("--json", action="store_true", help="print one object a line")
    options = parser.parse_args()
    if not 0 < min(options.tokens) <= max(options.tokens) <= options.blocks * BLOCK_TOKENS:
        parser.error(f"a request has 1 to {options.blocks * BLOCK_TOKENS} tokens; see --blocks")
    if options.busy and options.device == "cpu":
        parser.error("--busy needs a GPU; give --device cuda:0")
    if options.source_device and options.only != ["native"]:
        parser.error("--source-device needs --only native")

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
