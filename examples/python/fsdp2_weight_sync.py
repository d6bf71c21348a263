# SPDX-License-Identifier: Apache-2.0
"""Two FSDP2 ranks train a language model in fp32, and two tensor-parallel bf16 workers follow it.

    python examples/python/fsdp2_weight_sync.py

The model learns this file, byte by byte. No process gathers it for the sync: `train` publishes
shards and `follow` reads slices. Only the check that they agree does.
"""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from tensorrail import distributed, weights

TRAINERS, WORKERS = [0, 1], [2, 3]
STEPS, WIDTH, HEAD, CONTEXT = 10, 64, 16, 33
TEXT = torch.tensor(list(Path(__file__).read_bytes()))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        y = self.before_attention(x)
        q, k, v = (f(y).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.before_mlp(x))))


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.head.weight = self.tokens.weight

    def forward(self, text: Any) -> Any:
        """The loss of guessing each next byte."""
        x = self.tokens(text[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def excerpts(seed: int) -> Any:
    chance = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(TEXT) - CONTEXT, (8, 1), generator=chance)
    return TEXT[starts + torch.arange(CONTEXT + 1)]


def check_agreement(model: Any) -> None:
    """Each process gathers its model in bf16, and all four must have the same bytes."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        digest.update(whole.bfloat16().view(torch.uint8).numpy().tobytes())
    digests = [""] * dist.get_world_size()
    dist.all_gather_object(digests, digest.hexdigest())
    if len(set(digests)) != 1:
        raise SystemExit("the weights differ")


def train(job: distributed.Mesh, mesh: DeviceMesh) -> None:
    torch.manual_seed(0)
    model = LanguageModel()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        model(excerpts(2 * step + job.rank)).backward()
        optimizer.step()

        weights.publish(job.node, model, version=step, dtype=torch.bfloat16)
        weights.wait_for_workers(job.node, len(WORKERS), version=step)  # to stay in step

        check_agreement(model)


def follow(job: distributed.Mesh, mesh: DeviceMesh) -> None:
    model = LanguageModel().bfloat16()
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan)

    trainers = [job.peers[rank] for rank in TRAINERS]
    puller = weights.Puller(job.node, model)
    for step in range(1, STEPS + 1):
        got = puller.pull(trainers, min_version=step)

        with torch.no_grad():
            loss = model(excerpts(0))
        check_agreement(model)
        if job.rank == WORKERS[0]:
            whole = sum(parameter.nbytes for parameter in model.parameters())
            print(
                f"version {got.version}: read {got.size} of {whole} bytes, exact, loss {loss:.2f}"
            )


def be_rank(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    trainers, workers = DeviceMesh("cpu", TRAINERS), DeviceMesh("cpu", WORKERS)
    with distributed.connect() as job:
        if rank in TRAINERS:
            train(job, trainers)
        else:
            follow(job, workers)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(be_rank, (f"{folder}/store",), 4, start_method="fork")
