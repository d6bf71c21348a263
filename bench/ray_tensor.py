# SPDX-License-Identifier: Apache-2.0
"""Times a tensor's way between two Ray actors on one host, by Tensorrail and by Ray's own means.

A time runs from the driver's call of the first actor until the second has summed the tensor.
TENSORRAIL_RAILS=tcp takes Tensorrail off shared memory.
"""

import os
import time
from functools import partial
from typing import Any

import ray
import timings
import torch
from ray.experimental.collective import create_collective_group

import tensorrail.ray


class Worker:
    def fill(self, size: int, value: int) -> None:
        self.tensor = torch.full((size // 8,), value)

    def give(self) -> torch.Tensor:
        return self.tensor

    def give_array(self) -> Any:
        """The object store's best case: it pickles a tensor, but maps an array."""
        return self.tensor.numpy()

    def total(self, tensor: Any) -> int:
        return int(tensor.sum())


def timed(source: Any, sink: Any, size: int, give: Any, value: int) -> float:
    ray.get(source.fill.remote(size, value))
    start = time.monotonic()
    total = ray.get(sink.total.remote(give.remote()))
    seconds = time.monotonic() - start
    if total != size // 8 * value:
        raise SystemExit("wrong values arrived")
    return seconds


def main() -> None:
    parser = timings.parser(__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the tensor's size")
    options = parser.parse_args()
    size = options.mib << 20
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo")
    tensorrail.ray.register()
    ray.init(address="local", include_dashboard=False, object_store_memory=3 * size + (80 << 20))
    worker: Any = ray.remote(enable_tensor_transport=True)(Worker)
    source, sink = worker.remote(), worker.remote()
    create_collective_group([source, sink], backend="torch_gloo")
    ways = {
        "Tensorrail": source.give.options(tensor_transport="tensorrail"),
        "object store": source.give,
        "object store, as a NumPy array": source.give_array,
        "Ray's gloo transport": source.give.options(tensor_transport="gloo"),
    }
    contenders = {name: partial(timed, source, sink, size, give) for name, give in ways.items()}
    timings.report(timings.interleave(contenders, options.rounds), size, options.json)
    ray.shutdown()


if __name__ == "__main__":
    main()
