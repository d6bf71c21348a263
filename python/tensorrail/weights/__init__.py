# SPDX-License-Identifier: Apache-2.0
"""Weight sync: a trainer's ranks publish their shards, and workers pull their slices in place.

    weights.publish(node, model, version=step)      # each rank of the trainer
    weights.pull(ranks, model, min_version=7)       # each worker, with a Peer for each rank

A model is a torch.nn.Module, or a mapping of names to PyTorch tensors, DTensors, NumPy arrays or
Slices. `tensorrail pull` reads what is published here, and `pull` reads from `tensorrail serve`.
"""

from ._buffers import BufferWarning
from ._hold import MismatchError, NotReadyError
from ._placement import Slice
from ._publish import Worker, publish, wait_for_workers, withdraw, workers
from ._pull import pull, pull_async
from ._puller import Pulled, Puller
from ._source import Source, TensorInfo, open

__all__ = [
    "BufferWarning",
    "MismatchError",
    "NotReadyError",
    "Pulled",
    "Puller",
    "Slice",
    "Source",
    "TensorInfo",
    "Worker",
    "open",
    "publish",
    "pull",
    "pull_async",
    "wait_for_workers",
    "withdraw",
    "workers",
]
