# SPDX-License-Identifier: Apache-2.0
"""Tensorrail's Python package, beside the peers' own."""

from suite.model import BANDWIDTH, LATENCY, Contender, Metric, Row, Target
from suite.peers import package_version, script
from suite.process import tensorrail

# glibc otherwise maps and unmaps each large message, and faults in every page of it.
KEEP_HEAP = "MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456"


def package(options: str) -> Contender:
    return Contender("Tensorrail", "tensorrail", script("tensorrail", options))


def from_c(options: str) -> Contender:
    return Contender("Tensorrail from C", "limit", tensorrail(f"{options} --memory plain"))


def grpcio(size: int, *settings: str) -> Contender:
    measures = script("grpc", *(f"{each} --size {size}" for each in settings))
    return Contender("grpcio", "peer", measures, package_version("grpcio"))


ROWS = [
    Row(
        "python/rpc-bulk",
        "RPC with a 4 MiB attachment, from Python",
        BANDWIDTH,
        [
            package("--size 4194304"),
            grpcio(4 << 20, "--tuned 0", f"{KEEP_HEAP} --tuned 0", f"{KEEP_HEAP} --tuned 1"),
            from_c("--rails tcp --op rpc --size 4M"),
        ],
        [Target("Tensorrail", ["grpcio"], 3)],
        "One call at a time over TCP, to a Python handler. The reply lands in memory that the "
        "library allocates for it. grpcio sends raw bytes, with no protobuf.",
    ),
    Row(
        "python/rpc-small",
        "RPC with an 8 B attachment, from Python",
        LATENCY,
        [package("--size 8"), grpcio(8, "--tuned 0"), from_c("--rails tcp --op rpc --size 8")],
        [Target("Tensorrail", ["grpcio"], 1)],
        "The same, and a whole round trip.",
    ),
    Row(
        "python/op-cost",
        "time for each 8 B write, from Python",
        Metric("seconds_per_op", "us", 1e6, lower_wins=True),
        [
            package("--op write --rails shm --size 8 --depth 64"),
            Contender(
                "NIXL",
                "peer",
                script("nixl", *(f"UCX_TLS=sm,self,tcp --size 8 --depth {n}" for n in (1, 64))),
                package_version("nixl-cu12"),
            ),
            from_c("--rails shm --op write --size 8 --depth 64"),
        ],
        [Target("Tensorrail", ["NIXL"], 1)],
        "On one host, with 64 in flight. The gap to C is what Python adds to an op.",
    ),
]
