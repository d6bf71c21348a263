# SPDX-License-Identifier: Apache-2.0
"""trainer.py MODEL URL OUTPUT: a rank that takes one step under FSDP2, and updates that vLLM.

The same weights are saved in the folder OUTPUT, by PyTorch's own gather.
"""

import sys

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import tensorrail as trl
from tensorrail.vllm.trainer import TrainerInitInfo

path, url, output = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
sync = WeightTransferTrainerFactory.trainer_init(
    TrainerInitInfo(trl.Node(listen="0.0.0.0:0"), dtype=torch.bfloat16, rank=rank),
    client=HTTPVLLMWeightSyncClient(url),
    source=ModuleSource(model),
)

batch = torch.arange(1000, 1016).unsqueeze(0) + 16 * rank
model(batch, labels=batch).loss.backward()
torch.optim.SGD(model.parameters(), lr=0.01).step()
sync.send_weights()
sync.shutdown()

whole = {name: p.detach().full_tensor().bfloat16() for name, p in model.named_parameters()}
if rank == 0:
    save_file(whole, f"{output}/model.safetensors")
dist.destroy_process_group()
