# SPDX-License-Identifier: Apache-2.0
"""Turns a row's samples into medians, and holds them against its targets."""

import statistics
from itertools import pairwise

from suite.model import Metric
from suite.runner import Record

# A step between neighbouring sizes is a cliff if it changes an op's time by this factor more than
# the change in bytes explains.
CLIFF = 1.5


def values(contender: Record, key: str, scale: float = 1.0) -> list[float]:
    return [figures[key] * scale for figures in contender["samples"] if key in figures]


def median(contender: Record, key: str, scale: float = 1.0) -> float | None:
    found = values(contender, key, scale)
    return statistics.median(found) if found else None


def judge_target(row: Record, target: Record) -> None:
    metric = Metric(**(target["metric"] or row["metric"]))
    medians = {each["name"]: median(each, metric.key) for each in row["contenders"]}
    rivals = {name: value for name in target["against"] if (value := medians[name])}
    ours = medians[target["ours"]]
    target["absent"] = [name for name in (target["ours"], *target["against"]) if not medians[name]]
    target["best"] = target["measured"] = target["met"] = None
    if rivals:
        target["best"] = (min if metric.lower_wins else max)(rivals, key=rivals.__getitem__)
    if ours and (rivals or not target["against"]):
        target["measured"] = ratio = (
            ours / rivals[target["best"]] if rivals else ours * metric.scale
        )
        met = ratio <= target["ratio"] if metric.lower_wins else ratio >= target["ratio"]
        # Beating those that ran says nothing of one that did not.
        target["met"] = None if met and target["absent"] else met


def usual_times(point: Record) -> list[float]:
    """In order, and without the quickest and slowest fifths."""
    times = sorted(values(point, "seconds_per_op"))
    return times[len(times) // 5 : len(times) - len(times) // 5]


def time_factor(small: Record, large: Record) -> float:
    return statistics.median(usual_times(large)) / statistics.median(usual_times(small))


def find_steps(points: list[Record]) -> list[Record]:
    """Steps at which an op gets much dearer for each byte, or much cheaper in all.

    The two sizes' runs must not overlap either, so that noise makes no step. A step is a cliff
    unless a bare memcpy slows about as much there, which shows that a cache has run out.
    """
    memcpy = {point["size"]: point for point in points if point["kind"] == "limit"}
    ours = [point for point in points if point["kind"] != "limit"]
    steps = []
    for small, large in pairwise(sorted(ours, key=lambda point: point["size"])):
        before, after = usual_times(small), usual_times(large)
        sizes = small["size"], large["size"]
        growth, factor = sizes[1] / sizes[0], time_factor(small, large)
        dearer = factor > CLIFF * growth and after[0] > growth * before[-1]
        cheaper = factor < 1 / CLIFF and after[-1] < before[0]
        if dearer or cheaper:
            bare = time_factor(*(memcpy[n] for n in sizes)) if {*sizes} <= {*memcpy} else None
            cliff = cheaper or not bare or factor > CLIFF * bare
            step = {"from": sizes[0], "to": sizes[1], "time_factor": factor}
            steps.append(step | {"memcpy_factor": bare, "cliff": cliff})
    return steps


def judge(row: Record) -> None:
    metric = Metric(**row["metric"])
    for contender in row["contenders"]:
        found = values(contender, metric.key, metric.scale)
        contender["median"] = median(contender, metric.key, metric.scale)
        contender["range"] = [min(found), max(found)] if found else None
        contender["cpu_s_per_gb"] = median(contender, "cpu_s_per_gb")
    for target in row["targets"]:
        judge_target(row, target)
    if any(each["size"] for each in row["contenders"]):
        row["steps"] = find_steps([each for each in row["contenders"] if each["samples"]])
