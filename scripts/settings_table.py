#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Usage: scripts/settings_table.py [--check] [PROGRAM]

Rewrites the table in docs/reference/settings.md from the library's, or checks that it is current.
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference" / "settings.md"
HEAD = "| variable | name | default | range | meaning |\n|---|---|---|---|---|\n"


def row(setting: dict[str, str]) -> str:
    name = setting["name"] and f"`{setting['name']}`"
    cells = [f"`{setting['variable']}`", name, setting["default"], setting["range"]]
    return f"| {' | '.join(cells)} | {setting['meaning']} |\n"


def main(args: list[str]) -> int:
    programs = [arg for arg in args if arg != "--check"] or [str(ROOT / "build" / "tensorrail")]
    info = json.loads(subprocess.check_output([programs[0], "info", "--json", "--rails", "tcp"]))
    old = PAGE.read_text()
    new = old.partition(HEAD)[0] + HEAD + "".join(map(row, info["settings"]))
    if "--check" not in args:
        PAGE.write_text(new)
    elif new != old:
        print(
            "docs/reference/settings.md is out of date; run scripts/settings_table.py",
            file=sys.stderr,
        )
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
