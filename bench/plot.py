# SPDX-License-Identifier: Apache-2.0
"""Usage: plot.py FOLDER. Draws its results.json, as one SVG file for each group of rows."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from suite.report import number, size_name
from suite.runner import Record

COLOURS = {"tensorrail": "#0072b2", "peer": "#e69f00", "limit": "#999999"}


def bars(axes: Any, row: Record) -> None:
    """Medians, with a line from the least run to the greatest."""
    for place, each in enumerate(row["contenders"]):
        low, high = each["range"] or (0, 0)
        axes.barh(place, each["median"] or 0, color=COLOURS[each["kind"]])
        axes.hlines(place, low, high, color="black", linewidth=0.8)
        text = number(each["median"]) if each["samples"] else "did not run"
        axes.annotate(text, (high, place), (3, 0), textcoords="offset points", va="center")
    names = [each["name"] for each in row["contenders"]]
    axes.set_yticks(range(len(names)), names)
    axes.set_xticks([])
    axes.margins(x=0.15)
    axes.invert_yaxis()
    better = "less" if row["metric"]["lower_wins"] else "more"
    axes.set_title(f"{row['title']}\n{row['metric']['unit']}; {better} is better")


def curve(axes: Any, row: Record) -> None:
    for kind in ("limit", "tensorrail"):
        points = [each for each in row["contenders"] if each["samples"] and each["kind"] == kind]
        sizes = [each["size"] for each in points]
        axes.loglog(sizes, [each["median"] for each in points], ".-", color=COLOURS[kind])
        bounds = [[each["range"][end] for each in points] for end in (0, 1)]
        axes.fill_between(sizes, *bounds, color=COLOURS[kind], alpha=0.2, linewidth=0)
    for step in row["steps"]:
        if step["cliff"]:
            axes.axvspan(step["from"], step["to"], color="#d55e00", alpha=0.4)
    ticks = [8, 1 << 10, 1 << 15, 1 << 20, 1 << 25, 1 << 30]
    axes.set_xticks(ticks, [size_name(tick) for tick in ticks])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set_title(f"{row['title']}\n{row['metric']['unit']}; grey is memcpy, and red a cliff")


def draw(rows: list[Record], file: Path) -> None:
    columns = 3 if "steps" in rows[0] else 2
    lines = -(-len(rows) // columns)
    figure = Figure((9, 2.2 * lines), layout="constrained")
    for index, row in enumerate(rows, 1):
        (curve if "steps" in row else bars)(figure.add_subplot(lines, columns, index), row)
    figure.savefig(file, metadata={"Date": None, "Creator": None})
    # A hundredth of a point is enough, and indentation is not needed.
    text = re.sub(r"(\d\.\d\d)\d{3,}", r"\1", file.read_text())
    file.write_text(re.sub(r" *\n *", " ", text) + "\n")


def main(folder: Path) -> None:
    matplotlib.rc("svg", fonttype="none", hashsalt="tensorrail")
    matplotlib.rc("font", size=8, **{"sans-serif": ["DejaVu Sans"]})
    matplotlib.rc("axes", titlesize=8)
    matplotlib.rc("axes.spines", top=False, right=False)
    groups: dict[str, list[Record]] = {}
    for row in json.loads((folder / "results.json").read_text()):
        groups.setdefault(row["name"].split("/")[0], []).append(row)
    for group, rows in groups.items():
        draw(rows, folder / f"{group}.svg")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
