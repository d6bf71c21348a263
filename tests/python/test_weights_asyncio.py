# SPDX-License-Identifier: Apache-2.0
"""Pulls that are awaited."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matrix import MATRIX, rows
from support import PATIENCE

import tensorrail as trl
from tensorrail import weights


def test_a_pull_is_awaited(node, ranks, publish):
    async def main():
        model = {"w": np.zeros_like(MATRIX)}
        with weights.Puller(node, model) as puller:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(puller.pull_async(ranks), 0.05)
            pulling = asyncio.ensure_future(puller.pull_async(ranks))
            for rank in 0, 1:
                await asyncio.sleep(0.01)
                assert not pulling.done()
                with pytest.raises(trl.InvalidError, match="is pulling"):
                    puller.pull(ranks)
                publish(rank, rows(rank))
            assert (await asyncio.wait_for(pulling, PATIENCE)).version == 1
        assert np.array_equal(model["w"], MATRIX)

    asyncio.run(main())


@pytest.mark.parametrize("atomic", [True, False])
def test_a_cancel_never_leaves_a_part_of_a_version(ranks, publish, atomic):
    publish(0, {"large": np.ones(1 << 22), "small": np.ones(2)})
    model = {"large": np.zeros(1 << 22), "small": np.zeros(2)}

    def cancel_soon(name):  # it runs just before the read is posted
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        return name

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(weights.pull_async(ranks[0], model, rename=cancel_soon, atomic=atomic))
    assert len({value for array in model.values() for value in (array.min(), array.max())}) == 1


def test_other_tasks_see_one_version_throughout_a_pull(ranks, publish):
    async def main():
        pulling = asyncio.ensure_future(weights.pull_async(ranks[0], model))
        while not pulling.done():
            assert len({array[end] for array in model.values() for end in (0, -1)}) == 1
            await asyncio.sleep(0)
        return pulling.result()

    publish(0, {"large": np.ones(1 << 22), "small": np.ones(2)})
    model = {"large": np.zeros(1 << 22), "small": np.zeros(2)}
    assert asyncio.run(main()).version == 1


def test_closing_the_node_ends_a_wait(node, ranks):
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(weights.pull, ranks, {"w": MATRIX.copy()})
        time.sleep(0.1)
        node.close()
        with pytest.raises(trl.StoppedError):
            pulling.result(PATIENCE)
