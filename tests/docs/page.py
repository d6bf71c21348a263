# SPDX-License-Identifier: Apache-2.0
"""Reads a Markdown page: its code blocks with their marks, its links and its anchors."""

import re
import shlex
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
FILE_NAME = re.compile(r"(?:# ([\w-]+\.(?:py|sh))|/\* ([\w-]+\.(?:c|cpp)) \*/)\n")
FOR_CODE = {"file", "from", "skip"}
MARKS = {
    "sh": FOR_CODE | {"background", "server", "fails"},
    "python": FOR_CODE,
    "c": FOR_CODE | {"frame"},
    "cpp": FOR_CODE,
    "cmake": FOR_CODE,
    "json": FOR_CODE,
    "text": {"file", "output", "varies"},
}


class PageError(Exception):
    """A page says something that is not so, or breaks the convention."""


@dataclass
class Block:
    line: int
    section: int  # how many headings of the second level come before it
    language: str
    marks: dict[str, str]
    code: str
    output: "Block | None" = None


def read_blocks(page: Path) -> list[Block]:
    """The page's blocks in order, each with the output that is shown for it."""
    text = page.read_text()
    blocks: list[Block] = []
    for fence in FENCE.finditer(text):
        before = text[: fence.start()]
        language, *words = shlex.split(fence[2]) or [""]
        block = Block(
            line=before.count("\n") + 1,
            section=FENCE.sub("", before).count("\n## "),
            language=language,
            marks={name: value for name, _, value in (word.partition("=") for word in words)},
            code=textwrap.dedent(fence[3]),
        )
        place = f"{page.name}:{block.line}"
        if language not in MARKS:
            raise PageError(f"{place}: give the block one of the languages {', '.join(MARKS)}")
        if unknown := block.marks.keys() - MARKS[language]:
            raise PageError(f"{place}: a block of {language} has no mark {unknown.pop()!r}")
        if block.marks.get("skip") == "":
            raise PageError(f'{place}: give the reason, as in skip="needs a GPU"')
        if language != "text" and (named := FILE_NAME.match(block.code)):
            block.marks.setdefault("file", named[1] or named[2])
        if "output" not in block.marks:
            blocks.append(block)
        elif blocks and not blocks[-1].output and can_print(blocks[-1]):
            blocks[-1].output = block
        else:
            raise PageError(f"{place}: this output follows no block that runs")
    return blocks


def can_print(block: Block) -> bool:
    only_kept = block.marks.keys() & {"file", "from", "frame"}
    return block.language in ("sh", "python", "c") and not only_kept


def prose_of(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def anchors_of(page: Path) -> set[str]:
    """As GitHub makes them."""
    seen: Counter[str] = Counter()
    anchors = set()
    for heading in re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def broken_links(page: Path) -> list[str]:
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    broken = []
    for link in re.findall(r'(?:\]\(|\bsrc="|\bhref=")([^)"\s]+)', prose):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken
