#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Shows that abi.py notices each kind of break, in a small library that is changed and rebuilt."""

import contextlib
import io
import subprocess
import tempfile
import unittest
from pathlib import Path

import abi

HEADER = """
#define TRL_VERSION_MINOR 1
#define TRL_LIMIT 128
#define TRL_TWICE(x) (2 * (x))
enum trl_color { TRL_RED, TRL_GREEN };
typedef void trl_sink(int level);
struct trl_opts { unsigned struct_size; int first, second; long wide; int last; };
struct trl_pair { int left, right; };
int trl_open(const struct trl_opts *opts);
long trl_count(void);
"""
BEFORE = {
    "header": HEADER,
    "library": "void trl_open(void) {} void trl_count(void) {}",
    "plugin": "const long table_v1[2] = {1}; const long table_v2[3] = {1};",
    "versions": "V_1 { global: trl_*; local: *; };",
    "soname": "libtensorrail.so.0",
}

ADDITIONS = [
    ("header", "TRL_VERSION_MINOR 1", "TRL_VERSION_MINOR 2\n#define TRL_MORE 1"),
    ("header", "TRL_GREEN", "TRL_GREEN, TRL_BLUE"),
    ("header", "int last;", "int last; long later;"),
    ("header", "*opts);", "*renamed); struct trl_new { int x; }; int trl_more(void);"),
    ("library", "void trl_open", "void trl_more(void) {} void trl_open"),
    ("plugin", "const long table_v1", "const long table_v3[4] = {1}; const long table_v1"),
]

# A file, its text before and after, and what the check must say.
BREAKS = [
    ("header", "long trl_count(void);", "", "function trl_count is gone"),
    ("header", "long trl_count", "int trl_count", "function trl_count was `long (void)`"),
    ("header", "*opts)", "*opts, int more)", "function trl_open was"),
    ("header", "(int level)", "(long level)", "typedef trl_sink was"),
    ("header", "first, second", "second, first", "field trl_opts.first was `4 int`, and is `8"),
    ("header", "long wide", "double wide", "field trl_opts.wide was"),
    ("header", " int last;", "", "field trl_opts.last is gone"),
    ("header", "second;", "second, hole;", "field trl_opts.hole is new"),
    ("header", "int last;", "int last, padding;", "field trl_opts.padding is new"),
    ("header", "left, right", "left, right, more", "size trl_pair was `8`, and is `12`"),
    ("header", "TRL_RED,", "TRL_RED, TRL_BLUE,", "enum trl_color.TRL_GREEN was `1`, and is `2`"),
    ("header", "TRL_LIMIT 128", "TRL_LIMIT 256", "macro TRL_LIMIT was `128`"),
    ("header", "(2 * (x))", "(3 * (x))", "macro TRL_TWICE was"),
    ("library", "void trl_count(void) {}", "", "trl_count@V_1 is gone"),
    ("versions", "V_1", "V_2", "trl_open@V_1 is gone"),
    ("soname", ".0", ".1", "soname libtensorrail.so was"),
    ("plugin", "const long table_v1[2] = {1};", "", "table_v1 is gone"),
    ("plugin", "table_v2[3]", "table_v2[4]", "table_v2 was `24 bytes`, and is `32 bytes`"),
]


class Check(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        assert self.check([], "--renew")[0] == 0

    def link(self, file, source, *flags):
        command = ["cc", "-shared", "-nostdlib", "-xc", "-", "-o", file, *flags]
        subprocess.run(command, input=source, text=True, cwd=self.folder, check=True)

    def check(self, changes, *options):
        texts = dict(BEFORE)
        for name, before, after in changes:
            assert before in texts[name]
            texts[name] = texts[name].replace(before, after)
        (self.folder / "api.h").write_text(texts["header"])
        (self.folder / "versions").write_text(texts["versions"])
        link = f"-Wl,--version-script=versions,-soname={texts['soname']}"
        self.link(abi.LIBRARIES[0], texts["library"], link)
        self.link(abi.LIBRARIES[1], texts["plugin"])
        places = [f"--include={self.folder}", f"--baseline={self.folder}/baseline"]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return abi.main([str(self.folder), *places, *options]), output.getvalue()

    def test_additions_pass_and_are_held_once_renewed(self):
        status, output = self.check(ADDITIONS)
        assert status == 0, output
        self.check(ADDITIONS, "--renew")
        assert "size trl_opts was `40`, and is `32`" in self.check([])[1]
        assert str(self.folder) not in (self.folder / "baseline").read_text()

    def test_each_break_fails(self):
        for *change, complaint in BREAKS:
            with self.subTest(complaint):
                status, output = self.check([change])
                assert status == 1
                assert complaint in output


if __name__ == "__main__":
    unittest.main()
