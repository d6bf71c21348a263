# SPDX-License-Identifier: Apache-2.0
"""Keeps the workers that share a model on one version, and has them fail together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch.distributed as dist
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group, get_tp_group

from .. import RevokedError, weights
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
    """Raises in every worker if the block does in any, and RevokedError in all or in none."""
    own = None
    try:
        yield
    except Exception as error:
        own = error
    revoked = isinstance(own, RevokedError)
    failures = list(filter(None, _gather(None if own is None else (revoked, repr(own)), config)))
    if not failures:
        return
    only_revoked, failure = min(failures)
    if own is not None and revoked == only_revoked:
        raise own
    raise (RevokedError if only_revoked else RuntimeError)(f"another worker has failed: {failure}")


def take_one_version(
    connections: Connections,
    version: int | None,
    config: ModelConfig,
    take: Callable[[weights.Source], None],
    repeatable: bool,
) -> None:
    """Has every worker take it. The trainer may move on between their calls, or in mid-read."""
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as stack:
            with together(config):
                source = stack.enter_context(connections.open(version))
            if len(set(_gather(source.version, config))) > 1:
                continue
            try:
                take(source)
                source.report()
                return
            except RevokedError:
                if version is not None or not repeatable:
                    raise
    raise RuntimeError(
        f"the trainer moved on {_ATTEMPTS} times before the workers had one version: have it wait "
        "for them, with weights.wait_for_workers"
    )
