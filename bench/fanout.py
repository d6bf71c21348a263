# SPDX-License-Identifier: Apache-2.0
"""Times `tensorrail pull --share` for a growing number of hosts, beside Gloo's broadcast.

Each host is a network namespace, joined to one bridge by a link that is shaped in both directions.
"""

import argparse
import ctypes
import filecmp
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from suite.process import BUILD

MIB = 1 << 20
CLONE_NEWNET = 0x40000000
SHARDS = 4
PROJECTED_HOSTS = 1000
PIECES, PIECE_MIN, PIECE_MAX = 512, MIB // 4, 4 * MIB
TIME_TARGET, SENT_TARGET = 1.5, 2.0
OURS, UNSHARED, GLOO = "pull --share", "pull", "Gloo broadcast"


@dataclass(frozen=True)
class Run:
    contender: str
    pullers: int
    seconds: float
    source_bytes: int  # on its link, with all headers
    cores: float  # that the pullers kept busy


def shell(*lines: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, "sh", "-ec", "\n".join(lines)], check=True)


class Host:
    """A namespace, which lasts until the process that holds it reads the end of its input."""

    def __init__(self, stack: ExitStack, number: int, mbits: float) -> None:
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder)
        assert holder.stdout
        holder.stdout.readline()
        self.namespace = f"/proc/{holder.pid}/ns/net"
        self.prefix = ["nsenter", f"--net={self.namespace}"]
        self.ip, self.port = f"10.77.{number // 250}.{number % 250 + 1}", f"port{number}"
        # The bucket must hold a whole offloaded segment, and what the link sends in a few ticks.
        shaper = f"root tbf rate {mbits}mbit burst {max(128 << 10, int(mbits * 1e3))} latency 50ms"
        shell(
            f"ip link add {self.port} type veth peer name eth0 netns {holder.pid}",
            f"ip link set {self.port} master switch up",
            f"tc qdisc add dev {self.port} {shaper}",
        )
        shell(
            f"ip address add {self.ip}/16 dev eth0",
            "ip link set lo up; ip link set eth0 up",
            f"tc qdisc add dev eth0 {shaper}",
            prefix=self.prefix,
        )

    def sent(self) -> int:
        shown = subprocess.check_output(["ip", "-json", "-stats", "link", "show", self.port])
        return int(json.loads(shown)[0]["stats64"]["rx"]["bytes"])

    def start(self, stack: ExitStack, *words: str | Path) -> "subprocess.Popen[str]":
        command = [*self.prefix, BUILD / "tensorrail", *words, "--rails", "tcp"]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process

    def enter(self) -> None:
        with open(self.namespace) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")


def write_model(folder: Path, size: int) -> None:
    folder.mkdir()
    each = size // SHARDS
    weight_map = {f"w{i}": f"model-{i + 1:05}-of-{SHARDS:05}.safetensors" for i in range(SHARDS)}
    for tensor, name in weight_map.items():
        header = json.dumps({tensor: {"dtype": "U8", "shape": [each], "data_offsets": [0, each]}})
        head = struct.pack("<Q", len(header)) + header.encode()
        (folder / name).write_bytes(head + os.urandom(each))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def pull(contender: str, model: Path, hosts: list[Host]) -> Run:
    """From the first puller's start to the last one's exit. The server is new, with no digests."""
    source, *pullers = hosts
    copies = [model.with_name(host.port) for host in pullers]
    with ExitStack() as stack:
        server = source.start(stack, "serve", model, "--listen", f"{source.ip}:0")
        assert server.stdout
        words = [*contender.split(), server.stdout.readline().strip(), "-o"]
        sent, cpu, start = source.sent(), cpu_seconds(), time.monotonic()
        running = [h.start(stack, *words, copy) for h, copy in zip(pullers, copies, strict=True)]
        if any(process.wait() for process in running):
            raise SystemExit("a pull failed")
        seconds = time.monotonic() - start
        run = Run(
            contender, len(pullers), seconds, source.sent() - sent, (cpu_seconds() - cpu) / seconds
        )
    for copy in copies:
        if not all(filecmp.cmp(file, copy / file.name, shallow=False) for file in model.iterdir()):
            raise SystemExit("wrong bytes arrived")
        shutil.rmtree(copy)
    return run


def broadcast(size: int, scratch: Path, hosts: list[Host]) -> Run:
    """Only the broadcast of one flat tensor is timed, between ranks that are connected already."""
    import torch
    import torch.distributed as dist

    store, result = scratch / "store", scratch / "result"

    def be_rank(rank: int) -> None:
        hosts[rank].enter()
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=len(hosts))
        tensor = torch.full([size], 0 if rank else 7, dtype=torch.uint8)
        dist.barrier()
        start, cpu = time.monotonic(), time.process_time()
        dist.broadcast(tensor, 0)
        times = torch.tensor([-start, time.monotonic()], dtype=torch.float64)
        busy = torch.tensor(time.process_time() - cpu if rank else 0.0)
        dist.all_reduce(times, dist.ReduceOp.MAX)
        dist.all_reduce(busy)
        if any(bound != 7 for bound in tensor.aminmax()):
            raise SystemExit("wrong bytes arrived")
        if not rank:
            result.write_text(f"{float(times.sum())} {float(busy)}")
        dist.destroy_process_group()

    sent, fork = hosts[0].sent(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=be_rank, args=[i], daemon=True) for i in range(len(hosts))]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        if rank.exitcode:
            raise SystemExit("a rank of Gloo failed")
    store.unlink(missing_ok=True)
    seconds, cpu = map(float, result.read_text().split())
    return Run(GLOO, len(hosts) - 1, seconds, hosts[0].sent() - sent, cpu / seconds)


def measure(options: argparse.Namespace) -> list[Run]:
    size, runs = options.mib * MIB, []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.scratch)))
        write_model(scratch / "model", size)
        shell("ip link add switch type bridge", "ip link set switch up")
        hosts = [Host(stack, i, options.mbits) for i in range(max(options.pullers) + 1)]
        cases: list[tuple[Callable[[list[Host]], Run], int]] = [
            (partial(pull, UNSHARED, scratch / "model"), 1)
        ]
        for count in options.pullers:
            cases.append((partial(pull, OURS, scratch / "model"), count))
            if options.unshared and count > 1:
                cases.append((partial(pull, UNSHARED, scratch / "model"), count))
            if not options.no_gloo:
                cases.append((partial(broadcast, size, scratch), count))
        for function, count in cases * options.rounds:
            runs.append(function(hosts[: count + 1]))
            print(runs[-1], file=sys.stderr)
    return runs


def report(runs: list[Run], options: argparse.Namespace) -> None:
    groups: dict[tuple[str, int], list[Run]] = {}
    for run in runs:
        groups.setdefault((run.contender, run.pullers), []).append(run)
    seconds = {key: statistics.median(r.seconds for r in group) for key, group in groups.items()}
    alone = seconds[UNSHARED, 1]
    print(f"{options.mib} MiB on links of {options.mbits:g} Mbit/s; medians of {options.rounds}\n")
    print("| | pullers | seconds | range | of one pull | models sent by source | cores | targets |")
    print("|---|---|---|---|---|---|---|---|")
    for (contender, count), group in groups.items():
        times, median = [run.seconds for run in group], seconds[contender, count]
        sent = statistics.median(run.source_bytes for run in group) / (options.mib * MIB)
        met = median <= TIME_TARGET * alone and sent < SENT_TARGET
        verdict = "" if contender != OURS else "met" if met else "missed"
        print(
            f"| {contender} | {count} | {median:.2f} | {min(times):.2f} to {max(times):.2f} "
            f"| {median / alone:.2f} | {sent:.2f} "
            f"| {statistics.median(run.cores for run in group):.2f} | {verdict} |"
        )
    ours = {count: median for (contender, count), median in seconds.items() if contender == OURS}
    if len(ours) > 1:
        project(ours, alone, options)


def project(ours: dict[int, float], alone: float, options: argparse.Namespace) -> None:
    """Each puller lags the one before by some pieces. docs/reference/model.md gives their size."""
    each, base = statistics.linear_regression(list(ours), list(ours.values()))
    piece = PIECE_MIN
    while piece < min(PIECE_MAX, options.mib * MIB / PIECES):
        piece *= 2
    lag = each * options.mbits * 1e6 / 8 / piece
    print(f"\nEach further puller added {each * 1e3:.0f} ms, the time of {lag:.1f} pieces.")
    print(f"Projection for {PROJECTED_HOSTS:,} pullers, not a measurement, in times one pull:")
    print(f"- this model: {(base + each * PROJECTED_HOSTS) / alone:.1f}")
    for gigabytes in 16, 140:
        behind = PROJECTED_HOSTS * lag * PIECE_MAX / (gigabytes * 1e9)
        print(f"- {gigabytes} GB, if the lag in pieces holds: {base / alone + behind:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pullers", type=int, nargs="+", default=[1, 6, 16])
    parser.add_argument("--mib", type=int, default=64, help="the model's size")
    parser.add_argument("--mbits", type=float, default=50, help="each link's rate, each way")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", default="/dev/shm", help="holds a copy for each puller")
    parser.add_argument("--unshared", action="store_true", help="also pull without --share")
    parser.add_argument("--no-gloo", action="store_true")
    parser.add_argument("--json", action="store_true", help="print every run")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:  # the bridge gets a namespace too, so the machine's own is untouched
        unshare = ["unshare", "--map-root-user", "--net"]
        os.execvp(unshare[0], [*unshare, sys.executable, *sys.argv, "--inside"])
    runs = measure(options)
    if options.json:
        print(json.dumps([asdict(run) for run in runs]))
    else:
        report(runs, options)


if __name__ == "__main__":
    main()
