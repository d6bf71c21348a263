# SPDX-License-Identifier: Apache-2.0
"""Every example runs as it is printed, or is a counted skip. Every link leads somewhere."""

import ast
import contextlib
import subprocess

import pytest
from page import ROOT, PageError, broken_links, read_blocks

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]


def blocks_of(page):
    with contextlib.suppress(PageError):  # test_examples reports it
        return read_blocks(ROOT / page)


def has_work(page):
    blocks = blocks_of(page)
    return blocks is None or any(b.language != "text" and "skip" not in b.marks for b in blocks)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "bench/README.md"])
def test_links(page):
    assert broken_links(ROOT / page) == []


@pytest.mark.parametrize("page", list(filter(has_work, PAGES)))
def test_examples(page, follow):
    if failure := follow(ROOT / page):
        pytest.fail(f"{page}: {failure}", pytrace=False)


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page}:{block.line}")
        for page in PAGES
        for block in blocks_of(page) or ()
        if "skip" in block.marks
    ],
)
def test_example_that_is_not_run(block):
    if block.language == "python":
        ast.parse(block.code)
    elif block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
    pytest.skip(block.marks["skip"])
