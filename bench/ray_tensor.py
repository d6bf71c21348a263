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
import tensorrail.ray
import timings
import torch
from ray.experimental.collective import create_collective_group


class Worker:
    def fill(self, size: int, value: int) -> None:
        self.tensor = torch.full((size // 8,), value)

    def give(self) -> torch.Tensor:
        return self.tensor

    def total(self, tensor: torch.Tensor) -> int:
        return int(tensor.sum())


def timed(source: Any, sink: Any, size: int, transport: str | None, value: int) -> float:
    ray.get(source.fill.remote(size, value))
    give = source.give.options(tensor_transport=transport) if transport else source.give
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
    transports = {"Tensorrail": "tensorrail", "Ray's object store": None, "Ray's gloo": "gloo"}
    contenders = {name: partial(timed, source, sink, size, way) for name, way in transports.items()}
    timings.report(timings.interleave(contenders, options.rounds), size, options.json)
    ray.shutdown()


if __name__ == "__main__":
    main()
