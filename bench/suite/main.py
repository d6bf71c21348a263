# SPDX-License-Identifier: Apache-2.0
"""Measures Tensorrail, its peers and the hardware's limit on the same work, in turns."""

import argparse
import importlib
import json
import math
import os
import signal
import sys
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from suite import machine, report
from suite.model import CannotRun, Row
from suite.process import PEERS, ROOT, run
from suite.runner import Record, measure_row
from suite.verdict import judge

DEFAULT_ROWS = ["host", "veth", "blocks", "python", "core", "growth", "sweep"]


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
    add("--load", type=Path, metavar="JSON", help="report and plot these results, and run nothing")
    add("--page", type=Path, metavar="MARKDOWN", help="also fill the marked tables of this page")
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
        found = [r for r in known if fnmatch(r.name, pattern) or r.name.startswith(f"{pattern}/")]
        if patterns and not found:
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


def versions(rows: list[Row]) -> dict[str, str]:
    found = {}
    for name, ask in {c.name: c.version for r in rows for c in r.contenders if c.version}.items():
        try:
            found[name] = ask()
        except CannotRun:
            found[name] = "not found"
    return found


def save(results: Record, folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(results) + "\n")
    (folder / "results.md").write_text(report.markdown(results), encoding="utf-8")


def measure(rows: list[Row], options: argparse.Namespace) -> Record:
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
    results: Record = {"machine": machine.describe(), "versions": versions(rows), "rows": []}
    results |= {"rounds": options.rounds, "seconds": options.seconds}
    for row in rows:
        began = time.monotonic()
        record = measure_row(row, options.rounds, options.seconds)
        judge(record)
        results["rows"].append(record)
        save(results, options.out)
        print(f"{row.name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    return results


def plot(folder: Path) -> None:
    try:
        run([PEERS / "venv/bin/python", ROOT / "bench/plot.py", folder])
    except CannotRun as error:
        print(f"No plots ({error}). `bench/run --load` makes them later.", file=sys.stderr)


def main() -> int:
    options = parse_options()
    if options.list:
        print("\n".join(f"{r.name:28} {r.title}" for r in choose_rows(options.rows or ["*"])))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.out.mkdir(parents=True, exist_ok=True)
    if options.load:
        results = json.loads(options.load.read_text())
        if not isinstance(results, dict) or not {"machine", "rows"} <= results.keys():
            sys.exit(f"bench/run: {options.load} is not a results.json of this suite")
        save(results, options.out)
    else:
        rows = [
            narrow(row, options.only or [""], options.quick) for row in choose_rows(options.rows)
        ]
        if not any(row.contenders for row in rows):
            sys.exit("bench/run: no contender's name has what --only gives")
        results = measure([row for row in rows if row.contenders], options)
    if options.page:
        page = report.update_page(options.page.read_text(encoding="utf-8"), results)
        options.page.write_text(page, encoding="utf-8")
    if not options.quick:
        plot(options.out)
    print("\n".join(report.summary(results["rows"])))
    print(f"Every figure is in {options.out / 'results.md'}")
    ours = [c for row in results["rows"] for c in row["contenders"] if c["kind"] == "tensorrail"]
    return int(any(contender["failures"] for contender in ours))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, json.JSONDecodeError) as problem:
        sys.exit(f"bench/run: {problem}")
    except KeyboardInterrupt:
        sys.exit("bench/run: interrupted; the rows that ended are saved")
