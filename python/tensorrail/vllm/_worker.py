# SPDX-License-Identifier: Apache-2.0
"""What runs in each of vLLM's workers. The model itself fuses, shards and casts what it is fed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import LoadConfig, ModelConfig
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.platforms import current_platform

from .. import InvalidError, weights
from ._agreement import take_one_version, together
from ._backup import Backup
from ._origin import Connections, Origin

# vLLM shows only the loggers below its own.
log = init_logger("vllm.tensorrail")


def _gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if current_platform.is_cuda() else None


def _stream(source: weights.Source) -> Iterator[tuple[str, torch.Tensor]]:
    """The version is reported only once every worker has accepted it."""
    return source.stream(device=_gpu() or "cpu", report=False)


def _stream_tied(source: weights.Source) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM skips the head of a model that ties it, so that must equal one of the other tensors."""
    head = next((name for name in source.tensors if name.endswith("lm_head.weight")), None)
    alike = {}
    for name, tensor in _stream(source):
        if head and source.tensors[name].shape == source.tensors[head].shape:
            alike[name] = tensor
        yield name, tensor
    if head and len(alike) > 1:
        own = alike.pop(head)
        if not any(torch.equal(own, other.to(own.dtype)) for other in alike.values()):
            raise InvalidError(
                f"the config ties {head} to the embeddings, but the source's differs from them: "
                'start vLLM with "tie_word_embeddings": false in its config'
            )


def _feed(model: torch.nn.Module, config: ModelConfig, source: weights.Source) -> set[str] | None:
    """Returns the parameters that were loaded, if the model keeps track."""
    tied = getattr(config.hf_config, "tie_word_embeddings", False)
    stream = _stream_tied(source) if tied else _stream(source)
    loaded: set[str] | None = model.load_weights(stream)
    log.info("Took version %d through Tensorrail: %d tensors", source.version, len(source.tensors))
    return loaded


def _require_all(model: torch.nn.Module, config: ModelConfig, loaded: set[str] | None) -> None:
    # Like vLLM, this spares quantized models, whose parameters need not all be in a checkpoint.
    # With quantized=False, vLLM's check would overlook the loss of any linear layer.
    if config.quantization is None:
        DefaultModelLoader(LoadConfig()).track_weights_loading(model, loaded, quantized=True)


class ModelLoader(BaseModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        self._origin = Origin.parse(load_config.model_loader_extra_config)

    def download_model(self, model_config: ModelConfig) -> None:
        """Nothing is stored on the disk."""

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        def take(source: weights.Source) -> None:
            with together(model_config):
                _require_all(model, model_config, _feed(model, model_config, source))

        # A layer that is quantized as it loads ignores a second set of weights.
        repeatable = model_config.quantization is None
        with contextlib.closing(Connections(self._origin, near=_gpu())) as connections:
            take_one_version(connections, None, model_config, take, repeatable)


@dataclasses.dataclass
class Update:
    """version: by default the latest.
    strict: whether it must have all of the model's weights.
    atomic: whether to keep a copy of the old weights meanwhile, so that a failure can be undone.
    """

    version: int | None = None
    strict: bool = True
    atomic: bool = True


class TransferEngine(WeightTransferEngine):
    init_info_cls = Origin
    update_info_cls = Update
    _connections: Connections | None = None

    def parse_init_info(self, init_dict: dict[str, Any]) -> Origin:
        return Origin.parse(init_dict)

    def init_transfer_engine(self, init_info: Origin) -> None:
        self.shutdown()
        self._connections = Connections(init_info, near=_gpu())
        self._connections.connect()

    def start_weight_update(self) -> None:
        """Leaves the model whole: vLLM does not finish an update that has failed."""

    def receive_weights(self, update_info: Update) -> None:
        if self._connections is None:
            raise InvalidError("no trainer is known: call init_weight_transfer_engine first")
        take = functools.partial(self._take, update_info)
        version, atomic = update_info.version, update_info.atomic
        take_one_version(self._connections, version, self.model_config, take, repeatable=atomic)

    def _take(self, update: Update, source: weights.Source) -> None:
        model, config = self.model, self.model_config
        workers = self.vllm_config.parallel_config.local_world_size
        with together(config):
            backup = (
                Backup(model, _gpu() or torch.device("cpu"), workers) if update.atomic else None
            )
        try:
            with together(config):
                initialize_layerwise_reload(model)
                loaded = _feed(model, config, source)
                finalize_layerwise_reload(model, config)
                if update.strict:
                    _require_all(model, config, loaded)
        except Exception as error:
            self._abandon(backup)
            if backup:
                raise
            raise RuntimeError(
                f"version {source.version} may have overwritten a part of the model, so do not "
                f"resume until an update has succeeded: {error}"
            ) from error

    def _abandon(self, backup: Backup | None) -> None:
        """Ends a reload in which no layer has received anything, and so each keeps its tensors.

        vLLM would otherwise keep a bad tensor for the next update, and fill an incomplete layer
        with whatever is in fresh memory.
        """
        initialize_layerwise_reload(self.model)
        for layer in map(get_layerwise_info, self.model.modules()):
            layer.loaded_weights.clear()
            layer.load_numel = 0
        if backup:
            backup.restore_tensors()  # first, since attention layers derive theirs from these
        finalize_layerwise_reload(self.model, self.model_config)
        if backup:
            backup.restore_attributes()

    def finish_weight_update(self) -> None:
        """Each update is a whole model, and has been finished already."""

    def shutdown(self) -> None:
        if self._connections is not None:
            self._connections.close()
            self._connections = None
