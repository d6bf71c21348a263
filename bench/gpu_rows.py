# SPDX-License-Identifier: Apache-2.0
"""Processes that share one GPU. Build the target bench-gpu first."""

from suite import peers
from suite.model import BANDWIDTH, Contender, Row, Target
from suite.process import BUILD, first_line, tensorrail

BULK = 256 << 20
BLOCKS = 16384
OURS, PLUGIN, SOCKETS = "Tensorrail", "Tensorrail's plugin", "NCCL's sockets"
OPERATIONS = {"all-reduce": "all-reduce", "send": "send/recv"}

LARGE_BUFFERS = f"NCCL_BUFFSIZE={64 << 20} NCCL_P2P_NET_CHUNKSIZE={8 << 20}"
# Threads, and sockets for each: the best of a search from 2 threads to 16.
THREADS = {"all-reduce": [(2, 2), (4, 2), (8, 1)], "send": [(4, 1), (6, 1), (8, 1)]}

STREAMED = (
    "Two ops are in flight, and every byte is checked. ucx_perftest checks nothing, and its CPU "
    "figures include starting up."
)
IN_TURNS = (
    "Calls are queued back to back, and every word is checked. The ranks have the GPU in turns of "
    "about 2 ms, which bounds both transports. In send/recv each even rank sends to the next, and "
    "the figure is one pair's."
)


def ours(options: str, name: str = OURS) -> Contender:
    return Contender(name, "tensorrail", tensorrail(f"--device cuda:0 {options}"))


def ucx(rate: float, settings: str) -> Contender:
    measures = peers.ucx_perftest(BULK, rate, f"{settings} -m cuda")
    return Contender("UCX", "peer", measures, peers.UCX_VERSION)


def nccl(name: str, operation: str, ranks: int, *settings: str) -> Contender:
    """NCCL_NET is set, so a fallback is an error."""
    program = BUILD / "bench-nccl"
    plugin = str(BUILD / "libnccl-net-tensorrail.so") if name == PLUGIN else "none"
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET_PLUGIN": plugin}
    env["NCCL_NET"] = "Tensorrail" if name == PLUGIN else "Socket"
    measures = peers.each([program, operation, ranks, BULK], *settings, env=env)
    if name == PLUGIN:
        return Contender(name, "tensorrail", measures)
    return Contender(name, "peer", measures, first_line(program, "--version"))


def tuned_sockets(operation: str) -> Contender:
    settings = [
        f"{LARGE_BUFFERS} NCCL_SOCKET_NTHREADS={threads} NCCL_NSOCKS_PERTHREAD={sockets}"
        for threads, sockets in THREADS[operation]
    ]
    return nccl(SOCKETS, operation, 2, *settings)


def block_row(kib: int, ratio: float) -> Row:
    options = f"--rails shm --size {kib}K --blocks {BLOCKS}"
    ways = [ours(f"{options} --op {way}", f"{OURS}, {way}") for way in ("write", "read")]
    kernel = peers.each([BUILD / "bench-gather", kib << 10, BLOCKS], "")
    return Row(
        f"gpu/shm-blocks-{kib}k",
        f"two processes on one GPU, {BLOCKS:,} shuffled {kib} KiB blocks",
        BANDWIDTH,
        [*ways, Contender("gather kernel", "limit", kernel)],
        [Target(way.name, ["gather kernel"], ratio) for way in ways],
        "One plan is posted again and again. The bare kernel runs in one process, back to back, "
        "with its list on the GPU and the best of five sizes of thread block.",
    )


def default_buffers_row(operation: str, ranks: int) -> Row:
    return Row(
        f"gpu/nccl-{operation}-{ranks}",
        f"NCCL {OPERATIONS[operation]}, 256 MiB, {ranks} ranks, NCCL's defaults",
        BANDWIDTH,
        [nccl(name, operation, ranks, "") for name in (PLUGIN, SOCKETS)],
        [Target(PLUGIN, [SOCKETS], 1)],
        IN_TURNS,
    )


def large_buffers_row(operation: str) -> Row:
    return Row(
        f"gpu/nccl-{operation}-large",
        f"NCCL {OPERATIONS[operation]}, 256 MiB, 2 ranks, large buffers",
        BANDWIDTH,
        [nccl(PLUGIN, operation, 2, LARGE_BUFFERS), tuned_sockets(operation)],
        [Target(PLUGIN, [SOCKETS], 1.1)],
        IN_TURNS,
    )


ROWS = [
    Row(
        "gpu/tcp-bulk",
        "GPU to GPU over TCP, 256 MiB",
        BANDWIDTH,
        [
            ours("--rails tcp --size 256M"),
            tuned_sockets("send"),
            ucx(
                10,
                "UCX_TLS=tcp,cuda_copy UCX_TCP_TX_SEG_SIZE=4m UCX_TCP_RX_SEG_SIZE=4m -t tag_bw",
            ),
        ],
        [Target(OURS, [SOCKETS], 1.15)],
        f"{STREAMED} NCCL's kernels have the GPU in turns, which two hosts would not.",
    ),
    Row(
        "gpu/tcp-blocks",
        f"GPU to GPU over TCP, {BLOCKS:,} shuffled 32 KiB blocks",
        BANDWIDTH,
        [
            ours(f"--rails tcp --size 32K --blocks {BLOCKS}"),
            ours("--rails tcp --size 256M", "contiguous"),
        ],
        [Target(OURS, ["contiguous"], 0.85)],
    ),
    block_row(4, 0.5),
    block_row(32, 0.8),
    Row(
        "gpu/shm-bulk",
        "two processes on one GPU, 256 MiB",
        BANDWIDTH,
        [
            ours("--rails shm --size 256M"),
            ucx(5000, "UCX_TLS=sm,cuda_copy,cuda_ipc -t ucp_put_bw"),
        ],
        [Target(OURS, ["UCX"], 0.95)],
        STREAMED,
    ),
    *(large_buffers_row(operation) for operation in OPERATIONS),
    *(default_buffers_row(operation, ranks) for ranks in (2, 4) for operation in OPERATIONS),
]
