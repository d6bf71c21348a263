# SPDX-License-Identifier: Apache-2.0
"""vLLM's load format and weight transfer backend, both named "tensorrail"."""

import functools
import logging

__all__ = ["register"]


@functools.cache
def register() -> None:
    """Adds them to vLLM, which calls this in each of its processes."""
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from ._worker import ModelLoader, TransferEngine
    except ImportError as error:
        # An error would stop a vLLM that has the package only for its NIXL backend.
        logging.getLogger(__name__).warning(
            "This vLLM cannot take its weights through Tensorrail, which is made for 0.33: %s",
            error,
        )
        return
    register_model_loader("tensorrail")(ModelLoader)
    WeightTransferEngineFactory.register_engine("tensorrail", TransferEngine)
