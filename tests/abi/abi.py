#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Holds the public headers and the built libraries against the ABI baseline, or renews it.

An ABI is a list of facts, one a line. A later one is compatible if every fact still holds, except
that a struct which begins with struct_size may grow past its old end. Macros and enums that no
function names are facts too, which is why this reads the headers and not the debug information.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARIES = ["libtensorrail.so", "libnccl-net-tensorrail.so"]
HEADING = "# What programs may rely on. `tests/abi/abi.py build --renew` writes this file.\n"

Facts = dict[str, str]  # "field trl_block.size" is "16 uint64_t"


def output_of(*command: object, source: str | None = None) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


def printer(key: str, form: str, *values: str) -> str:
    return f'printf("{key}: {form}\\n"{"".join(f", {value}" for value in values)});\n'


def printers(tree: str) -> Iterator[str]:
    """C statements that print the declarations' facts, so that the compiler gives the numbers."""
    for node in json.loads(tree)["inner"]:
        kind, name, members = node["kind"], node.get("name", ""), node.get("inner", [])
        if kind == "EnumDecl":
            for each in (m["name"] for m in members if m.get("name", "").startswith("TRL_")):
                yield printer(f"enum {name}.{each}", "%lld", f"(long long){each}")
        elif not name.startswith("trl_"):
            continue
        elif kind == "RecordDecl" and node.get("completeDefinition"):
            tag = f"{node['tagUsed']} {name}"
            yield printer(f"size {name}", "%zu", f"sizeof({tag})")
            yield printer(f"alignment {name}", "%zu", f"_Alignof({tag})")
            for field in (m for m in members if m["kind"] == "FieldDecl"):
                form, offset = f"%zu {field['type']['qualType']}", f"{tag}, {field['name']}"
                yield printer(f"field {name}.{field['name']}", form, f"offsetof({offset})")
        elif "type" in node:
            yield printer(f"{kind.removesuffix('Decl').lower()} {name}", node["type"]["qualType"])


def parse(text: str) -> Facts:
    lines = (line.partition(":") for line in text.splitlines() if not line.startswith("#"))
    return {key: value.strip() for key, _, value in lines}


def header_facts(include: Path) -> Facts:
    headers = sorted(path.relative_to(include) for path in include.rglob("*.h"))
    source = "".join(f"#include <{header}>\n" for header in headers)
    clang = ("clang", "-std=c11", f"-I{include}", "-xc", "-")
    tree = output_of(*clang, "-fsyntax-only", "-Xclang", "-ast-dump=json", source=source)
    with tempfile.TemporaryDirectory() as folder:
        body = "".join(printers(tree))
        probe = f"{source}#include <stddef.h>\n#include <stdio.h>\nint main(void) {{\n{body}}}\n"
        output_of(*clang, "-o", f"{folder}/probe", source=probe)
        facts = parse(output_of(f"{folder}/probe"))
    macros = output_of(*clang, "-dM", "-E", source=source)
    for name, text in sorted(re.findall(r"^#define (TRL_\w+)(.*)", macros, re.MULTILINE)):
        facts[f"macro {name}"] = "" if name.startswith("TRL_VERSION_") else text.strip()
    return facts | {f"header {header}": "" for header in headers}


def library_facts(library: Path) -> Facts:
    soname = re.search(r"SONAME\s+(\S+)", output_of("objdump", "-p", library))
    facts = {f"soname {library.name}": soname[1] if soname else ""}
    symbols = output_of("nm", "--dynamic", "--defined-only", "--portability", library)
    for name, kind, *numbers in sorted(line.split() for line in symbols.splitlines()):
        # An old program finds a symbol whether or not its version is still the default.
        key = f"symbol {library.name} {name.replace('@@', '@')}"
        if kind != "A":
            facts[key] = "code" if kind in "TWi" else f"{int(numbers[-1], 16)} bytes"
    return facts


def breaks(old: Facts, new: Facts) -> Iterator[str]:
    def grows(struct: str) -> bool:
        return old.get(f"field {struct}.struct_size", "").startswith("0 ")

    for key, was in old.items():
        kind, name = key.split(" ", 1)
        if key not in new:
            yield f"{key} is gone"
        elif new[key] != was and not (kind == "size" and grows(name) and int(new[key]) > int(was)):
            yield f"{key} was `{was}`, and is `{new[key]}`"
    for key in (key for key in new if key.startswith("field ") and key not in old):
        struct = key.removeprefix("field ").partition(".")[0]
        # An old program leaves padding undefined, so a new field may not lie there.
        if int(new[key].split()[0]) < int(old.get(f"size {struct}", "0")):
            yield f"{key} is new, and does not lie past the struct's old end"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of the release build")
    parser.add_argument("--renew", action="store_true", help="write the baseline from this ABI")
    parser.add_argument("--include", type=Path, default=HERE.parents[1] / "include")
    parser.add_argument("--baseline", type=Path, default=HERE / "baseline.txt")
    options = parser.parse_args(arguments)

    new = header_facts(options.include)
    for name in LIBRARIES:
        new |= library_facts(options.build / name)
    first = options.renew and not options.baseline.exists()
    old = {} if first else parse(options.baseline.read_text())
    broken = list(breaks(old, new))
    for line in broken:
        print(f"Incompatible: {line}")
    print(f"{len(old)} facts checked, {len(broken)} broken, {len(new.keys() - old.keys())} added")
    if options.renew:
        lines = (f"{key}: {value}".rstrip() + "\n" for key, value in new.items())
        options.baseline.write_text(HEADING + "".join(lines))
    elif broken:
        print("Programs that exist would break. Keep the old form, and add a new one beside it.")
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (OSError, subprocess.CalledProcessError) as problem:
        sys.exit(f"abi.py: {problem} (it needs clang, binutils and a finished `make`)")
