# SPDX-License-Identifier: Apache-2.0
"""Two processes with host memory, on one host and over TCP."""

import math
import os

from suite import peers
from suite.model import BANDWIDTH, CPU, LATENCY, RATE, CannotRun, Contender, Measure, Row, Target
from suite.peers import fi_pingpong, own, script, ucx_perftest
from suite.process import BUILD, ROOT, program, tensorrail
from suite.report import size_name

CORES = len(os.sched_getaffinity(0))
BULK = 64 << 20
BLOCKS = "--size 4096 --blocks 16384"
POOL, PLAIN = "Tensorrail, pool", "Tensorrail, plain"

SHM = "UCX_TLS=sm,self"
STREAMING = "GLIBC_TUNABLES=glibc.cpu.x86_non_temporal_threshold=0x100000"
LOW_WATER = "--notsent-lowat 131072 --rcvlowat 524288"
MOONCAKE_QUEUE = "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER=32768"

SAME_BULK = (
    "Each process has one buffer, and uses it again for every op. Two ops are in flight, the clock "
    "stops once the last has landed, and every byte is checked. Plain memory is the program's own, "
    "with huge pages, as for the peers. ucx_perftest and fi_pingpong check nothing, and their CPU "
    "figures include starting up. fi_pingpong has one message in flight, each way in turn."
)
SAME_SMALL = (
    "Messages that a receiver takes, so UCX's puts, which are bare stores, are left out. "
    "Tensorrail's are ops with a deadline and a result, which any thread may post. "
    "The peers run without locks."
)


def segments(size: str) -> str:
    return f"UCX_TLS=tcp UCX_TCP_TX_SEG_SIZE={size} UCX_TCP_RX_SEG_SIZE={size}"


def ours(options: str) -> Contender:
    return Contender("Tensorrail", "tensorrail", tensorrail(options))


def both_memories(options: str) -> list[Contender]:
    return [
        Contender(POOL, "tensorrail", tensorrail(options)),
        Contender(PLAIN, "tensorrail", tensorrail(f"{options} --memory plain")),
    ]


def ucx(settings: dict[str, Measure], name: str = "UCX") -> Contender:
    return Contender(name, "peer", settings, peers.UCX_VERSION if name == "UCX" else None)


def libfabric(size: int, rate: float, *settings: str) -> Contender:
    return Contender(
        "libfabric", "peer", fi_pingpong(size, rate, *settings), peers.LIBFABRIC_VERSION
    )


def nixl(*settings: str) -> Contender:
    return Contender("NIXL", "peer", script("nixl", *settings), peers.package_version("nixl-cu12"))


def mooncake(*settings: str) -> Contender:
    version = peers.package_version("mooncake-transfer-engine-non-cuda")
    return Contender("Mooncake", "peer", script("mooncake", *settings), version)


def limit(name: str, *settings: str) -> Contender:
    return Contender(name, "limit", own("bench-limit", *settings))


def memcpy(name: str, threads: int) -> Contender:
    return limit(name, f"memcpy --threads {threads}", f"{STREAMING} memcpy --threads {threads}")


def line_time() -> float:
    """A virtual machine's cores move, and a cache line may then take five times as long."""
    try:
        return float(program(BUILD / "bench-limit", "line-pingpong")(0.01)[LATENCY.key]) * 1e3
    except CannotRun:
        return math.inf


def bulk_over_tcp(name: str, title: str, mtu: int | None = None) -> Row:
    """Over loopback, or with an MTU over veth."""
    under = [ROOT / "bench/veth", mtu] if mtu else []
    ways = {
        f"Tensorrail, {op}": f"--rails tcp --op {op} --size 64M --memory plain"
        for op in ("write", "read", "send")
    }
    tuned = [f"{segments(size)} tag" for size in ("1m", "256k", "512k", "128k", "4m")]
    tuned += [f"{segments('1m')} {mode}" for mode in ("put", "get")]
    plain = [
        f"sockets --threads {streams} {sizes}"
        for streams in (max(CORES // 2, 2), max(CORES, 4))
        for sizes in (
            f"--chunk 524288 {LOW_WATER}",
            f"--chunk 2097152 {LOW_WATER}",
            "--chunk 2097152",
            "--chunk 262144 --buffer 524288",
        )
    ]
    targets = [Target(way, ["UCX"], 1.25) for way in ways]
    targets += [Target(way, ["plain sockets"], 0.9) for way in ways]
    targets += [Target(way, ["UCX"], 1, CPU) for way in ways if mtu]
    return Row(
        name,
        title,
        BANDWIDTH,
        [
            *(Contender(way, "tensorrail", tensorrail(ways[way], under)) for way in ways),
            ucx(own("bench-ucx", *tuned, under=under)),
            Contender("plain sockets", "limit", own("bench-limit", *plain, under=under)),
        ],
        targets,
        f"{SAME_BULK} UCX uses whichever of its puts, gets and tagged messages is quickest.",
    )


def blocks_on_one_host(size: int) -> Row:
    count = min(65536, (16 << 20) // size)
    options = f"--size {size} --blocks {count} --memory plain"
    ops = ("write", "read")
    return Row(
        f"blocks/{size}",
        f"same host, plain memory, {count:,} shuffled blocks of {size_name(size)}",
        BANDWIDTH,
        [
            Contender(
                f"{name} {op}", "tensorrail", tensorrail(f"--rails {rail} --op {op} {options}")
            )
            for op in ops
            for name, rail in (("shm", "shm"), ("our TCP", "tcp"))
        ],
        [Target(f"shm {op}", [f"our TCP {op}"], 1.5 if size == 256 else 1) for op in ops],
        "One prepared list is posted again and again, and every byte is checked.",
    )


ROWS = [
    Row(
        "host/shm-latency",
        "same host, 8 B, half a round trip",
        LATENCY,
        [
            ours("--rails shm --size 8 --op pingpong"),
            ucx(ucx_perftest(8, 2e6, f"{SHM} -t ucp_am_lat", f"{SHM} -t tag_lat")),
            libfabric(8, 2e6, "-p shm -e rdm", "-p shm -e rdm -m tagged"),
            limit("a cache line", "line-pingpong"),
        ],
        [Target("Tensorrail", [peer], 1) for peer in ("UCX", "libfabric")],
        f"Means. {SAME_SMALL}",
        line_time,
    ),
    Row(
        "host/shm-rate",
        "same host, 8 B messages",
        RATE,
        [
            ours("--rails shm --size 8 --op send"),
            ucx(
                ucx_perftest(
                    8,
                    5e6,
                    f"{SHM} UCX_MM_FIFO_SIZE=1024 -t ucp_am_bw -O 512",
                    f"{SHM} -t ucp_am_bw",
                    f"{SHM} -t ucp_am_bw -O 512",
                    f"{SHM} -t tag_bw -O 512",
                )
            ),
        ],
        [Target("Tensorrail", ["UCX"], 1.5)],
        f"Tensorrail has 512 in flight, and its clock runs until all are received. {SAME_SMALL}",
        line_time,
    ),
    Row(
        "host/shm-bulk",
        "same host, 64 MiB",
        BANDWIDTH,
        [
            *both_memories("--rails shm --size 64M"),
            ucx(own("bench-ucx", f"{SHM} tag", f"{SHM} UCX_CMA_SEG_SIZE=8m tag", f"{SHM} put")),
            ucx(
                ucx_perftest(BULK, 150, "UCX_TLS=posix -t ucp_put_bw")
                | own(
                    "bench-ucx",
                    "UCX_TLS=posix put --pool 1",
                    f"{STREAMING} UCX_TLS=posix put --pool 1",
                    f"{SHM} put --pool 1",
                ),
                "UCX, its own memory",
            ),
            libfabric(BULK, 60, "-p shm -e rdm"),
            nixl(f"{SHM},tcp", f"{SHM},tcp --op READ"),
            memcpy("memcpy, one core", 1),
            memcpy("memcpy, all cores", CORES),
        ],
        [
            Target(PLAIN, ["UCX"], 1.3),
            Target(POOL, ["UCX", "UCX, its own memory"], 1.3),
            Target(POOL, ["memcpy, one core", "memcpy, all cores"], 0.95),
            Target(PLAIN, ["libfabric", "NIXL"], 1),
        ],
        f"{SAME_BULK} Memory that UCX allocates is shared, as Tensorrail's pool is. Mooncake's "
        "wheel has only TCP and RDMA transports, so see the TCP row for it.",
    ),
    bulk_over_tcp("host/tcp-bulk", "TCP, 64 MiB"),
    Row(
        "host/tcp-others",
        "TCP, 64 MiB, beside the other libraries",
        BANDWIDTH,
        [
            ours("--rails tcp --size 64M --memory plain"),
            libfabric(BULK, 50, "-p tcp -e msg"),
            nixl(segments("1m"), segments("256k"), f"{segments('1m')} --op READ"),
            mooncake(
                "--split 1",
                "MC_TCP_SLICE_SIZE=1048576 --split 4",
                "MC_TCP_SLICE_SIZE=1048576 --op read",
            ),
            Contender(
                "Gloo",
                "peer",
                script("gloo", "--streams 1", f"--streams {min(CORES, 8)}"),
                peers.package_version("torch"),
            ),
        ],
        [Target("Tensorrail", ["libfabric", "NIXL", "Mooncake", "Gloo"], 1)],
        f"{SAME_BULK} Gloo's sends end once they are in the socket.",
    ),
    Row(
        "host/tcp-blocks",
        "TCP, 16,384 shuffled 4 KiB blocks",
        BANDWIDTH,
        [
            ours("--rails tcp --size 4K --blocks 16K --memory plain"),
            ucx(
                own(
                    "bench-ucx",
                    f"UCX_TLS=tcp put {BLOCKS}",
                    f"{segments('64k')} put {BLOCKS}",
                    f"UCX_TLS=tcp UCX_TCP_NODELAY=n put {BLOCKS}",
                    f"UCX_TLS=tcp get {BLOCKS}",
                )
            ),
            ucx(
                own("bench-ucx", *(f"{segments(size)} tag {BLOCKS}" for size in ("256k", "1m"))),
                "UCX, two-sided",
            ),
            nixl(
                f"UCX_TLS=tcp {BLOCKS}",
                f"UCX_TLS=tcp UCX_TCP_NODELAY=n {BLOCKS}",
                f"UCX_TLS=tcp --op READ {BLOCKS}",
            ),
            mooncake(
                f"{MOONCAKE_QUEUE} {BLOCKS}",
                f"--batch 512 {BLOCKS}",
                f"MC_TCP_LANES_PER_PEER=16 --batch 512 {BLOCKS}",
                f"--batch 512 --op read {BLOCKS}",
            ),
        ],
        [
            Target("Tensorrail", ["UCX"], 3),
            Target("Tensorrail", ["NIXL", "Mooncake"], 1),
            Target("Tensorrail", ["UCX, two-sided"], 1),
        ],
        "As for 64 MiB, with a one-sided list that is shuffled at both ends, and prepared once "
        "where the library can. UCX's two-sided run does less: its receiver knows the list in "
        "advance, and posts a receive for it.",
    ),
    Row(
        "host/tcp-latency",
        "TCP, 8 B, half a round trip",
        LATENCY,
        [
            ours("--rails tcp --size 8 --op pingpong"),
            ucx(ucx_perftest(8, 1.5e5, "UCX_TLS=tcp -t ucp_am_lat", "UCX_TLS=tcp -t tag_lat")),
            libfabric(8, 1.5e5, "-p tcp -e msg", "-p net -e rdm"),
            limit("a polled socket", "socket-pingpong"),
        ],
        [Target("Tensorrail", ["UCX", "libfabric"], 1.05)],
        f"Means. {SAME_SMALL}",
    ),
    Row(
        "host/tcp-rate",
        "TCP, 8 B messages",
        RATE,
        [
            ours("--rails tcp --size 8 --op send"),
            ucx(
                ucx_perftest(
                    8,
                    2e5,
                    "UCX_TLS=tcp -t ucp_am_bw -O 512",
                    "UCX_TLS=tcp UCX_TCP_NODELAY=n -t ucp_am_bw -O 512",
                    "UCX_TLS=tcp UCX_TCP_NODELAY=n -t tag_bw -O 512",
                )
            ),
        ],
        [Target("Tensorrail", ["UCX"], 10)],
        f"Tensorrail has 512 in flight, and its clock runs until all are received. {SAME_SMALL}",
    ),
    *(
        bulk_over_tcp(f"veth/{mtu}", f"TCP over veth, MTU {mtu}, 64 MiB", mtu)
        for mtu in (1500, 9000)
    ),
    *(blocks_on_one_host(size) for size in (64, 256, 1024, 4096, 32768, 262144)),
]
