# SPDX-License-Identifier: Apache-2.0
"""The core's own cost, over a rail that completes at once."""

from suite.model import Contender, Metric, Row, Target
from suite.process import BUILD, program

PER_BLOCK = Metric("ns_per_block", "ns", lower_wins=True)


def case(name: str, options: str) -> Contender:
    return Contender(name, "tensorrail", {"": program(BUILD / "bench-core", *options.split())})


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
]
