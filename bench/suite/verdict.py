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


def find_cliffs(points: list[Record]) -> list[Record]:
    """Steps at which an op gets much dearer for each byte, or much cheaper in all.

    The two sizes' runs must not overlap either, so that noise makes no cliff.
    """
    cliffs = []
    for small, large in pairwise(sorted(points, key=lambda point: point["size"])):
        before, after = usual_times(small), usual_times(large)
        growth = large["size"] / small["size"]
        factor = statistics.median(after) / statistics.median(before)
        dearer = factor > CLIFF * growth and after[0] > growth * before[-1]
        cheaper = factor < 1 / CLIFF and after[-1] < before[0]
        if dearer or cheaper:
            cliffs.append({"from": small["size"], "to": large["size"], "time_factor": factor})
    return cliffs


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
        row["cliffs"] = find_cliffs([each for each in row["contenders"] if each["samples"]])
