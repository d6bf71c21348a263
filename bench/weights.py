# SPDX-License-Identifier: Apache-2.0
"""Times weight sync beside torch.distributed's broadcast, between two processes on one host.

A time runs from the trainer's first call until both sides have finished, publishing included.
With --tensors it instead gives the CPU time, of both processes, for models of that many tensors.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import timings
import torch
import torch.distributed as dist

from tensorrail import distributed, weights

Sync = Callable[[], object]


def transformer(width: int, layers: int, device: str) -> dict[str, torch.Tensor]:
    """With width 768 and 12 layers, the 148 tensors of GPT-2 small."""
    shapes = [(50257, width), (1024, width), (width,), (width,)]
    for rows, columns in [(1, 3), (1, 1), (1, 4), (4, 1)] * layers:
        shapes += [(rows * width, columns * width), (columns * width,)]
    shapes += [(width,)] * 4 * layers
    return {
        str(i): torch.zeros(s, dtype=torch.bfloat16, device=device) for i, s in enumerate(shapes)
    }


def ours(rails: str, state: dict[str, torch.Tensor]) -> dict[str, Sync]:
    mesh = distributed.connect(rails=rails)
    version = 0

    def sync(name: str, pull: Callable[..., object]) -> None:
        nonlocal version
        version += 1
        if mesh.rank:
            pull(mesh.peers[0], name=name, version=version)
        else:
            weights.publish(mesh.node, state, name=name, version=version, copy=name == "snapshot")
        if name == "in place":
            dist.barrier()
            weights.withdraw(mesh.node, name=name)

    def puller(atomic: bool = True) -> Callable[..., object]:
        """One for each contender, since it plans again whenever the manifest changes."""
        return weights.Puller(mesh.node, state, atomic=atomic).pull

    return {
        f"Tensorrail {rails}": partial(sync, "snapshot", partial(weights.pull, model=state)),
        f"Tensorrail {rails}, Puller": partial(sync, "snapshot", puller()),
        f"Tensorrail {rails}, Puller, atomic=False": partial(sync, "snapshot", puller(False)),
        f"Tensorrail {rails}, Puller, copy=False": partial(sync, "in place", puller()),
    }


def broadcast_each(group: dist.ProcessGroup, tensors: list[torch.Tensor]) -> None:
    for work in [dist.broadcast(tensor, 0, group, async_op=True) for tensor in tensors]:
        work.wait()


def broadcast_buckets(group: dist.ProcessGroup, tensors: list[torch.Tensor]) -> None:
    """What DistributedDataParallel does."""
    dist._broadcast_coalesced(group, tensors, 250 << 20, 0)


def timed(sync: Sync, tensors: list[torch.Tensor], value: int) -> float:
    def wait_for_gpu() -> None:
        if tensors[0].is_cuda:
            torch.cuda.synchronize()

    for tensor in tensors:
        tensor.fill_(0 if dist.get_rank() else value)
    wait_for_gpu()
    dist.barrier()
    start = time.monotonic()
    sync()
    wait_for_gpu()
    times = torch.tensor([-start, time.monotonic()], dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if not torch.cat([tensor.flatten() for tensor in tensors]).eq(value).all():
        raise SystemExit("wrong values arrived")
    return float(times.sum())


def sync_many(rails: str, count: int, options: argparse.Namespace) -> dict[str, float]:
    """CPU seconds of the first sync between two new nodes, and of later ones."""
    state = {
        f"layers.{i // 100}.experts.{i % 100}.weight": torch.zeros(
            options.tensor_size, dtype=torch.uint8, device=options.device
        ).view(torch.bfloat16)
        for i in range(count)
    }
    tensors = list(state.values())

    def sync(version: int, pull: Callable[..., object]) -> float:
        if not mesh.rank:
            torch._foreach_add_(tensors, 1)
        dist.barrier()
        start = time.process_time()
        if mesh.rank:
            pull(mesh.peers[0], version=version)
        else:
            weights.publish(mesh.node, state, version=version)
            weights.wait_for_workers(mesh.node, 1, version=version)
        spent = torch.tensor(time.process_time() - start)
        dist.all_reduce(spent)
        if not torch.cat(tensors).eq(version).all():
            raise SystemExit("wrong values arrived")
        return float(spent)

    with distributed.connect(rails=rails) as mesh:
        once = partial(weights.pull, model=state)
        first, _, later = (sync(version, once) for version in (1, 2, 3))
        with weights.Puller(mesh.node, state) as puller:
            _, *kept = (sync(version, puller.pull) for version in (4, 5, 6, 7))
    return {"first sync": first, "later, pull": later, "later, Puller": statistics.median(kept)}


def scale(options: argparse.Namespace) -> None:
    for rails in options.rails:
        sync_many(rails, 100, options)  # warms up
        rounds = [
            [sync_many(rails, count, options) for count in options.tensors]
            for _ in range(options.rounds)
        ]
        for name in rounds[0][0] if dist.get_rank() else ():
            each = [statistics.median(r[name] for r in runs) for runs in zip(*rounds, strict=True)]
            if options.json:
                line = {"contender": f"{rails}, {name}", "tensors": options.tensors, "cpu_s": each}
                print(json.dumps(line))
            else:
                times = "".join(f"{seconds * 1e3:9.1f} ms" for seconds in each)
                print(f"{f'{rails}, {name}':24}{times}  {each[-1] / each[0]:5.1f} times")


def compare(options: argparse.Namespace) -> None:
    state = transformer(options.width, options.layers, options.device)
    tensors = list(state.values())
    flat = [torch.cat([tensor.flatten() for tensor in tensors])]
    contenders: dict[str, Callable[[int], float]] = {}
    for rails in options.rails:
        contenders |= {n: partial(timed, sync, tensors) for n, sync in ours(rails, state).items()}
    for backend in options.backends or ["gloo", "nccl"][: 1 + tensors[0].is_cuda]:
        group = dist.new_group(backend=backend)
        for name, function, moved in [
            ("each tensor", broadcast_each, tensors),
            ("buckets", broadcast_buckets, tensors),
            ("model already flat", broadcast_each, flat),
        ]:
            contenders[f"{backend}, {name}"] = partial(
                timed, partial(function, group, moved), moved
            )
    seconds = timings.interleave(contenders, options.rounds)
    if dist.get_rank():
        timings.report(seconds, flat[0].nbytes, options.json)


def be_rank(rank: int, store: str, options: argparse.Namespace) -> None:
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=f"host{rank}")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    if options.tensors:
        torch.set_num_threads(1)  # idle ones spin, which would count
        scale(options)
    else:
        compare(options)
    dist.destroy_process_group()


def main() -> None:
    parser = timings.parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rails", nargs="+", default=["shm", "tcp"])
    parser.add_argument("--backends", nargs="+", choices=["gloo", "nccl"])
    parser.add_argument("--tensors", nargs="+", type=int, metavar="COUNT")
    parser.add_argument("--tensor-size", type=int, default=2048, help="bytes, with --tensors")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", parser.parse_args()
        torch.multiprocessing.start_processes(be_rank, arguments, 2, start_method="fork")


if __name__ == "__main__":
    main()
