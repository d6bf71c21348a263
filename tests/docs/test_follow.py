# SPDX-License-Identifier: Apache-2.0
"""A page that is wrong must fail."""

import pytest
from page import broken_links

FRAME = ("c frame", "int main(void) {\n/* example */\n}")
WRONG = {
    "one of the languages": [("", "true")],
    "has no mark 'backgrund'": [("sh backgrund", "true")],
    "follows no block": [("text output", "1")],
    "ended with status 1": [("sh", "false\ntrue")],
    "ended with status 0": [("sh fails", "true")],
    "ended with status 3": [("sh background", "sleep 0.1; exit 3")],
    "ended with status 4": [FRAME, ("c", "return 4;")],
    "is a server, but has ended": [("sh server", "true"), ("text output", "ready")],
    "line 1 printed something other": [("sh", "echo 1; echo 2 >&2"), ("text output", "1")],
    "line 4 printed something other": [
        ("python", "x = 2"),
        ("python", "print(x)"),
        ("text output", "1"),
    ],
    "ZeroDivisionError": [("python", "1 / 0")],
    "needs a main": [("c", "return 0;")],
    "no later block uses a.py": [("python", "# a.py")],
    "does not go on with: int main(void)": [("c from=examples/write.c", "int main(void)\n" * 2)],
}


def write_page(folder, blocks):
    page = folder / "page.md"
    page.write_text("".join(f"```{fence}\n{code}\n```\n" for fence, code in blocks))
    return page


@pytest.mark.parametrize("complaint", WRONG)
def test_a_wrong_example_fails(complaint, follow, tmp_path):
    assert complaint in follow(write_page(tmp_path, WRONG[complaint]))


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n# A b c\n[1](#a-b-c) [2](page.md#a-b-c-1) `[3](code)` [4](https://example.com)\n"
        '[5](#a) [6](none.md) <img src="none.svg">\n'
    )
    assert broken_links(page) == ["#a", "none.md", "none.svg"]
