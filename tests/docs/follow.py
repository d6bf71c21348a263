# SPDX-License-Identifier: Apache-2.0
"""Usage: follow.py PAGE

Does what a page says, from top to bottom, in the current folder. README.md here has the rules.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from page import ROOT, Block, PageError, read_blocks

PATIENCE = 60  # seconds for one block
ADDRESS = re.compile(r"\S+:\d+/([0-9a-f]{32})\b")
NUMBER = r"\d[\d,]*(?:\.\d+)?"
COMPILE = "cc -Wall -Wextra -Werror .example.c $(pkg-config --cflags --libs tensorrail) -o .example"


def matches(shown: str, printed: str, varies: bool = False) -> bool:
    """Whether the output is the one that a page shows. White space only separates words."""
    stand_ins = {"...": ".*?", "ADDRESS": r"\S+", "TOKEN": "[0-9a-f]{32}"}
    pattern = ""
    for piece in re.split(rf"( ?\.\.\. ?|\bADDRESS\b|\bTOKEN\b|{NUMBER})", " ".join(shown.split())):
        if varies and re.fullmatch(NUMBER, piece):
            pattern += NUMBER
        else:
            pattern += stand_ins.get(piece.strip(), re.escape(piece))
    return re.fullmatch(pattern, " ".join(printed.split())) is not None


def check_excerpt(block: Block) -> None:
    lines = (line.strip() for line in (ROOT / block.marks["from"]).read_text().splitlines())
    for wanted in map(str.strip, block.code.splitlines()):
        if wanted not in ("", "...") and wanted not in lines:
            raise PageError(f"{block.marks['from']} does not go on with: {wanted}")


@dataclass
class Run:
    """A block that has been started."""

    block: Block
    process: "subprocess.Popen[bytes] | None" = None

    @property
    def log(self) -> Path:
        return Path.home() / f"{self.block.line}.log"

    def printed(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, what: str) -> PageError:
        return PageError(f"the block at line {self.block.line} {what}:\n{self.printed()}")

    def has_printed(self, only_first_line: bool = False) -> bool:
        if not (output := self.block.output):
            return True
        shown, printed = output.code, self.printed()
        if only_first_line:
            shown, printed = shown.splitlines()[0] + " ...", printed.rpartition("\n")[0]
        return bool(printed or not shown) and matches(shown, printed, "varies" in output.marks)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.process and self.process.poll() is None and not condition():
            if time.monotonic() > deadline:
                raise self.failure(f"is still running after {PATIENCE} s")
            time.sleep(0.01)

    def finish(self) -> None:
        if self.process and "server" in self.block.marks:
            self.wait_until(self.has_printed)
            if self.process.poll() is not None:
                raise self.failure("is a server, but has ended")
        elif self.process:
            self.wait_until(lambda: False)
            if bool(self.process.returncode) != ("fails" in self.block.marks):
                raise self.failure(f"ended with status {self.process.returncode}")
        if not self.has_printed():
            raise self.failure("printed something other than the page shows")


class Reader:
    """Has what a person would have: terminals, one Python prompt, and the last address."""

    def __init__(self) -> None:
        self.names: dict[str, object] = {"__name__": "__main__"}
        self.pasted: dict[str, str] = {}
        self.frame = ""
        self.unused_files: set[str] = set()
        self.running: list[Run] = []

    def follow(self, block: Block) -> None:
        for run in [run for run in self.running if "background" in run.block.marks]:
            if run.block.section < block.section:
                self.running.remove(run)
                run.finish()
        if "skip" in block.marks:
            return
        self.unused_files = {name for name in self.unused_files if name not in block.code}
        if block.language == "json" and "from" not in block.marks:
            json.loads(block.code)

        if "from" in block.marks:
            check_excerpt(block)
        elif "file" in block.marks:
            Path(block.marks["file"]).write_text(block.code)
            if block.language in ("sh", "python", "c", "cpp"):
                self.unused_files.add(block.marks["file"])
        elif "frame" in block.marks:
            self.frame = block.code
        elif block.language == "sh":
            self.shell(block, block.code)
        elif block.language == "python":
            self.python(block)
        elif block.language == "c":
            self.c(block)
        elif block.language not in ("text", "json"):
            raise PageError(f"the block at line {block.line} is neither run nor marked")

    def shell(self, block: Block, code: str) -> None:
        for word, value in self.pasted.items():
            code = re.sub(rf"\b{word}\b", value, code)
        stays = block.marks.keys() & {"background", "server"}
        exported = Path.home() / "exported"
        if not stays:
            code = f"trap 'env -0 >{exported}' EXIT\n{code}"
        run = Run(block)
        with run.log.open("w") as log:
            run.process = subprocess.Popen(
                ["bash", "-eo", "pipefail", "-c", code], stdout=log, stderr=log
            )
        if stays:
            run.wait_until(lambda: run.has_printed(only_first_line=True))
            self.running.append(run)
        else:
            run.finish()
            variables = [each.split("=", 1) for each in exported.read_text().split("\0") if each]
            os.environ.clear()
            os.environ.update(dict(variables))
        self.copy_address(run)

    def python(self, block: Block) -> None:
        run = Run(block)
        with run.log.open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        signal.alarm(PATIENCE)
        try:
            exec(compile("\n" * block.line + block.code, sys.argv[1], "exec"), self.names)
        except BaseException:
            traceback.print_exc()
            raise run.failure("raised an exception") from None
        finally:
            signal.alarm(0)
        run.finish()
        self.copy_address(run)

    def c(self, block: Block) -> None:
        source = block.code
        if not re.search(r"\bmain\(", source):
            if "/* example */" not in self.frame:
                raise PageError(f"the block at line {block.line} needs a main, a frame or a mark")
            source = self.frame.replace("/* example */", source)
        Path(".example.c").write_text(source)
        self.shell(block, f"{COMPILE}\n./.example")

    def copy_address(self, run: Run) -> None:
        for found in ADDRESS.finditer(run.printed()):
            self.pasted = {"ADDRESS": found[0], "TOKEN": found[1]}

    def finish(self) -> None:
        """Servers end with the namespace."""
        for run in sorted(self.running, key=lambda run: "server" in run.block.marks):
            run.finish()
        if self.unused_files:
            raise PageError(f"no later block uses {', '.join(self.unused_files)}")


def main(page: str) -> int:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.path[0] = ""  # as at a prompt
    report = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
    reader = Reader()
    try:
        for block in read_blocks(Path(page)):
            reader.follow(block)
        reader.finish()
    except (PageError, json.JSONDecodeError) as error:
        print(error, file=report)
        for run in reader.running:
            print(run.failure("had printed"), file=report)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
