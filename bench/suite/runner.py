# SPDX-License-Identifier: Apache-2.0
"""Measures one row: a search for each contender's best settings, and then interleaved rounds."""

import math
import statistics
from dataclasses import asdict
from typing import Any

from suite.model import CannotRun, Contender, Figures, Measure, Metric, Row

Record = dict[str, Any]  # as in results.json

FINALISTS = 2
SEARCH_SHARE = 0.4  # of a round's seconds
PROBE_SPREAD = 2  # probes within this factor show the same state
KEPT_MIN = 3


def sample(measure: Measure, seconds: float, metric: Metric) -> Figures:
    """One run, with the figures that follow from those it gave."""
    figures = measure(seconds)
    if figures.get("ops_per_s"):
        figures.setdefault("seconds_per_op", 1 / figures["ops_per_s"])
    if "cpu_seconds" in figures and figures.get("seconds"):
        figures["cores"] = figures["cpu_seconds"] / figures["seconds"]
    if "cores" in figures and figures.get("gbytes_per_s"):
        figures["cpu_s_per_gb"] = figures["cores"] / figures["gbytes_per_s"]
    value = figures.get(metric.key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CannotRun(f"it gave {value!r} for {metric.key}")
    return figures


def search(contender: Contender, metric: Metric, seconds: float, record: Record) -> str | None:
    """Tries every setting, and the leaders again. Noise only slows, so a setting's best counts."""
    if len(contender.settings) == 1:
        return next(iter(contender.settings))
    best = min if metric.lower_wins else max
    scores: dict[str, float] = record["search"]
    labels = list(contender.settings)
    for _ in range(2):
        for label in labels:
            try:
                value = float(sample(contender.settings[label], seconds, metric)[metric.key])
                scores[label] = best(value, scores.get(label, value))
            except CannotRun as error:
                record["failures"].append({"settings": label, "reason": str(error)})
        labels = sorted(scores, key=scores.__getitem__, reverse=not metric.lower_wins)[:FINALISTS]
    return labels[0] if labels else None


def enter(contender: Contender, metric: Metric, seconds: float) -> Record:
    record: Record = {"name": contender.name, "kind": contender.kind, "size": contender.size}
    record |= {"search": {}, "failures": [], "samples": []}
    record["settings"] = search(contender, metric, seconds * SEARCH_SHARE, record)
    return record


def take_turn(contender: Contender, metric: Metric, seconds: float, record: Record) -> None:
    label = record["settings"]
    failures = sum(failure["settings"] == label for failure in record["failures"])
    if label is None or failures > 1 or len(record["samples"]) == contender.max_rounds:
        return
    try:
        record["samples"].append(sample(contender.settings[label], seconds, metric))
    except CannotRun as error:
        record["failures"].append({"settings": label, "reason": str(error)})


def keep_one_state(records: list[Record]) -> str:
    """Keeps the runs in the quickest state in which everyone has enough, and names that state."""
    ran = [record for record in records if record["samples"]]
    for least in sorted(run["probe"] for record in ran for run in record["samples"]):
        kept = [
            [run for run in record["samples"] if least <= run["probe"] <= PROBE_SPREAD * least]
            for record in ran
        ]
        if all(len(runs) >= KEPT_MIN for runs in kept):
            for record, runs in zip(ran, kept, strict=True):
                record["samples"] = runs
            usual = statistics.median(run["probe"] for runs in kept for run in runs)
            return f" (cores {usual:.0f} ns apart)"
    return ""


def measure_row(row: Row, rounds: int, seconds: float) -> Record:
    entries = [(each, enter(each, row.metric, seconds)) for each in row.contenders]
    after = row.probe() if row.probe else 0
    for number in range(rounds):
        # Back and forth, so that a drift in the machine's speed favours nobody.
        for contender, record in entries[:: -1 if number % 2 else 1]:
            take_turn(contender, row.metric, seconds, record)
            if row.probe and record["samples"]:
                before, after = after, row.probe()
                record["samples"][-1].setdefault("probe", max(before, after))
    state = keep_one_state([record for _, record in entries]) if row.probe else ""
    return {
        "name": row.name,
        "title": row.title + state,
        "note": row.note,
        "metric": asdict(row.metric),
        "targets": [asdict(target) for target in row.targets],
        "contenders": [record for _, record in entries],
    }
