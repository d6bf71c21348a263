# SPDX-License-Identifier: Apache-2.0
"""The core's own cost, over a rail that completes at once, and with the verbs rail's on top."""

from suite.model import Contender, Metric, Row, Target
from suite.process import BUILD, program

PER_BLOCK = Metric("ns_per_block", "ns", lower_wins=True)


def case(name: str, options: str) -> Contender:
    return Contender(name, "tensorrail", {"": program(BUILD / "bench-core", *options.split())})


def pages(name: str, options: str) -> Contender:
    nic = [BUILD / "softnic", "--profile", "mlx5-ib", "--discard", "1", "--"]
    command = [*nic, BUILD / "bench-verbs", *options.split(), "--size", 4096]
    return Contender(
        name, "tensorrail", {options: program(*command, env={"TENSORRAIL_RAILS": "verbs"})}
    )


PAGE_LISTS = {
    "writes, 16,384 in a list": "list --blocks 16384",
    "reads, 16,384 in a list": "list --blocks 16384 --read 1",
    "writes, 32 lists of 32": "list --blocks 32 --depth 32",
}

ROWS = [
    Row(
        "core/op",
        "the core's cost of an 8 B write",
        PER_BLOCK,
        [case("one in flight", "list --depth 1"), case("64 in flight", "list --depth 64")],
        [Target("one in flight", [], 150), Target("64 in flight", [], 150)],
        "From the post to the result, through the public API and the path of an RDMA write.",
    ),
    Row(
        "core/block",
        "the core's cost of each of 16,384 scattered 4 KiB blocks",
        PER_BLOCK,
        [
            case("a new list each time", "list --size 4096 --blocks 16384"),
            case("a prepared list", "plan --size 4096 --blocks 16384"),
        ],
        [Target("a new list each time", [], 30), Target("a prepared list", [], 30)],
        "Checking, merging and cutting. Writing a NIC's work requests is not included.",
    ),
    Row(
        "projection/verbs-page",
        "the CPU's time for a 4 KiB page over verbs",
        PER_BLOCK,
        [pages(name, options) for name, options in PAGE_LISTS.items()],
        [Target(name, [], 40) for name in PAGE_LISTS],
        "A projection: the software NIC completes each work request at its doorbell, and moves "
        "nothing. One thread's whole time counts, with a new list of scattered pages for each op. "
        "The software NIC is built with -DTRL_TESTS=ON.",
    ),
]
