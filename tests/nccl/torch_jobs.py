#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Runs real NCCL under PyTorch over the plugin, on one GPU and loopback.

    LD_LIBRARY_PATH=build:$LD_LIBRARY_PATH tests/nccl/torch_jobs.py [JOB...]

Each rank has its own NCCL_HOSTID, so NCCL takes the ranks for separate hosts and uses the network.
NCCL_NET is always set, so a fallback is an error. Exits with 77 if there is no PyTorch or GPU.
"""

import argparse
import hashlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

try:
    import torch
    import torch.distributed as dist
except ImportError:
    print("skip: PyTorch is not installed")
    sys.exit(77)

MIB = 1 << 20
SIZES = [4, 60, 1024, 16388, 262144, MIB + 12, 16 * MIB, 100 * MIB + 4, 1024 * MIB]
PLUGIN = os.environ.get("NCCL_NET_PLUGIN", "tensorrail")
TRANSPORTS = {
    "Tensorrail": {"NCCL_NET": "Tensorrail", "NCCL_NET_PLUGIN": PLUGIN},
    "Socket": {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"},
}

Body = Callable[[int, int], Any]


class JobError(Exception):
    pass


@dataclass
class Options:
    ranks: list[int]
    protocols: list[str]
    largest: int
    timeout: float


# ---- Launching ---------------------------------------------------------------------------------


def be_rank(body: Body, rank: int, ranks: int, env: dict[str, str], out: Connection) -> None:
    os.environ.update(env, NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    try:
        torch.cuda.set_device(0)
        # NCCL's own timeout is far off, so it cannot pass for an error from the network.
        dist.init_process_group(
            "nccl", f"file://{env['STORE']}", timedelta(hours=1), world_size=ranks, rank=rank
        )
        result = body(rank, ranks)
        dist.destroy_process_group()
        out.send((True, result))
    except Exception:
        out.send((False, traceback.format_exc()))


def launch(
    body: Body, ranks: int, env: dict[str, str], timeout: float
) -> list[tuple[bool, Any] | None]:
    """What each rank returned or raised, or None if it died."""
    forks = multiprocessing.get_context("fork")
    deadline = time.monotonic() + timeout
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = forks.Pipe(duplex=False)
                arguments = (body, rank, ranks, {**env, "STORE": f"{folder}/store"}, theirs)
                processes.append(forks.Process(target=be_rank, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            return [collect(pipe, deadline) for pipe in pipes]
        finally:
            for process in processes:
                process.join(1)
                process.kill()
                process.join()


def collect(pipe: Connection, deadline: float) -> tuple[bool, Any] | None:
    if not pipe.poll(max(deadline - time.monotonic(), 0)):
        raise JobError("a rank is still running at the time limit")
    try:
        outcome: tuple[bool, Any] = pipe.recv()
    except EOFError:
        return None
    return outcome


def run(body: Body, ranks: int, env: dict[str, str], timeout: float) -> list[Any]:
    results = []
    for rank, outcome in enumerate(launch(body, ranks, env, timeout)):
        if outcome is None or not outcome[0]:
            raise JobError(f"rank {rank}: {outcome[1] if outcome else 'it died'}")
        results.append(outcome[1])
    return results


# ---- Collectives -------------------------------------------------------------------------------


def pattern(rank: int, count: int) -> Any:
    """Differs by rank, place and size. Integers add up exactly in any order."""
    places = torch.arange(count, dtype=torch.int32, device="cuda")
    return places.mul_(2 * rank + 3).add_(count + 1000003 * rank)


def blank(count: int) -> Any:
    return torch.full((count,), -1, dtype=torch.int32, device="cuda")


def each_collective(rank: int, ranks: int, count: int) -> Iterator[tuple[str, Any, Any]]:
    """Yields a name, what NCCL gave and what it should have."""
    everyone = range(ranks)
    share = max(count // ranks, 1)
    whole, mine = share * ranks, slice(rank * share, (rank + 1) * share)

    got = pattern(rank, count)
    dist.all_reduce(got)
    yield "all-reduce", got, sum(pattern(other, count) for other in everyone)

    got = blank(whole)
    dist.all_gather_into_tensor(got, pattern(rank, share))
    yield "all-gather", got, torch.cat([pattern(other, share) for other in everyone])

    got = blank(share)
    dist.reduce_scatter_tensor(got, pattern(rank, whole))
    yield "reduce-scatter", got, sum(pattern(other, whole)[mine] for other in everyone)

    got = pattern(rank, count)
    dist.broadcast(got, ranks - 1)
    yield "broadcast", got, pattern(ranks - 1, count)

    got = blank(whole)
    dist.all_to_all_single(got, pattern(rank, whole))
    yield "all-to-all", got, torch.cat([pattern(other, whole)[mine] for other in everyone])

    got, before, after = blank(count), (rank - 1) % ranks, (rank + 1) % ranks
    ring = [
        dist.P2POp(dist.isend, pattern(rank, count), after),
        dist.P2POp(dist.irecv, got, before),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    yield "send/recv", got, pattern(before, count)


def check_collectives(sizes: list[int], rank: int, ranks: int) -> list[str]:
    return [
        f"{name} of {size} bytes at rank {rank}"
        for size in sizes
        for name, got, want in each_collective(rank, ranks, size // 4)
        if not torch.equal(got, want)
    ]


def collectives(options: Options) -> Iterator[str]:
    sizes = [size for size in SIZES if size <= options.largest]
    for ranks in options.ranks:
        for protocol in options.protocols:
            env = {**TRANSPORTS["Tensorrail"], "NCCL_PROTO": protocol}
            # Ranks take turns on the GPU, and each turn moves only what the buffers hold.
            if protocol != "Simple":
                env["NCCL_MIN_NCHANNELS"] = "32" if protocol == "LL" else "8"
            results = run(partial(check_collectives, sizes), ranks, env, options.timeout)
            if wrong := [name for result in results for name in result]:
                raise JobError(f"{protocol} gave wrong bytes: {', '.join(wrong)}")
            yield f"{ranks} ranks, {protocol}: 6 operations right from 4 to {sizes[-1]} bytes"


# ---- Training ----------------------------------------------------------------------------------


def train(rank: int, ranks: int) -> tuple[list[float], str]:
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 8)
    )
    teacher = torch.randn(64, 8, device="cuda")
    model = nn.parallel.DistributedDataParallel(layers.cuda(), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    torch.manual_seed(1 + rank)
    losses = []
    for _ in range(60):
        batch = torch.randn(256, 64, device="cuda")
        loss = nn.functional.mse_loss(model(batch), batch @ teacher)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return losses, hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()


def ddp(options: Options) -> Iterator[str]:
    # These fix the order in which floats are added.
    order = {
        "NCCL_ALGO": "Ring",
        "NCCL_PROTO": "Simple",
        "NCCL_MIN_NCHANNELS": "2",
        "NCCL_MAX_NCHANNELS": "2",
    }
    for ranks in options.ranks:
        ours, theirs = (
            run(train, ranks, {**env, **order}, options.timeout) for env in TRANSPORTS.values()
        )
        losses = ours[0][0]
        if ours != theirs or len({weights for _, weights in ours}) != 1:
            raise JobError(f"the runs differ:\n{ours}\n{theirs}")
        if not losses[-1] < losses[0] / 2:
            raise JobError(f"the model did not learn: {losses}")
        yield (
            f"{ranks} ranks: {len(losses)} losses, {losses[0]:.3f} to {losses[-1]:.3f}, "
            "and the weights equal the socket transport's bit for bit"
        )


# ---- A killed rank -----------------------------------------------------------------------------


def reduce_until_error(rank: int, ranks: int) -> tuple[float, str]:
    tensor = blank(4 * MIB)
    for _ in range(3):
        dist.all_reduce(tensor)
    began = time.monotonic()
    try:
        work = dist.all_reduce(tensor, async_op=True)
        if rank == ranks - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        work.wait()
        while True:
            dist.all_reduce(tensor)
    except dist.DistError as error:
        return time.monotonic() - began, str(error)


def kill(options: Options) -> Iterator[str]:
    env = {**TRANSPORTS["Tensorrail"], "TORCH_NCCL_BLOCKING_WAIT": "1"}
    for ranks in options.ranks:
        *survivors, victim = launch(reduce_until_error, ranks, env, options.timeout)
        errors = [outcome[1] for outcome in survivors if outcome and outcome[0]]
        if victim or sum("ncclRemoteError" in text for _, text in errors) != ranks - 1:
            raise JobError(f"not every survivor got a remote error: {survivors}")
        slowest = max(seconds for seconds, _ in errors)
        yield f"{ranks} ranks: every survivor raised ncclRemoteError within {slowest:.2f} s"


# ---- The command -------------------------------------------------------------------------------

JOBS = {job.__name__: job for job in (collectives, ddp, kill)}


def describe() -> str | None:
    if not torch.cuda.is_available():
        return None
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}, NCCL {nccl}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"{', '.join(JOBS)}; default all")
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 6, 8], default=[2, 4])
    parser.add_argument("--protocols", nargs="+", default=["Simple", "LL128", "LL"])
    parser.add_argument("--largest", type=int, default=SIZES[-1], help="collective, in bytes")
    parser.add_argument("--timeout", type=float, default=300, help="of each launch, in seconds")
    arguments = vars(parser.parse_args())
    names = arguments.pop("jobs") or list(JOBS)
    options = Options(**arguments)
    if set(names) - set(JOBS) or options.largest < SIZES[0]:
        parser.error(f"give jobs from {', '.join(JOBS)}, and at least 4 bytes")

    # CUDA does not survive a fork, so this process never starts it.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        machine = pool.apply(describe)
    print(machine or "skip: PyTorch finds no GPU", flush=True)
    if not machine:
        return 77
    failed = 0
    began = time.monotonic()
    for name in names:
        try:
            for line in JOBS[name](options):
                print(f"[{time.monotonic() - began:4.0f} s] {name}: {line}", flush=True)
        except JobError as error:
            print(f"{name} FAILED: {error}", flush=True)
            failed += 1
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
