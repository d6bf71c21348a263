# SPDX-License-Identifier: Apache-2.0
"""Measures Tensorrail, its peers and the hardware's limit on the same work, in turns."""

import argparse
import functools
import importlib
import json
import math
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from suite import machine, pages, report
from suite.model import CannotRun, Row, is_chosen
from suite.process import PEERS, ROOT, run
from suite.runner import Record, measure_row
from suite.verdict import judge

DEFAULT_ROWS = ["kv", "host", "veth", "blocks", "python", "core", "growth", "sweep"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"group or glob; default {' '.join(DEFAULT_ROWS)}")
    add("--list", action="store_true", help="name the rows, and run none")
    add("--only", action="append", metavar="NAME", help="only contenders whose names have this")
    add("--quick", action="store_true", help="no search for settings, no plots, and 3 rounds")
    add("--rounds", type=int, help="runs of each contender; default 5")
    add("--seconds", type=float, default=0.4, help="the timed part of a run; default 0.4")
    add("--out", type=Path, default=ROOT / "build-bench", help="folder for the results")
    add("--load", type=Path, nargs="+", metavar="JSON", help="merge these results, and run nothing")
    add("--page", type=Path, action="append", default=[], help="fill its marked tables too")
    add("--host-network", action="store_true", help="stay in this network namespace")
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 3 if options.quick else 5
    if options.rounds < 1 or not 0 < options.seconds < math.inf:
        parser.error("--rounds and --seconds must be above zero")
    return options


def choose_rows(patterns: list[str]) -> list[Row]:
    files = sorted((ROOT / "bench").glob("*_rows.py"))
    known: list[Row] = [row for file in files for row in importlib.import_module(file.stem).ROWS]
    chosen: dict[str, Row] = {}
    for pattern in patterns or DEFAULT_ROWS:
        found = [row for row in known if is_chosen(row.name, pattern)]
        if not found:
            sys.exit(f"bench/run: no row matches {pattern!r}; --list names them")
        chosen |= {row.name: row for row in found}
    return list(chosen.values())


def narrow(row: Row, parts: list[str], quick: bool) -> Row:
    kept = [each for each in row.contenders if any(part in each.name for part in parts)]
    if quick:
        kept = [replace(each, settings=dict([*each.settings.items()][:1])) for each in kept]
    names = {each.name for each in kept}
    targets = [target for target in row.targets if {target.ours, *target.against} <= names]
    return replace(row, contenders=kept, targets=targets)


@functools.cache
def version(ask: Callable[[], str]) -> str:
    try:
        return ask().rpartition(": ")[2]
    except CannotRun:
        return "not found"


def load(files: list[Path]) -> list[Record]:
    """Where several files have a row, the last counts."""
    rows: dict[str, Record] = {}
    for file in files:
        found = json.loads(file.read_text())
        if not isinstance(found, list) or not all(
            isinstance(row, dict) and "conditions" in row for row in found
        ):
            sys.exit(f"bench/run: {file} is not a results.json of this suite")
        rows |= {row["name"]: row for row in found}
    return list(rows.values())


def save(results: list[Record], folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(results) + "\n")
    (folder / "results.md").write_text(report.markdown(results), encoding="utf-8")


def measure(rows: list[Row], options: argparse.Namespace) -> list[Record]:
    for name in [name for name in os.environ if name.startswith("TENSORRAIL_")]:
        print(f"Leaving out {name}, since Tensorrail runs with its defaults.", file=sys.stderr)
        del os.environ[name]
    if not options.host_network:
        try:
            machine.isolate()
        except OSError as error:
            sys.exit(
                f"bench/run: cannot make a network namespace: {error.strerror}. Run as root, or "
                "give --host-network if the peers may listen on this machine's interfaces."
            )
    conditions = {"machine": machine.describe(), "seconds": options.seconds}
    results = []
    for row in rows:
        began = time.monotonic()
        record = measure_row(row, options.rounds, options.seconds)
        judge(record)
        peers = {each.name: version(each.version) for each in row.contenders if each.version}
        results.append(record | {"conditions": conditions | {"peers": peers}})
        save(results, options.out)
        print(f"{row.name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    return results


def plot(folder: Path) -> None:
    try:
        run([PEERS / "venv/bin/python", ROOT / "bench/plot.py", folder])
    except CannotRun as error:
        print(f"No plots ({error}). `bench/run --load` makes them later.", file=sys.stderr)


def fill_page(page: Path, results: list[Record], folder: Path) -> None:
    """Also renews the plots that it shows, of the groups that ran whole."""
    known = [row.name for row in choose_rows(["*"])]
    text = pages.fill(page.read_text(encoding="utf-8"), results, known)
    page.write_text(text, encoding="utf-8")
    absent = set(known) - {row["name"] for row in results}
    for group in re.findall(r"\(plots/([\w-]+)\.svg\)", text):
        drawn = folder / f"{group}.svg"
        if drawn.exists() and not any(is_chosen(name, group) for name in absent):
            shutil.copyfile(drawn, page.parent / "plots" / drawn.name)


def main() -> int:
    options = parse_options()
    if options.list:
        print("\n".join(f"{r.name:28} {r.title}" for r in choose_rows(options.rows or ["*"])))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.out.mkdir(parents=True, exist_ok=True)
    if options.load:
        results = load(options.load)
        save(results, options.out)
    else:
        rows = [
            narrow(row, options.only or [""], options.quick) for row in choose_rows(options.rows)
        ]
        if not any(row.contenders for row in rows):
            sys.exit("bench/run: no contender's name has what --only gives")
        results = measure([row for row in rows if row.contenders], options)
    if not options.quick:
        plot(options.out)
    for page in options.page:
        fill_page(page, results, options.out)
    print("\n".join(report.summary(results)))
    print(f"Every figure is in {options.out / 'results.md'}")
    ours = [c for row in results for c in row["contenders"] if c["kind"] == "tensorrail"]
    return int(any(contender["failures"] for contender in ours))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, json.JSONDecodeError) as problem:
        sys.exit(f"bench/run: {problem}")
    except KeyboardInterrupt:
        sys.exit("bench/run: interrupted; the rows that ended are saved")
