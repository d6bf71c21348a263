# SPDX-License-Identifier: Apache-2.0
"""Fills a page's tables, each of which lies between `<!-- bench WORD... -->` and `<!-- end -->`.

A word chooses rows as on the command line. The table shows their targets and how they were
measured, unless the first word is one of these:
  brief   one line for each row, with its least favourable comparison to a peer
  losses  the peers that win, and by how much
"""

import re
import sys
from collections.abc import Callable, Sequence

from suite import report
from suite.model import is_chosen
from suite.runner import Record

TABLE = re.compile(r"(<!-- bench ([^\n]+?) -->).*?(<!-- end -->)", re.DOTALL)


def hardware(row: Record) -> str:
    machine = row["conditions"]["machine"]
    return " and ".join(machine[part] for part in ("GPU", "CPU") if part in machine)


def conditions(rows: Sequence[Record]) -> list[str]:
    """A sentence for each machine and commit that the rows come from."""
    places: dict[str, list[Record]] = {}
    for row in rows:
        machine = row["conditions"]["machine"]
        commit = f", at commit `{machine['commit']}`" if "commit" in machine else ""
        place = f"on {hardware(row)}, with {machine['kernel']}{commit}"
        places.setdefault(place, []).append(row)
    lines = []
    for place, there in places.items():
        counts = [max(len(each["samples"]) for each in row["contenders"]) for row in there]
        span = " to ".join(str(count) for count in sorted({min(counts), max(counts)}))
        versions = {" ".join(each) for row in there for each in row["conditions"]["peers"].items()}
        lines.append(f"{'One round' if span == '1' else f'Medians of {span} rounds'} {place}.")
        lines += [f"Peers: {', '.join(sorted(versions, key=str.lower))}."] if versions else []
    return [*lines, ""]


def comparisons(row: Record) -> list[tuple[float, Record]]:
    """Each target that a peer sets, with Tensorrail's speed as a multiple of that peer's."""
    peers = {each["name"] for each in row["contenders"] if each["kind"] == "peer"}
    return [
        (target["measured"] ** (-1 if report.metric_of(row, target).lower_wins else 1), target)
        for target in row["targets"]
        if target["best"] in peers and target["measured"]
    ]


def targets(rows: Sequence[Record]) -> list[str]:
    return [*report.summary(rows), *conditions(rows)]


def brief(rows: Sequence[Record]) -> list[str]:
    lines = []
    for row in rows:
        if found := [each for each in comparisons(row) if not each[1]["metric"]]:
            speed, target = min(found, key=lambda each: each[0])
            text = f"{speed:.{2 if speed < 10 else 0}f} times"
            cells = report.target_line(row, [target])[1:3]
            lines.append([row["title"], *cells, text if speed >= 1 else f"**{text}**"])
    where = "; ".join(dict.fromkeys(map(hardware, rows)))
    return report.table([where, "Tensorrail", "best peer", "Tensorrail's speed"], lines)


def losses(rows: Sequence[Record]) -> list[str]:
    worst: dict[tuple[str, str], float] = {}
    for row in rows:
        for speed, target in comparisons(row):
            measure = f", in {target['metric']['unit']}" if target["metric"] else ""
            loss = row["title"] + measure, target["best"]
            if speed < worst.get(loss, 1):
                worst[loss] = speed
    lines = [[*loss, f"{1 / speed:.2f} times"] for loss, speed in worst.items()]
    return report.table(["work", "winner", "by"], lines) or ["No peer won any of these rows.", ""]


STYLES: dict[str, Callable[[Sequence[Record]], list[str]]] = {"brief": brief, "losses": losses}


def fill(page: str, rows: Sequence[Record], known: Sequence[str]) -> str:
    """`known` names every row there is. A table stays as it was unless all of its rows ran."""
    ran = {row["name"]: row for row in rows}

    def fill_one(match: re.Match[str]) -> str:
        words = match[2].split()
        names = [name for word in words for name in known if is_chosen(name, word)]
        missing = [name for name in names if name not in ran]
        if missing and missing != names:
            print(f"Leaving the table {match[2]!r}: {missing[0]} did not run.", file=sys.stderr)
        if missing or not names:
            return match[0]
        lines = STYLES.get(words[0], targets)([ran[name] for name in names])
        return "\n".join([match[1], *lines, match[3]])

    return TABLE.sub(fill_one, page)
