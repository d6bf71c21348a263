# SPDX-License-Identifier: Apache-2.0
"""A decoder that reads one request's KV cache through NIXL, with the calls that vLLM makes.

Each layer is one registration. Every request has new random pages on both sides, and is timed from
their numbers to the last byte. Only --backend and its parameters differ between the contenders.
"""

import itertools

import numpy as np
import pair
from numpy.typing import NDArray

LAYERS = 32
BLOCK_TOKENS = 16
PAGE = BLOCK_TOKENS * 8 * 128 * 2  # 8 heads of 128 numbers of 16 bits


def choose_pages(rng: np.random.Generator, blocks: int, tokens: int) -> NDArray[np.int32]:
    """The same blocks in the K and the V of every layer."""
    chosen = rng.permutation(blocks)[: tokens // BLOCK_TOKENS]
    return (np.arange(2 * LAYERS)[:, None] * blocks + chosen).astype(np.int32).ravel()


def body(end: pair.End) -> None:
    from nixl_cu12._api import nixl_agent, nixl_agent_config

    options = end.options
    config = nixl_agent_config(bool(options.progress), backends=[])
    agent = nixl_agent("prefiller" if end.is_server else "decoder", config)
    params = dict(each.split(":") for each in options.params.split(",") if each)
    agent.create_backend(options.backend, params)

    # Each block is a page of K and a page of V. Even the least cache outgrows the CPU's.
    blocks = options.tokens // BLOCK_TOKENS + 64
    count = 2 * LAYERS * blocks
    cache = pair.plain_memory(count * PAGE).view(np.uint32).reshape(count, -1)
    cache[:] = np.arange(1, count + 1, dtype=np.uint32)[:, None] * end.is_server
    layers = [(layer.ctypes.data, layer.nbytes, 0, "") for layer in np.split(cache, LAYERS)]
    agent.register_memory(layers, "DRAM")
    metadata, their_base = end.swap((agent.get_agent_metadata(), cache.ctypes.data))
    other = agent.add_remote_agent(metadata)
    if end.is_server:
        end.attend(None if options.progress else agent.get_new_notifs)
        end.swap()  # before the agent goes
        return

    def prepare(name: str, base: int) -> object:
        pages = np.full((count, 3), (0, PAGE, 0), np.uint64)
        pages[:, 0] = base + np.arange(count) * PAGE
        return agent.prep_xfer_dlist(name, pages, "DRAM")

    local, remote = prepare("", cache.ctypes.data), prepare(other, their_base)
    rng = np.random.default_rng(1)
    requests = [[choose_pages(rng, blocks, options.tokens) for _ in range(2)] for _ in range(257)]
    here, there = requests.pop()

    def read(here: NDArray[np.int32], there: NDArray[np.int32]) -> None:
        handle = agent.make_prepped_xfer("READ", local, here, remote, there)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        handle.release()
        if state != "DONE":
            raise RuntimeError("the transfer failed")

    read(here, there)
    if not ((cache.min(axis=1)[here] == there + 1) & (cache.max(axis=1)[here] == there + 1)).all():
        raise ValueError("wrong data")
    turns = itertools.cycle(requests)
    end.time(lambda: read(*next(turns)), op_bytes=len(here) * PAGE)
    end.swap()


pair.main(body, backend="UCX", params="", progress=1, tokens=128)
