# SPDX-License-Identifier: Apache-2.0
"""A copy of a worker's part of the model, to undo an update that fails.

Only the model knows which slices a worker needs and whether they fit, and it tells by loading them.
So the old weights are kept, where `weights.pull` keeps the new ones until all have arrived.
"""

from __future__ import annotations

import torch

from ..weights import _room


def _can_change(tensor: torch.Tensor) -> bool:
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    return not tensor.is_meta and all(step or count < 2 for count, step in strides)


class Backup:
    def __init__(self, model: torch.nn.Module, device: torch.device, local_workers: int) -> None:
        tensors = [t.data for t in (*model.parameters(), *model.buffers()) if _can_change(t)]
        size = sum(tensor.nbytes for tensor in tensors)
        if not _room.on_gpu(size, str(device)):
            _room.check_host(size * local_workers, '"atomic": false')
            device = torch.device("cpu")
        self._tensors = [(tensor, tensor.to(device, copy=True)) for tensor in tensors]
        # A layer may keep what it derives from its weights, such as a packed copy, in attributes.
        self._attributes = [(layer, dict(vars(layer))) for layer in model.modules()]

    def restore_tensors(self) -> None:
        for tensor, copy in self._tensors:
            tensor.copy_(copy)

    def restore_attributes(self) -> None:
        for layer, attributes in self._attributes:
            vars(layer).update(attributes)
