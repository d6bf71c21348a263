# SPDX-License-Identifier: Apache-2.0
"""Tensorrail beside itself: how cost grows with the work, and whether any size shows a cliff."""

from suite.model import BANDWIDTH, MEMORY, TIME, Contender, Kind, Measure, Row, Target
from suite.peers import own
from suite.process import tensorrail
from suite.report import size_name

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = [8, 64, 512, 4 * KIB, 16 * KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, GIB]
# The last size before a change of protocol. The next is measured too.
THRESHOLDS = {
    "shm": [256, KIB, 4 * KIB, 256 * KIB, 512 * KIB, 768 * KIB, 8 * MIB],
    "tcp": [8 * KIB, 32 * KIB, 256 * KIB, 512 * KIB, 2 * MIB],
}
SWEEP_SHARE = 0.075  # of a round's seconds


def tenfold(what: str, note: str, *cases: tuple[str, dict[str, Measure]]) -> Row:
    (few, _), (many, _) = cases
    return Row(
        f"growth/{what}",
        f"ten times the {what.replace('-', ' over ')}",
        TIME,
        [Contender(name, "tensorrail", settings) for name, settings in cases],
        [Target(many, [few], 12), Target(many, [few], 12, MEMORY)],
        note,
    )


def items(what: str, count: int, note: str) -> Row:
    cases = [(f"{n:,}", own("bench-growth", f"{what} --count {n}")) for n in (count, 10 * count)]
    return tenfold(what, f"{note} Memory is what that adds to the peak of both processes.", *cases)


def byte_growth(rail: str) -> Row:
    cases = [(f"{n} MiB", tensorrail(f"--rails {rail} --size {n}M")) for n in (64, 640)]
    return tenfold(f"bytes-{rail}", "A write. Memory is the larger process's peak.", *cases)


def point(kind: Kind, size: int, settings: dict[str, Measure]) -> Contender:
    ((label, measure),) = settings.items()
    brief = {label: lambda seconds: measure(seconds * SWEEP_SHARE)}
    name = size_name(size) + (", memcpy" if kind == "limit" else "")
    return Contender(name, kind, brief, size=size, max_rounds=1 if size == GIB else None)


def sweep(rail: str, op: str) -> Row:
    points = []
    for size in sorted({*SIZES, *(edge + past for edge in THRESHOLDS[rail] for past in (0, 64))}):
        points += [point("tensorrail", size, tensorrail(f"--rails {rail} --op {op} --size {size}"))]
        if rail == "shm" and size >= 4 * KIB:
            points += [point("limit", size, own("bench-limit", f"memcpy --size {size}"))]
    return Row(
        f"sweep/{rail}-{op}",
        f"{op} over {rail}, 8 B to 1 GiB",
        BANDWIDTH,
        points,
        note="Pool memory, with up to 32 MiB in flight. Every op uses the same two buffers, so "
        "small sizes run from the CPU's caches. So does the memcpy, which has one core.",
    )


ROWS = [
    items("blocks", 100_000, "A write of an unprepared list of scattered 256 B blocks."),
    items("tensors", 6_000, "A rendezvous step of 256 B tensors, each with its own key."),
    items("peers", 50, "Connecting, writing to and leaving each of that many peers of one node."),
    *(byte_growth(rail) for rail in THRESHOLDS),
    *(sweep(rail, op) for rail in THRESHOLDS for op in ("write", "read", "send")),
]
