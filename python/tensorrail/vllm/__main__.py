# SPDX-License-Identifier: Apache-2.0
"""Saves a source's config and tokenizer, which vLLM reads before it asks for any weights.

With --serve, it then starts vLLM, which takes its weights from the same source.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import re
import sys
from pathlib import Path

from .. import Error
from ._origin import Connections, Origin

# Configs and tokenizers. Any other file, and above all code, must be asked for.
_SUFFIXES = {".json", ".txt", ".jinja", ".model", ".tiktoken", ".spm", ".codes"}


def _is_wanted(name: str, include: list[str]) -> bool:
    path = Path(name)
    usual = path.suffix in _SUFFIXES or re.fullmatch(r"tokenizer\.model\.v\w+", path.name)
    hidden = any(part.startswith(".") for part in path.parts)
    if usual and not hidden and not name.endswith(".index.json"):
        return True
    return any(fnmatch.fnmatchcase(name, glob) for glob in include)


def save_files(origin: Origin, folder: Path, include: list[str]) -> None:
    with contextlib.closing(Connections(origin)) as connections, connections.open() as source:
        if not source.files.keys() & {"config.json", "params.json"}:
            raise FileNotFoundError(
                "the source has no config.json: serve the model's folder, or publish with files="
            )
        names = [name for name in source.files if _is_wanted(name, include)]
        files = {folder / name: source.read_file(name) for name in names}
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise FileExistsError(f"{path} differs from the source's: name a new folder")
    for path, content in files.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def serve(origin: Origin, folder: Path, options: list[str]) -> None:
    """vLLM logs its arguments, so the addresses and their tokens go in the environment."""
    os.environ["TENSORRAIL_ADDRESS"] = " ".join(origin.addresses)
    config = json.dumps({"name": origin.name, "timeout": origin.timeout})
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    loader = ["--load-format", "tensorrail", "--model-loader-extra-config", config]
    os.execv(sys.executable, [*vllm, *loader, *options])


def main() -> None:
    parser = argparse.ArgumentParser("python -m tensorrail.vllm", description=__doc__)
    parser.add_argument("folder", type=Path, help="to give to `vllm serve` as the model")
    parser.add_argument("address", nargs="*", help="by default TENSORRAIL_ADDRESS")
    parser.add_argument("--name", help="the published name, if there are several")
    parser.add_argument("--timeout", type=float, default=Origin.timeout, metavar="SECONDS")
    parser.add_argument(
        "--include", action="append", default=[], metavar="GLOB", help="also save these files"
    )
    parser.add_argument(
        "--serve",
        nargs=argparse.REMAINDER,
        help="run `vllm serve`, with all the options that follow",
    )
    arguments = parser.parse_args()
    try:
        origin = Origin(arguments.address, arguments.name, arguments.timeout)
        save_files(origin, arguments.folder, arguments.include)
        if arguments.serve is not None:
            serve(origin, arguments.folder, arguments.serve)
    except (Error, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
