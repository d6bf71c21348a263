# SPDX-License-Identifier: Apache-2.0
"""Writes results as Markdown."""

import re
from collections.abc import Sequence

from suite.model import Metric
from suite.runner import Record
from suite.verdict import median

VERDICTS = {True: "met", False: "**missed**", None: "not shown"}


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def size_name(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size:,} B"


def code(text: str | None) -> str:
    """Text from a program, which must not pass for markup or control a terminal."""
    return "`" + re.sub(r"[`\x00-\x1f\x7f-\x9f]", " ", text) + "`" if text else ""


def table(head: Sequence[str], lines: Sequence[Sequence[str]]) -> list[str]:
    if not lines:
        return []
    cells = [
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in (head, *lines)
    ]
    return [cells[0], "|" + "---|" * len(head), *cells[1:], ""]


def metric_of(row: Record, target: Record) -> Metric:
    return Metric(**(target["metric"] or row["metric"]))


def target_line(row: Record, targets: Sequence[Record]) -> list[str]:
    """For targets that have the same bound."""
    first = targets[0]
    metric = metric_of(row, first)
    by_name = {each["name"]: each for each in row["contenders"]}

    def figures(role: str) -> str:
        names = [*dict.fromkeys(target[role] for target in targets if target[role])]
        values = " / ".join(number(median(by_name[n], metric.key, metric.scale)) for n in names)
        labels = " / ".join(name.removeprefix("Tensorrail, ") for name in names)
        label = "" if labels == "Tensorrail" else f" ({labels})"
        return f"{values} {metric.unit}{label}" if names else "-"

    ratios = [number(target["measured"] if target["against"] else None) for target in targets]
    unit = "" if first["against"] else f" {metric.unit}"
    verdicts = [VERDICTS[target["met"]] for target in targets]
    absent = ", ".join(dict.fromkeys(name for target in targets for name in target["absent"]))
    return [
        row["title"],
        figures("ours"),
        figures("best"),
        " / ".join(ratios),
        f"{'≤' if metric.lower_wins else '≥'} {first['ratio']:g}{unit}",
        " / ".join(verdicts if len(set(verdicts)) > 1 else verdicts[:1])
        + (f" ({absent} did not run)" if absent else ""),
    ]


def target_lines(row: Record) -> list[list[str]]:
    """Neighbouring comparisons share a line if they set one bound for different contenders."""
    groups: list[list[Record]] = []
    for target in row["targets"]:
        joins = groups and all(
            other["against"]
            and target["against"]
            and other["ours"] != target["ours"]
            and (other["ratio"], other["metric"]) == (target["ratio"], target["metric"])
            for other in groups[-1]
        )
        if not joins:
            groups.append([])
        groups[-1].append(target)
    lines = [target_line(row, group) for group in groups]
    return lines[:1] + [["", *line[1:]] for line in lines[1:]]


def steps_text(row: Record, cliffs: bool) -> str:
    texts = [
        f"{size_name(step['from'])} to {size_name(step['to'])}: "
        f"{number(step['time_factor'])} times the time"
        + (f" (memcpy: {number(step['memcpy_factor'])})" if step["memcpy_factor"] else "")
        for step in row["steps"]
        if step["cliff"] == cliffs
    ]
    return "; ".join(texts) or "none"


def summary(rows: Sequence[Record]) -> list[str]:
    """Every target, cliff and contender that gave no figure."""
    targets = [line for row in rows for line in target_lines(row)]
    head = ["work", "Tensorrail", "compared with", "ratio", "target", ""]
    if not any(target["against"] for row in rows for target in row["targets"]):
        head, *targets = [line[:2] + line[4:] for line in (head, *targets)]
    sweeps = [[r["title"], steps_text(r, True), steps_text(r, False)] for r in rows if "steps" in r]
    absent = [
        [row["title"], each["name"], code(each["failures"][-1]["reason"])]
        for row in rows
        for each in row["contenders"]
        if not each["samples"]
    ]
    return [
        *table(head, targets),
        *table(["sweep", "cliffs", "steps that memcpy has too"], sweeps),
        *table(["work", "did not run", "why"], absent),
    ]


def conditions(row: Record) -> str:
    given = row["conditions"]
    facts = {**given["machine"], **given["peers"]}
    listed = "; ".join(f"{name}: {code(value)}" for name, value in facts.items())
    return f"Rounds of {given['seconds']:g} s. {listed}."


def details(row: Record) -> list[str]:
    lines, failures = [], []
    for each in row["contenders"]:
        searched = f", best of {len(each['search'])}" if each["search"] else ""
        moves_bulk = row["metric"]["key"] == "gbytes_per_s"
        lines.append(
            [
                each["name"],
                number(each["median"]),
                " to ".join(map(number, each["range"] or [None])),
                str(len(each["samples"])),
                number(each["cpu_s_per_gb"] if moves_bulk else None),
                number(median(each, "cores")),
                code(each["settings"]) + searched,
            ]
        )
        failures += [
            f"- {each['name']} failed with {code(failure['settings'])}: {code(failure['reason'])}"
            for failure in each["failures"]
        ]
    head = [
        "",
        f"median, {row['metric']['unit']}",
        "range",
        "runs",
        "CPU s/GB",
        "cores",
        "settings",
    ]
    return [
        f"## {row['title']}",
        "",
        f"`{row['name']}`. {row['note']}".strip(),
        "",
        conditions(row),
        "",
        *table(head, lines),
        *([*dict.fromkeys(failures), ""] if failures else []),
    ]


def markdown(rows: Sequence[Record]) -> str:
    lines = ["# Benchmark results", "", *summary(rows)]
    return "\n".join(lines + [line for row in rows for line in details(row)])
