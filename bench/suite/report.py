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


def target_line(row: Record, target: Record) -> list[str]:
    metric = Metric(**(target["metric"] or row["metric"]))
    by_name = {each["name"]: each for each in row["contenders"]}

    def figure(name: str) -> str:
        return f"{name}: {number(median(by_name[name], metric.key, metric.scale))} {metric.unit}"

    unit = "" if target["against"] else f" {metric.unit}"
    absent = f" ({', '.join(target['absent'])} did not run)" if target["absent"] else ""
    return [
        row["title"],
        figure(target["ours"]),
        figure(target["best"]) if target["best"] else "-",
        number(target["measured"] if target["against"] else None),
        f"{'≤' if metric.lower_wins else '≥'} {target['ratio']:g}{unit}",
        VERDICTS[target["met"]] + absent,
    ]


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
    targets = [target_line(row, target) for row in rows for target in row["targets"]]
    sweeps = [[r["title"], steps_text(r, True), steps_text(r, False)] for r in rows if "steps" in r]
    absent = [
        [row["title"], each["name"], code(each["failures"][-1]["reason"])]
        for row in rows
        for each in row["contenders"]
        if not each["samples"]
    ]
    return [
        *table(["work", "Tensorrail", "best of the others", "ratio", "target", ""], targets),
        *table(["sweep", "cliffs", "steps that memcpy has too"], sweeps),
        *table(["work", "did not run", "why"], absent),
    ]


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
        *table(head, lines),
        *([*dict.fromkeys(failures), ""] if failures else []),
    ]


def conditions(results: Record) -> list[str]:
    facts = {**results["machine"], **results["versions"]}
    listed = "; ".join(f"{name}: {code(value)}" for name, value in facts.items())
    return [f"Medians of {results['rounds']} rounds of {results['seconds']:g} s. {listed}.", ""]


def markdown(results: Record) -> str:
    lines = ["# Benchmark results", "", *conditions(results), *summary(results["rows"])]
    return "\n".join(lines + [line for row in results["rows"] for line in details(row)])


def update_page(page: str, results: Record) -> str:
    """Fills what lies between `<!-- bench GROUP... -->` and `<!-- end -->`, for groups that ran."""

    def fill(match: re.Match[str]) -> str:
        groups = match[2].split()
        rows = [row for row in results["rows"] if row["name"].split("/")[0] in groups]
        lines = [*(conditions(results) if "conditions" in groups else []), *summary(rows)]
        return "\n".join([match[1], *lines, match[3]]) if rows else match[0]

    return re.sub(r"(<!-- bench ([\w ]+) -->).*?(<!-- end -->)", fill, page, flags=re.DOTALL)
