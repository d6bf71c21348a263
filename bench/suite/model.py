# SPDX-License-Identifier: Apache-2.0
"""What a benchmark is: a row of contenders that do the same work, and the targets among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any, Literal

# The outcome of one run, under the names that `tensorrail bench --json` uses.
Figures = dict[str, Any]
# Does one run whose timed part lasts about that many seconds.
Measure = Callable[[float], Figures]
# A limit is what the hardware and the kernel do with no library in the way.
Kind = Literal["tensorrail", "peer", "limit"]


class CannotRun(Exception):
    """A run gave no figure. The message goes into the report."""


@dataclass(frozen=True)
class Metric:
    key: str  # in Figures
    unit: str
    scale: float = 1.0
    lower_wins: bool = False


BANDWIDTH = Metric("gbytes_per_s", "GB/s")
RATE = Metric("ops_per_s", "M/s", 1e-6)
LATENCY = Metric("latency_us_mean", "us", lower_wins=True)
TIME = Metric("seconds_per_op", "ms", 1e3, lower_wins=True)
CPU = Metric("cpu_s_per_gb", "CPU s/GB", lower_wins=True)
MEMORY = Metric("peak_bytes", "MiB", 2**-20, lower_wins=True)


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Kind
    # By label, the likeliest first. Among several, a search picks the best before the rounds.
    settings: Mapping[str, Measure]
    version: Callable[[], str] | None = None
    size: int | None = None  # bytes in an op, which makes it a point of a sweep
    max_rounds: int | None = None


@dataclass(frozen=True)
class Target:
    """Bounds the ratio of `ours` to the best of `against`: from above if lower wins, else below.

    With nothing to compare against, it bounds the figure itself, in the metric's unit.
    """

    ours: str
    against: Sequence[str]
    ratio: float
    metric: Metric | None = None  # the row's, by default


@dataclass(frozen=True)
class Row:
    name: str  # "GROUP/WORK"
    title: str
    metric: Metric
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
    note: str = ""  # what is timed, and any way in which the contenders' work differs
    # Times a cache line between two cores, in ns, so that only runs under one time are compared.
    probe: Callable[[], float] | None = None


def is_chosen(name: str, pattern: str) -> bool:
    """Whether a row is in that group, or matches that glob."""
    return fnmatch(name, pattern) or name.startswith(f"{pattern}/")
