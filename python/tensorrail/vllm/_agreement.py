# SPDX-License-Identifier: Apache-2.0
"""Keeps the workers that share a model on one version, and has them fail together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group, get_tp_group

from .. import weights
from ._origin import Connections

_T = TypeVar("_T")
_ATTEMPTS = 20


def _gather(value: _T, config: ModelConfig) -> list[_T]:
    # Only the last stage of a pipeline has a draft model.
    groups = [get_tp_group()] if config.runner_type == "draft" else [get_tp_group(), get_pp_group()]
    values = [value]
    for group in groups:
        parts = [values] * group.world_size
        dist.all_gather_object(parts, values, group=group.cpu_group)
        values = [each for part in parts for each in part]
    return values


@contextlib.contextmanager
def together(config: ModelConfig) -> Iterator[None]:
    """Raises in every worker if the block does in any."""
    try:
        yield
    except Exception as error:
        _gather(repr(error), config)
        raise
    if failure := max(_gather("", config)):
        raise RuntimeError(f"another worker has failed: {failure}")


def open_one_version(
    connections: Connections, version: int | None, config: ModelConfig
) -> weights.Source:
    """Opens it in every worker. The latest may change between one worker's call and another's."""
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as undo:
            with together(config):
                source = undo.enter_context(connections.open(version))
            versions = sorted(set(_gather(source.version, config)))
            if len(versions) == 1:
                undo.pop_all()
                return source
    raise RuntimeError(f"the workers keep finding different versions, last {versions}: name one")
