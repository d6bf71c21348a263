# SPDX-License-Identifier: Apache-2.0
"""Usage: summary.py REPORTS STAGE...

Adds up the JUnit reports of tests/run, and lists every skip and failure. REPORTS/outcomes has a
line STAGE:STATUS:SECONDS for each stage that reached its end. A test that runs many cases prints
"cases: N passed, N failed, N skipped" and, unless all of them skipped, is counted by those lines.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

KINDS = ("passed", "failed", "skipped")
CASES = re.compile(r"cases: (\d+) passed, (\d+) failed, (\d+) skipped")
SKIP = re.compile(r"skip: (.*)")


def count_test(stage: str, test: ElementTree.Element) -> Counter[str]:
    name = f"{stage}: {test.get('name')}"
    output = test.findtext("system-out") or ""
    counts: Counter[str] = Counter()
    for numbers in CASES.findall(output):
        counts.update(dict(zip(KINDS, map(int, numbers), strict=True)))

    reasons = Counter(SKIP.findall(output))
    skipped = test.find("skipped")
    # CTest also files a test that it could not start as skipped.
    unstarted = test.get("status") == "notrun" and not (
        skipped is not None and skipped.get("message", "").startswith("SKIP_")
    )
    if unstarted or test.find("failure") is not None or test.find("error") is not None:
        counts["failed"] = max(counts["failed"], 1)
        print(f"FAILED  {name}")
    elif skipped is not None:
        counts = Counter(skipped=1)
        reasons = reasons or Counter([skipped.get("message", "")])
    elif not counts:
        counts["passed"] = 1
    for reason, times in reasons.items():
        print(f"skipped {name}: {reason}" + (f" ({times} cases)" if times > 1 else ""))
    return counts


def count_stage(reports: Path, stage: str, succeeded: bool) -> Counter[str]:
    found = sorted(reports.glob(f"{stage}*.xml"))
    counts: Counter[str] = Counter()
    for report in found:
        for test in ElementTree.parse(report).iter("testcase"):
            counts.update(count_test(stage, test))
    if succeeded and not found:
        counts["passed"] = 1
    if not succeeded and not counts["failed"]:
        counts["failed"] = 1
        print(f"FAILED  {stage}")
    return counts


def describe(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[kind]} {kind}" for kind in KINDS)


def main(reports: str, *stages: str) -> int:
    print("==== summary")
    total: Counter[str] = Counter()
    lines = []
    ended = (line.rsplit(":", 2) for line in Path(reports, "outcomes").read_text().splitlines())
    outcomes = {stage: (status, seconds) for stage, status, seconds in ended}
    for stage in stages:
        status, seconds = outcomes.get(stage, ("unfinished", "?"))
        counts = count_stage(Path(reports), stage, status == "0")
        total.update(counts)
        lines.append(f"{stage:8}{seconds:>5} s  {describe(counts)}")
    print(*lines, describe(total), sep="\n")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
